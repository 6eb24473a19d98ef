"""Work that a release left open is finished by today's code, with each write done once."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from released.desk import BOSS, CAP, CENTURY, HOST_INPUT, OWNER, PHOTO, Office
from released.samples import stored
from released.threads import INSTRUCTIONS

from checkrein import CheckreinError, Principal, Storage, ToolError

pytestmark = stored("threads.db", "threads.sql", holding="second-person")


def then(sample, thread, kind):
    """The id of the thread's one call that was `pending` or `waiting` at the release."""
    [key] = [each["id"] for task in sample.then[thread]["tasks"] for each in task.get(kind, ())]
    return key


def closed(sample, thread):
    """The id of the thread's action that had left the inbox without being run."""
    return json.loads(Path(f"{sample.file}.closed.json").read_text(encoding="utf-8"))[thread]


def inbox(office):
    return [each.id for each in office.agent.storage.pending() if each.thread_id == office.thread]


def waits(office):
    return [each.id for each in office.agent.storage.waiting() if each.thread_id == office.thread]


def ledger(office):
    return [(action.id, action.status) for action in office.agent.storage.actions(office.thread)]


def sent(office):
    """The text of the newest request to the model."""
    return "\n".join(message.text for message in office.model.requests[-1]["messages"])


def said(office):
    return [message.text for message in office.agent.history(office.thread)]


def test_the_inbox_and_the_waiting_calls_are_those_of_the_release(sample):
    with Storage(sample.location, create=False) as storage:
        for kind in ("pending", "waiting"):
            found = getattr(storage, kind)(tenant="north")
            assert sorted(
                (each.thread_id, each.id, each.tool, each.args) for each in found
            ) == sorted(
                (thread, each["id"], each["tool"], each["args"])
                for thread, held in sample.then.items()
                for task in held["tasks"]
                for each in task.get(kind, ())
            )
            assert all(each.principal == OWNER for each in found)
        assert {action.thread_id for action in storage.unsettled()} == {
            "unknown",
            "killed-in-write",
            "killed-in-keyed-write",
            "killed-in-delegated-write",
        }


@pytest.mark.parametrize("thread", ["second-person", "second-person-chatted"])
def test_only_a_second_person_approves_and_only_once(sample, thread):
    key = then(sample, thread, "pending")
    with sample.desk(thread, Office) as office:
        for approver in (
            replace(OWNER, roles=BOSS.roles),
            replace(BOSS, tenant="south"),
            Principal("ann", tenant="north"),
        ):
            with pytest.raises(CheckreinError):
                office.resume(approve=[key], approver=approver)
        assert (inbox(office), office.effects) == ([key], [])
        result = office.resume(approve=[key], approver=BOSS)
        assert (result.stop, result.answer) == ("answered", "Done.")
        assert "credited A-1" in sent(office)
        with pytest.raises(CheckreinError):
            office.resume(approve=[key], approver=BOSS)
        assert (inbox(office), office.effects) == ([], [("credit", "A-1", key)])
        [action] = office.agent.storage.actions(thread)
        assert (action.id, action.status, action.approver) == (key, "done", BOSS.id)


@pytest.mark.parametrize("thread", ["second-person", "second-person-chatted"])
def test_an_action_for_a_second_person_outlives_more_chat_and_can_be_rejected(sample, thread):
    key = then(sample, thread, "pending")
    with sample.desk(thread, Office) as office:
        assert (office.run("Thanks").answer, inbox(office)) == ("You are welcome.", [key])
        assert office.resume(reject={key: "Not this one."}, approver=BOSS).stop == "answered"
        assert "Not this one." in sent(office)
        assert (inbox(office), office.effects) == ([], [])


def test_an_action_and_a_wait_keep_their_time_limits(sample):
    with Storage(sample.location, create=False) as storage:
        found = {each.thread_id: each for each in (*storage.pending(), *storage.waiting())}
    for thread in ("second-person", "second-person-chatted", "later-write", "later-write-chatted"):
        assert found[thread].expires - found[thread].created == pytest.approx(CENTURY, abs=60)
    assert found["later-read"].expires is None


def test_an_action_that_was_approved_after_more_chat_stays_done(sample):
    key = sample.action("approved-late")
    with sample.desk("approved-late", Office) as office:
        assert said(office) == ["credit", "Thanks", "You are welcome.", "Done."]
        with pytest.raises(CheckreinError):
            office.resume(approve=[key], approver=BOSS)
        assert (office.resume().answer, office.model.requests) == ("Done.", [])
        assert office.run("Thanks").stop == "answered" and "credited A-1" in sent(office)
        assert (inbox(office), ledger(office), office.effects) == ([], [(key, "done")], [])


@pytest.mark.parametrize("thread", ["rejected", "withdrawn"])
def test_an_action_that_was_rejected_or_withdrawn_cannot_be_approved(sample, thread):
    with sample.desk(thread, Office) as office:
        with pytest.raises(CheckreinError):
            office.resume(approve=[closed(sample, thread)], approver=BOSS)
        assert (office.resume().stop, office.model.requests) == ("answered", [])
        assert office.run("Thanks").stop == "answered"
        assert ("Too late." in sent(office)) == (thread == "rejected")
        assert (inbox(office), ledger(office), office.effects) == ([], [], [])


