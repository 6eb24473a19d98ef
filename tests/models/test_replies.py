"""Replies shaped after public bug reports, through the agent and over HTTP."""

# ruff: noqa: E501  (a stream reads best on one line)
import json
import threading

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI
from support.endpoint import Raw, Reply, calls, chunk, says
from support.replies import CITIES, FIELD_REPLIES, OSLO, H

from checkrein import Agent, tool

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
CUT = calls(("search_knowledge", '{"query": "fees", "k": 1'))


@both_ways
@pytest.mark.parametrize("case", FIELD_REPLIES, ids=lambda case: case["id"])
def test_each_field_reply_has_its_right_outcome(desk, case, stream):
    result = desk.run(Reply(case["message"], case["finish_reason"]), "Done.", stream=stream)
    wanted = [(call["name"], call["args"]) for call in case["expect"].get("calls", ())]
    assert sorted(desk.ran, key=str) == sorted(wanted, key=str)
    assert result.stop == "answered"
    if case["expect"].get("answer"):
        assert len(desk.server.requests) == 1
        assert case["message"]["content"].endswith(result.answer)
        assert not stream or desk.shown == {1: result.answer}
    else:
        assert (result.answer, len(desk.server.requests)) == ("Done.", 2)
        assert not set(desk.shown.get(1, "")) & set("<{[")
    desk.assert_valid_histories()


@pytest.mark.parametrize(
    "args", [{"k": True}, {"k": 2.5}, {"k": 11}, {"k": "many"}, {"query": None}, {"tags": "a, b"}]
)
def test_a_value_with_no_single_meaning_is_sent_back(desk, args):
    desk.run(calls(("search_knowledge", {"query": "fees", **args})), "Done.")
    assert desk.ran == []
    assert "invalid_arguments" in desk.sent("tool")[0]["content"]


@both_ways
def test_a_users_own_chat_openai_reads_replies_the_same_way(desk, stream):
    class Mine(ChatOpenAI):
        def _get_request_payload(self, *args, **kwargs):
            return super()._get_request_payload(*args, **kwargs) | {"user": "mine"}

    for kind in (ChatOpenAI, Mine):
        model = kind(model="m", base_url=desk.server.url, api_key="k", extra_body={"top_k": 5})
        thinking = Reply({**calls(OSLO).message, "reasoning_content": "Hm."}, "tool_calls")
        desk.run(CUT, thinking, "Done.", model=model, stream=stream)
        assert desk.ran == [OSLO]
        assert desk.sent("assistant")[-1]["reasoning_content"] == "Hm."
        assert desk.server.requests[0]["top_k"] == 5
        assert type(model) is kind
    assert desk.server.requests[0]["user"] == "mine"


class CutOffStream(BaseChatModel):
    """Another integration's model, whose stream LangChain would complete."""

    @property
    def _llm_type(self):
        return "other"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, *args, **kwargs):
        raise AssertionError("only streamed")

    def _stream(self, messages, *args, **kwargs):
        piece = {"name": "search_knowledge", "args": '{"query": "a", "k": 1', "id": "1", "index": 0}
        done = messages[-1].type == "tool"
        reply = AIMessageChunk("Done.") if done else AIMessageChunk("", tool_call_chunks=[piece])
        yield ChatGenerationChunk(message=reply)


@pytest.mark.parametrize("model", [None, CutOffStream()], ids=["endpoint", "other"])
def test_a_cut_off_call_does_not_run_when_langgraph_streams_messages(desk, model):
    graph = desk.agent(CUT, "Done.", model=model).graph
    seen = [m for m, _ in graph.stream({"messages": "Hi"}, stream_mode="messages")]
    assert desk.ran == []
    assert "".join(m.text for m in seen if m.type != "tool") == "Done."


def test_markup_and_reasoning_do_not_show_when_langgraph_streams_messages(desk):
    graph = desk.agent(f"<think>Hm.</think>One moment. {H}", "It is sunny in Oslo.").graph
    seen = [m for m, _ in graph.stream({"messages": "Hi"}, stream_mode="messages")]
    texts = [m.text for m in seen if m.type != "tool"]
    assert "".join(texts) == "One moment.It is sunny in Oslo."
    assert len(texts) > 4
    assert [call["name"] for m in seen for call in getattr(m, "tool_calls", ())] == ["get_weather"]


