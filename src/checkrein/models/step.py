"""One request to the model: reserve its budget, send it, read the reply and record it."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import AIMessage

from checkrein.events import Event, TextEvent
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.reading import Reading, read_reply
from checkrein.models.reading.schemas import Schemas
from checkrein.models.request import LEAST_REPLY, Answered, ModelBackend, ModelFailure, Request
from checkrein.models.spending import Hold, SpendLimiter
from checkrein.runtime.activity import during
from checkrein.state import calls, journal, tasks
from checkrein.state.budget import Budget, Stop, Stopped, Usage, exhausted
from checkrein.state.halts import check_halt
from checkrein.state.journal import Draft, Stored
from checkrein.state.records import Corrected, Failed, Purpose, Replied, dump_update
from checkrein.state.schema import Plan, Task, Update
from checkrein.state.store import TaskStore
from checkrein.state.threads import note_outside

_SPARE_CALLS = 100  # calls past the budget that each get an error; any more are dropped


class Overflow(Stopped):
    """The provider found the request too long."""


@dataclass(frozen=True)
class Reply:
    raw: AIMessage
    reading: Reading
    update: Update = field(
        default_factory=dict
    )  # for the reply of a step: what it does to the state


@dataclass(frozen=True)
class Keeping:
    """How the reply of a step is kept."""

    # From a reply, and how many of its calls the budget allows, to the change that it makes to the
    # state and the correction that it gets.
    changes: Callable[[Reply, int], tuple[Update, str | None]]
    replaces: int | None = None  # the journal's number for a reply that a rewind has left behind


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model, together with the budget and the storage of one task."""

    backend: ModelBackend
    prices: FallbackChain
    schemas: Schemas
    writes: Collection[str]  # the tools that write
    budget: Budget
    limiter: SpendLimiter
    store: TaskStore
    emit: Callable[[Event], None] | None

    @property
    def steps_left(self) -> float:
        return self.store.meter.left("steps")

    def recorded(self, step: int, keeping: Keeping) -> Reply | Keeping:
        """Return the step's reply if it has had one that binds, or else how to keep a new one.

        A second reply could word the same write differently, and look like a new write. So only a
        finished task may be rewound and asked anew, and not to before one of its actions.
        """
        store, database = self.store, self.store.database
        with store.event():
            store.check_not_superseded()
            if not (stored := journal.find(database, store.id, journal.reply_key(step))):
                return keeping
            task = tasks.get(database, store.id)
            # If it has finished only since this run took it up, this run is a rival, and no rewind.
            is_rewound = task and task.is_finished and store.task.is_finished
            if is_rewound and not calls.acted_since(database, store.id, step):
                return replace(keeping, replaces=stored.number)
        return self._reused(stored, keeping)

    def _reused(self, stored: Stored, keeping: Keeping) -> Reply:
        reply, store = self.read(AIMessage(**stored.raw["message"]["data"])), self.store
        update, _ = keeping.changes(reply, stored.raw.get("allowed", len(reply.reading.calls)))
        if store.task.host == "agent":
            with store.event():
                raw = {"update": dump_update(update | {"node": "model"})}
                store.append(Draft(stored.record.step, "update", None, raw))
        return replace(reply, update=update)

    async def ask(
        self,
        request: Request,
        task: Task,
        purpose: Purpose,
        plan: Plan | None = None,
        keeping: Keeping | None = None,
    ) -> Reply:
        prompt = int(request.estimated_tokens * task["scale"])
        async with self.limiter.held(request, prompt, self.store, self.budget) as hold:
            with during(self.store.id, "model"):
                try:
                    return await self._ask(hold, task["step"] + 1, purpose, plan, keeping)
                finally:
                    self.store.meter.promised.pop(self.store.meter, None)

    async def _ask(
        self, hold: Hold, step: int, purpose: Purpose, plan: Plan | None, keeping: Keeping | None
    ) -> Reply:
        store, retries = self.store, list[str]()
        request, reserved = await store.run(self._reserve, hold.request, hold.prompt)
        emit, hold.sent = None if request.internal or request.held else self.emit, True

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
            answered = await self.backend.ask(request, store.deadline, emit and on_text, on_retry)
        except ModelFailure as failure:
            hold.sent = failure.kind == "deadline"
            if not hold.sent:  # what was read before a deadline stands
                retract()
            asked["seconds"] = time.monotonic() - started
            raise await store.run(self._failed, failure, reserved, asked) from None
        asked["seconds"] = time.monotonic() - started
        return await store.run(self._replied, answered, hold, reserved, asked, keeping)

    def _reserve(self, request: Request, prompt: int) -> tuple[Request, Usage]:
        """Charge the step and the prompt, and limit the reply to what the budget still allows."""
        meter = self.store.meter
        capped = meter.left("cost") < math.inf
        cost = self.prices.most_cost(prompt, LEAST_REPLY) if capped else 0.0
        reserved = Usage(steps=1, input_tokens=prompt, output_tokens=LEAST_REPLY, cost=cost)
        with self.store.event():
            check_halt(self.store.database, self.store.task.principal)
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
        store, overflow = self.store, failure.kind == "overflow"
        draft = store.draft(Failed(**asked, failure=failure.kind, error=failure.message))
        with store.event():
            store.meter.add(Usage(steps=0 if overflow else 1) - reserved)
            store.append(draft)
        if failure.kind == "deadline":
            return exhausted(self.budget, "seconds")
        if failure.kind == "filtered":
            return Stopped(Stop.refused, store.redact(failure.message))
        kind = Overflow if overflow else Stopped  # only an overflow is retried within its step
        return kind(Stop.model_error, store.redact(failure.message))

    def _replied(
        self,
        answered: Answered,
        hold: Hold,
        reserved: Usage,
        asked: dict[str, Any],
        keeping: Keeping | None,
    ) -> Reply:
        """Record a reply, pay for it and count its calls, as one event."""
        store, reply, step = self.store, self.read(answered.message), asked["step"]
        used = hold.used = self.prices.used(answered, reserved.input_tokens)
        wanted = [{"tool": call.name, "args": call.args} for call in reply.reading.calls]
        store.redact.learn(wanted)
        entry = Replied(
            **asked,
            message=reply.raw,
            model=answered.model,
            text=reply.reading.text,
            calls=wanted,
            repairs=reply.reading.repairs,
            used=used,
        )
        draft, key = store.draft(entry), journal.reply_key(step)
        update, feedback = keeping.changes(reply, len(wanted)) if keeping else ({}, None)
        correction = store.draft(Corrected(step, feedback)) if feedback else None
        count = len(update.get("calls", ()))
        with store.event():
            for tool in reply.reading.outside[:1]:
                note_outside(store.database, store.thread, tool)
            first = keeping and self._rival(step, keeping)
            allowed = store.meter.take_calls(0 if first else count, used - reserved)
            if keeping and not first:
                update = update if allowed == count else keeping.changes(reply, allowed)[0]
                raw = {**(draft.raw or {}), "allowed": allowed}
                if store.task.host == "agent":
                    raw["update"] = dump_update(update | {"node": "model"})
                draft = replace(draft, key=key, raw=raw)
            store.append(draft, usage=vars(store.meter.usage))
            if correction and not first:
                store.append(correction)
        return self._reused(first, keeping) if keeping and first else replace(reply, update=update)

    def _rival(self, step: int, keeping: Keeping) -> Stored | None:
        """Return the reply that another process has recorded for the step in the meantime."""
        store = self.store
        if store.lease and keeping.replaces is None:  # no other can record while we hold the thread
            return None
        stored = journal.find(store.database, store.id, journal.reply_key(step))
        if stored and stored.number == keeping.replaces:
            journal.leave_branch(store.database, store.id, step)
            return None
        return stored

    def read(self, raw: AIMessage) -> Reply:
        reading = read_reply(raw, self.schemas, self.writes)
        most = int(min(len(reading.calls), self.budget.calls + _SPARE_CALLS))
        return Reply(raw, replace(reading, calls=reading.calls[:most]))
