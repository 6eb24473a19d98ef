import asyncio
import subprocess
import sys
import threading
import time
import urllib.request

import pytest
from support.agents import codes, lookup_tool, results, scripted
from support.downstream import Downstream

from checkrein import (
    Budget,
    Guard,
    Limit,
    Principal,
    Service,
    Stop,
    TaskContract,
    ToolContext,
    ToolError,
    tool,
)
from checkrein.runtime.timing import backoff
from checkrein.testing import call

pytestmark = pytest.mark.usefixtures("no_backoff")


def fetches(count, name="fetch"):
    return [call(name, key=str(n)) for n in range(count)]


def each_time(reply):
    """A script that makes these calls in every task, and then answers."""
    return lambda messages: "ok" if messages[-1].type == "tool" else reply


@pytest.mark.parametrize(
    ("status", "code", "requests"),
    [
        (400, "invalid_arguments", 1),
        (403, "forbidden", 1),
        (404, "not_found", 1),
        (409, "rejected", 1),
        (429, "rate_limited", 3),
        (503, "unavailable", 3),
        (504, "timeout", 3),
    ],
)
def test_statuses_map_to_codes_and_only_retryable_ones_are_retried(status, code, requests):
    with Downstream(status) as service:
        result = scripted([fetches(1), "ok"], service.tool())[0].run("go")
    assert (codes(result), service.requests) == ([code], requests)
    assert results(result)[0]["error"]["retryable"] == (requests > 1)


def test_urllib_errors_and_refused_connections_map_too():
    with Downstream(404) as service:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        old = tool(
            lambda: opener.open(service.url).read(),
            effect="read",
            outside=False,
            name="old",
            description="Fetch with the standard library.",
        )
        agent, _ = scripted(each_time(call("old")), old)
        assert codes(agent.run("go")) == ["not_found"]
    assert codes(agent.run("go")) == ["unavailable"]
    assert codes(scripted([fetches(1), "ok"], service.tool())[0].run("go")) == ["unavailable"]


def test_retry_after_is_the_least_wait():
    with Downstream(429, 200, headers={"Retry-After": "0.3"}) as service:
        assert codes(scripted([fetches(1), "ok"], service.tool())[0].run("go")) == [None]
    assert service.times[1] - service.times[0] >= 0.3


def test_a_retry_is_not_started_when_too_little_time_is_left():
    with Downstream(429, headers={"Retry-After": "3600"}) as service:
        result = scripted([fetches(1), "ok"], service.tool())[0].run("go")
    assert (service.requests, results(result)[0]["error"]["retry_after"]) == (1, 3600)


def test_backoff_grows_and_is_jittered():
    waits = [{backoff(failures) for _ in range(20)} for failures in (1, 2, 3)]
    assert max(waits[0]) <= min(waits[1]) <= max(waits[1]) <= min(waits[2])
    assert all(len(each) > 1 for each in waits)


def test_a_timeout_signals_a_sync_tool_and_cancels_an_async_one():
    told = threading.Semaphore(0)

    @tool(effect="read", outside=False, timeout=0.1, attempts=1)
    def blocked(ctx: ToolContext) -> None:
        """Block a thread until cancelled."""
        if ctx.seconds_left <= 0.1 and ctx.cancelled.wait(10):
            told.release()
            time.sleep(1)

    @tool(effect="read", outside=False, timeout=0.1, attempts=1)
    async def asleep() -> None:
        """Sleep on the event loop."""
        try:
            await asyncio.sleep(60)
        finally:
            told.release()

    result = scripted([[call("blocked"), call("asleep")], "ok"], blocked, asleep)[0].run("go")
    assert codes(result) == ["timeout", "timeout"]
    assert told.acquire(timeout=10) and told.acquire(timeout=10)


