"""What lies under a request: signs of life, limits, hanging up, threads, loops and forks."""

import asyncio
import gzip
import json
import random
import subprocess
import sys
import threading
import time
from collections import defaultdict
from functools import partial

import httpx2
import pytest
from langchain.chat_models import init_chat_model
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI
from support.endpoint import Endpoint, Raw, event, response
from support.providers import PROVIDERS, Claude, DeepSeek, Gemini, Ollama, Responses, Step

from checkrein import Agent, Budget, tool
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.request import ModelFailure, Request
from checkrein.runtime.concurrency import Started, agent_loop, run_sync
from checkrein.runtime.timing import Deadline

pytestmark = pytest.mark.usefixtures("no_waits")
TOOL = {"name": "look", "description": "Look around.", "parameters": {}}
HELLO = Request([HumanMessage("Hello")], [TOOL])


def each_of(*kinds):
    return pytest.mark.parametrize("server", kinds, indirect=True, ids=lambda kind: kind.__name__)


@pytest.fixture
def server(request, start):
    return start(request.param)


def asking(model, timeout=20, seconds=60, on_text=None):
    lineup = FallbackChain([model], timeout=timeout, prices={})
    lineup.load()
    return lineup.ask(HELLO, Deadline.after(seconds), on_text)


def endless(block, pause, ended, began=None):
    """It sets `ended` only if it has begun, so a test waits for that before it hangs up."""
    try:
        if began:
            began.set()
        while True:
            yield block
            time.sleep(pause)
    finally:
        ended.set()


@each_of(Responses, DeepSeek, Claude)
@pytest.mark.slow
def test_a_server_that_only_pings_while_the_model_thinks_is_paid_once(server):
    def slow(request):
        for _ in range(30):
            yield b": alive\n\n"
            time.sleep(0.05)
        yield from map(event, response(server.reply(Step("Late."), request), request).body)

    server.play(lambda request: Raw(slow(request)))
    assert "Late." in run_sync(asking(server.spec, timeout=1)).message.text
    assert len(server.requests) == 1


@each_of(*PROVIDERS)
@pytest.mark.parametrize("end", ["cancel", "deadline", "size"])
@pytest.mark.slow
def test_a_response_without_end_is_hung_up_on(server, end, monkeypatch):
    monkeypatch.setattr("checkrein.models.progress.MAX_BYTES", 2**20)
    began, ended = threading.Event(), threading.Event()
    block, pause = (b"x" * 2**16, 0) if end == "size" else (b" ", 0.02)
    server.play(Raw(endless(block, pause, ended, began)))
    work = Started(asking(server.spec, seconds=1 if end == "deadline" else 60), agent_loop())
    assert began.wait(20)
    if end == "cancel":
        work.cancel()
    error = work.future.exception(20)
    assert ended.wait(20) and len(server.requests) == 1
    assert getattr(error, "kind", None) == {"deadline": "deadline", "size": "failed"}.get(end)


@each_of(Responses, DeepSeek, Claude, Gemini, Ollama)
@pytest.mark.parametrize("status", [200, 500])
def test_a_compressed_response_counts_at_its_full_size(server, status, monkeypatch):
    monkeypatch.setattr("checkrein.models.progress.MAX_BYTES", 2**20)
    server.play(Raw(gzip.compress(b"x" * 2**21), status, {"Content-Encoding": "gzip"}))
    with pytest.raises(ModelFailure, match="larger than 1 MB"):
        run_sync(asking(server.spec))


@each_of(Responses, DeepSeek, Claude, Gemini, Ollama)
def test_a_compressed_reply_is_read(server):
    def compressed(request):
        body = response(server.reply(Step("Small."), request), request).body
        data = body.encode() if isinstance(body, str) else b"".join(map(event, body))
        return Raw(gzip.compress(data), headers={"Content-Encoding": "gzip"})

    server.play(compressed)
    assert "Small." in run_sync(asking(server.spec)).message.text


