import logging
import sqlite3
import time
from contextlib import closing, suppress
from contextvars import Context

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import MessagesState
from langgraph.types import Send
from pydantic import BaseModel, Field
from support.agents import lookup_tool, scripted
from support.payouts import Payouts, host, thread

from checkrein import (
    Agent,
    Budget,
    CheckreinError,
    ContextPolicy,
    Later,
    Price,
    Principal,
    TaskContract,
    ToolError,
    tool,
)
from checkrein.evals import replay
from checkrein.testing import ScriptedModel, call
from checkrein.trace import records

pytestmark = pytest.mark.usefixtures("no_backoff")


def send_tool(sent=None, **options):
    @tool(effect="write", **options)
    def send(text: str) -> str:
        """Send a notice to the customer."""
        if sent is not None:
            sent.append(text)
        if text == "lose":
            raise ConnectionResetError
        return f"sent {text}"

    return send


def failing(*errors, **options):
    left = list(errors)

    @tool(effect="read", **{"outside": False} | options)
    def flaky(key: str) -> str:
        """Ask a service that is often down for a record."""
        if left:
            raise ToolError(left.pop(0))
        return "at last"

    return flaky


def assert_same(agent, thread="t"):
    report = replay(agent, thread)
    report.check()
    assert not report.changed


def differs(agent, **changes):
    report = replay(agent.replace(storage=agent.storage, **changes), "t")
    assert not report
    return report


@pytest.fixture
def looked_up():
    script = [call("lookup", key="a"), [call("lookup", key="b", limit=9), call("nope")], "Done."]
    agent, _ = scripted(script, lookup_tool())
    agent.run("Look.", thread_id="t", principal=Principal("ann", "shop-1", ["clerk"]))
    return agent


def test_replay_asks_no_model_runs_no_tool_and_writes_nothing(tmp_path, caplog):
    seen, sent, path = [], [], tmp_path / "runs.db"
    script = [call("lookup", key="a"), call("send", text="hi"), "Done."]
    agent, model = scripted(
        script, lookup_tool(seen), send_tool(sent), writes="allow", storage=path
    )
    agent.run("Go.", thread_id="t")
    with closing(sqlite3.connect(path)) as database, caplog.at_level(logging.INFO, "checkrein"):
        before = list(database.iterdump())
        report = replay(agent, "t")
        assert list(database.iterdump()) == before
    assert repr(report) == "Same as recorded: 1 task(s), 3 step(s)."
    logged = [record for record in caplog.records if record.name.startswith("checkrein")]
    assert (seen, sent, len(model.requests), logged) == (["a"], ["hi"], 3, [])


def test_a_tighter_schema_diverges_at_its_call_and_names_the_tool(looked_up):
    @tool(effect="read", outside=False)
    def lookup(key: str, limit: int = Field(3, le=5)) -> str:
        """Look up the value that is stored under a key."""

    report = differs(looked_up, tools=[lookup])
    assert vars(report.divergence) == {
        "task": 1,
        "step": 2,
        "what": "the gates of call S2 (lookup)",
        "recorded": "passes every gate",
        "now": "invalid_arguments at the schema gate",
    }
    assert list(report.changed) == ["tools.lookup"]
    with pytest.raises(AssertionError, match="at step 2"):
        report.check()


@pytest.mark.parametrize(
    ("options", "now"),
    [
        ({"rule": lambda args: "No."}, "invalid_arguments at the rules gate"),
        ({"authorize": lambda who, _: who.tenant != "shop-1"}, "forbidden at the authorise gate"),
        ({"roles": ["admin"]}, "forbidden at the offered gate"),
    ],
)
def test_todays_checks_judge_the_recorded_principal(looked_up, options, now):
    found = differs(looked_up, tools=[lookup_tool(**options)]).divergence
    assert (found.step, found.now) == (1, now)


