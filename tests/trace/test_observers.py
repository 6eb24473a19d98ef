"""What LangChain's callbacks, its tracers, its event stream and AG-UI see of a run."""

import asyncio
import json
from contextvars import ContextVar, copy_context
from unittest.mock import MagicMock

import pytest
from ag_ui.core import RunAgentInput
from ag_ui_langgraph import LangGraphAgent
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import collect_runs, register_configure_hook, tracing_v2_enabled
from langgraph.graph import START, MessagesState, StateGraph
from langsmith import Client, traceable, tracing_context
from support.agents import lookup_tool, scripted
from support.endpoint import Endpoint, calls

from checkrein import Agent, ContextPolicy, tool, tool_node
from checkrein.testing import call

THREAD = {"configurable": {"thread_id": "t"}}
WRITTEN_CALL = '<tool_call>{"name": "lookup", "arguments": {"key": "a"}}</tool_call>'
ANSWER = "<think>SECRET</think>今天是晴天。"


class Heard(BaseCallbackHandler):
    def __init__(self):
        self.tokens, self.replies, self.tools, self.errors = [], [], [], []

    def on_llm_new_token(self, token, **_):
        self.tokens.append(token)

    def on_llm_end(self, response, **_):
        self.replies.append(response.generations[0][0].message)

    def on_llm_error(self, error, **_):
        self.errors.append(error)

    def on_tool_start(self, serialized, text, *, inputs, **_):
        self.tools.append([serialized["name"], inputs])

    def on_tool_end(self, output, **_):
        self.tools[-1].append(output)


@traceable
def fetch(key):
    return RunnableLambda(str.upper, name="inner").invoke(key)


class Lookup(BaseTool):
    name: str = "lookup"
    description: str = "Look up the value that is stored under a key."
    tags: list[str] = ["shop"]  # noqa: RUF012

    def _run(self, key: str) -> str:
        return fetch(key)


def plain_lookup(key: str) -> str:
    """Look up the value that is stored under a key."""
    return fetch(key)


class AsyncLookup(Lookup):
    def _run(self, key: str) -> str:
        raise NotImplementedError

    async def _arun(self, key: str) -> str:
        return fetch(key)


LOOKUPS = [
    tool(it, effect="read", outside=False, name="lookup")
    for it in (Lookup(), AsyncLookup(), plain_lookup)
]


def events(agent, text="Go."):
    async def collect():
        return [e async for e in agent.graph.astream_events({"messages": text}, THREAD)]

    return asyncio.run(collect())


def streamed(seen):
    return "".join(e["data"]["chunk"].text for e in seen if e["event"] == "on_chat_model_stream")


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("streams", [False, True])
def test_callbacks_hear_each_reply_as_it_was_read_and_each_call_once(lookup, streams):
    agent, _ = scripted([WRITTEN_CALL, call("lookup", wrong=1), ANSWER], lookup)
    config = {"callbacks": [heard := Heard()]}
    result = (
        [*agent.stream("Go.", config=config)][-1].result
        if streams
        else agent.run("Go.", config=config)
    )
    stored = [message for message in result.messages if message.type == "ai"]
    assert [(m.id, m.text, m.tool_calls) for m in heard.replies] == [
        (m.id, m.text, m.tool_calls) for m in stored
    ]
    assert "".join(heard.tokens) == ("今天是晴天。" if streams else "")
    good, bad = (message for message in result.messages if message.type == "tool")
    assert heard.tools == [["lookup", {"key": "a"}, good], ["lookup", {"wrong": 1}, bad]]


def test_usage_is_counted_once_and_stays_with_the_stored_reply():
    with Endpoint(calls(("lookup", {"key": "a"})), ANSWER) as server:
        agent = Agent(server.model(), [lookup_tool()])
        with get_usage_metadata_callback() as counted:
            result = agent.run("Go.")
    [usage] = counted.usage_metadata.values()
    stored = [m.usage_metadata["input_tokens"] for m in result.messages if m.type == "ai"]
    assert usage["input_tokens"] == sum(stored) == result.usage.input_tokens > 0


def test_a_request_that_fails_ends_its_run():
    agent, _ = scripted([ValueError("down")])
    agent.run("Go.", config={"callbacks": [heard := Heard()]})
    assert [str(error) for error in heard.errors] == ["down"] and not heard.replies


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("switch", [tracing_v2_enabled, tracing_context])
def test_langsmith_gets_one_tree_with_a_tools_own_runs_under_its_call(lookup, switch):
    client = MagicMock(spec=Client)
    agent, _ = scripted([WRITTEN_CALL, ANSWER], lookup)
    on = {"enabled": True} if switch is tracing_context else {}
    with switch(client=client, **on):
        agent.run("Go.")
    made = [each.kwargs for each in client.create_run.call_args_list]
    names = {run["id"]: run["name"] for run in made}
    tree = [(run["name"], names.get(run.get("parent_run_id"))) for run in made]
    assert len(names) == len(made) == client.update_run.call_count
    assert tree.count(("ScriptedModel", "model")) == sum(r["run_type"] == "llm" for r in made) == 2
    assert {("lookup", "execute_tools"), ("fetch", "lookup"), ("inner", "fetch")} <= set(tree)
    assert [name for name, parent in tree if parent is None] == ["checkrein"]
    ended = str([each.kwargs["outputs"] for each in client.update_run.call_args_list])
    assert "今天是晴天" in ended and "SECRET" not in ended


