"""Plans one request: the tools on offer, and as much of the thread as the window holds."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from checkrein.context import eviction, prompt
from checkrein.context.backlog import backlog_of, excerpt, size_of
from checkrein.context.offer import Offer
from checkrein.context.policy import ContextPolicy
from checkrein.context.selection import oldest_first
from checkrein.errors import UsageError
from checkrein.models.request import Request
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.media import Bodies
from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.budget import Stop, Stopped
from checkrein.state.history import History
from checkrein.state.schema import Plan, Task
from checkrein.tools.declaration.control import FINAL_ANSWER, READ_RESULT

_FRAME = 20  # tokens of a chat template around the instructions and the notes
_EXCERPT = 2_000  # tokens, at most, of what waits for a summary


@dataclass
class Window:
    """Plans which messages and tools fit in one task's requests."""

    size: int
    page: int  # tokens of a result that are shown at once
    system: str
    offer: Offer
    policy: ContextPolicy
    stable: bool  # the provider caches or signs the prefix, so no tool may join late
    read_pins: Callable[[], prompt.Pins] = list
    fetch_attachments: (
        Callable[[list[BaseMessage]], Awaitable[tuple[list[BaseMessage], Bodies]]] | None
    ) = None
    work: Callable[..., Awaitable[Any]] = on_thread  # runs the selection policy
    _pins: prompt.Pins | None = None  # as they were when the last plan was made

    @property
    def summary_tokens(self) -> int:
        return min(600, self.size // 8) if self.policy.summarise else 0

    def room(self, task: Task) -> int:
        """Return the estimated tokens that a request of this task should stay within."""
        most = int(self.size / task["scale"])
        return min(most, task.get("room", most))

    async def plan(
        self, task: Task, earlier: Plan | None, history: History, extra: int = 0
    ) -> Plan:
        """`extra` tokens are held free for a closing request."""
        await self.offer.toolbox.refresh(if_expired=not task["step"])
        self._pins = self.read_pins()
        tools, choice = self.offer.make(
            history, earlier["tools"] if earlier and task["step"] else ()
        )
        if FINAL_ANSWER in self.offer.toolbox.own and task["corrections"] >= 2 and choice == "auto":
            choice = FINAL_ANSWER  # forced late, since some providers refuse any forced choice
        fixed = self._fixed(tools) + estimate_tokens(prompt.notes(self._pins)) + extra
        most = int(self.size / task["scale"])
        aim = self.room(task)  # the provider may yet take more
        # The first eviction brings a note, a tool and perhaps a summary, which need room too.
        reserve = 60 + self.offer.tokens([READ_RESULT.name]) + self.summary_tokens
        spans, always = earlier["spans"] if earlier else [], self.stable or history.paged
        size, select = eviction.size(spans, history), self.policy.select
        if size > aim - fixed - (reserve if spans or always else 0) or select is not oldest_first:
            spans = await self.work(eviction.evict, spans, history, aim - fixed - reserve, select)
            size = eviction.size(spans, history)
        if tools and (spans or always):
            tools.append(READ_RESULT.name)
        tokens = fixed + (reserve if spans or always else 0) + size
        if tokens > most:
            raise Stopped(Stop.model_error, _too_large(tokens, most))
        standing = sum(history.entries[i].tokens for i in (*history.system, history.task.request))
        plan = Plan(
            tools=tools,
            choice=choice,
            entries=len(history.entries),
            newest=history.entries[-1].messages[0].id,
            spans=spans,
            tokens=tokens,
            spare=max(aim, tokens) - fixed - reserve - standing,
        )
        if earlier and "summary" in earlier:
            plan["summary"] = earlier["summary"]
        if self.policy.summarise and (backlog := backlog_of(plan, earlier)):
            quoted = excerpt(backlog, history, min(aim - tokens, self.size // 4, _EXCERPT))
            backlog["excerpt"] = sum(map(size_of, quoted))
            plan["backlog"] = backlog
            plan["tokens"] += backlog["excerpt"]
        return plan

    async def request(self, plan: Plan, history: History) -> Request:
        pins = self.read_pins() if self._pins is None else self._pins
        contracts = self.offer.toolbox.contracts
        tools = [contracts[name].spec for name in plan["tools"] if name in contracts]
        messages, files = prompt.render(plan, history, self.system, pins), Bodies()
        if history.has_attachments and self.fetch_attachments:
            messages, files = await self.fetch_attachments(messages)
        tokens = plan["tokens"]
        return Request(messages, tools, plan["choice"], estimated_tokens=tokens, attachments=files)

    def check_fits(self, history: History) -> None:
        """Refuse a task that could never be sent, before anything is stored."""
        try:
            tools, _ = self.offer.make(history)
        except Stopped as stopped:
            raise UsageError(stopped.detail) from None
        if (tokens := self._fixed(tools) + history.entries[0].tokens) > self.size:
            raise UsageError(_too_large(tokens, self.size))

    def _fixed(self, tools: list[str]) -> int:
        return _FRAME + estimate_tokens(self.system) + self.offer.tokens(tools)


def still_holds(plan: Plan | None, history: History) -> bool:
    """Spans name entries by position, which is right only if messages were just appended."""
    if not plan or plan["entries"] > len(history.entries):
        return False
    return history.entries[plan["entries"] - 1].messages[0].id == plan["newest"]


def _too_large(tokens: int, window: int) -> str:
    return (
        f"The instructions, tools, task and newest results take about {tokens:,} tokens, "
        f"and the window holds {window:,}. Shorten them, or raise `window`."
    )
