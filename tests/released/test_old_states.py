"""States that no frozen thread is in. Each test first stores what the release would have stored."""

import json
import shutil
import time

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from released.desk import BOSS, CAP, Desk, Office
from released.samples import execute, in_old_format

from checkrein import Storage
from checkrein.runtime.digests import digest
from checkrein.state import counters

in_full_files = in_old_format("threads.db", "threads.sql")
in_format_2 = in_old_format("threads.db", "threads.sql", holding="second-person")


def change(sample, table, thread, **columns):
    def literal(value):
        text = value if isinstance(value, str) else json.dumps(value)
        return text if isinstance(value, int | float) else f"'{text}'"

    settings = ", ".join(f"{name} = {literal(value)}" for name, value in columns.items())
    execute(sample.location, f"UPDATE rein_{table} SET {settings} WHERE thread = '{thread}'")


def add_gauge(sample, name, value, thread=None):
    owner = f"'{thread}'" if thread else "NULL"
    values = f"'{name}', {owner}, '{json.dumps(value)}', 1"
    execute(sample.location, f"INSERT INTO rein_gauges VALUES ({values})")


def displace(sample, thread):
    """Adds a later task, which has finished. The checkpoint then holds no call of the first."""
    execute(
        sample.location,
        "INSERT INTO rein_tasks (id, thread, opening, turn, stop, ending, updated) "
        f"VALUES ('later', '{thread}', 'later', '', 'answered', '{{}}', 0)",
    )
    execute(sample.location, f"DELETE FROM checkpoints WHERE thread_id = '{thread}'")


def lose_checkpoints(sample, thread, after, keep_writes=False):
    """Leaves a thread's checkpoints as they were when the one with the index `after` was stored."""
    mine = f"thread_id = '{thread}'"
    ids = sorted(execute(sample.location, f"SELECT checkpoint_id FROM checkpoints WHERE {mine}"))
    writes = "writes" if sample.file.suffix == ".db" else "checkpoint_writes"
    for table, later in (("checkpoints", ">"), (writes, ">" if keep_writes else ">=")):
        lost = f"{mine} AND checkpoint_id {later} '{ids[after][0]}'"
        execute(sample.location, f"DELETE FROM {table} WHERE {lost}")


def recovered(desk):
    return {result.thread_id: result.stop for result in desk.agent.recover()}.get(desk.thread)


def pending(sample, thread):
    [key] = [each["id"] for task in sample.then[thread]["tasks"] for each in task["pending"]]
    return key


@in_full_files
def test_a_write_that_was_settled_as_not_done_is_carried_out_if_its_task_can_go_on(sample):
    change(sample, "actions", "unknown", status="not_done", settled_by="ann")
    key = sample.action("unknown")
    with (desk := Desk(sample.location, "unknown")).agent:
        assert desk.agent.storage.action(key).will_retry
        assert recovered(desk) == "outcome_unknown"  # this tool always loses its response
        assert desk.effects.count(("send", "lost", key)) == 1


@in_full_files
def test_a_write_that_was_settled_as_not_done_after_more_chat_is_never_carried_out(sample):
    change(sample, "actions", "unknown", status="not_done", settled_by="ann")
    displace(sample, "unknown")
    with (desk := Desk(sample.location, "unknown")).agent:
        action = desk.agent.storage.action(sample.action("unknown"))
        assert (action.status, action.will_retry, action.settled_by) == ("not_done", False, "ann")
        assert recovered(desk) is None and "send" not in [tool for tool, *_ in desk.effects]


@in_full_files
def test_a_task_whose_write_was_settled_as_done_is_recovered(sample):
    change(sample, "actions", "unknown", status="done", settled_by="ann", result='"sent"')
    with sample.desk("unknown") as desk:
        assert recovered(desk) == "answered" and "send" not in [tool for tool, *_ in desk.effects]


@in_format_2
def test_an_approval_of_a_task_that_chat_has_displaced_is_never_carried_out(sample):
    displace(sample, "approved-in-halt")
    with (office := Office(sample.location, "approved-in-halt")).agent:
        assert recovered(office) is None and "credit" not in [tool for tool, *_ in office.effects]
        assert office.agent.storage.actions(office.thread, status="withdrawn")


