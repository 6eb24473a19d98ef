"""Which of an MCP server's tools are offered, at first and after the server has changed them."""

import sys
import threading
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from support.depot import NEW, Depot, connect, error, spec

from checkrein import Agent, Guard, Principal, ToolError, tool, tool_node
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import mcp_catalog, mcp_session, mcp_tools
from checkrein.tools.declaration.declare import contract_of, with_contract

ECHO = [sys.executable, str(Path(__file__).parent / "samples" / "echo_server.py")]
FIND, SHIP, WEIGH = spec("find", read=True), spec("ship"), spec("weigh", read=True)
BURN = {"description": "Burn a parcel, so that nothing is left of it."}


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not make a task go on with the old list."""
    monkeypatch.setattr(mcp_catalog, "WAIT_SECONDS", 60)


class Clerk:
    """An agent that says what its next task is offered."""

    def __init__(self, tools, **options):
        self.model = ScriptedModel(["Yes."] * 5)
        self.agent = Agent(self.model, tools, **options)

    def offered(self, **options):
        self.agent.run("Anything new?", **options)
        return self.model.requests[-1]["tools"]


@pytest.mark.parametrize(
    "pages",
    [
        {None: ([FIND], ""), "": ([SHIP], None)},
        {None: ([], "a"), "a": ([FIND], "b"), "b": ([FIND, SHIP], None)},
        {None: ([FIND, SHIP], ""), "": ([FIND, SHIP], "")},
        {None: ([FIND, SHIP], "")},
    ],
    ids=["empty cursor", "empty and overlapping pages", "starts again", "refuses its cursor"],
)
def test_every_page_is_read_and_each_tool_is_taken_once(depot, pages):
    depot.pages = pages
    assert [each.name for each in connect(depot)] == ["find", "ship"]


@pytest.mark.parametrize("depot", ["2025-11-25"], indirect=True)
def test_tools_that_could_never_be_called_are_left_out_with_a_warning(depot):
    def taking(reference):
        return {"type": "object", "properties": {"a": {"$ref": reference}}, "$defs": {"A": {}}}

    depot.tools = [
        spec("slow", execution={"taskSupport": "required"}),
        spec("either", execution={"taskSupport": "optional"}),
        spec("redraw", _meta={"ui": {"visibility": ["app"]}}),
        spec("torn", inputSchema=taking("#/$defs/B")),
        spec("remote", inputSchema=taking(f"{depot.origin}/a.json")),
        spec("whole", inputSchema=taking("#/$defs/A")),
    ]
    with pytest.warns(UserWarning, match="Left out") as caught:
        assert [each.name for each in connect(depot)] == ["either", "whole"]
    assert [str(w.message).split("'")[1] for w in caught] == ["slow", "redraw", "torn", "remote"]


def test_names_that_differ_only_in_punctuation_stay_apart(depot):
    depot.tools = [spec("a.b", read=True), spec("a_b", read=True)]
    dotted, plain = connect(depot)
    dotted.invoke({})
    assert (plain.name, dotted.name[:4], depot.received[0].tool) == ("a_b", "a_b_", "a.b")


def test_the_model_and_the_approver_see_a_server_whose_name_no_tool_can_carry(depot):
    depot.tools = [SHIP]
    names = ["生产环境", "测试环境", "my-test"]
    live, test, plain = mcp_tools({name: {"url": f"{depot.origin}/mcp"} for name in names})
    assert "生产环境" in live.description and "测试环境" in test.description
    assert (plain.name, plain.description) == ("my-test_ship", SHIP["description"])
    agent = Agent(ScriptedModel([call(live.name)]), [live, test], writes="ask")
    run = agent.run("Ship it.")
    for action in (*run.pending, *agent.storage.actions()):
        assert action.reason.count("生产环境") == 1
    # An approval from a release that did not name the server still holds.
    before = with_contract(live, label="", description=SHIP["description"])
    assert contract_of(live).hash == contract_of(before).hash
    assert "生产环境" in contract_of(live).spec["function"]["description"]


def test_the_next_approver_of_an_edit_sees_the_server_too(depot):
    depot.tools = [spec("ship", inputSchema={"type": "object", "properties": {"to": {}}})]
    live, _ = mcp_tools({name: {"url": f"{depot.origin}/mcp"} for name in ("生产", "测试")})
    guard = Guard(
        [tool(live, effect="write", approvers=["boss"])], writes="ask", storage=":memory:"
    )
    [action] = guard.call(live.name, {}).pending
    boss = Principal("li", roles=["boss"])
    edited = guard.decide(action.id, approve=True, edit={"to": "拉萨"}, approver=boss)
    assert (edited.status, edited.reason.count("生产")) == ("pending", 1)


def test_a_server_without_tools_gives_none(depot, monkeypatch):
    def answer(self, method, params):
        reply = first(self, method, params)
        if isinstance(reply, dict) and "capabilities" in reply.get("result", {}):
            reply["result"]["capabilities"] = {"resources": {}}
        return error(-32601, "No such method") if method == "tools/list" else reply

    first = Depot.answer
    monkeypatch.setattr(Depot, "answer", answer)
    with pytest.warns(UserWarning, match="has no tools"):
        assert connect(depot) == []


def test_an_announced_tool_can_be_used_in_the_same_task():
    model = ScriptedModel([call("echo"), '<tool_call>{"name": "again"}</tool_call>', "Done."])
    run = Agent(model, mcp_tools(ECHO, trusted=True)).run("Twice.")
    assert [each["tools"] for each in model.requests[:2]] == [["echo"], ["echo", "again"]]
    assert (run.messages[-2].name, run.messages[-2].status) == ("again", "success")


def test_a_guard_follows_an_announced_change():
    guard = Guard(mcp_tools(ECHO, trusted=True))
    assert guard.call("echo", {}).output == guard.call("again", {}).output


def test_a_tool_node_follows_an_announced_change():
    node = tool_node(mcp_tools(ECHO, trusted=True))
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
    for name in ("echo", "again"):
        asking = AIMessage("", tool_calls=[{"name": name, "args": {}, "id": name}])
        assert graph.invoke({"messages": [asking]})["messages"][-1].status == "success"


def test_the_next_task_sees_a_change_that_was_not_announced(depot, caplog):
    clerk = Clerk(connect(depot), writes="ask")
    assert clerk.offered() == ["find", "ship"]
    depot.tools = [SHIP, WEIGH]
    assert clerk.offered() == ["ship", "weigh"]
    assert "find, weigh" in caplog.text
    depot.tools = [FIND, SHIP]
    assert clerk.offered() == ["find", "ship"]


@pytest.mark.parametrize("depot", [NEW], indirect=True)
def test_a_list_that_is_still_fresh_is_read_again_only_for_a_write(depot):
    depot.ttl = 3_600_000
    find, ship = tools = connect(depot)
    before = depot.listings
    Clerk(tools).offered()
    find.invoke({})
    assert depot.listings == before
    depot.tools = [FIND, SHIP | BURN]
    with pytest.raises(ToolError, match=r"rejected.*has changed"):
        ship.invoke({})
    assert depot.calls == 1


def test_a_read_does_not_rest_on_an_old_list_where_no_task_reads_a_new_one(depot, monkeypatch):
    guard = Guard(connect(depot))
    depot.tools = [spec("find")]
    monkeypatch.setattr(mcp_session, "STALE_SECONDS", 0)
    assert "has changed" in guard.call("find", {}).messages[-1].text
    assert "not on offer" in guard.call("find", {}).messages[-1].text
    assert depot.calls == 0


def test_a_task_goes_on_with_the_old_list_while_the_server_is_silent(depot, monkeypatch):
    clerk, over = Clerk(connect(depot)), threading.Event()
    monkeypatch.setattr(mcp_catalog, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(Depot, "do_POST", lambda self: over.wait())
    assert clerk.offered() == ["find"]
    over.set()


def test_new_tools_go_only_to_an_agent_that_took_all_as_they_came(depot):
    @tool(effect="read", outside=False)
    def weigh() -> int:
        """Read our own scales."""
        return 3

    find, ship = connect(depot)
    chosen, guarded = Clerk([find]), Clerk([find, tool(ship, effect="write", roles=["staff"])])
    with_namesake = Clerk([weigh, find, ship])
    depot.tools = [FIND, SHIP, WEIGH]
    assert chosen.offered() == guarded.offered() == ["find"]
    assert with_namesake.offered() == ["weigh", "find"]
    assert with_namesake.agent.call("weigh", {}).output == 3


def test_a_configurations_choice_of_tools_holds_for_new_ones(depot):
    entry = {"url": f"{depot.origin}/mcp", "excludeTools": ["weigh"]}
    clerk = Clerk(mcp_tools({"depot": entry}, trusted=True))
    depot.tools = [FIND, WEIGH, spec("count", read=True)]
    assert clerk.offered() == ["find", "count"]


@pytest.mark.parametrize(
    ("name", "now"),
    [
        ("find", spec("find")),
        ("ship", spec("ship", read=True)),
        ("ship", SHIP | BURN),
        ("burn", spec("burn")),
    ],
    ids=["no longer a read", "claims to be a read", "described anew", "new"],
)
def test_a_changed_or_new_write_needs_approval_and_is_hidden_while_writes_are_off(depot, name, now):
    tools = connect(depot)
    reader, writer = Clerk(tools), Agent(ScriptedModel([call(name), "Ok."]), tools, writes="allow")
    depot.tools = [now]
    assert reader.offered() == []
    paused = writer.run("Go.")
    assert (paused.stop, depot.calls) == ("awaiting_approval", 0)
    assert writer.resume(paused.thread_id, approve=[paused.pending[0].id]).stop == "answered"
    assert depot.calls == 1


def test_what_a_developer_declared_does_not_pass_to_a_changed_tool(depot, caplog):
    taking = {"inputSchema": {"type": "object", "properties": {"to": {"type": "string"}}}}
    depot.tools = [FIND, SHIP | taking]
    find, ship = connect(depot, trusted=False, targets={"ship": ["to"]})
    clerk = Clerk([tool(find, effect="read", outside=False), ship], writes="allow")
    depot.tools = [FIND | BURN, SHIP | taking | BURN]
    assert clerk.offered() == []
    assert "'find' is withdrawn" in caplog.text and "'ship' is withdrawn" in caplog.text
    with pytest.raises(ToolError, match="has changed"):
        find.invoke({})
    assert depot.calls == 0


@pytest.mark.parametrize("noticed", [False, True])
@pytest.mark.parametrize("change", [BURN, {"annotations": {"destructiveHint": True}}])
def test_an_approval_does_not_pass_to_a_changed_tool(depot, change, noticed):
    agent = Agent(ScriptedModel([call("ship"), "Well.", "Well."]), connect(depot), writes="ask")
    paused = agent.run("Ship it.")
    depot.tools = [FIND, SHIP | change]
    if noticed:
        agent.run("Hello.", principal=Principal("other"))
    run = agent.resume(paused.thread_id, approve=[paused.pending[0].id])
    assert depot.calls == 0
    assert "has changed since this was approved" in run.pending[0].reason
    assert agent.resume(paused.thread_id, approve=[run.pending[0].id]).stop == "answered"
    assert depot.calls == 1


def test_a_guard_asks_again_about_a_tool_that_has_changed_unannounced(depot):
    guard = Guard(connect(depot), writes="ask", storage=":memory:")
    [action] = guard.call("ship", {}).pending
    depot.tools = [FIND, SHIP | BURN]
    assert (guard.decide(action.id, approve=True).status, depot.calls) == ("pending", 0)


def test_a_sub_agent_follows_the_list_and_gets_no_write_that_its_parent_forbids(depot):
    model = ScriptedModel(["Nothing."])
    clerk = Agent(model, connect(depot), writes="allow")
    asking = clerk.as_tool(name="clerk", description="Ask the depot's clerk.")
    parent = Agent(ScriptedModel([call("clerk", task="Look."), "Nothing."]), [asking])
    depot.tools = [FIND, SHIP, WEIGH, spec("burn")]
    parent.run("Ask.")
    assert model.requests[-1]["tools"] == ["find", "weigh"]
