import asyncio
import json
import sys
from pathlib import Path

import pytest

from checkrein import Agent, CheckreinError, tool
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import (
    calculator,
    document_search,
    http_reader,
    mcp_tools,
    python_sandbox,
)

SHOP = [sys.executable, str(Path(__file__).parent / "samples" / "shop_server.py")]


def results(run):
    return [json.loads(message.text) for message in run.messages if message.type == "tool"]


@pytest.fixture(scope="module")
def shop():
    return mcp_tools(SHOP, trusted=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("in_loop", [False, True])
def test_every_builtin_tool_runs_side_by_side(folder, shop, in_loop):
    (folder / "returns.md").write_text("Kettles: 45 days.")
    calls = [
        call("search_documents", query="kettle"),
        call("calculator", expression="0.1 + 0.2"),
        call("run_python", code="sum(range(5))"),
        call("read_url", url="http://localhost/"),
        call("shop_status"),
    ]
    tools = [document_search(folder), calculator, python_sandbox(), http_reader(), shop[0]]
    agent = Agent(ScriptedModel([calls, "Done."]), tools=tools)
    found, summed, ran, fetched, status = results(
        asyncio.run(agent.arun("Go")) if in_loop else agent.run("Go")
    )
    assert found["data"] == {"passages": [{"source": "returns.md", "text": "Kettles: 45 days."}]}
    assert (summed["data"]["result"], ran["data"]["value"]) == ("0.3", "10")
    assert fetched["error"]["code"] == "forbidden"
    assert status["data"]["pid"]


def test_after_reading_documents_a_write_needs_approval(folder):
    (folder / "returns.md").write_text("Kettles: 45 days.")
    sent = []

    @tool(effect="write")
    def send(text: str) -> None:
        """Send a message to the customer."""
        sent.append(text)

    model = ScriptedModel([call("search_documents", query="kettle"), call("send", text="45")])
    run = Agent(model, tools=[document_search(folder), send], writes="allow").run("Go")
    assert (run.stop, sent) == ("awaiting_approval", [])


def test_an_mcp_write_is_validated_and_waits_for_approval(shop):
    model = ScriptedModel([call("add_note", text=1.5), call("add_note", text="你好"), "Done."])
    agent = Agent(model, tools=shop, writes="ask")
    paused = agent.run("Go")
    assert results(paused)[0]["error"]["code"] == "invalid_arguments"
    assert shop[0].invoke({})["notes"] == []
    assert agent.resume(paused.thread_id, approve=[paused.pending[0].id]).stop == "answered"
    assert shop[0].invoke({})["notes"] == ["你好"]


def test_an_mcp_write_whose_server_dies_is_not_repeated(shop):
    agent = Agent(ScriptedModel([call("add_note", text="crash")]), tools=shop, writes="allow")
    run = agent.run("Go")
    assert (run.stop, run.usage.attempts) == ("outcome_unknown", 1)


def test_an_mcp_tool_can_be_given_targets():
    tools = mcp_tools(SHOP, trusted=True, targets={"add_note": ["text"]})
    script = [call("shop_status"), *(call("add_note", text=text) for text in ("茶叶", "咖啡"))]
    run = Agent(ScriptedModel(script), tools=tools, writes="allow").run("记下茶叶")
    assert [action.args["text"] for action in (*run.actions, *run.pending)] == ["茶叶", "咖啡"]
    with pytest.raises(CheckreinError, match="targets names 'note', but the tools are: shop_"):
        mcp_tools(SHOP, targets={"note": ["text"]})
