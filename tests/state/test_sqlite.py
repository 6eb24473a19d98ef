import itertools
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from support.agents import scripted

from checkrein import Budget, StorageError, tool
from checkrein.state.schema import merge_messages
from checkrein.testing import call

PROGRAM = """
import sys
from checkrein import Agent
from checkrein.testing import ScriptedModel
model = ScriptedModel(lambda messages: "|".join(m.content for m in messages if m.type == "human"))
print(Agent(model, storage=sys.argv[1]).run(sys.argv[3], thread_id=sys.argv[2]).answer)
"""


def start(path, thread, text):
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, path, thread, text], stdout=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_processes_can_race_for_a_new_file_and_continue_each_others_threads(tmp_path):
    path = tmp_path / "运行.db"
    racing = [start(path, f"t{n}", f"第{n}问") for n in range(3)]
    assert [process.communicate()[0] for process in racing] == [f"第{n}问\n" for n in range(3)]
    assert start(path, "t1", "next").communicate()[0] == "第1问|next\n"
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_thread_grows_linearly_and_500_rounds_stay_under_12_mb(tmp_path):
    def size(rounds):
        numbers = itertools.count()
        page = tool(
            lambda n: os.urandom(512).hex(),
            effect="read",
            outside=False,
            name="page",
            description="Read one page of text.",
        )
        path, budget = (
            tmp_path / f"{rounds}.db",
            Budget(steps=rounds, calls=rounds, attempts=rounds),
        )
        agent, _ = scripted(
            lambda _: call("page", n=next(numbers)), page, storage=path, budget=budget
        )
        with agent:
            assert agent.run("go").usage.attempts == rounds
        return path.stat().st_size

    small, large = size(50), size(500)
    assert large <= 12_000_000 and large <= 11 * small


def garbage(path):
    path.write_bytes(b"these are someone's notes, not a database" * 100)


def truncated(path):
    path.write_bytes(path.read_bytes()[:6000])


def newer(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("INSERT INTO rein_format VALUES (99)")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (garbage, "not a SQLite file"),
        (truncated, "corrupt"),
        (newer, "format 99"),
        (lambda path: path.chmod(0o444), "read-only"),
    ],
)
def test_an_unusable_file_is_named_and_left_untouched(tmp_path, spoil, message):
    path = tmp_path / "runs.db"
    with scripted(["ok"], storage=path)[0] as agent:
        agent.run("go")
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StorageError, match=f"runs.db.*{message}"):
        scripted(["ok"], storage=path)[0].run("go")
    assert path.read_bytes() == before


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StorageError, match="folder"):
        scripted([], storage=tmp_path / "nowhere" / "runs.db")


IDS = st.sampled_from("abcd")
MESSAGES = st.one_of(
    st.builds(HumanMessage, IDS, id=st.none() | IDS),
    st.builds(lambda i, c: AIMessage("", id=i, tool_calls=[{**call("t"), "id": c}]), IDS, IDS),
    st.builds(ToolMessage, IDS, id=st.none() | IDS, tool_call_id=IDS),
    st.builds(lambda i: RemoveMessage(id=i), IDS),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(MESSAGES, max_size=3), max_size=6))
def test_a_thread_is_rebuilt_the_same_however_its_writes_are_batched(writes):
    stepwise = []
    for write in writes:
        stepwise = merge_messages(stepwise, [write])
    assert merge_messages([], writes) == stepwise
