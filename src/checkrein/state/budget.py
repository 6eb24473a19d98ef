"""A task's limits, what it has spent, and the rule that names the stop."""

import math
from dataclasses import dataclass
from enum import StrEnum

from checkrein.errors import UsageError


class Stop(StrEnum):
    """Why a run ended. Only `answered` comes with an answer."""

    answered = "answered"
    awaiting_approval = "awaiting_approval"
    max_steps = "max_steps"
    repeated_call = "repeated_call"
    max_calls = "max_calls"
    max_attempts = "max_attempts"
    deadline = "deadline"
    max_tokens = "max_tokens"
    max_cost = "max_cost"
    invalid_reply = "invalid_reply"
    model_error = "model_error"
    outcome_unknown = "outcome_unknown"
    handoff = "handoff"
    refused = "refused"
    halted = "halted"
    awaiting_result = "awaiting_result"
    cancelled = "cancelled"
    spend_cap = "spend_cap"
    superseded = "superseded"


WAITING = frozenset({Stop.awaiting_approval, Stop.awaiting_result})
SUSPENDED = frozenset({Stop.halted, Stop.model_error, Stop.spend_cap})  # until someone resumes it
# The cause of these lies outside the task, so the same task goes on once it is gone.
RESUMABLE = WAITING | SUSPENDED | {Stop.outcome_unknown, Stop.cancelled}


class Stopped(Exception):
    """Ends the task from inside a node. The graph stores it; a caller never sees it."""

    def __init__(self, stop: Stop, detail: str) -> None:
        super().__init__(stop, detail)
        self.stop = stop
        self.detail = detail


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that one task may spend, across pauses and restarts.

    If a reply has more calls than are left, those that fit still run. A hook may pass the deadline
    by a quarter of a second, and `reconcile` by one second. `redact` has no time limit.

    Attributes:
        steps: Replies of the model, including corrections and summaries.
        calls: Tool requests, including refused and cached ones.
        attempts: Executions of your tools, including retries and fallbacks.
        seconds: Active time. Pauses, and loading the embedded model, do not count.
        tokens: Input and output tokens. `None` means no limit.
        cost: US dollars. `None` means no limit. Each model then needs a known price.
        repeats: How often the model may make an identical request.
        corrections: How many unusable replies in a row are sent back to the model.
        summary: Keep the last step for a summary, in case a limit stops the task.
    """

    steps: int = 40
    calls: int = 50
    attempts: int = 100
    seconds: float = 300
    tokens: int | None = None
    cost: float | None = None
    repeats: int = 2
    corrections: int = 3
    summary: bool = False

    def __post_init__(self) -> None:
        least = {"steps": 2 if self.summary else 1, "repeats": 1, "corrections": 0}
        for name in (*_STOPS, "repeats", "corrections"):
            value, floor = getattr(self, name), least.get(name, 0)
            if value is None and name in ("tokens", "cost"):
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not value >= floor:
                raise UsageError(f"Budget.{name} is a number of {floor} or more, not {value!r}.")

    def limit(self, name: str) -> float:
        value = getattr(self, name)
        return math.inf if value is None else float(value)


@dataclass(frozen=True)
class Usage:
    """What a task has spent.

    `cost` is in US dollars, and is 0 when the model has no known price. `cached_tokens` is a part
    of `input_tokens`, and `reasoning_tokens` is a part of `output_tokens`.
    """

    steps: int = 0
    calls: int = 0
    attempts: int = 0
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value - getattr(other, name) for name, value in vars(self).items()})


_STOPS = {
    "seconds": Stop.deadline,
    "steps": Stop.max_steps,
    "calls": Stop.max_calls,
    "attempts": Stop.max_attempts,
    "tokens": Stop.max_tokens,
    "cost": Stop.max_cost,
}


def exhausted(budget: Budget, name: str) -> Stopped:
    return Stopped(
        _STOPS[name], f"The task has used up its budget of {name}={budget.limit(name):g}."
    )


def limit_reached(budget: Budget, spent: Usage, wanted: Usage) -> Stopped | None:
    """Return the stop that `wanted` has run into. `spent` includes it, and all work needs time."""
    for name in _STOPS:
        if (getattr(wanted, name) or name == "seconds") and getattr(spent, name) > budget.limit(
            name
        ):
            return exhausted(budget, name)
    return None