@in_format_2
def test_an_approved_write_of_a_cancelled_task_waits_for_resume(sample):
    change(sample, "tasks", "approved-in-halt", stop="cancelled")
    with (office := Office(sample.location, "approved-in-halt")).agent:
        assert recovered(office) is None and "credit" not in [tool for tool, *_ in office.effects]
        assert (office.resume().stop, office.effects[-1][:2]) == ("answered", ("credit", "A-1"))


@in_format_2
@pytest.mark.parametrize(
    ("decision", "orders"),
    [
        ({"type": "approve"}, ["A-1"]),
        ({"type": "edit", "edited_action": {"name": None, "args": {"order": "Z"}}}, ["Z"]),
        ({"type": "reject", "message": "No."}, []),
    ],
    ids=["approve", "edit", "reject"],
)
def test_a_decision_that_was_left_for_a_sub_agent_holds(sample, decision, orders):
    key = pending(sample, "delegated")
    given = {"action_id": key, "message": None, "edited_action": None} | decision
    left = {"answer": {"decisions": [given], "approver": BOSS.id}, "by": [BOSS.key, [*BOSS.roles]]}
    change(sample, "waits", "delegated", status="closed", outcome=left)
    # The decision holds, and replay reports that today an edit would need another approver.
    with sample.desk("delegated", Office, replays=decision["type"] != "edit") as office:
        assert office.resume().stop == "answered"
        assert office.effects == [("credit", order, key) for order in orders]
        assert office.agent.storage.action(key).approver == BOSS.id


@in_format_2
def test_a_pause_that_had_expired_is_left_to_resume_and_is_not_run(sample):
    change(sample, "waits", "second-person", expires=1)
    with sample.desk("second-person", Office) as office:
        assert office.agent.storage.action(pending(sample, office.thread)).status == "expired"
        assert recovered(office) is None
        office.effects.clear()
        result = office.resume()
        assert (result.stop, office.effects) == ("answered", [])
        assert "expired" in result.messages[2].text


@in_format_2
def test_a_job_whose_wait_had_expired_is_unknown(sample):
    change(sample, "waits", "later-write", expires=1)
    with (office := Office(sample.location, "later-write")).agent:
        assert sample.action("later-write") in [a.id for a in office.agent.storage.unsettled()]
        assert (office.resume().stop, office.effects) == ("outcome_unknown", [])


@in_format_2
def test_an_answer_that_its_tool_had_not_yet_got_is_given_to_it(sample):
    execute(
        sample.location,
        """UPDATE rein_waits SET status = 'closed', outcome = '{"data": "Bye"}'
        WHERE thread = 'interrupt' AND status = 'open'""",
    )
    with sample.desk("interrupt", Office) as office:
        assert office.resume().stop == "answered"
        assert office.effects == [("letter", "韩梅梅: Hello, Bye", sample.action("interrupt"))]


@in_format_2
def test_a_tool_node_does_not_hear_an_old_answer_again(sample, tmp_path):
    answer = {"decisions": [{"type": "approve", "action_id": pending(sample, "node")}]}
    [(name, value)] = execute(
        sample.location, "SELECT name, value FROM rein_gauges WHERE name LIKE 'judged:%'"
    )
    execute(sample.location, f"DELETE FROM rein_gauges WHERE name = '{name}'")
    add_gauge(sample, name, json.loads(value) | {"heard": [digest([0, answer])]}, "node")
    office, host = Office(sample.location, "node"), shutil.copy(f"{sample.file}.host", tmp_path)
    with office.agent, SqliteSaver.from_conn_string(str(host)) as checkpointer:
        graph = office.host(checkpointer)
        assert graph.invoke(Command(resume=answer))["__interrupt__"] and office.effects == []
        assert graph.invoke(Command(resume=answer))["messages"][-1].text == "Done."
        assert (len(office.effects), office.agent.storage.tasks("node")[0].usage.calls) == (1, 1)


@in_full_files
def test_a_reply_whose_checkpoint_was_lost_is_not_asked_for_again(sample):
    thread = "killed-before-record"
    lose_checkpoints(sample, thread, after=2)
    with sample.desk(thread) as desk:
        assert (desk.resume().stop, desk.effects) == ("answered", [])
        assert len(desk.model.requests) == 2  # of the three replies in its plan


