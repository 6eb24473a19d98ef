"""Each thread that a release stored opens, resumes, shows and replays on today's code."""

import datetime
from decimal import Decimal

import pytest
from released.desk import OFFICE_CASES, Desk, Office, Stock, contents
from released.samples import HERE, stored
from released.threads import REASONING
from support.endpoint import Endpoint

from checkrein import CheckreinError, NotOwner, Principal, Storage
from checkrein.evals import replay

PAID = "19.90 CNY to 韩梅梅 at 工行 on 2030-01-02"


# early.db holds only the threads `answered`, `paused` and `unknown`.
in_every_file, in_full_files = stored("*.db", "*.sql"), stored("threads.db", "threads.sql")


@in_every_file
def test_an_operator_reads_the_same_tasks_actions_and_halts(sample):
    with Storage(sample.location, create=False) as storage:
        assert contents(storage) == sample.then
        assert storage.halts() == {"refund": "An audit."}


@in_every_file
def test_a_finished_thread_goes_on_with_its_owner_messages_and_large_result(sample):
    with sample.desk("answered") as desk:
        with pytest.raises(NotOwner):
            desk.resume(principal=Principal("other"))
        assert (desk.resume().answer, desk.model.requests) == ("Done [S1].", [])
        result = desk.run("more")
        assert [message.type for message in result.messages] == ["human", "ai", "tool", "ai"] * 2
        assert "北店的订单 899" in result.messages[-2].text
        assert (len(result.sources[0].read()), desk.reads) == (900, [])


@in_full_files
def test_a_request_that_is_delivered_again_gets_its_typed_output(sample):
    stock = Stock(item="茶", price=Decimal("19.90"), due=datetime.date(2030, 1, 2))
    with sample.desk("typed") as desk:
        assert desk.resume().output == stock
        result = desk.run("stock", request_id="job-1")
        assert (result.output, result.task_id) == (stock, sample.then["typed"]["tasks"][0]["id"])
        assert desk.model.requests == []


@in_full_files
def test_a_pin_is_still_sent_and_an_evicted_result_can_be_read_again(sample):
    with sample.desk("evicted") as desk:
        assert desk.resume().context[-1]["spans"]
        result = desk.run("first report again")
        sent = "".join(message.text for message in desk.model.requests[0]["messages"])
        assert "2021 was a good year." in sent and "2021 sales rose by 4%. 其余" not in sent
        assert "2021 sales rose by 4%. 其余" in result.messages[-2].text
        assert (result.stop, desk.reads) == ("answered", [])


@in_full_files
def test_a_thread_that_read_outside_content_still_asks_before_a_write(sample):
    with sample.desk("outside") as desk:
        [action] = desk.run("pay").pending
        assert "outside content" in action.reason and desk.effects == []


@in_every_file
def test_a_paused_approval_can_be_given(sample):
    [key] = sample.pending("paused")
    with sample.desk("paused") as desk:
        assert ([action.id for action in desk.resume().pending], desk.effects) == ([key], [])
        assert desk.resume(approve=[key]).stop == "answered"
        assert desk.effects == [("send", "已退款", key)]


@in_full_files
def test_an_approved_action_gets_the_defaults_that_the_model_left_out(sample):
    [key] = sample.pending("defaulted")
    with sample.desk("defaulted") as desk:
        assert desk.resume(approve=[key]).stop == "answered"
        assert desk.effects == [("pay", PAID, key)]


@in_full_files
def test_decisions_that_were_made_before_still_hold(sample):
    [key] = sample.pending("partly-decided")
    with sample.desk("partly-decided") as desk:
        trace = desk.resume().trace
        _, rejected = (record.data["action"] for record in trace.of("approval"))
        with pytest.raises(CheckreinError):
            desk.resume(approve=[rejected])
        result = desk.resume(approve=[key], approver="ann")
        [edited] = [action.id for action in result.actions if action.args == {"text": "丁"}]
        assert sorted(desk.effects) == [("send", "丁", edited), ("send", "丙", key)]
        assert {a.id: a.approver for a in result.actions} == {edited: "韩梅梅", key: "ann"}
        assert "Not now." in result.messages[3].text