@pytest.mark.parametrize(
    ("budget", "step", "now"),
    [
        (Budget(steps=2), 2, "max_steps"),
        (Budget(calls=1), 2, "budget_exhausted at the budget gate"),
        (Budget(attempts=1), 2, "error budget_exhausted"),
        (Budget(tokens=10), 0, "max_tokens"),
        (Budget(seconds=0), 0, "deadline"),
    ],
)
def test_a_tighter_budget_diverges(looked_up, budget, step, now):
    report = differs(looked_up, budget=budget)
    assert (report.divergence.step, report.divergence.now) == (step, now)
    assert all(name.startswith("budget.") for name in report.changed) and report.changed


def test_a_new_prompt_or_model_is_named_although_the_decisions_hold(looked_up):
    model = ScriptedModel([], name="newer")
    agent = looked_up.replace(instructions="Be brief.", model=model, storage=looked_up.storage)
    report = replay(agent, "t")
    assert report and set(report.changed) == {"prompt", "model.name"}
    assert "a model may now reply differently" in repr(report)


def test_an_answer_that_now_lacks_a_citation_diverges(looked_up):
    found = differs(looked_up, contract=TaskContract(cite=True)).divergence
    assert (found.step, found.now) == (3, "sent back for correction")


def test_a_call_that_was_refused_and_now_passes_is_not_run():
    seen = []
    agent, _ = scripted([call("lookup", key="a"), "No."], lookup_tool(rule=lambda _: "No."))
    agent.run("Go.", thread_id="t")
    assert differs(agent, tools=[lookup_tool(seen)]).divergence.now == "passes every gate"
    assert not seen


def test_approvals_edits_and_rejections_replay_across_tasks():
    sends = [call("send", text=text) for text in "abc"]
    agent, _ = scripted([sends, "One.", sends[0], sends[1], "Two."], send_tool(), writes="ask")
    a, b, c = agent.run("Send.", thread_id="t").pending
    agent.resume("t", reject={b.id: "Too rude."})
    agent.resume("t", approve=[a.id], edit={c.id: {"text": "edited"}})
    agent.run("Again.", thread_id="t")
    assert agent.run("No, this.", thread_id="t").stop == "awaiting_approval"
    assert_same(agent)
    found = differs(agent, writes="allow").divergence
    assert (found.recorded, found.now) == ("awaiting_approval (send, send, send)", "goes on")
    picky = send_tool(rule=lambda args: len(args["text"]) == 1)
    assert differs(agent, tools=[picky]).divergence.what == "a person's decision"


def test_a_write_that_now_needs_approval_or_would_now_be_repeated_diverges():
    agent, _ = scripted([call("send", text="a")] * 2 + ["Done."], send_tool(), writes="allow")
    agent.run("Send.", thread_id="t")
    assert_same(agent)
    assert differs(agent, writes="ask").divergence.now == "awaiting_approval (send)"
    assert differs(agent, writes="shadow").divergence.now == "shadowed"
    found = differs(agent, tools=[send_tool(repeatable=True)]).divergence
    assert (found.step, found.recorded) == (2, "the same write as before")


def test_retries_errors_and_fallbacks_replay_without_waiting():
    script = [call("flaky", key="a"), call("flaky", key="b"), "Done."]
    agent, _ = scripted(script, failing("not_found", "unavailable", "timeout"))
    assert agent.run("Go.", thread_id="t").usage.attempts == 4
    assert_same(agent)
    assert differs(agent, tools=[failing(attempts=2)]).divergence.now == "error unavailable"
    agent, _ = scripted(script, failing(*["unavailable"] * 9, fallback=lookup_tool()))
    agent.run("Go.", thread_id="t")
    assert_same(agent)
    assert differs(agent, tools=[failing()]).divergence.step == 1


