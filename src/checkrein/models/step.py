"""One request to the model: reserve its budget, send it, read the reply and record it."""

import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import AIMessage

from checkrein.events import Event, TextEvent
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.reading import Reading, read_reply
from checkrein.models.reading.schemas import Schemas
from checkrein.models.request import LEAST_REPLY, Answered, ModelBackend, ModelFailure, Request
from checkrein.models.spending import Hold, SpendLimiter
from checkrein.runtime.activity import during
from checkrein.state.budget import Budget, Stop, Stopped, Usage, exhausted
from checkrein.state.gauges import check_halt
from checkrein.state.records import Failed, Purpose, Replied
from checkrein.state.schema import Plan, Task
from checkrein.state.store import TaskStore
from checkrein.state.tasks import note_outside

_SPARE_CALLS = 100  # calls past the budget that each get an error; any more are dropped


class Overflow(Stopped):
    """The provider found the request too long."""


@dataclass(frozen=True)
class Reply:
    raw: AIMessage
    reading: Reading


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model, together with the budget and the storage of one task."""

    asker: ModelBackend
    prices: FallbackChain
    schemas: Schemas
    writes: Collection[str]  # the tools that write
    may_write: bool
    budget: Budget
    allowance: SpendLimiter
    store: TaskStore
    emit: Callable[[Event], None] | None

    @property
    def steps_left(self) -> float:
        return self.store.meter.left("steps")

    async def agreed(self, step: int, ask: Callable[[], Awaitable[Reply]]) -> Reply:
        """Return the reply that the journal holds for this step, or else get one from `ask`."""
        if not self.may_write:
            return await ask()
        store = self.store
        mark, raw = await store.run(store.journal.agreed, step)
        if raw is None:
            reply = await ask()
            if (raw := await store.run(store.journal.agree, step, reply.raw, mark)) is reply.raw:
                return reply
        return await store.run(self.read, raw)

    async def ask(
        self, request: Request, task: Task, purpose: Purpose = "step", plan: Plan | None = None
    ) -> Reply:
        prompt = int(request.estimated_tokens * task["scale"])
        async with self.allowance.held(request, prompt, self.store, self.budget) as hold:
            with during(self.store.id, "model"):
                try:
                    return await self._ask(hold, task["step"] + 1, purpose, plan)
                finally:
                    self.store.meter.promised.pop(self.store.meter, None)

    async def _ask(self, hold: Hold, step: int, purpose: Purpose, plan: Plan | None) -> Reply:
        store, retries = self.store, list[str]()
        request, reserved = await store.run(self._reserve, hold.request, hold.prompt)
        emit, hold.sent = None if request.internal else self.emit, True

        def on_text(text: str) -> None:
            hold.shown.append(text)
            if emit:
                emit(TextEvent(step, text))

        def retract() -> None:
            if emit:
                emit(TextEvent(step, "", retract=True))

        def on_retry(cause: str) -> None:
            retries.append(cause)
            retract()

        started = time.monotonic()
        asked: dict[str, Any] = {"step": step, "purpose": purpose, "plan": plan, "retries": retries}
        try:
            answered = await self.asker.ask(request, store.deadline, emit and on_text, on_retry)
        except ModelFailure as failure:
            retract()
            hold.sent = failure.kind == "deadline"
            asked["seconds"] = time.monotonic() - started
            raise await store.run(self._failed, failure, reserved, asked) from None
        asked["seconds"] = time.monotonic() - started
        return await store.run(self._replied, answered, hold, reserved, asked)

    def _reserve(self, request: Request, prompt: int) -> tuple[Request, Usage]:
        """Charge the step and the prompt, and limit the reply to what the budget still allows."""
        meter = self.store.meter
        check_halt(self.store.database)
        capped = meter.left("cost") < math.inf
        cost = self.prices.most_cost(prompt, LEAST_REPLY) if capped else 0.0
        reserved = Usage(steps=1, input_tokens=prompt, output_tokens=LEAST_REPLY, cost=cost)
        with meter.lock:
            meter.reserve(reserved)
            affordable = self.prices.affordable(prompt, meter.share("cost")) if capped else math.inf
            left = min(meter.share("tokens"), affordable) + LEAST_REPLY
            if left < (request.max_tokens or math.inf):
                request = replace(request, max_tokens=int(left))
            if most := request.max_tokens:
                dollars = self.prices.most_cost(prompt, most) - cost if capped else 0.0
                meter.promised[meter] = Usage(output_tokens=most - LEAST_REPLY, cost=dollars)
        return request, reserved

    def _failed(self, failure: ModelFailure, reserved: Usage, asked: dict[str, Any]) -> Stopped:
        journal, overflow = self.store.journal, failure.kind == "overflow"
        self.store.meter.add(_minus(Usage(steps=0 if overflow else 1), reserved))
        journal.add(Failed(**asked, failure=failure.kind, error=failure.message))
        if failure.kind == "deadline":
            return exhausted(self.budget, "seconds")
        kind = Overflow if overflow else Stopped  # only an overflow is retried within its step
        return kind(Stop.model_error, journal.redact(failure.message))

    def _replied(
        self, answered: Answered, hold: Hold, reserved: Usage, asked: dict[str, Any]
    ) -> Reply:
        store, reply = self.store, self.read(answered.message)
        used = hold.used = self.prices.used(answered, reserved.input_tokens)
        store.meter.add(_minus(used, reserved))
        for tool in reply.reading.outside[:1]:
            note_outside(store.database, store.thread, tool)
        calls = [{"tool": call.name, "args": call.args} for call in reply.reading.calls]
        store.learn(calls)
        entry = Replied(
            **asked,
            message=reply.raw,
            model=answered.model,
            text=reply.reading.text,
            calls=calls,
            repairs=reply.reading.repairs,
            used=used,
            usage=store.meter.usage,
        )
        store.journal.add(entry)
        return reply

    def read(self, raw: AIMessage) -> Reply:
        reading = read_reply(raw, self.schemas, self.writes)
        most = int(min(len(reading.calls), self.budget.calls + _SPARE_CALLS))
        return Reply(raw, replace(reading, calls=reading.calls[:most]))


def _minus(one: Usage, other: Usage) -> Usage:
    return Usage(**{name: value - getattr(other, name) for name, value in vars(one).items()})
