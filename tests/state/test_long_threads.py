"""Opening a long thread reads few checkpoints, and gives what reading them all would."""

import random
import sqlite3
from contextlib import closing

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Overwrite
from support.agents import lookup_tool, scripted

from checkrein.testing import call

THREAD = {"configurable": {"thread_id": "t"}}


def chatting(location):
    def reply(messages):
        asks = messages[-1].text.startswith("Look")
        return call("lookup", key=messages[-1].text) if asks else "Noted."

    return scripted(reply, lookup_tool(), storage=location)[0]


def stored(location, config=THREAD):
    """As LangGraph's own saver reads it, from every checkpoint."""
    stock = PostgresSaver if str(location).startswith("postgres") else SqliteSaver
    with stock.from_conn_string(str(location)) as saver:
        graph = chatting(None).server_graph.copy({"checkpointer": saver})
        return graph.get_state(config).values["messages"]


def test_a_new_worker_reads_only_the_newest_checkpoints_of_a_long_thread(location, monkeypatch):
    with chatting(location) as first:
        for turn in range(45):
            first.run(f"Message {turn}", thread_id="t")
    agent, decoded = chatting(location), []
    serde = agent.graph.checkpointer.serde
    loads = serde.loads_typed
    monkeypatch.setattr(serde, "loads_typed", lambda data: decoded.append(1) or loads(data))
    read = agent.graph.checkpointer.get_tuple
    visits = []
    monkeypatch.setattr(
        agent.graph.checkpointer, "get_tuple", lambda c: visits.append(1) or read(c)
    )

    messages = agent.graph.get_state(THREAD).values["messages"]

    assert len(messages) == 90 and 0 < len(visits) < 25
    assert len(decoded) < 45 * 6  # the thread has so many checkpoints, each with several writes


def test_a_snapshot_in_a_long_thread_replaces_all_before_it(location):
    agent = chatting(location)
    for turn in range(30):
        if turn == 24:
            kept = Overwrite([HumanMessage("A summary.", id="summary")])
            agent.graph.update_state(THREAD, {"messages": kept}, as_node="finish")
        result = agent.run(f"Message {turn}", thread_id="t")
    assert result.messages == stored(location)
    assert [each.text for each in result.messages[:2]] == ["A summary.", "Message 24"]


def test_deleting_a_long_threads_checkpoints_leaves_no_copy_of_its_messages(tmp_path):
    with chatting(tmp_path / "runs.db") as agent:
        for turn in range(25):
            agent.run(f"Message {turn}", thread_id="t")
        with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
            packs = "SELECT count(*) FROM rein_packs"
            assert file.execute(packs).fetchall() != [(0,)]
            agent.graph.checkpointer.delete_thread("t")
            assert file.execute(packs).fetchall() == [(0,)]


def test_workers_branches_and_edits_by_the_host_never_leave_a_stale_thread(location):
    rng, workers, ends = random.Random(0), [chatting(location), chatting(location)], []
    for turn in range(36):
        agent = rng.choice(workers)
        if turn > 20 and rng.random() < 0.3:  # an earlier point becomes the thread's end
            agent.graph.invoke({"messages": [HumanMessage(f"Edit {turn}")]}, rng.choice(ends[-4:]))
        result = agent.run(f"{rng.choice(['Look up', 'Note'])} {turn}", thread_id="t")
        ends.append(agent.graph.get_state(THREAD).config)
        if turn > 20:
            assert result.messages == stored(location)
        for message in result.messages:
            message.content = "changed by the host"
            message.additional_kwargs["seen"] = True
    assert workers[0].graph.get_state(ends[25]).values["messages"] == stored(location, ends[25])

    workers[0].storage.delete("t")
    assert [m.text for m in workers[1].run("Again.", thread_id="t").messages] == [
        "Again.",
        "Noted.",
    ]
