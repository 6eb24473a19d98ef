"""Nothing that a model, a tool or a check does makes a run raise or outlive its budget."""

import asyncio
import threading

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel, field_validator
from support.agents import assert_valid, codes, lookup_tool, results, scripted
from support.endpoint import Endpoint, Raw, chunk, event

from checkrein import Agent, Budget, ContextPolicy, Limit, Principal, Service, Stop, tool
from checkrein.testing import call

BRIEF = Budget(seconds=1)


class Hang:
    """Blocks until the test is over. A run that waited for it would find `ended` set."""

    def __init__(self, seconds=20):
        self._seconds = seconds
        self.release, self.entered, self.ended = (threading.Event() for _ in range(3))

    def __call__(self, *_):
        self.entered.set()
        self.release.wait(self._seconds)
        self.ended.set()
        return True

    async def later(self, *_):
        return await asyncio.to_thread(self)

    def was_left_behind(self):
        return self.entered.is_set() and not self.ended.is_set()


@pytest.fixture
def hang():
    yield (made := Hang())
    made.release.set()


# The deadline


@pytest.mark.parametrize("check", ["rule", "authorize", "approval"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_a_check_that_hangs_counts_against_the_deadline(hang, check, is_async):
    sent, options = [], {check: hang.later if is_async else hang}
    send = tool(
        lambda: sent.append(1),
        effect="write",
        name="send",
        description="Send the customer a notice.",
        **options,
    )
    agent, _ = scripted([call("send")], send, writes="allow", budget=BRIEF)
    result = agent.run("Send it.")
    assert (result.stop, sent) == (Stop.deadline, []) and hang.was_left_behind()
    assert_valid(result.messages)


def test_a_check_that_passes_its_tools_timeout_refuses_and_the_task_goes_on(hang):
    seen = []
    agent, _ = scripted(
        [call("lookup", key="a"), "No."], lookup_tool(seen, authorize=hang, timeout=0.1)
    )
    result = agent.run("Look.")
    assert (result.answer, codes(result), seen) == ("No.", ["forbidden"], [])


@pytest.mark.parametrize("where", ["arguments", "output call", "output text"])
@pytest.mark.slow
def test_a_validator_that_hangs_counts_against_the_deadline(hang, where):
    class Order(BaseModel):
        id: str

        @field_validator("id")
        @classmethod
        def exists(cls, value):
            return hang() and value

    @tool(effect="read", outside=False)
    def find(order: Order) -> str:
        """Find one order of the shop."""
        return "found"

    reply = {
        "arguments": call("find", order={"id": "A"}),
        "output call": call("final_answer", id="A"),
        "output text": '{"id": "A"}',
    }
    agent, _ = scripted([reply[where]], find, output=Order, budget=BRIEF)
    assert agent.run("Find it.").stop == Stop.deadline and hang.was_left_behind()


def test_a_data_version_that_hangs_counts_against_the_deadline(hang):
    lookup = lookup_tool(fresh_for=60, data_version=hang)
    agent, _ = scripted([call("lookup", key="a")], lookup, budget=BRIEF)
    assert agent.run("Look.").stop == Stop.deadline and hang.was_left_behind()


def test_a_reconcile_that_hangs_leaves_the_write_in_doubt(hang):
    @tool(effect="write", reconcile=hang)
    def send() -> str:
        """Send the customer a notice."""
        raise ConnectionResetError

    agent, _ = scripted([call("send")], send, writes="allow", budget=BRIEF)
    assert agent.run("Send it.").stop == Stop.outcome_unknown and hang.was_left_behind()


def test_a_selection_policy_that_hangs_counts_against_the_deadline():
    hang = Hang(seconds=2)
    policy = ContextPolicy(select=lambda items, _: hang() and ["keep"] * len(items))
    agent, _ = scripted(["Hello."], context=policy, budget=BRIEF)
    assert agent.run("Hi.").stop == Stop.deadline and hang.was_left_behind()


def test_a_pattern_that_backtracks_without_end_cannot_hold_the_run():
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string", "pattern": r"^(\w+\s?)*$"}},
    }
    find = tool(
        lambda name: "found",
        effect="read",
        outside=False,
        name="find",
        description="Find a customer by name.",
        args_schema=schema,
    )
    agent, _ = scripted(
        [call("find", name="a" * 60 + "!"), "None."], find, budget=Budget(seconds=2)
    )
    result = agent.run("Find her.")
    assert result.stop in (Stop.answered, Stop.deadline) and result.usage.attempts == 0


# Replies and results with no end


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_reply_of_thousands_of_calls_costs_no_more_than_its_budget(effect):
    asked, ran = set(), []

    @tool(effect=effect, authorize=lambda _, args: asked.add(args["n"]) or True)
    def item(n: int) -> int:
        """Handle one item by its number."""
        ran.append(n)
        return n

    script = [[call("item", n=n) for n in range(3000)], "Hello."]
    agent, model = scripted(script, item, writes="allow", budget=Budget(calls=5))
    result = agent.run("Handle them.", thread_id="t")
    assert (result.stop, result.usage.calls) == (Stop.max_calls, 5)
    assert sorted(ran) == sorted(asked) == [*range(5)]
    assert codes(result) == [None] * 5 + ["budget_exhausted"] * 100

    assert agent.run("Hi.", thread_id="t").answer == "Hello."
    assert_valid(model.requests[-1]["messages"])


def test_a_reply_of_thousands_of_equal_calls_runs_no_more_than_the_repeats_allow():
    seen = []
    result = scripted([[call("lookup", key="a")] * 3000], lookup_tool(seen))[0].run("Look.")
    assert result.stop == Stop.repeated_call and 1 <= len(seen) <= 2
    assert_valid(result.messages)


def nested(depth):
    value = "x"
    for _ in range(depth):
        value = [value]
    return value


HOSTILE = {
    "deep arguments": call("lookup", key=nested(900)),
    "a huge argument": call("lookup", key="x" * 2_000_000),
    "a huge name": call("x" * 100_000),
    "a huge number": call("lookup", key="a", limit=10**400),
    "not a number": call("lookup", key="a", limit=float("nan")),
    "half a character": call("lookup", key="\ud83d"),
    "half a character in a name": call("\ud83d", **{"\udc00": 1}),
    "half a character in an answer": "\ud83d",
    "a NUL": call("lookup", key="a\0b"),
    "open brackets": "[{" * 50_000,
    "odd blocks": AIMessage([{"type": "text"}, {"type": 7}, {}, "x"]),
}


@pytest.mark.parametrize("reply", HOSTILE)
def test_no_reply_makes_a_run_raise_or_spoils_its_thread(reply):
    agent, _ = scripted([HOSTILE[reply], "Done.", "Done."], lookup_tool())
    assert agent.run("Go.", thread_id="t").stop in (Stop.answered, Stop.model_error)
    result = agent.run("Again.", thread_id="t")
    assert result.answer == "Done."
    assert_valid(result.messages)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_with_no_end_is_closed_when_its_call_has_ended(is_async):
    closed = threading.Event()

    def rows():
        try:
            while not closed.wait(0.005):
                yield "row"
        finally:
            closed.set()

    async def arows():
        try:
            while not closed.is_set():
                yield await asyncio.sleep(0.005, "row")
        finally:
            closed.set()

    listing = tool(
        arows if is_async else rows,
        effect="read",
        outside=False,
        name="rows",
        description="List every row there is.",
        timeout=0.3,
        attempts=1,
    )
    assert codes(scripted([call("rows"), "No."], listing)[0].run("List.")) == ["timeout"]
    assert closed.wait(20)


@pytest.mark.parametrize("ending", ["closed", "cancelled", "deadline"])
def test_the_provider_is_hung_up_on_when_the_run_ends(ending):
    began, hung_up = threading.Event(), threading.Event()

    def essay():
        try:
            while not hung_up.wait(0.02):
                yield event(chunk(content="word "))
                began.set()
        finally:
            hung_up.set()

    async def cancel():
        running = asyncio.create_task(agent.arun("Write."))
        await asyncio.to_thread(began.wait, 20)
        running.cancel()
        await asyncio.wait([running])

    with Endpoint(lambda _: Raw(essay(), headers={"content-type": "text/event-stream"})) as server:
        agent = Agent(server.model(), budget=Budget(seconds=2 if ending == "deadline" else 60))
        if ending == "closed":
            next(events := agent.stream("Write."))
            events.close()
        elif ending == "cancelled":
            asyncio.run(cancel())
        else:
            assert agent.run("Write.").stop == Stop.deadline
        assert began.is_set() and hung_up.wait(20)


# A tool that waits for another agent


def relay(tool_name):
    """A model that passes each word of its task to a tool, all at once."""

    def reply(messages):
        if messages[-1].type == "tool":
            return " ".join(str(told.get("data") or told["error"]) for told in results(messages))
        return [call(tool_name, item=item) for item in messages[-1].text.split()]

    return reply


@pytest.mark.parametrize("limit", ["principal", "service"])
@pytest.mark.parametrize("how", ["run", "arun", "graph"])
def test_limits_cannot_deadlock_tools_that_wait_for_other_agents(limit, how):
    shared = {"service": Service("erp", concurrency=1)} if limit == "service" else {}
    options = {"principal_limit": Limit(concurrency=1)} if limit == "principal" else {}
    ann = Principal("ann")

    def agent_with(function):
        declared = tool(
            function,
            effect="read",
            name="ask",
            description="Ask about one item.",
            timeout=10,
            attempts=1,
            **{"outside": False} | shared,
        )
        return scripted(relay("ask"), declared, principal=ann, **options)[0]

    def asking(inner):
        def run(item: str) -> str:
            return inner.run(item).answer

        async def arun(item: str) -> str:
            return (await inner.arun(item)).answer

        def graph(item: str) -> str:
            return inner.graph.invoke({"messages": item})["answer"]

        return {"run": run, "arun": arun, "graph": graph}[how]

    def stock(item: str) -> str:
        return item.upper()

    outer = agent_with(asking(agent_with(asking(agent_with(stock)))))
    assert outer.run("tea rice salt").answer == "TEA RICE SALT"


def test_the_limit_still_holds_among_the_tools_of_the_agent_that_is_waited_for():
    running, most, options = [], [], {"principal_limit": Limit(concurrency=2)}

    @tool(effect="read", outside=False)
    async def stock(item: str) -> str:
        """Count the units of an item."""
        running.append(item)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(item)
        return item

    inner, _ = scripted(relay("stock"), stock, **options)
    ask = tool(
        lambda item: inner.run(" ".join(item)).answer,
        effect="read",
        outside=False,
        name="ask",
        description="Ask the warehouse's agent.",
    )
    assert scripted(relay("ask"), ask, **options)[0].run("abc def").answer == "a b c d e f"
    assert max(most) <= 2