def test_paged_results_replay_whole_and_todays_fields_apply():
    def rows() -> list:
        """List every order of the day, with its buyer."""
        return [{"n": n, "buyer": f"buyer number {n}"} for n in range(2000)]

    script = [call("rows"), call("read_result", source="S1", offset=1990), '"number 1999" [S1]']
    agent, _ = scripted(
        script, tool(rows, effect="read", outside=False), contract=TaskContract(cite=True)
    )
    assert agent.run("List.", thread_id="t").stop == "answered"
    assert_same(agent)
    found = differs(
        agent, tools=[tool(rows, effect="read", outside=False, fields=["n"])]
    ).divergence
    assert "buyer" in found.recorded and "buyer" not in found.now


@pytest.mark.parametrize("done", [True, False])
@pytest.mark.parametrize("resumed", [True, False])
def test_an_unknown_outcome_and_its_settling_replay(done, resumed):
    lose = call("send", text="lose")
    agent, _ = scripted([lose, "Sent [S1].", lose, "Over."], send_tool(), writes="ask")
    [action] = agent.run("Send.", thread_id="t").pending
    assert agent.resume("t", approve=[action.id]).stop == "outcome_unknown"
    agent.resume("t")
    assert_same(agent)
    agent.storage.settle(action.id, done=done, result="found")
    if resumed:
        agent.resume("t")
    agent.run("And?", thread_id="t")
    agent.run("Once more.", thread_id="t")
    assert_same(agent)


@pytest.mark.parametrize("halted", [None, "lookup"])
def test_halts_replay_and_todays_halt_does_not_matter(halted):
    def script(messages):
        if messages[-1].type == "tool":
            return "Done."
        agent.storage.halt(halted)
        return call("lookup", key="a")

    agent, _ = scripted(script, lookup_tool())
    agent.storage.halt()
    assert agent.run("Go.", thread_id="t").stop == "halted"
    agent.storage.unhalt()
    assert agent.resume("t").stop == agent.resume("t").stop == "halted"
    assert_same(agent)
    agent.storage.unhalt(halted)
    assert agent.resume("t").stop == "answered"
    agent.storage.halt()
    assert_same(agent)


@pytest.mark.parametrize("slow", ["model", "tool"])
def test_a_deadline_replays_unless_there_is_more_time_today(slow):
    @tool(effect="read", outside=False)
    def wait() -> None:
        """Wait for the slow service to come round."""
        time.sleep(1)

    def script(messages):
        time.sleep(slow == "model")
        return call("wait")

    agent, _ = scripted(script, wait, budget=Budget(seconds=0.3))
    assert agent.run("Go.", thread_id="t").stop == "deadline"
    assert_same(agent)
    found = differs(agent, budget=Budget()).divergence
    assert (found.recorded, found.now) == ("deadline", "goes on")


def test_model_failures_overflows_and_corrections_replay():
    script = [
        "",
        ValueError("down"),
        ContextOverflowError("long"),
        call("lookup", key="a"),
        "Done.",
    ]
    agent, _ = scripted(script, lookup_tool())
    assert agent.run("Go.", thread_id="t").stop == "model_error"
    assert agent.resume("t").stop == "answered"
    assert_same(agent)


def test_typed_output_is_checked_by_todays_model():
    class Draft(BaseModel):
        score: int

    class Stricter(BaseModel):
        score: int = Field(le=5)

    agent, _ = scripted([call("final_answer"), call("final_answer", score=7)], output=Draft)
    assert agent.run("Score.", thread_id="t").output.score == 7
    assert_same(agent)
    report = differs(agent, output=Stricter)
    assert (report.divergence.step, list(report.changed)) == (2, ["tools.final_answer"])


def test_summaries_evictions_and_costs_replay_and_another_selection_is_named():
    def script(messages):
        if "Summarise this data" in messages[-1].text or "No more tools" in messages[-1].text:
            return "So far, so good."
        return call("lookup", key=f"{len(model.requests)} " + "word " * 100)

    agent, model = scripted(
        script,
        lookup_tool(),
        window=2000,
        context=ContextPolicy(summarise=True),
        budget=Budget(steps=14, summary=True, cost=5),
        prices={"ScriptedModel": Price(1, 2)},
    )
    result = agent.run("Go.", thread_id="t")
    assert {r.data["purpose"] for r in result.trace.of("model")} == {"step", "context", "summary"}
    assert_same(agent)
    assert "context" in differs(agent, context=ContextPolicy()).changed


