"""What lies under a request: signs of life, limits, hanging up, threads, loops and forks."""

import asyncio
import subprocess
import sys
import threading
import time

import httpx2
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI
from support.endpoint import Endpoint, Raw, event, response
from support.providers import PROVIDERS, Claude, DeepSeek, Gemini, Ollama, Responses, Step

from checkrein import Agent, Budget, tool
from checkrein.concurrency import Started, home_loop, run_at_home
from checkrein.models.lineup import Lineup
from checkrein.models.request import ModelFailure, Request
from checkrein.timing import Deadline

pytestmark = pytest.mark.usefixtures("no_waits")
TOOL = {"name": "look", "description": "Look around.", "parameters": {}}
HELLO = Request([HumanMessage("Hello")], [TOOL])


def each_of(*kinds):
    return pytest.mark.parametrize("server", kinds, indirect=True, ids=lambda kind: kind.__name__)


@pytest.fixture
def server(request, start):
    return start(request.param)


def asking(model, timeout=20, seconds=60, on_text=None):
    lineup = Lineup([model], timeout=timeout, prices={})
    lineup.load()
    return lineup.ask(HELLO, Deadline.after(seconds), on_text)


def endless(block, pause, ended):
    try:
        while True:
            yield block
            time.sleep(pause)
    finally:
        ended.set()


@each_of(Responses, DeepSeek, Claude)
def test_a_server_that_only_pings_while_the_model_thinks_is_paid_once(server):
    def slow(request):
        for _ in range(30):
            yield b": alive\n\n"
            time.sleep(0.05)
        yield from map(event, response(server.reply(Step("Late."), request), request).body)

    server.play(lambda request: Raw(slow(request)))
    assert "Late." in run_at_home(asking(server.spec, timeout=1)).message.text
    assert len(server.requests) == 1


@each_of(*PROVIDERS)
@pytest.mark.parametrize("end", ["cancel", "deadline", "size"])
def test_a_response_without_end_is_hung_up_on(server, end, monkeypatch):
    monkeypatch.setattr("checkrein.models.progress.MAX_BYTES", 2**20)
    began, ended = threading.Event(), threading.Event()
    blocks = endless(b"x" * 2**16, 0, ended) if end == "size" else endless(b" ", 0.02, ended)
    server.play(lambda _: began.set() or Raw(blocks))
    work = Started(asking(server.spec, seconds=1 if end == "deadline" else 60), home_loop())
    assert began.wait(20)
    if end == "cancel":
        work.cancel()
    error = work.future.exception(20)
    assert ended.wait(20) and len(server.requests) == 1
    assert getattr(error, "kind", None) == {"deadline": "deadline", "size": "failed"}.get(end)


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
    agent = Agent(server.spec, [tool(lambda: 1, effect="read", name="look", description="Look.")])
    for garbage in GARBAGE:
        server.play(garbage)
        assert agent.run("Hello").stop == "model_error"


@each_of(Responses, Claude, Gemini, Ollama)
def test_an_error_inside_a_stream_is_tried_again(server):
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    inside = {Ollama: '{"error": "busy"}\n', Gemini: [{"error": {"code": 503, "message": "Busy"}}]}
    server.play(Raw(inside.get(type(server), [failure])), "Fine.")
    assert "Fine." in run_at_home(asking(server.spec)).message.text


@each_of(*PROVIDERS)
def test_waiting_requests_hold_no_thread(server):
    lineup, arrived = Lineup([server.spec], timeout=60, prices={}), threading.Barrier(13)
    run_at_home(lineup.ask(HELLO, Deadline.after(60)))
    server.play(lambda _: (arrived.wait(30), Raw("", delay=60))[1])
    works = [Started(lineup.ask(HELLO, Deadline.after(60)), home_loop()) for _ in range(12)]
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
from checkrein import Agent
agent = Agent(sys.argv[1], model_timeout=10)
agent.run("Before.")
if (child := os.fork()) == 0:
    os._exit(agent.run("In the child.").answer != "Done.")
sys.exit(os.waitpid(child, 0)[1] != 0 or agent.run("After.").answer != "Done.")
"""


@each_of(DeepSeek, Claude, Gemini, Ollama)
def test_a_forked_worker_opens_its_own_connection_and_the_parent_keeps_one(server):
    ports = []
    server.play(
        lambda request: (
            ports.append(threading.current_thread()) or server.reply(Step("Done."), request)
        )
    )
    subprocess.run([sys.executable, "-c", FORKING, server.spec], check=True, timeout=100)
    before, child, after = ports  # the server has a thread for each connection
    assert child is not before and after is before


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
            answered = run_at_home(asking(model, on_text=[].append if stream else None))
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
        lineup = Lineup([Exiting(ended=None)], timeout=5, prices={})
        run_at_home(lineup.ask(Request(HELLO.messages), Deadline.after(20)))