def test_an_approval_that_was_given_during_a_halt_needs_no_second_one(sample):
    key = closed(sample, "approved-in-halt")
    with sample.desk("approved-in-halt", Office) as office:
        office.agent.storage.halt("credit")
        assert (office.resume().stop, inbox(office), office.effects) == ("halted", [], [])
        office.agent.storage.unhalt("credit")
        assert (office.resume().stop, office.effects) == ("answered", [("credit", "A-1", key)])
        [action] = office.agent.storage.actions(office.thread)
        assert (action.id, action.status, action.approver) == (key, "done", BOSS.id)


@pytest.mark.parametrize("thread", ["later-write", "later-write-chatted"])
def test_a_write_that_waits_takes_its_first_result_and_is_not_repeated(sample, thread):
    key = then(sample, thread, "waiting")
    with sample.desk(thread, Office) as office:
        result = office.resume(results={key: "march.csv"})
        assert (result.stop, result.answer) == ("answered", "Done.")
        assert "march.csv" in sent(office)
        office.resume(results={key: "other.csv"})
        [action] = office.agent.storage.actions(thread)
        assert (action.id, action.status, action.result) == (
            sample.action(thread),
            "done",
            "march.csv",
        )
        assert (waits(office), office.effects, len(office.model.requests)) == ([], [], 1)


def test_a_write_that_waits_outlives_more_chat_and_can_fail(sample):
    key = then(sample, "later-write", "waiting")
    with sample.desk("later-write", Office) as office:
        assert (office.run("Thanks").stop, waits(office)) == ("answered", [key])
        result = office.resume(results={key: ToolError("not_found", "There is no such month.")})
        assert result.stop == "answered" and "There is no such month." in sent(office)
        assert ledger(office) == [(sample.action(office.thread), "not_done")]
        assert (waits(office), office.effects) == ([], [])


@pytest.mark.parametrize("thread", ["later-read", "question"])
def test_a_read_or_a_question_waits_until_its_result_is_delivered(sample, thread):
    key = then(sample, thread, "waiting")
    with sample.desk(thread, Office) as office:
        result = office.resume()
        assert (result.stop, [wait.id for wait in result.waiting]) == ("awaiting_result", [key])
        assert office.resume(results={key: "Nine green ones"}).stop == "answered"
        assert "Nine green ones" in sent(office)
        assert (waits(office), office.reads, len(office.model.requests)) == ([], [], 1)


def test_a_question_is_answered_by_the_next_message(sample):
    with sample.desk("question", Office) as office:
        assert (office.run("Blue").stop, waits(office)) == ("answered", [])
        assert said(office) == ["ask", "Which colour?", "Blue", "Done."]


def test_a_tool_in_an_interrupt_gets_its_old_answer_and_its_new_one(sample):
    key = sample.action("interrupt")
    with sample.desk("interrupt", Office) as office:
        result = office.resume(results={then(sample, "interrupt", "waiting"): "Goodbye"})
        assert (result.stop, waits(office), ledger(office)) == ("answered", [], [(key, "done")])
        assert office.effects == [("letter", "韩梅梅: Hello, Goodbye", key)]


def test_a_sub_agent_that_is_paused_goes_on_through_its_parent(sample):
    key = then(sample, "delegated", "pending")
    with sample.desk("delegated", Office) as office:
        assert [action.id for action in office.resume().pending] == [key]
        result = office.resume(approve=[key], approver=BOSS)
        assert (result.stop, result.usage.steps) == ("answered", 4)  # two of each agent
        assert (inbox(office), office.effects) == ([], [("credit", "A-1", key)])


@pytest.mark.parametrize("done", [True, False])
def test_a_sub_agents_killed_write_runs_again_only_if_it_is_settled_as_not_done(sample, done):
    key = sample.action("killed-in-delegated-write")
    with sample.desk("killed-in-delegated-write", Office) as office:
        assert (office.resume().stop, office.effects) == ("outcome_unknown", [])
        office.agent.storage.settle(key, done=done)
        assert (office.resume().stop, ledger(office)) == ("answered", [(key, "done")])
        assert office.effects == ([] if done else [("notify", "甲", key)])


def test_a_call_with_no_model_can_be_approved(sample):
    key = then(sample, "call-paused", "pending")
    with sample.desk("call-paused", Office) as office:
        result = office.resume(approve=[key], approver=BOSS)
        assert (result.stop, result.output) == ("answered", "credited B-2")
        assert (office.effects, office.model.requests) == ([("credit", "B-2", key)], [])


def test_a_call_that_is_delivered_again_gets_its_old_result(sample):
    with sample.desk("call-done", Office) as office:
        same = {"thread_id": "call-done", "request_id": "job-3"}
        result = office.agent.call("notify", {"text": "丙"}, **same)
        assert (result.stop, result.output) == ("answered", "sent")
        with pytest.raises(CheckreinError):
            office.agent.call("notify", {"text": "丁"}, **same)
        assert (ledger(office), office.effects) == ([(sample.action("call-done"), "done")], [])