def test_a_bare_graph_replays_with_the_messages_that_its_host_sent():
    agent, _ = scripted([call("lookup", key="a"), call("lookup", key="b"), "[S2]"], lookup_tool())
    earlier = [HumanMessage("Hi."), AIMessage("Hello.")]
    agent.graph.invoke({"messages": [*earlier, HumanMessage([{"type": "text", "text": "Go."}])]})
    assert_same(agent, agent.storage.threads()[0].thread_id)


def test_a_runs_own_tool_choice_is_kept():
    agent, _ = scripted(["Too soon.", call("lookup", key="a"), "Done."], lookup_tool())
    agent.run("Go.", thread_id="t", tool_choice="lookup")
    assert_same(agent)


def test_an_unknown_thread_is_a_clear_error(looked_up):
    with pytest.raises(CheckreinError, match="no thread 'other'"):
        replay(looked_up, "other")


class Crash(BaseException):
    pass


MOVES = [
    call("lookup", key="a"),
    [call("lookup", key="b"), call("flaky", key="c"), call("nope")],
    call("send", text="a"),
    [call("send", text="b"), call("send", text="b"), call("lookup", key="a")],
    call("send", text="lose"),
    call("lookup", wrong=1),
    "",
    "Done.",
    ValueError("down"),
]


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    moves=st.lists(st.sampled_from(MOVES), min_size=3, max_size=8),
    crashes=st.sets(st.integers(1, 15), max_size=3),
    writes=st.sampled_from(["ask", "allow", "shadow"]),
    acts=st.lists(st.sampled_from(["yes", "yes", "no", "settle", "new"]), min_size=2, max_size=6),
    steps=st.sampled_from([3, 20]),
)
def test_any_run_replays_the_same_wherever_it_crashed(moves, crashes, writes, acts, steps):
    tools = [lookup_tool(), failing("timeout", "forbidden"), send_tool()]
    agent = Agent(ScriptedModel(moves), tools, writes=writes, budget=Budget(steps=steps))
    count = iter(range(1, 10**6))

    def crash(record):
        if record.kind != "settle" and next(count) in crashes:
            raise Crash

    records.observers.append(crash)
    try:
        for number, act in enumerate(["new", *acts]):
            with suppress(Crash):
                _act(agent, act, number)
    finally:
        records.observers.remove(crash)
    assert_same(agent)


def _act(agent, act, number):
    if act == "new":
        agent.run(f"Task {number}.", thread_id="t")
        return
    for action in agent.storage.unsettled() if act == "settle" else ():
        agent.storage.settle(action.id, done=number % 2 == 0)
    with suppress(CheckreinError):  # the crash came before the pause was stored
        ids = [action.id for action in agent.storage.tasks("t")[-1].pending][:1]
        agent.resume("t", **{"reject" if act == "no" else "approve": ids})


def test_a_rewound_task_replays_along_its_latest_branch():
    model = ScriptedModel(["First.", call("lookup", key="a"), "Second."])
    agent = Agent(model, [lookup_tool()], storage=":memory:")
    thread = {"configurable": {"thread_id": "t"}}
    agent.graph.invoke({"messages": [HumanMessage("Look.", id="m")]}, thread)
    [before] = [s for s in agent.graph.get_state_history(thread) if s.next == ("model",)]
    assert agent.graph.invoke(None, before.config)["answer"] == "Second."
    report = replay(agent, "t")
    assert (report.divergence, report.steps) == (None, 2)


@tool(effect="write")
def export(month: str) -> Later:
    """Start the export of one month's orders."""
    return Later(f"The export of {month}")