def test_a_hung_tool_does_not_hold_the_process():
    program = """
import threading
from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call
hang = tool(lambda: threading.Event().wait(), effect="read", name="hang", timeout=0.1, attempts=1)
print(Agent(ScriptedModel([call("hang"), "ok"]), [hang]).run("go").stop)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ran.returncode, ran.stdout) == (0, b"answered\n")


def test_a_tool_that_exits_is_an_internal_error():
    leave = tool(
        lambda: sys.exit(3),
        effect="read",
        outside=False,
        name="leave",
        description="Try to end the process.",
    )
    assert codes(scripted([call("leave"), "ok"], leave)[0].run("go")) == ["internal"]


@pytest.mark.parametrize("where", ["task_limit", "principal_limit", "service"])
def test_concurrency_is_limited(where):
    shared = {"service": Service("orders", concurrency=2)} if where == "service" else {}
    own = {} if shared else {where: Limit(concurrency=2)}
    with Downstream(delay=0.05) as service:
        tools = [service.tool(name, **shared) for name in ("orders", "weather")]
        script = [fetches(4, "orders") + fetches(4, "weather"), "ok"]
        assert codes(scripted(script, *tools, **own)[0].run("go")) == [None] * 8
    assert service.most_at_once <= 2


def test_a_timed_out_thread_keeps_its_slot():
    started, release = [], threading.Event()

    @tool(effect="read", outside=False, timeout=0.1, service=Service("narrow", concurrency=1))
    def stuck() -> None:
        """Ignore the cancel signal."""
        started.append(1)
        release.wait(10)

    result = scripted([call("stuck"), "ok"], stuck)[0].run("go")
    release.set()
    assert (started, codes(result)) == ([1], ["unavailable"])


def test_a_rate_holds_across_agents_on_one_storage(tmp_path):
    shared = Service("orders", rate=3, per=3600)
    with Downstream() as service:
        outcomes = [
            codes(
                scripted([fetches(2), "ok"], service.tool(service=shared), storage=tmp_path / "db")[
                    0
                ].run("go")
            )
            for _ in range(2)
        ]
    assert service.requests == 3
    assert set(outcomes[1]) == {None, "rate_limited"}


def test_a_rate_makes_calls_wait_their_turn():
    with Downstream() as service:
        agent, _ = scripted([fetches(5), "ok"], service.tool(), task_limit=Limit(rate=2, per=0.2))
        started = time.monotonic()
        assert codes(agent.run("go")) == [None] * 5
    assert max(service.times) - started >= 0.4


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_is_held_up_until_its_place_has_lapsed_waits_for_another(is_async, monkeypatch):
    monkeypatch.setattr("checkrein.guard.limits._UNSTAMPED", 0.4)
    started, checks = {}, []

    def send(to: str) -> None:
        """Send a notice."""
        started[to] = time.monotonic()

    async def send_async(to: str) -> None:
        """Send a notice."""
        send(to)

    def authorize(principal, args):
        checks.append(args["to"])
        if checks == ["slow", "slow"]:  # it has its place by now, and the other call waits for that
            guard.call("send", {"to": "quick"})
        return True

    options = {"authorize": authorize, "service": Service("mail", rate=1, per=0.3), "name": "send"}
    guard = Guard(
        [tool(send_async if is_async else send, effect="write", **options)], writes="allow"
    )
    guard.call("send", {"to": "slow"})
    assert started["slow"] - started["quick"] >= 0.3


def test_each_principal_has_a_rate_of_its_own():
    agent, _ = scripted(
        each_time(call("lookup", key="a")), lookup_tool(), principal_limit=Limit(rate=1, per=3600)
    )
    outcomes = [codes(agent.run("go", principal=Principal(name))) for name in ("a", "b", "a")]
    assert outcomes == [[None], [None], ["rate_limited"]]


def test_a_breaker_opens_probes_once_and_closes():
    with Downstream(503, delay=0.05) as service:
        fetch = service.tool(service=Service("orders", failures=2, recovery=1), attempts=1)
        one, _ = scripted(each_time(fetches(1)), fetch)
        many, _ = scripted(each_time(fetches(4)), fetch, storage=one.storage)
        outcomes = [codes(one.run("go"))[0] for _ in range(3)]
        assert (outcomes, service.requests) == (["unavailable", "unavailable", "circuit_open"], 2)
        time.sleep(1)
        assert sorted(codes(many.run("go"))) == ["circuit_open"] * 3 + ["unavailable"]
        service.statuses = [200]
        time.sleep(1)
        assert (codes(one.run("go")), codes(many.run("go"))) == ([None], [None] * 4)


def test_a_fallback_answers_in_the_open_and_passes_the_same_gates():
    with Downstream(503) as main, Downstream() as spare:
        backup = spare.tool("backup", authorize=lambda who, args: who.id == "ann")
        agent, _ = scripted(each_time(fetches(1)), main.tool(fallback=backup))
        served = agent.run("go", principal=Principal("ann"))
        refused = agent.run("go", principal=Principal("bob"))
    assert "backup" in results(served)[0]["fallback"] and not served.unverified
    assert (codes(refused), spare.requests) == (["unavailable"], 1)


def test_a_stale_result_is_marked_with_its_age():
    with Downstream(200, 503) as service:
        agent, _ = scripted(each_time(fetches(1)), service.tool(stale_for=600))
        agent.run("go")
        [stale] = results(agent.run("go"))
    assert stale["data"] == "fine" and "stale_seconds" in stale


@pytest.mark.parametrize(("own", "advice"), [(False, "Do not make it up"), (True, "what you know")])
def test_an_answer_after_a_failed_read_is_marked_unverified(own, advice):
    with Downstream(503) as service:
        terms = TaskContract(own_knowledge=own)
        result = scripted([fetches(1), "Sunny."], service.tool(), contract=terms)[0].run("go")
    assert result.unverified and advice in results(result)[0]["next"]


def test_reads_are_reused_only_for_the_same_principal_and_data():
    seen, version = [], [1]
    cached = lookup_tool(seen, fresh_for=600, data_version=lambda: version[0])
    save = tool(lambda: "saved", effect="write", name="save", description="Change the stored data.")
    agent, _ = scripted(each_time(call("lookup", key="a")), cached)
    writer, _ = scripted([call("save"), "ok"], save, writes="allow", storage=agent.storage)
    agent.run("go")
    reused = agent.run("go")
    assert (len(seen), reused.usage.calls, reused.usage.attempts) == (1, 1, 0)
    assert "cached_seconds" in results(reused)[0]
    agent.run("go", principal=Principal("bob"))
    version[0] = 2
    agent.run("go")
    writer.run("change it")
    agent.run("go")
    assert len(seen) == 4


@pytest.mark.parametrize("fresh_for", [0, 0.01])
def test_a_result_is_not_reused_once_it_is_no_longer_fresh(fresh_for):
    seen = []
    agent, _ = scripted(each_time(call("lookup", key="a")), lookup_tool(seen, fresh_for=fresh_for))
    agent.run("go")
    time.sleep(0.02)
    agent.run("go")
    assert len(seen) == 2


def test_identical_reads_in_flight_share_one_execution():
    with Downstream(delay=0.5) as service:
        result = scripted([fetches(1) * 2, "ok"], service.tool())[0].run("go")
    assert (codes(result), service.requests) == ([None, None], 1)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("checkrein.guard.reads.CACHE_ENTRIES", 2)
    seen = []
    script = [*(call("lookup", key=key) for key in "abcca"), "ok"]
    scripted(script, lookup_tool(seen, fresh_for=600))[0].run("go")
    assert seen == list("abca")


def test_a_halted_tool_is_carried_out_after_the_halt_is_lifted():
    seen = []
    agent, _ = scripted([call("lookup", key="a"), "ok"], lookup_tool(seen), budget=Budget(calls=1))
    agent.storage.halt("lookup", reason="Incident.")
    result = agent.run("go")
    assert (result.stop, seen) == (Stop.halted, []) and "Incident." in result.detail
    agent.storage.unhalt("lookup")
    resumed = agent.resume(result.thread_id)
    assert (resumed.answer, seen, codes(resumed)) == ("ok", ["a"], [None])


def test_a_tool_error_needs_a_known_code():
    with pytest.raises(ValueError, match="unavailable"):
        ToolError("broken", "x")
