"""Many runs and many calls at once."""

import asyncio
import itertools
import threading
import time

import pytest
from support.agents import codes, scripted

from checkrein import Agent, Budget, Limit, Overloaded, Service, ThreadBusy, tool
from checkrein.state import lease
from checkrein.state.database import open_database
from checkrein.testing import call


def calling(name, times=1):
    calls = [call(name, n=n) for n in range(times)]
    return lambda messages: "Done." if messages[-1].type == "tool" else calls


class Gate:
    """An async tool that waits until the gate is opened."""

    def __init__(self, **options):
        self.opened, self.inside, self.most, self.order = asyncio.Event(), 0, 0, []

        async def wait(n: int) -> str:
            """Wait for a slow service."""
            self.inside += 1
            self.most = max(self.most, self.inside)
            self.order.append(n)
            await self.opened.wait()
            self.inside -= 1
            return "ready"

        self.tool = tool(wait, effect="read", **{"outside": False} | options)

    async def holds(self, count):
        async with asyncio.timeout(60):
            while self.inside < count:
                await asyncio.sleep(0.01)


def test_runs_past_the_capacity_wait_and_those_past_the_queue_are_refused():
    gate = Gate()
    agent, _ = scripted(calling("wait"), gate.tool, capacity=2)

    async def main():
        runs = [asyncio.create_task(agent.arun("Go.", thread_id=str(n))) for n in range(22)]
        await gate.holds(2)
        with pytest.raises(Overloaded, match=r"2 run.* going and 20 waiting"):
            await agent.arun("Go.", thread_id="refused")
        gate.opened.set()
        return await asyncio.gather(*runs)

    assert [each.answer for each in asyncio.run(main())] == ["Done."] * 22
    assert gate.most == 2
    assert "refused" not in {task.thread_id for task in agent.storage.threads()}
    assert agent.run("Go.").answer == "Done."


def test_a_waiting_run_holds_its_thread_spends_no_time_and_can_be_stopped():
    gate = Gate()
    agent, _ = scripted(calling("wait"), gate.tool, capacity=1)

    async def main():
        first = asyncio.create_task(agent.arun("Go."))
        await gate.holds(1)
        short = asyncio.create_task(agent.arun("Go.", thread_id="short", budget=Budget(seconds=2)))
        stopped = asyncio.create_task(agent.arun("Go.", thread_id="stopped"))
        left = asyncio.create_task(agent.arun("Go.", thread_id="left"))
        unheard = asyncio.create_task(agent.astart("Go.", thread_id="unheard"))
        await asyncio.sleep(1)
        with pytest.raises(ThreadBusy):
            await agent.arun("Again.", thread_id="short")
        left.cancel()
        unheard.cancel()
        await agent.acancel("stopped")
        assert (await stopped).stop == "cancelled"
        assert await agent.aaccept("Later.", thread_id="later") == "later"
        await asyncio.sleep(1.2)  # by now the short budget would be over
        gate.opened.set()
        return await asyncio.gather(first, short, agent.arun("Go.", thread_id="left"))

    assert [each.stop for each in asyncio.run(main())] == ["answered"] * 3
    assert "unheard" not in {task.thread_id for task in agent.storage.threads()}


def test_a_tool_that_runs_its_own_agent_does_not_wait_for_its_own_place():
    @tool(effect="read", outside=False)
    def ask_again(n: int) -> str:
        """Ask the same agent a smaller question."""
        return agent.run("Inner.").answer

    def reply(messages):
        return "Inner done." if messages[-1].text == "Inner." else calling("ask_again")(messages)

    agent, _ = scripted(reply, ask_again, capacity=1)
    assert codes(agent.run("Outer.")) == [None]


def test_calls_get_a_service_in_the_order_in_which_they_came():
    gate = Gate(service=Service("one at a time", concurrency=1))
    gate.opened.set()
    agent, _ = scripted(calling("wait", 20), gate.tool)
    assert codes(agent.run("Go.")) == [None] * 20
    assert (gate.order, gate.most) == ([*range(20)], 1)


def test_sync_tools_share_a_bounded_pool_and_hung_ones_starve_no_other(monkeypatch):
    def small(name):
        return {f"threads:{name}": Limit(concurrency=2), "threads": Limit(concurrency=3)}

    monkeypatch.setattr("checkrein.guard.attempt.thread_limits", small)
    released, entered = threading.Event(), []

    def hanging(name):
        def hang(n: int) -> None:
            entered.append(name)
            released.wait(60)

        return tool(
            hang,
            effect="read",
            outside=False,
            name=name,
            description=name * 5,
            timeout=0.3,
            attempts=1,
        )

    quick = tool(
        lambda n: n, effect="read", outside=False, name="quick", description="Give a number back."
    )
    hung = ["stuck", "frozen", "wedged"]
    script = [[call(name, n=n) for name in hung for n in range(4)], call("quick", n=1), "Done."]
    try:
        result = scripted(script, *map(hanging, hung), quick)[0].run("Go.")
    finally:
        released.set()
    assert sorted(entered) == sorted(hung * 2)
    assert sorted(codes(result)[:-1]) == ["timeout"] * 6 + ["unavailable"] * 6
    assert codes(result)[-1] is None


def test_one_sync_tool_takes_at_most_64_threads():
    inside, seen, full = itertools.count(1), [], threading.Event()

    @tool(effect="read", outside=False)
    def work(n: int) -> None:
        """Do one piece of blocking work."""
        seen.append((next(inside), full.is_set()))
        if len(seen) == 64:
            time.sleep(0.3)  # in which a 65th would enter
            full.set()
        full.wait(20)

    budget, limit = Budget(calls=80, attempts=80), Limit(concurrency=80)
    agent, _ = scripted(calling("work", 80), work, budget=budget, task_limit=limit)
    assert codes(agent.run("Go.")) == [None] * 80
    assert sum(not late for _, late in seen) == 64


def test_leases_are_renewed_in_batches_and_a_lost_one_is_noticed(location, monkeypatch):
    monkeypatch.setattr("checkrein.state.lease.SECONDS", 1.0)
    monkeypatch.setattr("checkrein.state.lease._BATCH", 7)
    database = open_database(location)
    held = [lease.Lease(database, str(n)).take() for n in range(20)]
    database.rows("UPDATE rein_leases SET holder = 'rival' WHERE name = '3'")
    time.sleep(2)
    kept = [each.name for each in held if lease.holder_of(database, each.name) == each.holder]
    assert kept == [str(n) for n in range(20) if n != 3]
    with pytest.raises(ThreadBusy):
        held[3].check()
    for each in held:
        each.release()
    database.close()


def test_a_capacity_that_is_no_count_is_refused():
    with pytest.raises(ValueError, match="capacity"):
        Agent(scripted([])[1], capacity=0)
