import json
from uuid import uuid4

import pytest
from langgraph_sdk import get_sync_client
from support.checkout import ROOT
from support.endpoint import Endpoint, calls
from support.processes import langgraph_dev

pytestmark = pytest.mark.slow

CLICK = {"resume": {"decisions": [{"type": "approve"}]}}
SENDER = '''
from pathlib import Path
from checkrein import Agent, tool

@tool(effect="write")
def send(text: str) -> str:
    """Send a notice to the customer."""
    with Path("sent.txt").open("a") as sent:
        print(text, file=sent)
    return "sent"

agent = Agent("openai:any", [send], writes="ask", storage="ledger.db")
graph, chat = agent.server_graph, agent.replace(chat_ui=True).server_graph
'''


def reply(request):
    last = request["messages"][-1]
    if last["role"] == "tool" and request["messages"][-3]["content"] == "twice":
        return calls(("send", {"text": "once more"}))
    if last["role"] == "tool":
        said = json.loads(last["content"]).get("data")
        return f"It says this. {said}".translate(dict.fromkeys(b"{}[]"))
    if str(last["content"]).startswith("Hello"):
        return f"{last['content']} {uuid4()}"
    if request["tools"][0]["function"]["name"] == "send":
        return calls(("send", {"text": last["content"]}))
    if request["tools"][0]["function"]["name"] == "find_order":
        return calls(("refund", {"order": "A3", "euros": 400}))
    return calls(("search_documents", {"query": "kettle return"}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The project's own langgraph.json, and two graphs more."""
    folder = tmp_path_factory.mktemp("studio")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "sender.py").write_text(SENDER)
    config = json.loads((ROOT / "langgraph.json").read_text())
    config["graphs"] |= {"sender": "./sender.py:graph", "chat": "./sender.py:chat"}
    (folder / "langgraph.json").write_text(json.dumps(config))
    homes = {name: str(folder / name) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
    with Endpoint(reply) as model, langgraph_dev(folder, model.env() | homes) as url:
        yield get_sync_client(url=url, api_key=None), folder


@pytest.fixture
def sent(server):
    (file := server[1] / "sent.txt").write_text("")
    return lambda: file.read_text().splitlines()


def ask(text, **more):
    return {"messages": [{"type": "human", "content": text, **more}]}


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


def test_approval_goes_through_the_server_and_survives_bad_decisions(server, sent):
    client, _ = server
    thread = client.threads.create()["thread_id"]
    paused = client.runs.wait(thread, "sender", input=ask("你好"))
    [request] = paused["__interrupt__"][0]["value"]["action_requests"]
    assert (request["name"], request["args"]) == ("send", {"text": "你好"})
    for bad in ("yes", CLICK["resume"], {"decisions": [{"type": "approve", "action_id": "other"}]}):
        assert client.runs.wait(thread, "sender", command={"resume": bad})["__interrupt__"]
    assert not sent()
    good = {"decisions": [{"type": "approve", "action_id": request["id"]}], "approver": "ann"}
    assert client.runs.wait(thread, "sender", command={"resume": good})["stop"] == "answered"
    client.runs.wait(thread, "sender", command={"resume": good})
    assert sent() == ["你好"]


def test_the_guarded_langchain_agent_asks_through_the_server(server):
    client, _ = server
    thread = client.threads.create()["thread_id"]
    paused = client.runs.wait(thread, "refunds", input=ask("Refund order A3."))
    [request] = paused["__interrupt__"][0]["value"]["action_requests"]
    good = {"decisions": [{"type": "approve", "action_id": request["id"]}]}
    state = client.runs.wait(thread, "refunds", command={"resume": good})
    assert "Refunded 400 euros" in state["messages"][-1]["content"]


class Page:
    """Sends what Agent Chat UI sends: each run goes on from the checkpoint that the page shows."""

    def __init__(self, server, graph):
        self.client, self.graph = server[0], graph
        self.thread, self.history = self.client.threads.create()["thread_id"], []

    @property
    def messages(self):
        return self.history[0]["values"]["messages"]

    @property
    def head(self):
        return self.history[0]["checkpoint"] if self.history else None

    def before(self, message):
        holding = [s for s in self.history if message in s["values"].get("messages", ())]
        return holding[-1]["parent_checkpoint"]

    def submit(self, given, checkpoint=None, command=None):
        parts = self.client.runs.stream(
            self.thread,
            self.graph,
            input=given,
            command=command,
            checkpoint=checkpoint or self.head,
            stream_mode=["values", "messages-tuple", "custom"],
        )
        assert not [part.data for part in parts if part.event == "error"]
        self.history = self.client.threads.get_history(self.thread, limit=10)


@pytest.mark.parametrize("graph", ["sender", "chat"])
def test_regenerate_and_edit_start_a_branch_that_goes_on(server, graph):
    page = Page(server, graph)
    page.submit(ask("Hello"))
    first = page.messages[1]
    page.submit(None, page.before(first))
    assert len(page.messages) == 2 and page.messages[1]["content"] != first["content"]
    page.submit(ask("Hello, Ann"))
    page.submit(ask("Hello, Bo"), page.before(page.messages[2]))
    said = [message["content"][:9] for message in page.messages]
    assert len(said) == 4 and said[2:] == ["Hello, Bo"] * 2


@pytest.mark.parametrize(("text", "pauses"), [("你好", 1), ("twice", 2)])
def test_edit_replaces_a_task_that_is_longer_than_the_pages_history(server, sent, text, pauses):
    page = Page(server, "chat")
    page.submit(ask("Hello", id="1"))
    page.submit(ask(text, id="2"))
    for _ in range(pauses):
        page.submit({}, command=CLICK)
    page.submit(ask("Hello, Bo"), page.before(page.messages[2]))
    said = [message["content"][:6].strip() for message in page.messages]
    assert said == ["Hello", "Hello", "Hello,", "Hello,"] and len(sent()) == pauses


def test_a_doubled_click_does_not_approve_the_next_pause(server, sent):
    page = Page(server, "chat")
    page.submit(ask("twice"))
    shown = page.head
    page.submit({}, shown, CLICK)
    page.submit({}, shown, CLICK)
    assert sent() == ["twice"] and page.history[0]["next"] == ["approve"]
    page.client.runs.wait(page.thread, "chat", command=CLICK)  # it names no checkpoint
    assert sent() == ["twice"]
    page.history = page.client.threads.get_history(page.thread)
    page.submit({}, command=CLICK)
    assert sent() == ["twice", "once more"] and page.history[0]["values"]["stop"] == "answered"


def test_mark_as_resolved_rejects_and_a_late_click_does_not_undo_that(server, sent):
    page = Page(server, "chat")
    page.submit(ask("你好"))
    shown = page.head
    for command in ({"goto": "__end__"}, CLICK):
        page.submit({}, shown, command)
        assert not sent() and not page.history[0]["next"]
        assert "A person rejected this" in page.messages[2]["content"]