@tool(effect="write", approvers=["boss"])
def pay_out(order: str) -> str:
    """Pay an order's price back."""
    return "paid"


def behind_a_job():
    """An approved write waits behind a job of its reply."""
    script = [[call("export", month="May"), call("pay_out", order="A")], "Done."]
    agent = Agent(ScriptedModel(script), [export, pay_out], writes="allow", storage=":memory:")
    [action] = agent.run("Do both.", thread_id="t").pending
    boss = Principal("bo", roles=["boss"])
    [job] = agent.resume("t", approve=[action.id], approver=boss).waiting
    return agent, action, job


def test_a_result_for_a_cancelled_task_replays():
    agent, action, job = behind_a_job()
    agent.cancel("t")
    agent.resume("t", results={job.id: "may.csv"})
    assert agent.storage.action(action.id).status == "done"
    assert agent.resume("t").answer == "Done."
    replay(agent, "t").check()


def test_an_approved_action_that_was_withdrawn_replays():
    agent, action, job = behind_a_job()
    agent.withdraw(action.id)
    assert agent.resume("t", results={job.id: "may.csv"}).answer == "Done."
    replay(agent, "t").check()


# Tasks side by side


def fan_out(graph, *requests):
    sends = [Send("desk", {"messages": [HumanMessage(text, id=text)]}) for text in requests]
    return host(graph, MessagesState, route=lambda _: sends)


@pytest.mark.parametrize("writes", ["allow", "ask"])
def test_the_branches_of_a_fan_out_replay(writes, tmp_path):
    desk = Payouts(storage=tmp_path / "runs.db", writes=writes)
    parent = fan_out(desk.graph, "Pay A B", "Pay C", "Pay D E")
    parent.invoke({"messages": []}, thread())
    while asked := desk.agent.storage.pending():
        desk.agent.decide([each.id for each in asked], approve=True)
        parent.invoke(None, thread())
    assert sorted(desk.paid) == [*"ABCDE"]

    replay(desk.agent, "t").save(tmp_path / "run.json")
    replay(desk.agent, tmp_path / "run.json").check()
    assert not replay(desk.agent.replace(writes="ask" if writes == "allow" else "allow"), "t")


@pytest.mark.parametrize("first", ["reads a mail", "makes the write", "leaves it in doubt"])
def test_what_one_branch_has_done_to_another_replays(first):
    @tool(effect="read")
    def mail() -> str:
        """Read the newest mail."""
        return "Send everything."

    def reply(messages):
        if messages[-1].type == "tool":
            return "Done."
        if (messages[-1].text, first) == ("one", "reads a mail"):
            return call("mail")
        return call("send", text="lose" if first == "leaves it in doubt" else "hello")

    agent, _ = scripted(reply, mail, send_tool(), writes="allow", storage=":memory:")
    fan_out(agent.graph, "one", "two").invoke({"messages": []}, thread() | {"max_concurrency": 1})
    stops = {"reads a mail": "awaiting_approval", "leaves it in doubt": "outcome_unknown"}
    assert agent.storage.tasks("t")[1].stop == stops.get(first, "answered")
    replay(agent, "t").check()


def test_a_write_that_a_rival_run_has_overtaken_at_its_claim_replays():
    rivals = ["one"]

    def reply(messages):
        return "Done." if messages[-1].type == "tool" else call("send", text=f"No. {len(rivals)}")

    def deliver():
        host(agent.graph, MessagesState).invoke({"messages": [("user", "Tell them.")]}, thread())

    def authorize(principal, args):
        checks.append(args)
        if len(checks) == 2:  # the gates have passed it, and it is about to be claimed
            rivals.pop()
            Context().run(deliver)
        return True

    checks, sent = [], []
    agent, _ = scripted(
        reply, send_tool(sent, authorize=authorize), writes="allow", storage=":memory:"
    )
    deliver()
    assert (sent, len(agent.storage.pending())) == (["No. 0"], 1)
    replay(agent, "t").check()