def test_a_collector_gets_each_run_once_with_the_tools_tags():
    agent, _ = scripted([WRITTEN_CALL, ANSWER], LOOKUPS[0])
    with collect_runs() as collected:
        agent.run("Go.")
    runs = [run for run in collected.traced_runs if run.run_type != "chain"]
    assert [run.run_type for run in runs] == ["llm", "tool", "llm"]
    assert "shop" in runs[1].tags and "SECRET" not in str(runs[2].outputs)


def test_the_event_stream_has_cleaned_text_and_each_tool_run():
    seen = events(scripted([WRITTEN_CALL, ANSWER], LOOKUPS[0])[0])
    kinds = [e["event"] for e in seen if e["event"].endswith(("model_end", "tool_end"))]
    assert kinds == ["on_chat_model_end", "on_tool_end", "on_chat_model_end"]
    assert streamed(seen) == "今天是晴天。" and "SECRET" not in str(seen)


def test_no_stream_shows_the_summary_of_evicted_history(tmp_path):
    def script(messages):
        return "A reply. " * 80 if messages[-1].text.startswith("Question") else "DIGEST"

    options = {"window": 1500, "context": ContextPolicy(summarise=True)}
    agent, model = scripted(script, storage=tmp_path / "runs.db", **options)
    shown = "".join(streamed(events(agent, f"Question {n}?")) for n in range(10))
    assert len(model.requests) > 10 and "DIGEST" not in shown


def ag_ui(agent, messages=(), **more):
    async def collect():
        ids = {"thread_id": "t", "run_id": "r", "state": {}, "forwarded_props": {}}
        given = RunAgentInput(messages=[*messages], tools=[], context=[], **ids, **more)
        served = LangGraphAgent(name="desk", graph=agent.graph, emit_interrupt_outcome=True)
        return [event async for event in served.run(given)]

    return asyncio.run(collect())


def of(seen, kind):
    return [event for event in seen if event and event.type.value == kind]


def delegating(**options):
    child, _ = scripted([WRITTEN_CALL, "Found."], LOOKUPS[0])
    clerk = child.as_tool(name="clerk", description="Look things up for a customer.")
    return scripted([call("clerk", task="Find a."), "Done."], clerk, **options)[0]


def test_a_sub_agents_runs_nest_under_its_call_and_its_text_is_no_reply(tmp_path):
    started = [
        e for e in events(delegating()) if e["event"].endswith(("tool_start", "model_start"))
    ]
    [clerk] = (e["run_id"] for e in started if e["name"] == "clerk")
    inside = [(e["name"], e["metadata"]["sub_agent"]) for e in started if clerk in e["parent_ids"]]
    assert inside == [("ScriptedModel", "clerk"), ("lookup", "clerk"), ("ScriptedModel", "clerk")]
    seen = ag_ui(
        delegating(storage=tmp_path / "runs.db"), [{"id": "u", "role": "user", "content": "Go."}]
    )
    assert "".join(event.delta for event in of(seen, "TEXT_MESSAGE_CONTENT")) == "Done."


def test_tool_node_reports_each_call_to_its_hosts_callbacks():
    graph = StateGraph(MessagesState).add_node("tools", tool_node(LOOKUPS[:1]))
    asking = AIMessage("", tool_calls=[{**call("lookup", key="a"), "id": "c"}])
    config = {"callbacks": [heard := Heard()]}
    state = graph.add_edge(START, "tools").compile().invoke({"messages": [asking]}, config)
    assert heard.tools == [["lookup", {"key": "a"}, state["messages"][-1]]]


