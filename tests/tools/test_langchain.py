"""Tools that were written for LangChain: what they are given, and what they may give back."""

import json
import sqlite3
from datetime import date
from typing import Annotated

import pytest
from langchain_core import tools as langchain
from langchain_core.callbacks import BaseCallbackHandler, Callbacks
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, ToolException
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel, field_validator
from support.agents import codes, results, scripted

from checkrein import CheckreinError, Stop, ToolContext, tool, tool_node
from checkrein.evals import replay
from checkrein.testing import ScriptedModel, call

ABOUT = "Report on the orders of a shop."
either_way = pytest.mark.parametrize("wrap", [lambda function: function, langchain.tool])


def run(declared, *calls, store=None, writes="allow", **options):
    agent, _ = scripted([list(calls), "Done."], declared, store=store, writes=writes)
    return agent.run("Go.", **options)


def told(result):
    return [m for m in result.messages if m.type == "tool"]


def by_runtime(day: date, runtime: ToolRuntime):
    """Report on the orders of a shop."""
    runtime.store.put(("shop",), "seen", {"year": day.year})
    user = runtime.config["configurable"]["user"]
    return [runtime.state["messages"][0].text, runtime.tool_call_id, runtime.context, user]


async def by_markers(
    day: date,
    messages: Annotated[list, InjectedState("messages")],
    store: Annotated[BaseStore, InjectedStore()],
    call_id: Annotated[str, InjectedToolCallId],
    config: RunnableConfig,
    tier: Annotated[str, InjectedState("tier")] = "shop",
):
    """Report on the orders of a shop."""
    await store.aput(("shop",), "seen", {"year": day.year})
    return [messages[0].text, call_id, tier, config["configurable"]["user"]]


def with_context(day: date, runtime: ToolRuntime[str], ctx: ToolContext):
    """Report on the orders of a shop."""
    return by_runtime(day, runtime)


class Checked(BaseModel):
    day: date
    state: Annotated[dict, InjectedState]
    call_id: Annotated[str, InjectedToolCallId]

    @field_validator("day")
    @classmethod
    def later(cls, day):
        return day.replace(year=day.year + 1)


class Report(BaseTool):
    name: str = "report"
    description: str = ABOUT
    args_schema: type[BaseModel] = Checked

    def _run(self, day, state, call_id, run_manager=None):
        return f"{day.year} {state['messages'][0].text} {call_id} {run_manager is not None}"


@either_way
@pytest.mark.parametrize("function", [by_runtime, by_markers, with_context])
def test_the_graph_fills_in_what_a_tool_asks_for(function, wrap):
    declared, store = tool(wrap(function), effect="write", name="report"), InMemoryStore()
    assert list(declared.args) == ["day"]
    asked = {**call("report", day="2031-01-02"), "id": "c1"}
    config = {"configurable": {"user": "安"}}
    result = run(declared, asked, store=store, deps="shop", config=config)
    assert results(result)[0]["data"] == ["Go.", "c1", "shop", "安"]
    assert store.get(("shop",), "seen").value == {"year": 2031}
    assert result.actions[0].args == {"day": "2031-01-02"}


def test_a_subclass_is_injected_and_its_validators_run_once():
    result = run(
        tool(Report(), effect="read", outside=False),
        {**call("report", day="2031-01-02"), "id": "c1"},
    )
    assert results(result)[0]["data"] == "2032 Go. c1 True"


@pytest.mark.parametrize("theirs", [by_markers, langchain.tool(by_markers), Report()])
@pytest.mark.parametrize("forged", ["call_id", "tier", "config", "state"])
def test_the_model_cannot_give_an_injected_value(theirs, forged):
    asked = call("report", day="2031-01-02", **{forged: "forged"})
    result = run(
        tool(theirs, effect="read", outside=False, name="report"), asked, store=InMemoryStore()
    )
    assert codes(result) == ["invalid_arguments"]


def test_an_open_schema_does_not_let_an_injected_value_through():
    def report(tier: Annotated[str, InjectedState("tier")] = "basic", **rest):
        return [tier, rest]

    schema = {"type": "object", "additionalProperties": True}
    declared = tool(report, effect="read", outside=False, description=ABOUT, args_schema=schema)
    assert results(run(declared, call("report", tier="gold", n=1)))[0]["data"] == [
        "basic",
        {"n": 1},
    ]
    with pytest.raises(CheckreinError, match="'tier' to be injected"):
        tool(
            report,
            effect="read",
            outside=False,
            description=ABOUT,
            args_schema={"properties": {"tier": {}}},
        )


