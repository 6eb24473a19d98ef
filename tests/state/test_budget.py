import itertools
import random
import time

import pytest
from langchain_core.messages import AIMessage
from support.agents import assert_valid, codes, lookup_tool, scripted
from support.downstream import Downstream

from checkrein import Budget, CheckreinError, Price, Principal, Stop, ToolContext, ToolError, tool
from checkrein.testing import call

pytestmark = pytest.mark.usefixtures("no_backoff")


def endless(name="lookup", **usage):
    numbers = itertools.count()
    usage = {"usage_metadata": {**usage, "total_tokens": sum(usage.values())}} if usage else {}
    return lambda _: AIMessage("", tool_calls=[call(name, key=str(next(numbers)))], **usage)


def test_retries_and_repeated_requests_draw_on_one_budget():
    with Downstream(503) as service:
        result = scripted(endless("fetch"), service.tool(attempts=3), budget=Budget(attempts=4))[
            0
        ].run("go")
    assert (result.stop, service.requests, result.usage.attempts) == (Stop.max_attempts, 4, 4)
    assert codes(result) == ["unavailable", "budget_exhausted"]


def test_parallel_calls_cannot_overdraw_attempts():
    with Downstream(503) as service:
        script = [[call("fetch", key=str(n)) for n in range(20)]]
        result = scripted(script, service.tool(), budget=Budget(attempts=7))[0].run("go")
    assert (result.stop, service.requests) == (Stop.max_attempts, 7)


def test_refused_calls_count_too():
    seen = []
    script = [[call("nope"), *(call("lookup", key=key) for key in "abc")]]
    result = scripted(script, lookup_tool(seen), budget=Budget(calls=3))[0].run("go")
    assert (result.stop, sorted(seen), result.usage.calls) == (Stop.max_calls, ["a", "b"], 3)


def test_a_budget_that_is_just_enough_still_gives_the_answer():
    budget = Budget(steps=2, calls=1, attempts=1)
    assert (
        scripted([call("lookup", key="a"), "ok"], lookup_tool(), budget=budget)[0].run("go").answer
        == "ok"
    )


def test_the_deadline_ends_a_hung_tool_and_a_hung_model():
    hang = tool(
        lambda key: time.sleep(30),
        effect="read",
        outside=False,
        name="hang",
        description="Wait for a long time.",
    )
    for script in (endless("hang"), lambda _: time.sleep(30)):
        result = scripted(script, hang, budget=Budget(seconds=0.3))[0].run("go")
        assert result.stop == Stop.deadline
        assert_valid(result.messages)


def test_tokens_are_estimated_when_unreported_and_capped():
    result = scripted(endless(), lookup_tool(), budget=Budget(tokens=1500))[0].run("go")
    assert result.stop == Stop.max_tokens and 0 < result.usage.tokens <= 1500


def test_cost_is_capped_at_the_given_price():
    options = {"budget": Budget(cost=0.01), "prices": {"ScriptedModel": Price(10, 10)}}
    result = scripted(endless(input_tokens=100, output_tokens=10), lookup_tool(), **options)[0].run(
        "go"
    )
    assert result.stop == Stop.max_cost
    assert (
        result.usage.cost == pytest.approx(0.0011 * result.usage.steps)
        and result.usage.cost <= 0.01
    )


def test_a_cost_cap_needs_a_price(monkeypatch):
    from checkrein import Agent

    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    Agent("openai:gpt-4o-mini", budget=Budget(cost=1))
    with pytest.raises(CheckreinError, match=r"prices=\{'house-model': Price"):
        Agent("openai:house-model", budget=Budget(cost=1))


