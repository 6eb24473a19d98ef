"""Which task a message opens. That is told by the message's id and the graph's place."""

from collections.abc import Sequence
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from checkrein.digests import digest
from checkrein.state.schema import UNNAMED


@dataclass(frozen=True)
class Place:
    """Where the agent's graph stands inside a larger one. By default it stands alone."""

    # LangGraph's names for the levels above: `node:task id`, or n for a node's n-th subgraph.
    parents: tuple[str, ...] = ()
    branch: str = ""  # which of a fan-out's `Send`s this is
    retry: int = 0  # how often the parent's node has been tried before
    remembers: bool = True  # its state holds the thread's earlier task

    @property
    def nodes(self) -> list[str]:
        return [parent for parent in self.parents if ":" in parent]

    def opening(self, messages: Sequence[BaseMessage], earlier: str | None) -> str:
        """Equal for two runs that are one task, as after a crash or a rewind."""
        path = [node.partition(":")[0] for node in self.nodes]
        path += [last for last in self.parents[-1:] if last.isdigit()]
        if len(self.nodes) > 1:  # the branches of outer levels show only in what they send
            path.append(_words(messages))
        return "|".join(path) + self.branch + self._name(messages, earlier)

    def turn(self, messages: Sequence[BaseMessage], agent: str) -> str:
        """Equal for all tries of the parent's node."""
        return digest([self.nodes, agent, self._name(messages, None)]) if self.nodes else ""

    def _name(self, messages: Sequence[BaseMessage], earlier: str | None) -> str:
        """A message that came with no id is known by its words, at this point of its thread."""
        name = str(messages[-1].id)
        if name.startswith(UNNAMED) and (self.nodes or self.remembers):
            return UNNAMED + digest([self.nodes, earlier, _words(messages)])
        return name


def _words(messages: Sequence[BaseMessage]) -> str:
    return digest([message.content for message in messages])