@each_of(Responses, Claude)
@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("field", ["http_client", "http_async_client"])
def test_a_users_own_client_is_hung_up_too_and_left_as_it_was(server, status, field):
    own = httpx2.Client() if field == "http_client" else httpx2.AsyncClient()
    model = init_chat_model(server.spec, **{field: own})
    began, ended = threading.Event(), threading.Event()
    server.play(Raw(endless(b" ", 0.02, ended, began), status))
    work = Started(asking(model), agent_loop())
    assert began.wait(20)
    work.cancel()
    assert ended.wait(20) and not own.event_hooks["response"] and not own.is_closed


@each_of(*PROVIDERS)
def test_closing_an_agents_stream_hangs_up(server):
    def unfinished(request):
        body = server.unfinished(Step("It is a long story. " * 9), request).body
        yield body.encode() if isinstance(body, str) else b"".join(map(event, body))
        yield from endless(b" ", 0.0002, ended)

    agent = Agent(server.spec)
    for moment in range(16):  # also just as a block arrives
        ended = threading.Event()
        server.play(lambda request: Raw(unfinished(request)))
        events = agent.stream("Hello")
        assert next(events).type == "text"
        time.sleep(moment / 1000)
        events.close()
        assert ended.wait(20)


GARBAGE = [
    Raw("<html>Welcome</html>"),
    Raw(""),
    Raw({}),
    Raw([{"type": "message_delta"}, {"type": "response.completed"}, {"candidates": 7}]),
    Raw(["[" * 100_000]),
    Raw(b"\xff\xfe", 500),
    Raw("[]", 400),
]


@each_of(*PROVIDERS)
def test_whatever_a_server_sends_is_a_named_failure(server):
    agent = Agent(
        server.spec,
        [tool(lambda: 1, effect="read", outside=False, name="look", description="Look.")],
    )
    for garbage in GARBAGE:
        server.play(garbage)
        assert agent.run("Hello").stop == "model_error"


DEEP = json.loads("[" * 300 + "]" * 300)
ODD = [None, -1, 10**40, float("nan"), True, "", "a\0b", [None], {"type": [7]}, {"\ud800": DEEP}]


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@each_of(Responses, DeepSeek, Claude, Gemini, Ollama)
@pytest.mark.filterwarnings("ignore::UserWarning")  # the SDKs warn of what they are sent
def test_a_reply_with_a_wrong_value_anywhere_leaves_a_thread_that_goes_on(server):
    chance = random.Random(0)

    def spoilt(request):
        body = response(server.reply(Step("Well.", [("look", {})]), request), request).body
        lines = isinstance(body, str)
        events = json.loads(f"[{','.join(body.splitlines())}]" if lines else json.dumps(body))
        holder, key = chance.choice(list(places(events)))
        holder[key] = chance.choice(ODD)
        return Raw("\n".join(map(json.dumps, events)) if lines else events)

    agent = Agent(
        server.spec,
        [tool(lambda: 1, effect="read", outside=False, name="look", description="Look.")],
    )
    for _ in range(20):
        server.play(spoilt, "Fine.")
        thread = agent.run("Hello").thread_id
        assert agent.run("And now?", thread_id=thread).answer == "Fine."


@each_of(Responses, Claude, Gemini, Ollama)
def test_an_error_inside_a_stream_is_tried_again(server):
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    inside = {Ollama: '{"error": "busy"}\n', Gemini: [{"error": {"code": 503, "message": "Busy"}}]}
    server.play(Raw(inside.get(type(server), [failure])), "Fine.")
    assert "Fine." in run_sync(asking(server.spec)).message.text


@each_of(*PROVIDERS)
def test_waiting_requests_hold_no_thread(server):
    lineup, arrived = FallbackChain([server.spec], timeout=60, prices={}), threading.Barrier(13)
    run_sync(lineup.ask(HELLO, Deadline.after(60)))
    server.play(lambda _: (arrived.wait(30), Raw("", delay=60))[1])
    works = [Started(lineup.ask(HELLO, Deadline.after(60)), agent_loop()) for _ in range(12)]
    arrived.wait(30)
    reading = [frame for frame in sys._current_frames().values() if "httpcore" in stack(frame)]
    for work in works:
        work.cancel()
    assert len(reading) <= 1  # the loop itself may still be sending