def test_a_pause_and_a_restart_refill_nothing_and_spend_no_time(tmp_path):
    send = tool(lambda key: "sent", effect="write", name="send", description="Send a notice out.")
    options = {"writes": "ask", "storage": tmp_path / "db", "budget": Budget(steps=3)}
    script = endless("send")
    result = scripted(script, send, **options)[0].run("go", thread_id="t")
    paused = time.monotonic()
    time.sleep(0.3)
    before = result.usage.seconds
    while result.pending:
        result = scripted(script, send, **options)[0].resume("t", approve=[result.pending[0].id])
    assert (result.stop, result.usage.steps, result.usage.attempts) == (Stop.max_steps, 3, 3)
    assert result.usage.seconds - before <= time.monotonic() - paused - 0.3


def test_the_last_step_can_be_spent_on_a_summary():
    script = [call("lookup", key="a"), call("lookup", key="b"), "a and b are known"]
    agent, model = scripted(script, lookup_tool(), budget=Budget(steps=3, summary=True))
    result = agent.run("go")
    assert (result.stop, result.answer, result.summary) == (
        Stop.max_steps,
        None,
        "a and b are known",
    )
    assert (model.requests[-1]["tools"], result.usage.steps) == ([], 3)


@pytest.mark.parametrize("seed", range(60))
def test_any_script_and_any_faults_end_inside_the_budget(seed):
    rng, ran, effects = random.Random(seed), [], []
    faults = [None] * 4 + [ValueError("x"), TimeoutError(), ToolError("unavailable"), SystemExit()]

    def act(name):
        def function(shop: str, ctx: ToolContext, n: int = 0):
            ran.append((name, shop))
            fault = random.Random(f"{seed}{name}{n}{ctx.attempt}").choice(faults)
            if name == "pay" and not isinstance(fault, ToolError):
                effects.append(ctx.idempotency_key)
            if fault:
                raise fault
            return [None, "长" * 20_000, {"n": n}][n]

        return function

    def reply(messages):
        assert_valid(messages)
        names, numbers = ["read", "read", "pay", "secret", "ghost"], [0, 1, 2, "x"]
        calls = [
            {
                **call(rng.choice(names), shop=rng.choice("aab"), n=rng.choice(numbers)),
                "id": rng.choice("xyz"),
            }
            for _ in range(rng.randint(1, 4))
        ]
        return rng.choice([calls] * 10 + ["", "done", '<tool_call>{"name": "pay"'])

    own = {"authorize": lambda who, args: args["shop"] == who.tenant}
    tools = [
        tool(
            act("read"),
            effect="read",
            name="read",
            description="Look at today's orders.",
            **{"outside": False} | own,
        ),
        tool(
            act("pay"), effect="write", name="pay", description="Refund a customer's money.", **own
        ),
        tool(
            act("secret"),
            effect="read",
            outside=False,
            name="secret",
            description="Show staff salaries.",
            roles="admin",
        ),
    ]
    budget = Budget(
        steps=rng.randint(1, 9),
        calls=rng.randint(0, 20),
        attempts=rng.randint(0, 12),
        tokens=rng.choice([None, 9000]),
    )
    writes = rng.choice(["off", "shadow", "ask", "allow"])
    agent, model = scripted(
        reply, *tools, budget=budget, writes=writes, window=4000, principal=Principal("ann", "a")
    )
    for _ in range(2):
        attempts, steps = len(ran), len(model.requests)
        result = agent.run("go", thread_id="t")
        while result.pending:
            result = agent.resume("t", approve=[action.id for action in result.pending])
        assert result.stop != Stop.model_error, result.detail
        assert (result.answer is not None) == (result.stop == Stop.answered)
        assert len(model.requests) - steps == result.usage.steps <= budget.steps
        assert len(ran) - attempts == result.usage.attempts <= budget.attempts
        assert result.usage.calls <= budget.calls
        assert result.usage.input_tokens <= budget.limit("tokens")
        assert_valid(result.messages)
    assert set(ran) <= {("read", "a"), *[("pay", "a")] * (writes in ("ask", "allow"))}
    assert len(effects) == len(set(effects))