@either_way
def test_a_write_whose_store_is_missing_is_not_run(wrap):
    result = run(tool(wrap(by_markers), effect="write"), call("by_markers", day="2031-01-02"))
    assert "store=" in results(result)[0]["error"]["message"]
    assert [action.status for action in result.actions] == ["not_done"]


@either_way
def test_callbacks_are_those_of_the_call(wrap):
    def report(callbacks: Callbacks = None):
        """Report on the orders of a shop."""
        return [type(handler).__name__ for handler in callbacks.handlers]

    config = {"callbacks": [BaseCallbackHandler()]}
    result = run(tool(wrap(report), effect="read", outside=False), call("report"), config=config)
    assert results(result)[0]["data"] == ["BaseCallbackHandler"]


@either_way
def test_a_config_that_may_be_none_is_given_too(wrap):
    def report(n: int, config: RunnableConfig | None = None):
        """Report on the orders of a shop."""
        return config["configurable"]["thread_id"]

    declared = tool(wrap(report), effect="read", outside=False)
    assert list(declared.args) == ["n"]
    assert results(run(declared, call("report", n=1), thread_id="t"))[0]["data"] == "t"


def test_a_tools_own_callbacks_hear_it():
    class Heard(BaseCallbackHandler):
        def on_tool_end(self, output, **_):
            heard.append(output)

    heard = []
    theirs = langchain.StructuredTool.from_function(
        lambda n: n + 1, name="report", description=ABOUT, callbacks=[Heard()]
    )
    run(tool(theirs, effect="read", outside=False), call("report", n=1))
    assert heard == [2]


class Shop(MessagesState):
    tier: str


def hosting(node, **options):
    return StateGraph(Shop).add_node("tools", node).add_edge(START, "tools").compile(**options)


def asking(name, **args):
    return {
        "messages": [("user", "Go."), AIMessage("", tool_calls=[{**call(name, **args), "id": "c"}])]
    }


def test_tool_node_injects_its_hosts_state_store_context_and_stream():
    @langchain.tool(description=ABOUT)
    def report(runtime: ToolRuntime, tier: Annotated[str, InjectedState("tier")]):
        runtime.stream_writer("halfway")
        return [tier, runtime.context, runtime.store is store]

    graph = hosting(
        tool_node([tool(report, effect="read", outside=False)]), store=(store := InMemoryStore())
    )
    modes = ["custom", "values"]
    given = asking("report") | {"tier": "gold"}
    *_, custom, (_, state) = graph.stream(given, context={"n": 1}, stream_mode=modes)
    assert custom == ("custom", "halfway")
    assert results(state["messages"])[0]["data"] == ["gold", {"n": 1}, True]


def test_a_sub_agents_tool_has_its_own_messages_and_its_parents_store():
    @tool(effect="read", outside=False, description=ABOUT)
    def report(runtime: ToolRuntime):
        seen.append([runtime.state["messages"][0].text, runtime.context, runtime.store])

    seen, store = [], InMemoryStore()
    child, _ = scripted([call("report"), "Fine."], report)
    clerk = child.as_tool(name="clerk", description=ABOUT)
    run(clerk, call("clerk", task="Count."), store=store, deps="shop")
    assert seen == [["Count.", "shop", store]]


def test_the_runtime_is_whole_after_an_interrupt():
    @tool(effect="read", outside=False, description=ABOUT)
    def report(runtime: ToolRuntime):
        return [interrupt("Which?"), runtime.store is store]

    agent, _ = scripted([call("report"), "Done."], report, store=(store := InMemoryStore()))
    [wait] = agent.run("Go.", thread_id="t").waiting
    assert results(agent.resume("t", results={wait.id: "A"}))[0]["data"] == ["A", True]


def test_a_cache_never_hands_one_users_injected_view_to_another():
    with pytest.raises(CheckreinError, match="depends on 'runtime'"):
        tool(by_runtime, effect="read", outside=False, fresh_for=60)

    @langchain.tool(description=ABOUT)
    def report(config: RunnableConfig):
        return config["configurable"]["user"]

    agent, _ = scripted(
        [call("report"), "Done."] * 2, tool(report, effect="read", outside=False, fresh_for=60)
    )
    runs = [agent.run("Go.", config={"configurable": {"user": user}}) for user in "ab"]
    assert [results(each)[0]["data"] for each in runs] == ["a", "b"]


