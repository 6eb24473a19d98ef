"""Continuing a long thread reads only what is new, and gives what reading it all would."""

import random

from langchain_core.messages import HumanMessage
from support.agents import lookup_tool, scripted

from checkrein.testing import call

THREAD = {"configurable": {"thread_id": "t"}}


def chatting(location):
    def reply(messages):
        asks = messages[-1].text.startswith("Look")
        return call("lookup", key=messages[-1].text) if asks else "Noted."

    return scripted(reply, lookup_tool(), storage=location)[0]


def stored(location, config=THREAD):
    """As an agent sees it that remembers nothing."""
    with chatting(location) as fresh:
        return fresh.graph.get_state(config).values["messages"]


def test_a_late_turn_decodes_no_more_from_the_storage_than_an_early_one(location, monkeypatch):
    agent, decoded = chatting(location), []
    serde = agent.graph.checkpointer.serde
    loads = serde.loads_typed
    monkeypatch.setattr(serde, "loads_typed", lambda data: decoded.append(1) or loads(data))
    counts = []
    for turn in range(45):
        decoded.clear()
        agent.run(f"Message {turn}", thread_id="t")
        counts.append(len(decoded))
    assert counts[5] < counts[10] and counts[25] == counts[-1]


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
