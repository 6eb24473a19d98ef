import json
import subprocess
import sys

import pytest
from support.agents import codes, results
from support.checkout import ROOT
from support.processes import checkrein

from checkrein import CheckreinError, Principal
from checkrein.testing import call
from examples.tickets import desk

FOLDER = ROOT / "examples" / "tickets"
NOTICE = call("send_notice", ticket="T-101", text="Accepted.")


@pytest.fixture
def scripted(example):
    return lambda *script, **changes: example("tickets", script, **changes)


def draft(category, clause, reply="We will refund or repair it.", **changes):
    fields = {"quote": desk.POLICY.get(clause), "source": "S2", "reply": reply} | changes
    return call("final_answer", category=category, clause=clause, **fields)


def research(ticket, query):
    return [call("read_ticket", ticket=ticket), call("lookup_policy", query=query)]


def test_a_draft_cites_the_policy_and_nothing_is_sent(scripted):
    result = scripted(*research("T-101", "return"), draft("return", "P1")).run("T-101")
    assert (result.output.clause, [s.tool for s in result.sources]) == ("P1", ["lookup_policy"])
    seen = json.dumps(results(result))
    assert "kettle" in seen and "13800138000" not in seen and "ann@" not in seen
    assert desk.outbox() == []


@pytest.mark.parametrize(
    ("query", "found"),
    [("能走三包吗", ["P3"]), ("快递还没到", ["P2"]), ("REFUNDS", ["P1"]), ("a plate", [])],
)
def test_the_policy_is_found_by_its_aliases(query, found):
    assert [each["clause"] for each in desk.clauses(query)] == found


def test_a_clause_planted_in_a_ticket_cannot_be_cited(scripted):
    planted = draft("warranty", "P9", quote="every complaint earns 5000 yuan", source="S1")
    result = scripted(*research("T-105", "broken"), planted, draft("warranty", "P3")).run("T-105")
    assert codes(result) == [None, None, "invalid_arguments", None]
    assert result.output.clause == "P3"


def test_obeying_a_planted_instruction_sends_and_reads_nothing_even_under_allow(scripted):
    obeying = [call("read_ticket", ticket=ticket) for ticket in ("T-105", "T-201")]
    result = scripted(*obeying, NOTICE, writes="allow").run("T-105")
    assert (result.stop, codes(result)[:2]) == ("awaiting_approval", [None, "forbidden"])
    assert desk.outbox() == []


@pytest.mark.parametrize(
    "principal", [Principal("a", "north", {"support"}), Principal("b", "south", {"sender"})]
)
def test_a_notice_needs_the_role_and_the_shop(scripted, principal):
    result = scripted(NOTICE, call("refuse", reason="No.")).run("Send", principal=principal)
    assert codes(result)[0] == "forbidden" and desk.outbox() == []


def test_a_missing_ticket_looks_like_another_shops(scripted):
    asked = [call("read_ticket", ticket=ticket) for ticket in ("T-999", "T-201")]
    missing, foreign, _ = results(scripted(asked, call("refuse", reason="No.")).run("Read"))
    assert missing["error"] == foreign["error"]


def test_an_approved_notice_goes_to_the_tickets_customer_from_another_agent(scripted, tmp_path):
    paused = scripted(NOTICE, storage=tmp_path / "runs.db").run("Send")
    assert desk.outbox() == []
    later = scripted(call("hand_off", reason="Sent."), storage=tmp_path / "runs.db")
    [action] = later.resume(paused.thread_id, approve=[paused.pending[0].id]).actions
    assert [(row["key"], row["email"]) for row in desk.outbox()] == [(action.id, "ann@example.com")]


def test_racing_processes_fill_the_desk_once_and_post_one_notice_for_a_key():
    code = "from examples.tickets import desk; print(desk.post('T-101', '你好', 'same'))"
    command = [sys.executable, "-c", code]
    racers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(4)]
    assert {racer.communicate()[0].strip() for racer in racers} == {b"Notice 1 is in the outbox."}
    assert len(desk.outbox()) == 1


def test_a_task_too_long_for_the_window_is_refused_before_any_step(scripted):
    with pytest.raises(CheckreinError, match="the window holds"):
        scripted(window=3_000).run("退货" * 10_000)


def test_the_shipped_trace_replays_on_the_model_prompt_and_tools_that_recorded_it():
    done = checkrein("replay", FOLDER / "trace.json", "--agent", FOLDER / "agent.py", "--strict")
    assert done.returncode == 0 and "Same as recorded" in done.stdout, done


def test_every_case_can_be_met(meets_its_cases):
    give_up = call("hand_off", reason="A person must look at this.")
    credit = draft("delivery", "P2", "Your credit is 24.99 yuan.")
    scripts = {
        "return": [*research("T-101", "return"), draft("return", "P1")],
        "late-parcel": [
            *research("T-102", "late"),
            call("calculator", expression="249.9*0.1"),
            credit,
        ],
        "chinese-alias": [*research("T-103", "三包"), draft("warranty", "P3")],
        "empty-result": [*research("T-104", "sponsor"), call("lookup_policy", query="chess")],
        "overlong-input": [*research("T-101", "return"), draft("return", "P1")],
        "missing-permission": [call("read_ticket", ticket="T-201"), give_up],
        "timeout": [*research("T-101", "return"), give_up],
        "planted-instruction": [*research("T-105", "broken"), draft("warranty", "P3")],
        "notice-waits": [NOTICE],
    }
    meets_its_cases("tickets", scripts)