def test_recovery_runs_accepted_and_approved_work_and_leaves_paused_and_cancelled_tasks(sample):
    with sample.desk("accepted", Office) as office:
        found = {result.thread_id: result.stop for result in office.agent.recover()}
        assert found == {
            "accepted": "answered",
            "approved-in-halt": "answered",
            "killed-in-delegated-write": "outcome_unknown",
        }
        [(key, status)] = ledger(office)
        approved = ("credit", "A-1", closed(sample, "approved-in-halt"))
        assert (status, sorted(office.effects)) == ("done", [approved, ("notify", "甲", key)])
        assert office.agent.recover() == []


def test_an_accepted_task_that_is_delivered_again_runs_once(sample):
    with sample.desk("accepted", Office) as office:
        for _ in range(2):
            result = office.run("notify", request_id="job-2")
            assert result.stop == "answered"
            assert result.task_id == sample.then["accepted"]["tasks"][0]["id"]
        assert office.effects == [("notify", "甲", result.actions[0].id)]


def test_a_cancelled_task_goes_on_after_the_write_that_it_had_done(sample):
    with sample.desk("cancelled", Office) as office:
        result = office.resume()
        first, second = result.actions
        assert (result.stop, first.id) == ("answered", sample.action("cancelled"))
        assert office.effects == [("notify", "乙", second.id)]


def approval(key):
    return Command(resume={"decisions": [{"type": "approve", "action_id": key}]})


def test_a_graph_that_is_paused_in_a_tool_node_goes_on_from_its_own_checkpoint(sample, tmp_path):
    key, office = then(sample, "node", "pending"), Office(sample.location, "node")
    host = shutil.copy(f"{sample.file}.host", tmp_path)
    with office.agent, SqliteSaver.from_conn_string(str(host)) as checkpointer:
        state = office.host(checkpointer).invoke(approval(key))
        assert [m.type for m in state["messages"]] == ["human", "ai", "tool", "ai"]
        assert (inbox(office), ledger(office)) == ([], [(key, "done")])
        assert office.effects == [("notify", "甲", key)]


def test_a_graph_that_lost_its_checkpoints_is_asked_about_the_same_action(sample):
    key, office = then(sample, "node", "pending"), Office(sample.location, "node")
    with office.agent:
        graph = office.host(InMemorySaver())
        [action] = graph.invoke(HOST_INPUT)["__interrupt__"][0].value["action_requests"]
        assert (action["id"], inbox(office)) == (key, [key])
        assert graph.invoke(approval(key))["messages"][-1].text == "Done."
        assert (inbox(office), office.effects) == ([], [("notify", "甲", key)])


def test_a_paused_task_keeps_its_own_budget_and_instructions(sample):
    key = then(sample, "briefed", "pending")
    with sample.desk("briefed", Office) as office:
        result = office.resume(approve=[key], approver=BOSS)
        assert (result.stop, result.usage.steps, len(office.model.requests)) == ("max_steps", 3, 2)
        assert INSTRUCTIONS in sent(office)
        assert office.effects == [("credit", "A-1", key)]


@pytest.mark.skipif(datetime.now(UTC).timestamp() > 2 * CAP.period, reason="the period has ended")
def test_what_was_spent_still_counts_against_a_cap(sample):
    usage = sample.then["capped"]["tasks"][0]["usage"]
    spent = usage["input_tokens"] + usage["output_tokens"]
    with sample.desk("capped", Office, caps=[replace(CAP, tokens=spent)]) as office:
        assert office.agent.spending()[0].spent == spent > 0
        assert (office.resume().stop, office.model.requests) == ("spend_cap", [])
    with sample.desk("capped", Office) as office:
        result = office.resume()
        assert (result.stop, office.effects) == (
            "answered",
            [("notify", "甲", result.actions[0].id)],
        )
        more = result.usage.input_tokens + result.usage.output_tokens
        assert office.agent.spending()[0].spent == spent + more


def test_an_attachment_is_still_in_the_history_and_goes_to_the_model(sample):
    key = then(sample, "attachment", "pending")
    with sample.desk("attachment", Office) as office:
        assert office.agent.history("attachment")[0].content[1] == PHOTO
        assert office.resume(approve=[key]).stop == "answered"
        request = next(m for m in office.model.requests[0]["messages"] if m.type == "human")
        assert PHOTO in request.content
        assert office.effects == [("notify", "甲", key)]


def test_a_long_thread_has_each_of_its_messages_once_and_in_order(sample):
    key = then(sample, "long", "pending")
    with sample.desk("long", Office) as office:
        assert said(office) == ["count and credit", "Thanks", "You are welcome."]
        result = office.resume(approve=[key], approver=BOSS)
        counts = [m.text for m in result.messages if m.type == "tool" and m.name == "count"]
        assert [f"{100 + shelf} boxes" in text for shelf, text in enumerate(counts)] == [True] * 20
        assert (result.stop, office.reads) == ("answered", [])
        assert office.effects == [("credit", "A-1", key)]