@pytest.mark.parametrize("options", [{"effect": "write"}, {"effect": "read", "fresh_for": 60}])
def test_an_artifact_is_kept_for_the_program_and_hidden_from_the_model(options, tmp_path):
    @langchain.tool(description=ABOUT, response_format="content_and_artifact")
    async def report():
        return {"rows": ["row"] * 9000}, {"task": "私有", "n": 10**30, "of": [Document("PAGE")]}

    script = [call("report"), call("read_result", source="S1"), "See [S1]."] * 2
    storage = tmp_path / "runs.db"
    agent, model = scripted(script, tool(report, **options), writes="allow", storage=storage)
    first, second = agent.run("Go.", thread_id="t"), agent.run("Go.", thread_id="u")
    stored = agent.graph.get_state({"configurable": {"thread_id": "t"}}).values["messages"]
    artifact = told(first)[0].artifact
    assert artifact == told(second)[0].artifact == stored[2].artifact
    assert (artifact["task"], artifact["of"][0]["page_content"]) == ("私有", "PAGE")
    assert codes(first) == [None, None] and len(first.sources[0].read()["rows"]) == 9000
    sent = [message.text for request in model.requests for message in request["messages"]]
    assert "PAGE" not in str(sent) + first.trace.to_jsonl()
    assert replay(agent, "t")


def test_any_artifact_can_be_stored_and_a_saved_case_masks_it(tmp_path):
    circle = []
    circle.append(circle)
    artifacts = [{"png": b"\x89PNG", "to": "bob@corp.com", "lock": object()}, ["\ud83d", circle]]

    @langchain.tool(description=ABOUT, response_format="content_and_artifact")
    def report(n: int):
        return "made", artifacts[n]

    declared = tool(report, effect="read", outside=False)
    result = run(declared, call("report", n=0), call("report", n=1))
    first, second = (message.artifact for message in told(result))
    assert (first["png"], second) == ("iVBORw==", ["?", ["(nested too deeply)"]])
    agent, _ = scripted(["Yes."], declared, storage=tmp_path / "runs.db")
    resent = {"messages": [*result.messages, ("user", "Sure?")]}
    agent.graph.invoke(resent, {"configurable": {"thread_id": "t"}})
    replay(agent, "t").save(case := tmp_path / "case.json")
    assert "bob@corp.com" not in case.read_text("utf-8") and replay(agent, case)


def test_a_tool_message_gives_its_content_artifact_and_status():
    @tool(effect="read", outside=False, description=ABOUT)
    def report(status: str):
        return ToolMessage("text", artifact=[1], status=status, tool_call_id="any")

    result = run(report, call("report", status="success"), call("report", status="error"))
    good, bad = results(result)
    assert (good["data"], told(result)[0].artifact, bad["error"]["message"]) == (
        "text",
        [1],
        "text",
    )


@langchain.tool(return_direct=True)
def price(item: str) -> str:
    """Give the price of one item."""
    return {"茶": "十元"}[item]


def test_return_direct_ends_the_task_once_every_call_of_a_reply_has_such_a_result():
    other = tool(lambda: 1, effect="read", outside=False, name="report", description=ABOUT)
    script = [call("price", item="?"), [call("price", item="茶"), call("report")]]
    agent, _ = scripted(
        [*script, call("price", item="茶")], tool(price, effect="read", outside=False), other
    )
    result = agent.run("Go.", thread_id="t")
    assert (result.stop, result.answer, result.usage.steps) == (Stop.answered, "十元", 3)
    assert replay(agent, "t")


def test_return_direct_waits_for_approval_and_takes_no_shadow_for_an_answer():
    agent, _ = scripted([call("price", item="茶")], price, writes="ask")
    [action] = agent.run("Go.", thread_id="t").pending
    assert agent.resume("t", approve=[action.id]).answer == "十元"
    assert run(price, call("price", item="茶"), writes="shadow").answer == "Done."
    assert (
        run(
            tool(price, effect="read", outside=False, return_direct=False), call("price", item="茶")
        ).answer
        == "Done."
    )


def test_return_direct_beside_a_typed_answer_warns():
    class Answer(BaseModel):
        text: str

    with pytest.warns(UserWarning, match="return_direct=False"):
        scripted([], tool(price, effect="read", outside=False), output=Answer)


