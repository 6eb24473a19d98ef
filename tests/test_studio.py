import json
from pathlib import Path

import pytest
from langgraph_sdk import get_sync_client
from support.endpoint import Endpoint, calls
from support.processes import langgraph_dev

ROOT = Path(__file__).parent.parent
SENDER = '''
from pathlib import Path
from checkrein import Agent, tool

@tool(effect="write")
def send(text: str) -> str:
    """Send a notice to the customer."""
    with Path("sent.txt").open("a") as sent:
        print(text, file=sent)
    return "sent"

graph = Agent("openai:any", [send], writes="ask", storage="ledger.db").server_graph
'''


def reply(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return f"It says this. {json.loads(last['content'])['data']}".translate(
            dict.fromkeys(b"{}[]")
        )
    if request["tools"][0]["function"]["name"] == "send":
        return calls(("send", {"text": last["content"]}))
    return calls(("search_documents", {"query": "kettle return"}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The project's own langgraph.json, and one graph more."""
    folder = tmp_path_factory.mktemp("studio")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "sender.py").write_text(SENDER)
    config = json.loads((ROOT / "langgraph.json").read_text())
    config["graphs"]["sender"] = "./sender.py:graph"
    (folder / "langgraph.json").write_text(json.dumps(config))
    homes = {name: str(folder / name) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
    with Endpoint(reply) as model, langgraph_dev(folder, model.env() | homes) as url:
        yield get_sync_client(url=url, api_key=None), folder


def ask(text):
    return {"messages": [{"type": "human", "content": text}]}


def test_every_graph_is_served_with_chat_input(server):
    client, _ = server
    for assistant in client.assistants.search():
        schema = client.assistants.get_schemas(assistant["assistant_id"])["input_schema"]
        assert list(schema["properties"]) == ["messages"] and "HumanMessage" in schema["$defs"]


def test_a_chat_streams_shows_its_context_and_goes_on(server):
    client, _ = server
    thread = client.threads.create()["thread_id"]
    modes = ["updates", "messages-tuple"]
    parts = list(client.runs.stream(thread, "documents", input=ask("Kettle?"), stream_mode=modes))
    nodes = [name for part in parts if part.event == "updates" for name in part.data]
    assert nodes[:5] == ["begin", "assemble_context", "model", "validate_tools", "execute_tools"]
    assert sum(part.event == "messages" for part in parts) > 10
    state = client.threads.get_state(thread)["values"]
    assert state["stop"] == "answered" and "30 days" in state["answer"]
    assert state["context"]["tools"] == ["search_documents", "calculator", "read_result"]
    assert len(client.runs.wait(thread, "documents", input=ask("Again?"))["messages"]) == 8


def test_approval_goes_through_the_server_and_survives_bad_decisions(server):
    client, folder = server
    thread = client.threads.create()["thread_id"]
    paused = client.runs.wait(thread, "sender", input=ask("你好"))
    [request] = paused["__interrupt__"][0]["value"]["action_requests"]
    assert (request["name"], request["args"]) == ("send", {"text": "你好"})
    for bad in ("yes", {"decisions": [{"type": "approve", "action_id": "other"}]}):
        assert client.runs.wait(thread, "sender", command={"resume": bad})["__interrupt__"]
    assert not (folder / "sent.txt").exists()
    good = {"decisions": [{"type": "approve", "action_id": request["id"]}], "approver": "ann"}
    assert client.runs.wait(thread, "sender", command={"resume": good})["stop"] == "answered"
    client.runs.wait(thread, "sender", command={"resume": good})
    assert (folder / "sent.txt").read_text() == "你好\n"
