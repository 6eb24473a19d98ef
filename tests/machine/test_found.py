"""What the machine has found, each in its shortest form."""

import pytest
from machine.ending import finish, replay_all
from machine.faults import Crash, Meanwhile, Outage
from machine.moves import (
    Call,
    Cancel,
    Decide,
    Deploy,
    Halt,
    Recover,
    Say,
    TryAgain,
    TwoDaysPass,
    Undo,
    Unhalt,
    Withdraw,
)
from machine.scene import Scene
from machine.world import Ask


@pytest.fixture
def scene(location):
    with Scene(location) as made:
        yield made


def play(scene, *steps):
    """Make each move, or pair of move and fault, and then let everything finish."""
    for step in steps:
        scene.step(*step if isinstance(step, tuple) else [step])
    finish(scene)


def test_an_approver_is_warned_of_the_same_write_in_one_reply(scene):
    play(scene, Say([[Ask("refund"), Ask("refund")]]))


def test_a_write_that_has_asked_a_question_does_not_look_ended(scene):
    play(scene, Say([[Ask("confirm")]]))


def test_a_call_does_not_displace_a_task_whose_model_has_failed(scene):
    play(scene, Say([], model_fails=True), Call("pay"))


def test_a_message_does_not_displace_a_halted_call(scene):
    play(scene, Halt("pay"), Call("pay"), Say([]))


def test_an_approval_does_not_displace_a_halted_task(scene):
    play(scene, Say([[Ask("wire")]]), Halt(), Say([]))


def test_a_sub_agent_does_not_repeat_what_an_earlier_task_has_done_meanwhile(scene):
    plan = [[Ask("pay", delegated=True), Ask("wire")]]
    play(scene, Say(plan), (TryAgain(), Crash("in the model")), Decide())


def test_an_approval_does_not_displace_a_task_that_is_due(scene):
    asked = [Say([[Ask("wire")]]), Say([[Ask("refund")]])]
    play(scene, *asked, Decide(pick=1), Decide(how="resume"))


def test_one_recover_also_takes_up_the_call_that_an_earlier_task_displaces(scene):
    play(scene, Halt("pay"), Say([[Ask("pay")]]), Call("pay", host="guard"))


def test_a_halted_call_does_not_repeat_what_the_model_has_done_in_its_place(scene):
    play(scene, Halt("pay"), Call("pay"), Unhalt(), TryAgain())


def test_a_sub_agent_that_repeats_its_parents_write_replays(scene):
    play(scene, Say([[Ask("refund"), Ask("refund", delegated=True)]]))
    assert all(replay_all(scene))


def test_a_halted_call_that_goes_on_after_a_message_replays(scene):
    play(scene, Halt("pay"), Call("pay"), Say([]))
    assert all(replay_all(scene))


def test_a_sub_agents_pause_that_a_message_ends_replays(scene):
    play(scene, Say([[Ask("refund", delegated=True), Ask("hold")]]), Say([[Ask("hold")]]))
    assert all(replay_all(scene))


def test_a_call_that_died_before_its_write_and_goes_on_after_a_message_replays(scene):
    play(scene, (Call("pay"), Crash(14)), Say([]))
    assert all(replay_all(scene))


# Threads in which replay once reported a difference, although no code had changed.
THREADS = {
    "a write is withdrawn while its reply waits": [
        Say([[Ask("spend"), Ask("grant")]]),
        Withdraw(),
        TryAgain(),
    ],
    "the user rejects one action of two": [
        Say([[Ask("wire"), Ask("refund")]]),
        Decide(verdict="reject", by_boss=False),
    ],
    "an approval is withdrawn after an outage": [
        Say([[Ask("refund")], [Ask("refund")]]),
        (Decide(how="resume"), Outage(10, 2)),
        Withdraw(),
    ],
    "one of two calls expires": [Call("refund"), TwoDaysPass(), Call("grant"), Say([])],
    "a call overtakes a task that has not begun": [
        Say([[Ask("pay")], [Ask("pay", 1)]], how="accept", budget="few steps"),
        Call("ship"),
    ],
    "a call overtakes a task that died before its stop": [(Say([]), Crash(13)), Call("pay")],
    "a call overtakes a write whose result was lost": [
        (Say([[Ask("hold")]]), Outage("after an effect")),
        Call("pay"),
    ],
    "a call overtakes a job whose start was lost": [
        (Call("export"), Outage("after an effect")),
        Call("pay"),
    ],
    "a message follows a call that never stopped": [
        (Call("pay", "request lost", host="guard"), Outage(23, 1000)),
        Say([[Ask("lookup")]]),
    ],
    "a message follows a call that was cancelled": [
        (Call("book"), Crash("after an effect")),
        Cancel(),
        Say([[Ask("refund")]]),
    ],
    "an approval comes between a reply and its gates": [
        Say([[Ask("wire")]]),
        (TryAgain(), Crash(19)),
    ],
    "a result comes while a later task is halted": [
        Deploy("ask"),
        Say([[Ask("export")]]),
        Halt(),
        Decide(),
        TryAgain(),
    ],
    "an accepted task goes before an approved one": [
        Say([[Ask("wire")]]),
        Say([], how="accept"),
        Call("refund"),
        Decide(how="resume"),
    ],
    "a call is taken up and dies before a message": [
        Call("grant", thread="b"),
        (Withdraw(), Crash(9)),
        Say([[Ask("lookup")]], "b"),
    ],
    "a write is made again after its undo": [Call("hold"), Undo(), Call("hold")],
    "another task is decided while an approved write runs": [
        Call("grant"),
        Call("wire"),
        (Decide(pick=1), Meanwhile("in a tool", Decide())),
    ],
    "a sub-agent writes between a write and its repeat": [
        Say([[Ask("book"), Ask("spend", delegated=True)], [Ask("book")]])
    ],
    "a sub-agent writes between the two in one reply": [
        Say([[Ask("book"), Ask("spend", delegated=True), Ask("book")]])
    ],
    "the first of the two is undone afterwards": [
        Say([[Ask("hold"), Ask("spend", delegated=True)], [Ask("hold")]]),
        Undo(),
    ],
    "a parent has used its sub-agent's attempt": [
        Say([[Ask("pay"), Ask("refund", delegated=True)]], budget="one attempt")
    ],
    "a sub-agent has used its parent's attempt": [
        Say([[Ask("pay", delegated=True)], [Ask("refund")]], budget="one attempt")
    ],
    "a sub-agent asks for what its parent has yet to write": [
        Say([[Ask("refund", delegated=True), Ask("refund")]])
    ],
}


@pytest.mark.parametrize("name", THREADS)
def test_a_thread_replays_in_which(scene, name):
    play(scene, *THREADS[name])
    for replayed in replay_all(scene):
        replayed.check()


def test_recover_leaves_a_displaced_call_alone_while_its_halt_holds(scene):
    for step in (Halt(), Call("export"), TryAgain(), Recover()):
        scene.step(step)
    assert not scene.storage.trace(scene.tasks()[0].id).of("resume")
    finish(scene)


def test_a_write_that_has_begun_and_paused_is_asked_about_under_a_stricter_release(scene):
    play(scene, Say([[Ask("confirm")]]), Deploy("ask"))
    assert [each.approver is not None for each in scene.actions()] == [True]


def test_an_undo_that_an_operator_has_ordered_survives_a_crash_and_replays(scene):
    play(scene, Call("hold"), (Undo(host="guard"), Crash("in a tool")))
    assert [(each.status, each.ordered_by) for each in scene.actions()] == [
        ("undone", None),
        ("done", "olga"),
    ]
    assert all(replay_all(scene))
