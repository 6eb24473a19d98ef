"""What one run can be given: deps, instructions, a budget, a history and LangChain's config."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from support.agents import codes, lookup_tool, results, scripted

from checkrein import Budget, CheckreinError, Principal, ToolContext, tool
from checkrein.evals import Case, evaluate, replay
from checkrein.testing import call

ANN = Principal("ann", "north")


@dataclass
class Shop:
    name: str
    limit: int = 100


def shop_name(ctx: ToolContext[Shop]) -> str:
    """Give the name of the shop that serves this user."""
    return ctx.deps.name


def pay(amount: int, ctx: ToolContext[Shop]) -> str:
    """Pay an amount back to the customer."""
    return f"{len(ctx.deps.name)} paid {amount}"


def system(model):
    return model.requests[-1]["messages"][0].text


def test_tools_and_their_hooks_get_the_deps_which_are_never_stored(tmp_path):
    paying = tool(
        pay,
        effect="write",
        rule=lambda args, ctx: None if args["amount"] <= ctx.deps.limit else "Too much.",
        authorize=lambda who, args, ctx: ctx.deps.limit > 0 and who is ctx.principal,
        approval=lambda who, args, ctx, never=None: args["amount"] > ctx.deps.limit / 2,
    )
    script = [call("pay", amount=101), call("pay", amount=60), "Paid."]
    agent, _ = scripted(script, paying, writes="allow", storage=tmp_path / "runs.db")
    paused = agent.run("Pay.", deps=Shop("first-secret"))
    done = agent.resume(paused.thread_id, approve=[paused.pending[0].id], deps=Shop("2-secret"))
    agent.close()
    assert codes(done) == ["invalid_arguments", None]
    assert results(done)[1]["data"] == "8 paid 60"
    assert not any(b"secret" in file.read_bytes() for file in Path(tmp_path).iterdir())


def test_a_hook_with_a_default_argument_keeps_it():
    reading = lookup_tool(authorize=lambda who, args, allowed="a": args["key"] == allowed)
    agent, _ = scripted([[call("lookup", key="a"), call("lookup", key="b")], "Done."], reading)
    assert codes(agent.run("Look.")) == [None, "forbidden"]


def test_a_cached_read_is_served_only_under_the_same_deps():
    script = [call("shop_name"), "Done."] * 3
    agent, _ = scripted(script, tool(shop_name, effect="read", outside=False, fresh_for=60))
    north = Shop("north")
    found = [results(agent.run("Name?", deps=deps))[0] for deps in (north, Shop("south"), north)]
    assert [each["data"] for each in found] == ["north", "south", "north"]
    assert ["cached_seconds" in each for each in found] == [False, False, True]


def test_the_bare_graph_takes_deps_from_its_context():
    agent, _ = scripted([call("shop_name"), "Done."], tool(shop_name, effect="read", outside=False))
    state = agent.graph.invoke({"messages": "Name?"}, context={"deps": Shop("north")})
    assert results(state["messages"])[0]["data"] == "north"


def test_instructions_and_budget_stay_with_their_task_across_a_restart(location):
    async def standing(who, deps):
        return f"You serve {who.id} at {deps.name}."

    def build(script):
        tools = [tool(pay, effect="write"), lookup_tool()]
        return scripted(script, *tools, writes="ask", storage=location, instructions=standing)

    agent, _ = build([call("pay", amount=1)])
    given = {"instructions": "请用中文。", "budget": Budget(steps=2), "deps": Shop("north")}
    paused = agent.run("Pay.", thread_id="t", principal=ANN, **given)
    agent, model = build([call("lookup", key="a"), "Hello."])
    done = agent.resume("t", approve=[paused.pending[0].id], principal=ANN, deps=Shop("south"))
    assert done.stop == "max_steps"
    assert system(model).startswith("You serve ann at north.\n\n请用中文。")
    assert agent.run("Hi.", thread_id="t", principal=ANN, deps=Shop("south")).answer == "Hello."
    assert "south" in system(model) and "中文" not in system(model)
    replay(agent, "t").check()


def test_a_history_opens_a_new_thread_and_no_other():
    agent, model = scripted(["Ann.", "Yes."])
    earlier = [("user", "I am Ann."), {"role": "assistant", "content": "Hello."}]
    options = {"thread_id": "t", "history": earlier, "request_id": "1"}
    assert agent.run("Who am I?", **options).answer == "Ann."
    sent = [message.text for message in model.requests[0]["messages"][1:]]
    assert sent == ["I am Ann.", "Hello.", "Who am I?"]
    assert agent.run("Who am I?", **options).answer == "Ann."
    with pytest.raises(CheckreinError, match="history is for a new thread"):
        agent.run("Sure?", thread_id="t", history=earlier)
    assert len(agent.history("t")) == 4
    replay(agent, "t").check()


def test_config_reaches_langchains_callbacks():
    seen = []

    class Handler(BaseCallbackHandler):
        def on_chat_model_start(self, *args, tags, metadata, **more):
            seen.append(("desk" in tags, metadata["shop"]))

    agent, _ = scripted(["Hello."])
    config = {"callbacks": [Handler()], "tags": ["desk"], "metadata": {"shop": "north"}}
    result = asyncio.run(agent.arun("Hi.", config=config | {"configurable": {"thread_id": "t"}}))
    assert (seen, result.thread_id) == ([(True, "north")], "t")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 5}, "budget is a Budget"),
        ({"instructions": 5}, "instructions is a string"),
        ({"instructions": lambda who, deps: None}, "must return a string"),
        ({"history": "Hello."}, "history is a list"),
        ({"history": [("nobody", "Hello.")]}, "history is a list"),
        ({"config": {"configurable": {"checkpoint_id": "1"}}}, "checkpoint_id"),
        ({"config": {"configurable": {"thread_id": "a"}}, "thread_id": "b"}, "names the thread"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_stored(options, cause):
    agent, _ = scripted([])
    with pytest.raises(CheckreinError, match=cause):
        agent.run("Hi.", **options)
    assert agent.storage.threads() == []


def test_replay_and_evaluation_give_their_deps_to_hooks_and_tools(tmp_path):
    @tool(effect="read", outside=False, rule=lambda args, ctx: args["order"] in ctx.deps)
    def status(order: str, ctx: ToolContext) -> str:
        """Say where one of the customer's orders is."""
        return ctx.deps[order]

    def script(messages):
        return messages[-1].text if messages[-1].type == "tool" else call("status", order="A")

    async def orders(who):
        return {"A": f"with {who.id}"}

    agent, _ = scripted(script, status)
    agent.run("Where is it?", thread_id="t", deps={"A": "shipped"})
    replay(agent, "t", deps={"A": ""}).save(tmp_path / "case.json")
    assert replay(agent, tmp_path / "case.json", deps={"A": ""}) and not replay(agent, "t", deps={})
    cases = [Case(id="a", task="Where?", principal="ann", expect={"contains": "with ann"})]
    assert evaluate(agent, cases, trials=1, deps_for=orders).passed
    assert evaluate(agent, cases, trials=1, deps={"A": "with ann"}).passed
    assert not evaluate(agent, cases, trials=1, deps={"A": "lost"}).passed
