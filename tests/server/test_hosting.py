"""What a server needs of the library: searching, watching, and going on in the background."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.serving import until

from checkrein import Agent, CheckreinError, Guard, Later, Principal, Storage, ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import ScriptedModel, call

ANN, BEN, LI = Principal("ann", "north"), Principal("ben", "north"), Principal("li", "south")


@tool(effect="write", undo=lambda action: "back")
def pay(amount: int) -> str:
    """Pay."""
    return "paid"


@tool(effect="write", approvers=["boss"], quorum=2)
def close(account: str) -> str:
    """Close an account."""
    return "closed"


def test_actions_are_listed_newest_first_by_user_tool_and_time(location):
    with Guard([pay, close], writes="allow", storage=location) as guard:
        for amount, who in enumerate([ANN, BEN, LI, ANN, ANN]):
            guard.call("pay", {"amount": amount}, principal=who, thread_id=who.id)
        guard.call("close", {"account": "A"}, principal=ANN)
        every = guard.storage.actions()

        def amounts(**how):
            found = guard.storage.actions(status=["done", "pending"], newest_first=True, **how)
            return [each.args.get("amount") for each in found]

        assert amounts(limit=3) == [None, 4, 3]
        assert amounts(limit=2, after=every[3].id) == [2, 1]
        assert amounts(principal=ANN, tool="pay", limit=2) == [4, 3]
        assert (
            amounts(principal=ANN, thread_id="ben") == amounts(principal=LI, tenant="north") == []
        )
        assert amounts(tenant="north", tool="close", limit=5) == [None]
        assert amounts(since=every[1].created, until=every[4].created, limit=9) == [3, 2, 1]
        assert amounts(since=every[4].created + 1000) == amounts(until=5) == []
        with pytest.raises(CheckreinError, match="since"):
            amounts(since="today")


def test_a_tools_progress_changes_the_revision_and_ends_with_its_result(location):
    gate = threading.Event()

    @tool(effect="read", outside=False)
    def count(ctx: ToolContext) -> str:
        """Count the stock."""
        gate.wait(30)
        gate.clear()
        for shelf in range(1000):
            ctx.progress(f"Shelf {shelf}")
        gate.wait(30)
        return "12"

    with Agent(ScriptedModel([call("count"), "12"]), [count], storage=location) as agent:
        storage = agent.storage
        agent.start("Count.", thread_id="t")
        until(lambda: storage.tasks("t")[0].usage.attempts)
        before = storage.revisions(["t", "other"])
        assert ([*before], storage.progress("t")) == (["t"], None)
        gate.set()
        until(lambda: (said := storage.progress("t")) and said.text == "Shelf 999")
        assert (storage.progress("t").tool, storage.revisions(["t"]) != before) == ("count", True)
        gate.set()
        result = [*agent.attach("t")][-1].result
        assert (result.answer, storage.progress("t")) == ("12", None)
        assert "Shelf" not in result.trace.to_jsonl()


@pytest.mark.filterwarnings("ignore:No task in this storage")
def test_recover_tries_stopped_tasks_again_only_when_asked_and_free(location):
    with Guard([pay], writes="allow", storage=location) as guard:
        guard.storage.halt("pay")
        for thread in "ab":
            assert guard.call("pay", {"amount": 1}, thread_id=thread).stop == "halted"
        assert guard.recover(also=["halted"]) == []
        guard.storage.unhalt("pay")
        assert (
            guard.recover()
            == Guard([close], writes="ask", storage=guard.storage, name="other").recover(
                also=["halted"]
            )
            == []
        )
        assert [r.thread_id for r in guard.recover(also=["halted"], thread_id="b")] == ["b"]
        assert [(r.thread_id, r.output) for r in guard.recover(also=["halted"])] == [("a", "paid")]
        with pytest.raises(CheckreinError, match="model_error"):
            guard.recover(also=["answered"])


@pytest.mark.filterwarnings("ignore:No task in this storage")
@pytest.mark.parametrize("name", [None, "pay"])
def test_a_tenants_halt_stops_no_other_tenant(name):
    with Guard([pay], writes="allow") as guard:
        guard.storage.halt(name, reason="Audit.", tenant="north")
        stops = [guard.call("pay", {"amount": 1}, principal=who).stop for who in (ANN, LI, None)]
        assert stops == ["halted", "answered", "answered"]
        assert guard.storage.halts(tenant="north") == {name or "*": "Audit."}
        guard.storage.unhalt(name)
        assert (guard.recover(also=["halted"]), guard.storage.halts(tenant="south")) == ([], {})
        guard.storage.unhalt(*guard.storage.halts())
        assert [each.output for each in guard.recover(also=["halted"])] == ["paid"]


def test_progress_after_a_late_decision_is_encrypted_and_does_not_disturb_replay(tmp_path):
    @tool(effect="write")
    def ship(ctx: ToolContext) -> str:
        """Ship."""
        ctx.progress("Marked words")
        until(lambda: storage.progress("t"))
        return "shipped"

    with Storage(tmp_path / "runs.db", key="a key of some length") as storage:
        agent = Agent(ScriptedModel([call("ship"), "Done."]), [ship], writes="ask", storage=storage)
        [action] = agent.run("Ship.", thread_id="t").pending
        assert agent.decide(action.id, approve=True).status == "done"
        assert agent.resume("t").answer == "Done."
        assert replay(agent, "t").divergence is None
        assert not any(
            b"Marked" in file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file()
        )


def test_a_result_is_stored_before_a_background_resume_returns(tmp_path):
    @tool(effect="write")
    def export() -> Later:
        """Export."""
        return Later("An export")

    gate = threading.Event()
    model = ScriptedModel(lambda sent: call("export") if len(sent) < 3 else gate.wait(30) and "Ok")
    with Agent(model, [export], writes="allow", storage=tmp_path / "runs.db") as agent:
        [wait] = agent.run("Export.", thread_id="t").waiting
        with pytest.raises(CheckreinError, match="No call waits"):
            agent.start_resume("t", results={"other": 1})
        assert agent.start_resume("t", results={wait.id: "a.csv"}) == "t"
        assert agent.storage.action(wait.id).result == "a.csv"
        gate.set()
        assert [*agent.attach("t")][-1].result.answer == "Ok"


def test_draining_waits_for_a_started_write_and_then_takes_new_ones(tmp_path):
    began, gate = threading.Event(), threading.Event()

    @tool(effect="write")
    def send(text: str) -> bool:
        """Send."""
        began.set()
        return gate.wait(30)

    guard = Guard([send], writes="allow", storage=tmp_path / "runs.db")
    with guard, ThreadPoolExecutor() as pool:
        pool.submit(guard.call, "send", {"text": "a"})
        began.wait(30)
        drained = pool.submit(lambda: guard.storage.drain() or guard.storage.actions()[0].status)
        gate.set()
        assert drained.result() == "done"
        assert guard.call("send", {"text": "b"}).output is True


def test_tools_are_described_without_the_librarys_own():
    tools = Guard([pay, close], writes="allow").describe_tools()
    assert {name: (t.has_undo, t.approvers, t.quorum) for name, t in tools.items()} == {
        "pay": (True, [], 1),
        "close": (False, ["boss"], 2),
    }
    assert tools["pay"].schema["properties"]["amount"]["type"] == "integer"
