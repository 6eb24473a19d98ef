"""One model turn, for whatever purpose: paid for first, then asked, read and recorded."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, Literal

from langchain_core.messages import AIMessage, message_to_dict

from checkrein.concurrency import Started, home_loop
from checkrein.events import TextEvent
from checkrein.graph.run import Run
from checkrein.models.reading import Reading, read_reply
from checkrein.models.request import Answered, Listener, ModelFailure, Request
from checkrein.state.budget import Stop, Stopped, Usage, exhausted
from checkrein.state.gauges import check_halt
from checkrein.state.schema import Plan, Task
from checkrein.timing import Deadline

Purpose = Literal["step", "context", "summary"]
_LEAST_REPLY = 16  # tokens; with less left in the budget, asking is pointless
_CAPPED_REPLY = 8_000  # a limit that providers accept, for a model with no profile


class Overflow(Stopped):
    """The provider found the request too long."""


@dataclass(frozen=True)
class Turn:
    raw: AIMessage
    reading: Reading


def take_turn(
    request: Request, task: Task, run: Run, purpose: Purpose, plan: Plan | None = None
) -> Turn:
    setup, meter, step = run.setup, run.scope.meter, task["step"] + 1
    check_halt(setup.database)
    request, reserved = _reserve(request, task, run)
    facts: dict[str, Any] = {"purpose": purpose, "context": plan and _shown(plan)}
    retries: list[str] = []
    emit = run.emit if purpose != "context" else None
    on_text = (lambda text: emit(TextEvent(step, text))) if emit else None
    started = time.monotonic()
    try:
        answered = _ask(request, run, on_text, retries.append)
    except ModelFailure as failure:
        # Only an overflow is asked again within the same step.
        meter.add(_minus(Usage(steps=int(failure.kind != "overflow")), reserved))
        facts |= {"seconds": time.monotonic() - started, "failure": failure.kind}
        raw = {"purpose": purpose, "failure": failure.kind}
        run.trace.add("model", step, facts, raw, error=failure.message, retries=retries or None)
        if failure.kind == "deadline":
            raise exhausted(setup.budget, "seconds") from None
        kind = Overflow if failure.kind == "overflow" else Stopped
        raise kind(Stop.model_error, run.redact(failure.message)) from None
    writes = [name for name, each in setup.toolbox.contracts.items() if each.effect == "write"]
    turn = Turn(answered.message, read_reply(answered.message, setup.schemas, writes))
    used = setup.lineup.used(answered, reserved.input_tokens)
    meter.add(_minus(used, reserved))
    facts |= {
        "seconds": time.monotonic() - started,
        "model": answered.model,
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "usage": vars(meter.usage),
    }
    _record(turn, step, facts, retries, run)
    return turn


def _ask(request: Request, run: Run, on_text: Listener | None, on_retry: Listener) -> Answered:
    deadline = run.scope.deadline
    asking = run.setup.asker.ask(request, Deadline(deadline.at), on_text, on_retry)
    work = Started(asking, home_loop())
    try:
        replace(deadline, at=math.inf).wait(work.future)
    finally:
        work.cancel()
    return work.future.result()


def _reserve(request: Request, task: Task, run: Run) -> tuple[Request, Usage]:
    """Spend the step and the prompt, and cap the reply at what the budget still allows."""
    setup, meter = run.setup, run.scope.meter
    prompt = int(request.estimated_tokens * task["scale"])
    capped = setup.budget.cost is not None
    cost = setup.lineup.most_cost(prompt, _LEAST_REPLY) if capped else 0.0
    reserved = Usage(steps=1, input_tokens=prompt, output_tokens=_LEAST_REPLY, cost=cost)
    meter.reserve(reserved)
    dollars = setup.budget.limit("cost") - meter.usage.cost
    affordable = [setup.lineup.affordable(prompt, dollars)] if capped else []
    left = min([setup.budget.limit("tokens") - meter.usage.tokens, *affordable]) + _LEAST_REPLY
    if left < math.inf:
        most = (setup.models[0].profile or {}).get("max_output_tokens") or _CAPPED_REPLY
        request = replace(request, max_tokens=int(min(left, request.max_tokens or most)))
    return request, reserved


def _minus(one: Usage, other: Usage) -> Usage:
    return Usage(**{name: value - getattr(other, name) for name, value in vars(one).items()})


def _shown(plan: Plan) -> dict[str, Any]:
    return {key: value for key, value in plan.items() if key not in ("summary", "newest", "spare")}


def _record(turn: Turn, step: int, facts: dict[str, Any], retries: list[str], run: Run) -> None:
    reading = turn.reading
    calls = [{"tool": call.name, "args": call.args} for call in reading.calls]
    if run.setup.toolbox.sensitive:
        run.redact.learn(calls)
    message = message_to_dict(turn.raw)
    message["data"] = {
        key: value for key, value in message["data"].items() if value or key == "content"
    }
    run.trace.add(
        "model",
        step,
        facts,
        {"purpose": facts["purpose"], "message": message},
        text=reading.text or None,
        calls=calls or None,
        repairs=reading.repairs or None,
        retries=retries or None,
    )