@in_format_2
def test_a_message_that_was_stored_just_before_a_kill_is_answered(sample):
    lose_checkpoints(sample, "accepted", after=0)
    execute(sample.location, "DELETE FROM rein_tasks WHERE thread = 'accepted'")
    with (office := Office(sample.location, "accepted")).agent:
        assert (office.resume().stop, len(office.effects)) == ("answered", 1)


@in_format_2
def test_a_task_that_was_killed_in_its_last_checkpoint_takes_its_result(sample):
    lose_checkpoints(sample, "later-read", after=-2, keep_writes=True)
    [key] = [each["id"] for each in sample.then["later-read"]["tasks"][0]["waiting"]]
    with sample.desk("later-read", Office) as office:
        assert office.resume(results={key: "Nine"}).stop == "answered"


@in_format_2
def test_a_call_with_no_model_that_was_killed_after_its_result_keeps_that(sample):
    lose_checkpoints(sample, "call-done", after=-2)
    execute(sample.location, "UPDATE rein_tasks SET stop = NULL WHERE thread = 'call-done'")
    with (office := Office(sample.location, "call-done")).agent:
        result = office.resume()
        assert (result.output, office.effects, len(result.trace.of("call"))) == ("sent", [], 1)
        assert result.usage.calls == 1  # it was not judged anew


@in_format_2
def test_what_the_user_had_read_of_a_stopped_reply_is_kept(sample):
    task = sample.then["cancelled"]["tasks"][0]["id"]
    add_gauge(sample, f"shown:{task}:1", "I was about to", "cancelled")
    with sample.desk("cancelled", Office) as office:
        assert office.agent.history("cancelled")[-1].text == "I was about to"


@in_format_2
@pytest.mark.skipif(time.time() > 2 * CAP.period, reason="the period has ended")
def test_what_a_dead_process_had_reserved_stays_spent(sample):
    count = json.dumps({"ends": 2 * CAP.period, "total": 900, "holds": {"hold:x": 300}})
    execute(sample.location, f"UPDATE rein_gauges SET value = '{count}' WHERE name LIKE 'spent:%'")
    with (office := Office(sample.location, "capped")).agent:
        assert office.agent.spending()[0].spent == 900


@in_format_2
def test_an_open_breaker_and_a_pack_are_kept(sample):
    add_gauge(sample, "breaker:mail", {"failures": 5, "until": time.time() + 3600})
    with Storage(sample.location) as storage:
        breaker = counters.read(storage._database, "breaker:mail")
        assert (breaker.amount("failures"), "open" in breaker.items) == (5, True)
    assert execute(sample.location, "SELECT thread, previous FROM rein_packs") == [("long", "")]


@in_full_files
def test_an_actions_story_takes_its_arguments_from_the_redacted_trace(sample):
    masked = "replace(data, 'lost', '[redacted]')"
    execute(sample.location, f"UPDATE rein_trace SET data = {masked}")
    with Storage(sample.location) as storage:
        [story] = storage.trace(sample.then["unknown"]["tasks"][0]["id"]).actions
    moves = [(record.data["status"], record.data.get("by")) for record in story.records]
    assert moves == [
        ("pending", None),
        ("approved", "韩梅梅"),
        ("started", None),
        ("unknown", None),
    ]
    assert story.args == {"text": "[redacted]"} and "lost" not in repr(story)


@in_old_format("threads.db")
def test_a_damaged_checkpoint_holds_no_other_thread_up(sample, caplog):
    damage = "UPDATE checkpoints SET checkpoint = x'c1' WHERE thread_id = 'defaulted'"
    execute(sample.location, damage)
    with sample.desk("paused") as desk:
        assert desk.resume(approve=sample.pending("paused")).stop == "answered"
        assert desk.agent.storage.action(pending(sample, "defaulted")).status == "pending"
    assert "'defaulted' cannot be read" in caplog.text


@in_full_files
def test_a_thread_whose_deletion_was_interrupted_can_be_deleted(sample):
    execute(sample.location, "DELETE FROM rein_threads WHERE id = 'typed'")
    with Storage(sample.location) as storage:
        storage.delete("typed")
        assert "typed" not in [task.thread_id for task in storage.threads()]