def stack(frame):
    return frame.f_code.co_filename + stack(frame.f_back) if frame else ""


@pytest.mark.parametrize(
    ("server", "kind"), [(DeepSeek, ChatOpenAI), (Claude, ChatAnthropic)], indirect=["server"]
)
def test_a_model_that_its_owner_uses_on_another_loop_is_left_to_them(server, kind):
    url = server.url if kind is ChatOpenAI else server.root
    model = kind(model=server.spec.partition(":")[2], base_url=url, api_key="k")

    async def both():
        for _ in range(2):
            assert (await model.ainvoke("Hello")).text == "Done."
            assert (await Agent(model, model_timeout=5).arun("Hello")).answer == "Done."

    asyncio.run(both())
    assert len(server.requests) == 4


FORKING = """
import os, sys
import httpx2
from langchain.chat_models import init_chat_model
from checkrein import Agent
models = [*sys.argv[1:], "text:" + sys.argv[1]]
for spec in sys.argv[1:3]:
    models.append(init_chat_model(spec, http_client=httpx2.Client()))
    models.append(init_chat_model(spec, http_async_client=httpx2.AsyncClient()))
agents = [Agent(model, model_timeout=10) for model in models]
def answered(task):
    return all(agent.run(task).answer == "Done." for agent in agents)
assert answered("In the parent.")
if (child := os.fork()) == 0:
    os._exit(not answered("In the child."))
assert os.waitpid(child, 0)[1] == 0 and answered("In the parent.")
"""


@pytest.mark.slow
def test_a_forked_worker_never_uses_a_connection_of_its_parent(start):
    senders = defaultdict(list)  # the server has a thread for each connection

    def noted(server, request):
        senders[threading.current_thread()].append("In the child." in str(request))
        return server.reply(Step("Done."), request)

    servers = [start(kind) for kind in (DeepSeek, Claude, Gemini, Ollama)]
    for server in servers:
        server.play(partial(noted, server))
    specs = [server.spec for server in servers]
    subprocess.run([sys.executable, "-c", FORKING, *specs], check=True, timeout=200)
    assert sum(map(len, senders.values())) == 3 * 9
    assert all(len(set(each)) == 1 for each in senders.values())


@pytest.mark.parametrize("stream", [False, True])
def test_a_users_own_http_client_and_sync_code_are_still_used(stream):
    class Marked(ChatOpenAI):
        def _stream(self, *args, **kwargs):
            return super()._stream(*args, **kwargs, user="mine")

        def _generate(self, *args, **kwargs):
            return super()._generate(*args, **kwargs, user="mine")

    with Endpoint("Hi.") as server:
        own = server.model(http_client=httpx2.Client(headers={"X-Through": "proxy"}))
        for model in (own, Marked(model="m", base_url=server.url, api_key="k")):
            answered = run_sync(asking(model, on_text=[].append if stream else None))
            assert answered.message.text == "Hi."
    assert (server.headers[0]["X-Through"], server.requests[1]["user"]) == ("proxy", "mine")


class Endless(BaseChatModel):
    """Streams without ever waiting."""

    streaming: bool = True
    ended: object
    _llm_type = "endless"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    def _stream(self, *args, **kwargs):
        return endless(ChatGenerationChunk(message=AIMessageChunk("")), 0, self.ended)


class EndlessAsync(Endless):
    async def _astream(self, *args, **kwargs):
        for chunk in self._stream():
            yield chunk


@pytest.mark.parametrize("kind", [Endless, EndlessAsync])
def test_a_users_model_that_never_stops_is_stopped(kind):
    model = kind(ended=threading.Event())
    assert Agent(model, budget=Budget(seconds=0.3)).run("Hello").stop == "deadline"
    assert model.ended.wait(20)


def test_a_model_that_exits_is_a_failure():
    class Exiting(Endless):
        def _stream(self, *args, **kwargs):
            raise SystemExit(3)

    with pytest.raises(ModelFailure, match="SystemExit"):
        lineup = FallbackChain([Exiting(ended=None)], timeout=5, prices={})
        run_sync(lineup.ask(Request(HELLO.messages), Deadline.after(20)))
