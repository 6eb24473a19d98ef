"""Finding threads again, and resuming those whose process died."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.agents import results, scripted

from checkrein import CheckreinError, Principal, ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import call

WORKER = """
import os, signal, sys, threading
from checkrein import Agent, Principal, tool
from checkrein.state import lease
from checkrein.testing import ScriptedModel

lease.SECONDS = 1
model = ScriptedModel(lambda _: threading.Event().wait())
greet = tool(lambda: "", effect="write", name="greet", description="Send a greeting card.")
for name, users in (("desk", "abc"), ("other", "d")):
    agent = Agent(model, [greet], writes="allow", storage=sys.argv[1], name=name)
    for user in users:
        agent.start("Who am I?", thread_id=user, principal=Principal(user, "north", ["vip"]))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_workers_recover_each_of_their_agents_tasks_once_under_its_own_principal(location):
    subprocess.run([sys.executable, "-c", WORKER, location], timeout=120, check=False)
    seen = []

    @tool(effect="write", roles=["vip"])
    def greet(ctx: ToolContext) -> str:
        """Send the user a greeting card."""
        seen.append((ctx.principal.id, ctx.deps))
        return "sent"

    def worker(_):
        agent, _ = scripted(
            lambda messages: "Done." if messages[-1].type == "tool" else call("greet"),
            greet,
            writes="allow",
            storage=location,
            name="desk",
        )
        return agent.recover(deps_for=lambda who: who.id.upper())

    with ThreadPoolExecutor(3) as pool:
        found = [result for some in pool.map(worker, range(3)) for result in some]
    assert sorted((each.thread_id, each.answer) for each in found) == [(t, "Done.") for t in "abc"]
    assert sorted(seen) == [("a", "A"), ("b", "B"), ("c", "C")]
    assert worker(0) == []


def test_deps_for_may_be_async_and_runs_on_the_callers_loop():
    @tool(effect="read", outside=False)
    async def same_loop(ctx: ToolContext) -> bool:
        """Tell whether the deps were made on this loop."""
        return ctx.deps is asyncio.get_running_loop()

    async def deps_for(principal):
        return asyncio.get_running_loop()

    def script(messages):
        return call("same_loop") if len(results(messages)) < 2 else "Done."

    agent, _ = scripted(script, same_loop)
    agent.accept("Look twice.")
    [result] = asyncio.run(agent.arecover(deps_for=deps_for))
    assert results(result.messages)[-1]["data"] is True


def test_a_new_message_has_a_write_in_doubt_reconciled(location):
    known = {}

    @tool(effect="write", reconcile=lambda key: known["answer"])
    def refund() -> str:
        """Pay the order's price back."""
        raise TimeoutError

    agent, _ = scripted([call("refund"), "It is paid."], refund, writes="allow", storage=location)
    assert agent.run("Refund.", thread_id="t").stop == "outcome_unknown"
    known["answer"] = "paid"
    assert results(agent.run("Well?", thread_id="t"))[0]["data"] == "paid"
    assert agent.storage.unsettled() == []
    replay(agent, "t").check()


def test_threads_are_found_by_principal_tenant_and_stop_a_page_at_a_time(location):
    agent, _ = scripted(
        lambda m: ValueError() if m[-1].text == "Fail." else "Hi.", storage=location
    )
    ann, bo = Principal("安", "北", ["vip"]), Principal("bo", "北")
    for thread, who, text in [
        *[("1", ann, "Fail."), ("2", bo, "Fail."), ("3", Principal("安", "south"), "Hi.")],
        *[("4", ann, "Hi."), ("1", ann, "Hi.")],
    ]:
        agent.run(text, thread_id=thread, principal=who)

    def found(**filters):
        return "".join(task.thread_id for task in agent.storage.threads(**filters))

    assert (found(), found(principal=ann), found(tenant="北")) == ("2341", "41", "241")
    assert (found(stop="model_error"), found(tenant="北", stop="answered")) == ("2", "41")
    page = agent.storage.threads(limit=2, newest_first=True)
    assert [task.principal for task in page] == [ann, ann]
    assert found(limit=2, newest_first=True, after=page[-1].id) == "32"
    assert found(after=page[-1].id) == "1"
    for bad in ({"stop": "done"}, {"limit": "1; DROP"}, {"after": "nothing"}, {"principal": "bo"}):
        with pytest.raises(CheckreinError):
            agent.storage.threads(**bad)


def test_a_thread_is_listed_once_with_its_latest_task(location):
    agent, _ = scripted(lambda _: "Hi.", storage=location)
    *_, last = [agent.run("Hi.", thread_id="t") for _ in range(3)]
    assert [task.id for task in agent.storage.threads()] == [last.task_id]
    assert agent.storage.threads(principal=Principal(""), tenant="north") == []