@both_ways
def test_an_id_reused_on_every_turn_loses_no_result(desk, stream):
    desk.run(calls((*OSLO, "x")), calls((*CITIES, "x")), "Done.", stream=stream)
    assert desk.ran == [OSLO, CITIES]
    assert len(desk.sent("tool")) == 2
    desk.assert_valid_histories()


@both_ways
@pytest.mark.parametrize(
    "arguments",
    [
        '{"city" SECRET}',
        '{"city": "\\ud83d"}',
        '{"city": NaN}',
        '{"city": %s}' % ("9" * 30),
        "[" * 9999,
    ],
)
def test_bad_arguments_get_the_shape_and_are_not_replayed(desk, arguments, stream, tmp_path):
    script = calls(("get_weather", arguments), piece=3 + len(arguments) // 20), "Done."
    assert desk.run(*script, stream=stream, storage=tmp_path / "db").answer == "Done."
    assert desk.ran == []
    assert "string (optional)" in desk.sent("tool")[0]["content"]
    assert "SECRET" not in json.dumps(desk.server.requests)
    desk.assert_valid_histories()


@both_ways
def test_half_a_character_anywhere_in_a_reply_is_stored_and_sent_back(desk, stream, tmp_path):
    message = {**calls((*OSLO, "\ud83d"), text="a\ud83d").message, "reasoning_content": "\udc00"}
    result = desk.run(
        Reply(message), says("🙂 \ud83d", piece=1), stream=stream, storage=tmp_path / "db"
    )
    assert (result.answer, desk.ran) == ("🙂 \ufffd", [OSLO])


@both_ways
def test_what_providers_want_back_survives_a_restart(desk, stream, tmp_path, monkeypatch):
    first = calls((*OSLO, ""), (*CITIES, ""))
    first.message["reasoning_content"] = "Weather first."
    signature = first.message["tool_calls"][0]["extra_content"] = {"google": {"signature": "c2ln"}}
    with desk.agent(first, "Done.", storage=tmp_path / "db") as agent:
        list(agent.stream("Hi", thread_id="t")) if stream else agent.run("Hi", thread_id="t")
    for replayed in (True, False):
        with desk.agent("Again.", storage=tmp_path / "db") as agent:
            agent.run("More", thread_id="t")
        turn = desk.sent("assistant")[0]
        assert turn.get("reasoning_content") == ("Weather first." if replayed else None)
        assert [call.get("extra_content") for call in turn["tool_calls"]] == [signature, None]
        monkeypatch.setenv("CHECKREIN_REPLAY_REASONING", "0")


def test_a_new_question_during_a_pause_leaves_no_call_unanswered(desk):
    send = tool(lambda: "sent", effect="write", name="send", description="Send the weekly notice.")
    script = calls(OSLO, ("send", {})), "Fine."
    with desk.agent(*script, tools=[*desk.tools, send], writes="ask") as agent:
        assert agent.run("Send it.", thread_id="t").stop == "awaiting_approval"
        assert agent.run("Never mind.", thread_id="t").answer == "Fine."
    assert len(desk.sent("tool")) == 2
    desk.assert_valid_histories()


def test_a_cancel_leaves_no_call_unanswered(desk):
    release = threading.Event()
    slow = tool(
        lambda: release.wait(9),
        effect="read",
        outside=False,
        name="slow",
        description="Take a long time.",
    )
    with desk.agent(calls(("slow", {})), "Fine.", tools=[slow]) as agent:
        events = agent.stream("Go.", thread_id="t")
        assert next(events).type == "call"
        events.close()
        release.set()
        assert agent.run("And now?", thread_id="t").answer == "Fine."
    desk.assert_valid_histories()


def test_a_crash_between_two_results_leaves_no_call_unanswered(desk, tmp_path, monkeypatch):
    class Crash(BaseException):
        pass

    def crash(record):
        if record.kind == "call":
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("checkrein.trace.records.observers", [crash])
        desk.agent(calls(OSLO, CITIES), storage=tmp_path / "db").run("Go.", thread_id="t")
    with desk.agent("Fine.", storage=tmp_path / "db") as agent:
        assert agent.run("And now?", thread_id="t").answer == "Fine."
    assert len(desk.sent("tool")) == 2
    desk.assert_valid_histories()


@pytest.mark.filterwarnings("ignore:.*truncated the prompt")
def test_trimming_keeps_calls_with_their_results_and_their_reasoning(desk):
    turns = [calls(("get_weather", {"city": f"{n}-" + "far-" * 150})) for n in range(12)]
    for turn in turns:
        turn.message["reasoning_content"] = "Next."
        turn.message["tool_calls"][0]["extra_content"] = {"signature": "c2ln"}
    assert desk.run(*turns, "Done.", window=2000).answer == "Done."
    kept = desk.sent("assistant")
    assert 0 < len(kept) < 12
    assert all(m["reasoning_content"] and m["tool_calls"][0]["extra_content"] for m in kept)
    desk.assert_valid_histories()


@pytest.mark.parametrize("name", ["billing.refund", "2fa"])
def test_a_name_that_providers_refuse_is_refused_at_declaration(name):
    with pytest.raises(ValueError, match=name):
        tool(
            lambda: 1,
            effect="read",
            outside=False,
            name=name,
            description="Do one thing that is useful.",
        )


@pytest.mark.parametrize("reply", [H, calls(OSLO)], ids=["text", "native"])
def test_a_call_on_a_turn_without_tools_never_runs(desk, reply):
    assert desk.run(reply, "Done.", tool_choice="none").answer == "Done."
    assert desk.ran == []
    desk.assert_valid_histories()


@pytest.mark.parametrize("reply", ["", "<<get_weather city=Oslo>>", says("It is", "length"), CUT])
def test_unusable_replies_end_the_task_after_a_few(desk, reply):
    result = desk.run(reply)
    assert (result.stop, result.answer, desk.ran) == ("invalid_reply", None, [])
    assert len(desk.server.requests) == 4


@both_ways
@pytest.mark.parametrize(
    "reply", [Reply({"content": None, "refusal": "I must not."}), says("Well,", "content_filter")]
)
def test_a_providers_refusal_is_no_answer(desk, reply, stream):
    result = desk.run(reply, stream=stream)
    assert (result.stop, result.answer) == ("refused", None)


@both_ways
@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": None}, {"prompt_tokens": 0}, "n/a"])
def test_missing_usage_is_estimated(desk, usage, stream):
    used = desk.run(says("Hello there.", usage=usage), stream=stream).usage
    assert used.input_tokens > 0 and used.output_tokens > 0


def test_a_running_total_of_usage_is_counted_once(desk):
    totals = [{"prompt_tokens": 100, "completion_tokens": n} for n in (1, 2)]
    events = [
        chunk(content="a") | {"usage": totals[0]},
        chunk("stop", content="b") | {"usage": totals[1]},
    ]
    used = desk.run(Raw(events), stream=True).usage
    assert (used.input_tokens, used.output_tokens) == (100, 2)


def delta(index=None, id=None, name=None, args=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": args}}
    return chunk(tool_calls=[{key: value for key, value in call.items() if value is not None}])


W, HEAD, OSLO_END, BERN_END = "get_weather", '{"city": ', '"Oslo"}', '"Bern"}'
DELTAS = {
    "no index": [(None, "a", W, HEAD), (None, None, None, OSLO_END), (None, "b", W, HEAD + BERN_END)],
    "one index": [(0, "a", W, HEAD), (0, "", "", OSLO_END), (0, "b", W, HEAD), (0, "", "", BERN_END)],
    "index changes": [(0, "a", W, HEAD), (1, "", "", OSLO_END), (2, "b", W, HEAD), (3, "", "", BERN_END)],
    "index falls back": [(0, "a", W, HEAD + OSLO_END), (1, "b", W, HEAD), (0, "", "", BERN_END)],
    "index runs ahead": [(0, "a", W, HEAD), (1, "", "", OSLO_END), (1, "b", W, HEAD), (2, "", "", BERN_END)],
    "interleaved": [(0, "a", W, HEAD), (1, "b", W, HEAD), (0, "", "", OSLO_END), (1, "", "", BERN_END)],
    "interleaved by id": [(0, "a", W, HEAD), (0, "b", W, HEAD), (0, "a", "", OSLO_END), (0, "b", "", BERN_END)],
    "no ids": [(0, None, W, HEAD + OSLO_END), (0, None, W, ""), (0, None, None, HEAD + BERN_END)],
    "one id": [(0, "a", W, HEAD + OSLO_END), (1, "a", W, HEAD), (1, "a", None, BERN_END)],
    "name repeated": [(0, "a", W, HEAD), (0, "a", W, OSLO_END), (0, "a", W, ""), (1, "b", W, HEAD + BERN_END)],
    "name repeated, no id": [(0, "a", W, HEAD + OSLO_END), (0, "", W, ""), (1, "b", W, HEAD + BERN_END)],
    "name in pieces": [(0, "a", "get_", ""), (0, "", "weather", ""), (0, "", "", HEAD + OSLO_END), (1, "b", W, HEAD + BERN_END)],
    "name comes late": [(0, "a", "", HEAD), (0, "", W, OSLO_END), (1, "b", "", ""), (1, "", W, HEAD + BERN_END)],
    "an id for each piece": [(0, "a", W, HEAD), (0, "b", "", OSLO_END), (1, "c", W, HEAD), (1, "d", "", BERN_END)],
    "arguments sent again": [(0, "a", W, HEAD), (0, "", "", OSLO_END), (0, "a", W, HEAD + OSLO_END), (1, "b", W, HEAD + BERN_END)],
    "empty object first": [(0, "a", W, "{}"), (0, "", "", HEAD + OSLO_END), (1, "b", W, {"city": "Bern"})],
}  # fmt: skip


@pytest.mark.parametrize("pieces", DELTAS.values(), ids=DELTAS)
def test_call_deltas_are_joined_however_they_are_numbered(desk, pieces):
    desk.run(Raw([*(delta(*piece) for piece in pieces), chunk("tool_calls")]), "Done.", stream=True)
    assert sorted(desk.ran, key=str) == [(W, {"city": "Bern"}), OSLO]
    assert len(desk.sent("tool")) == 2


@pytest.mark.parametrize(
    "body",
    [
        ': ping\r\n\r\nevent: x\r\ndata:{"choices":[{"delta":{"content":"a\u2028b"}}]}\r\n\r\ndata: [DONE]',
        'data: {"choices":[]}\n\ndata: {"choices":[{"delta":\ndata: {"content":"a\u2028b"}}]}\ndata: [DONE]\n',
        '{"choices":[{"message":{"content":[{"type":"text","text":"a\u2028b"}]},"finish_reason":"stop"}]}',
    ],
    ids=["comments and CRLF", "lines split and joined", "no stream at all"],
)
def test_a_stream_is_read_however_it_is_framed(desk, body):
    assert desk.run(Raw(body), stream=True).answer == "a\u2028b"


def test_an_argument_may_share_its_name_with_langchains_own(desk):
    names = ["config", "self", "run_manager", "callbacks", "args", "kwargs", "model_config", "_x"]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    got = []
    echo = tool(
        lambda **args: got.append(args),
        effect="read",
        outside=False,
        name="echo",
        description="Give back all of the arguments that were sent.",
        args_schema=schema,
    )
    desk.run(calls(("echo", dict.fromkeys(names, "v"))), "Done.", tools=[echo])
    assert got == [dict.fromkeys(names, "v")]


@pytest.mark.parametrize(
    "value",
    [None, [], "", {1, 2}, float("nan"), b"\xff", object(), "\ud83d"],
    ids=lambda value: ascii(value)[:14],
)
def test_any_result_is_sent_as_one_valid_message(desk, value):
    odd = tool(
        lambda: value,
        effect="read",
        outside=False,
        name="odd",
        description="Give a value that is odd.",
    )
    assert desk.run(calls(("odd", {})), "Done.", tools=[odd]).answer == "Done."
    (message,) = desk.sent("tool")
    json.loads(message["content"], parse_constant=pytest.fail)


def test_no_tools_means_no_tools_field(desk):
    desk.server.play("Hi.")
    Agent(desk.server.model()).run("Hi")
    assert not desk.server.requests[0].keys() & {"tools", "tool_choice"}
