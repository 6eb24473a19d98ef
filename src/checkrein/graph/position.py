"""Which task a message opens. That is told by the message's id and the graph's position.

LangGraph shows a position only in `checkpoint_ns` and `langgraph_path`. No other file reads them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import CALL
from checkrein.state.schema import UNNAMED


@dataclass(frozen=True)
class GraphPosition:
    """Where the agent's graph stands inside a larger one. By default it stands alone."""

    # LangGraph's names for the levels above: `node:task id`, or n for a node's n-th subgraph.
    parents: tuple[str, ...] = ()
    branch: str = ""  # which of a fan-out's `Send`s this is
    checkpoint: str = ""  # the one from which the outermost graph is running
    # Which retry of the parent's node this is, and in which run, or 0 for its first try. A first
    # try numbers its invocations the same in every run, and a retry goes on from wherever it was.
    retry: str | int = 0
    remembers: bool = True  # its state holds the thread's earlier task
    addressed: bool = False  # the caller has named the checkpoint of this graph to go on from
    line: Sequence[Sequence[str]] = ()  # see `line_of`
    edit: bool = False  # its input is a chat client's new wording of an earlier message

    @property
    def nodes(self) -> list[str]:
        return [parent for parent in self.parents if ":" in parent]

    @property
    def path(self) -> list[str]:
        return [node.partition(":")[0] for node in self.nodes]

    @property
    def place(self) -> str:
        """A name that is equal for all of a thread's tasks at this position."""
        return "|".join(self.path) + self.branch

    @property
    def sender(self) -> str:
        """The parent's attempt at its work, which a retry or rewind changes, and the invocation."""
        if not self.nodes:
            return ""
        calls = [node for node in self.nodes if node.startswith(CALL)]
        invocation = "|".join([*self.nodes[:1], *filter(str.isdigit, self.parents[-1:])])
        return f"{self.checkpoint}/{digest([self.retry, calls])} {invocation}"

    @property
    def hears_user(self) -> bool:
        """Whether its requests come from the user, and not from a tool."""
        return not any(node.startswith(CALL) for node in self.nodes)

    def opening(self, messages: Sequence[BaseMessage], earlier: str | None) -> str:
        """Return the task's name in its thread. It is the same after a crash, retry or rewind."""
        path = self.path
        # A call is named by its action. Any other node's id lasts only as its checkpoint does.
        point = path if path and path[-1].startswith(CALL) else self.nodes
        name = str(messages[-1].id)
        if name.startswith(UNNAMED) and (self.nodes or self.remembers):
            # A message that came with no id is known by its words, at this point of its thread.
            name = UNNAMED + digest([point, earlier, _words(messages)])
        # The branches of levels further in show only in what they send.
        sent = [_words(messages)] if len(path) > 1 else []
        return "|".join([*path, *sent]) + self.branch + name

    def sent(self, messages: Sequence[BaseMessage]) -> str:
        """Return a name for a branch's named request that holds in any other branch too."""
        if not self.branch or (name := str(messages[-1].id)).startswith(UNNAMED):
            return ""
        return digest([self.path, name, _words(messages)])


def levels_of(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the levels of the node with these settings, from the outermost graph to itself."""
    return tuple(settings.get("checkpoint_ns", "").split("|"))


def outermost_checkpoint(settings: Mapping[str, Any]) -> str:
    return str(settings.get("checkpoint_map", {}).get("", ""))


def line_of(settings: Mapping[str, Any], levels: Sequence[str]) -> list[list[str]]:
    """Return the way down through these levels: each graph's checkpoint, and its task.

    A task's further invocations are numbered, and so are its retries. Only the last level can tell
    those apart, so a number further out is left out.
    """
    checkpoints, line = settings.get("checkpoint_map", {}), list[list[str]]()
    for depth, level in enumerate(levels):
        if not level.isdigit():
            line.append([str(checkpoints.get("|".join(levels[:depth]), "")), level])
        elif line and depth == len(levels) - 1:
            line[-1][1] += f"|{level}"
    return line


def branch_of(config: RunnableConfig) -> str:
    """Which of a fan-out's `Send`s the node with this config is."""
    path = config.get("metadata", {}).get("langgraph_path", ())
    return "".join(f"[{step}]" for step in path if type(step) is int)


def _words(messages: Sequence[BaseMessage]) -> str:
    return digest([message.content for message in messages])