def failing(handler, is_async=False):
    def report():
        raise ToolException("库存不足")

    async def areport():
        report()

    function = {"coroutine": areport} if is_async else {"func": report}
    return langchain.StructuredTool.from_function(
        **function, name="report", description=ABOUT, handle_tool_error=handler
    )


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (True, "库存不足"),
        ("Ask later.", "Ask later."),
        (lambda error: f"Sorry: {error}", "Sorry: 库存不足"),
        (False, "The tool failed unexpectedly."),
    ],
)
def test_a_handled_error_is_told_to_the_model_as_an_error(handler, message, is_async):
    result = run(tool(failing(handler, is_async), effect="read", outside=False), call("report"))
    assert results(result)[0]["error"]["message"] == message and result.answer == "Done."


def test_a_handled_error_from_a_write_leaves_its_outcome_unknown():
    result = run(failing(True), call("report"))
    assert result.stop == Stop.outcome_unknown and "库存不足" in result.detail
    assert [action.status for action in result.actions] == ["unknown"]


@either_way
def test_a_command_is_refused_when_declared_or_else_when_returned(wrap):
    def declared() -> Command | str:
        """Report on the orders of a shop."""

    def report():
        """Report on the orders of a shop."""
        return Command(goto="elsewhere")

    with pytest.raises(CheckreinError, match="returns a Command"):
        tool(wrap(declared), effect="read", outside=False)
    [said] = results(run(tool(wrap(report), effect="read", outside=False), call("report")))
    assert "returned a Command" in said["error"]["message"]
    assert run(tool(wrap(report), effect="write"), call("report")).stop == Stop.outcome_unknown


def test_a_tool_with_no_gates_runs_in_a_stock_tool_node():
    node = ToolNode([tool(price, effect="read", outside=False)])
    assert hosting(node).invoke(asking("price", item="茶"))["messages"][-1].status == "success"


def test_outside_the_gates_a_tool_that_needs_injection_names_the_fix():
    with pytest.raises(CheckreinError, match=r"checkrein\.tool_node"):
        tool(by_runtime, effect="read", outside=False).invoke({"day": "2031-01-02", "runtime": {}})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_sql_toolkit_of_langchain_community(tmp_path):
    from langchain_community.agent_toolkits import SQLDatabaseToolkit
    from langchain_community.utilities import SQLDatabase

    connection = sqlite3.connect(path := tmp_path / "shop.db")
    connection.executescript(
        "CREATE TABLE items (name TEXT, n INT); INSERT INTO items VALUES ('茶', 3);"
    )
    query = "UPDATE items SET n = n - 1"
    database = SQLDatabase.from_uri(f"sqlite:///{path}")
    theirs = SQLDatabaseToolkit(db=database, llm=ScriptedModel([query])).get_tools()
    tools = [tool(t, effect="write" if t.name == "sql_db_query" else "read") for t in theirs]
    script = [
        [call("sql_db_list_tables"), call("sql_db_schema", table_names="items")],
        call("sql_db_query_checker", query=query),
        call("sql_db_query", query=query),
        "Done.",
    ]
    agent, _ = scripted(script, *tools, writes="ask")
    paused = agent.run("Sell one.", thread_id="t")
    tables, schema, checked = (each["data"] for each in results(paused))
    assert (tables, checked) == ("items", query) and "CREATE TABLE items" in schema
    assert connection.execute("SELECT n FROM items").fetchall() == [(3,)]
    assert agent.resume("t", approve=[paused.pending[0].id]).answer == "Done."
    assert connection.execute("SELECT n FROM items").fetchall() == [(2,)]
    connection.close()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_file_toolkit_of_langchain_community(tmp_path):
    from langchain_community.agent_toolkits import FileManagementToolkit

    theirs = FileManagementToolkit(root_dir=str(tmp_path)).get_tools()
    reads = ("read_file", "list_directory", "file_search")
    tools = [tool(t, effect="read" if t.name in reads else "write") for t in theirs]
    append = call("write_file", file_path="笔记.txt", text="一", append=True)
    move = call("move_file", source_path="笔记.txt", destination_path="b.txt")
    script = [append, append, move, [call("read_file", file_path="b.txt"), call("list_directory")]]
    result = scripted([*script, "Done."], *tools, writes="allow")[0].run("Go.")
    assert [each["data"] for each in results(result)[-2:]] == ["一", "b.txt"]
    assert [(a.tool, a.status) for a in result.actions] == [
        ("write_file", "done"),
        ("move_file", "done"),
    ]
    assert json.loads(told(result)[1].text)["already_done"]