def test_ag_ui_shows_text_calls_results_and_an_approval(tmp_path):
    @tool(effect="write")
    def refund(order: str) -> str:
        """Pay the price of an order back."""
        return "paid"

    script = [WRITTEN_CALL, [call("lookup", key="b"), call("refund", order="甲")], ANSWER]
    agent, _ = scripted(script, LOOKUPS[0], refund, writes="ask", storage=tmp_path / "runs.db")
    seen = ag_ui(agent, [{"id": "u1", "role": "user", "content": "Go."}])
    started = [event.tool_call_id for event in of(seen, "TOOL_CALL_START")]
    arguments = [json.loads(event.delta) for event in of(seen, "TOOL_CALL_ARGS")]
    assert arguments == [{"key": "a"}, {"key": "b"}, {"order": "甲"}]
    assert [event.tool_call_id for event in of(seen, "TOOL_CALL_RESULT")] == started[:1]
    [pause] = of(seen, "RUN_FINISHED")[0].outcome.interrupts
    [action] = pause.metadata["langgraph"]["raw"]["action_requests"]
    decided = {"decisions": [{"type": "approve", "action_id": action["id"]}]}
    seen = ag_ui(
        agent, resume=[{"interrupt_id": pause.id, "status": "resolved", "payload": decided}]
    )
    results = {e.tool_call_id: json.loads(e.content)["data"] for e in of(seen, "TOOL_CALL_RESULT")}
    assert results == {started[1]: "B", started[2]: "paid"}
    assert "".join(event.delta for event in of(seen, "TEXT_MESSAGE_CONTENT")) == "今天是晴天。"


def host_of(model):
    """A plain graph, whose streams show what LangChain itself makes of a model's chunks."""
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    return graph.add_edge(START, "model").compile()


class Replaying(BaseChatModel):
    chunks: list
    _llm_type = "replaying"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    def _stream(self, *args, **kwargs):
        return (ChatGenerationChunk(message=chunk) for chunk in self.chunks)


@pytest.mark.filterwarnings("ignore:.*(beta|experimental|v3)")
@pytest.mark.parametrize("text", ["", "One moment."])
def test_the_v3_stream_has_the_events_that_langchain_makes_of_the_same_reply(text):
    async def first_reply(graph):
        run = await graph.astream_events({"messages": "Go."}, THREAD, version="v3")
        seen = [e["params"]["data"][0] async for e in run if e["method"] == "messages"]
        return seen[: [event["event"] for event in seen].index("message-finish") + 1]

    reply = calls(("lookup", {"key": "a"}), ("lookup", {"key": "b"}))
    reply.message["content"] = f"<think>SECRET</think>{text}"
    with Endpoint(reply, "Done.") as server:
        ours = asyncio.run(first_reply(Agent(server.model(), [lookup_tool()]).graph))
    texts = [event["delta"]["text"] for event in ours if "delta" in event]
    made = [e["content"] for e in ours if e["event"] == "content-block-finish"][-2:]
    assert ("".join(texts), [each["args"]["key"] for each in made]) == (text, ["a", "b"])
    parts = [
        tool_call_chunk(name=each["name"], args=json.dumps(each["args"]), id=each["id"], index=n)
        for n, each in enumerate(made)
    ]
    last = {
        "tool_call_chunks": parts,
        "usage_metadata": ours[-1]["usage"],
        "chunk_position": "last",
    }
    chunks = [*map(AIMessageChunk, texts), AIMessageChunk("", **last)]
    theirs = asyncio.run(first_reply(host_of(Replaying(chunks=chunks))))
    assert ours == [theirs[0] | {"id": ours[0]["id"]}, *theirs[1:]]


def test_the_message_stream_gives_each_call_once_whether_its_chunks_are_joined_or_not():
    agent, _ = scripted([[call("lookup", key="a"), call("lookup", key="b")], ANSWER], LOOKUPS[0])
    seen = [m for m, _ in agent.graph.stream({"messages": "Go."}, THREAD, stream_mode="messages")]
    first, *rest = (message for message in seen if message.id == seen[0].id)
    unjoined = [each for chunk in (first, *rest) for each in chunk.tool_calls]
    assert [each["args"] for each in unjoined] == [{"key": "a"}, {"key": "b"}]
    assert sum(rest, first).tool_calls == unjoined


HOOKED, UNHOOKED = ContextVar("hooked", default=None), ContextVar("unhooked", default=None)
register_configure_hook(HOOKED, inheritable=True)


def test_a_handler_in_the_context_hears_replies_as_read_and_other_variables_are_left_alone():
    def script(messages):
        inside.append(UNHOOKED.get())
        return ANSWER if messages[-1].type == "tool" else WRITTEN_CALL

    context, heard, unrelated, inside = copy_context(), Heard(), BaseCallbackHandler(), []
    context.run(HOOKED.set, heard)
    context.run(UNHOOKED.set, unrelated)
    context.run(scripted(script, LOOKUPS[0])[0].run, "Go.")
    assert [reply.text for reply in heard.replies] == ["", "今天是晴天。"]
    assert len(heard.tools) == 1 and inside == [unrelated] * 2 and context[HOOKED] is heard


def test_a_model_inside_a_model_is_kept_from_the_listeners():
    inner = FakeListChatModel(responses=[ANSWER])
    agent, _ = scripted(lambda messages: inner.invoke(messages).text)
    agent.run("Go.", config={"callbacks": [heard := Heard()]})
    assert [reply.text for reply in heard.replies] == ["今天是晴天。"]