@in_full_files
def test_stored_reasoning_goes_back_to_the_endpoint(sample):
    with Endpoint("Done.") as endpoint, sample.desk("reasoning", model=endpoint.model()) as desk:
        assert desk.resume(approve=sample.pending("reasoning")).answer == "Done."
    sent = endpoint.requests[0]["messages"]
    *_, reply, result = (each for each in sent if each["role"] != "user")  # one tells today's date
    assert reply["reasoning_content"] == REASONING
    assert reply["tool_calls"][0]["id"] == result["tool_call_id"]


@in_full_files
def test_a_halted_task_goes_on_once_the_halt_is_lifted(sample):
    with sample.desk("halted") as desk:
        assert (desk.resume().stop, desk.effects) == ("halted", [])
        desk.agent.storage.unhalt("refund")
        result = desk.resume()
        assert (result.stop, result.usage.steps) == ("answered", 2)
        assert desk.effects == [("refund", "A-1", result.actions[0].id)]


@in_every_file
def test_an_unknown_write_waits_to_be_settled_and_is_not_repeated(sample):
    with sample.desk("unknown") as desk:
        assert desk.resume().stop == "outcome_unknown"
        desk.agent.storage.settle(sample.action("unknown"), done=True, result="sent")
        assert (desk.resume().stop, desk.effects) == ("answered", [])


@in_full_files
@pytest.mark.parametrize(("thread", "task"), [("unknown", "send lost"), ("killed-in-write", "pay")])
def test_an_identical_request_waits_for_the_old_unknown_write(sample, thread, task):
    with sample.desk(thread) as desk:
        result = desk.run(task)
        assert (result.stop, desk.effects) == ("outcome_unknown", [])
        assert [action.id for action in result.actions] == [sample.action(thread)]


@in_full_files
def test_a_killed_write_that_was_not_done_is_carried_out_under_its_key(sample):
    key = sample.action("killed-in-write")
    with sample.desk("killed-in-write") as desk:
        assert (desk.resume().stop, desk.effects) == ("outcome_unknown", [])
        desk.agent.storage.settle(key, done=False)
        assert (desk.resume().stop, desk.effects) == ("answered", [("pay", PAID, key)])


@in_full_files
def test_a_killed_write_whose_service_honours_keys_is_sent_again_under_its_key(sample):
    with sample.desk("killed-in-keyed-write") as desk:
        assert desk.resume().stop == "answered"
        assert desk.effects == [("ship", "A-1", sample.action(desk.thread))]


@in_full_files
def test_a_step_that_was_killed_in_a_read_ends_with_one_result_for_each_call(sample):
    with sample.desk("killed-in-read") as desk:
        result = desk.resume()
        assert [m.type for m in result.messages] == ["human", "ai", "tool", "tool", "ai"]
        assert "In 2021" in result.messages[2].text and "In 2022" in result.messages[3].text
        assert (result.stop, len(desk.model.requests)) == ("answered", 1)


@in_full_files
@pytest.mark.parametrize("moment", ["before-record", "before-checkpoint", "in-model"])
def test_a_write_that_was_done_before_a_kill_is_known_when_it_is_requested_again(sample, moment):
    with sample.desk(f"killed-{moment}") as desk:
        result = desk.resume()
        assert (result.stop, desk.effects) == ("answered", [])
        assert [(a.id, a.status) for a in result.actions] == [(sample.action(desk.thread), "done")]
        assert ["receipt 77" in m.text for m in result.messages if m.type == "tool"] == [True] * 2


@pytest.mark.parametrize("file", sorted(HERE.glob("*/cases/*.json")), ids=lambda file: file.stem)
def test_a_saved_case_replays_and_still_notices_a_change(file):
    kind = Office if file.stem in OFFICE_CASES else Desk
    assert replay(kind(None, file.stem).agent, file)
    assert not replay(kind(None, file.stem, writes="off").agent, file)
