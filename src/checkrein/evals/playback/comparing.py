"""Finds where two recordings of one thread first differ, and which pinned versions changed."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from checkrein.evals.playback.backend import NOT_RECORDED
from checkrein.evals.playback.recording import Call, Leg, Task, Turn
from checkrein.redaction import printable
from checkrein.state.budget import Stop
from checkrein.trace.records import PASSED
from checkrein.trace.view import as_text, cut

_SHOWN = 400  # characters of a value
_GOES_ON = "goes on"
_PASSES = "passes every gate"
# Keys sort in the order of events: the step, then reply (0), call (1) or stop (2), then which reply
# or call, then which aspect of it.
_Facts = dict[tuple[int, int, int, int], tuple[str, Any]]


@dataclass(frozen=True)
class Divergence:
    """The first thing that today's code does differently. Its texts are redacted."""

    task: int  # counted from 1 in the thread
    step: int
    what: str
    recorded: str
    now: str

    def __str__(self) -> str:
        where = f"Diverges in task {self.task} at step {self.step}, on {self.what}:"
        return f"{where}\n  recorded: {self.recorded}\n  now:      {self.now}"


def first_difference(
    number: int, then: Task, old: Leg, now: Task, played: int, redact: Callable[[Any], Any]
) -> Divergence | None:
    """Compare one leg of the thread's task `number` with what came after `played` legs today."""
    new = now.legs[played] if played < len(now.legs) else Leg()
    if old.detached:  # a crash may have spread over several legs what takes one today
        newest = {call.source: call for leg in now.legs for call in leg.calls}
        new = new.model_copy(update={"calls": [*newest.values()]})
    before, after = _facts(old, then.answer), _facts(new, now.answer)
    begun = {move.source for move in old.moves if move.begins} - {c.source for c in old.calls}
    for call in new.calls:  # a call that had begun, and then lost its result, had passed the gates
        if call.source in begun and not PASSED.issuperset(call.gates.values()):
            key = (call.step, 1, int(call.source[1:]), 1)
            before[key] = after[key][0], _PASSES
    # A leg whose process died says nothing about what would have followed.
    if not old.stop and old.turns and not old.turns[-1].corrected:
        del before[old.turns[-1].step, 0, len(old.turns) - 1, 0]
    for key in sorted(before.keys() | after.keys() if old.stop else before):
        if before.get(key) == after.get(key):
            continue
        what = (before.get(key) or after[key])[0]
        values = [facts.get(key, ("", None))[1] for facts in (before, after)]
        if key[1] == 2 or key not in before or key not in after:
            # If one side stopped sooner, report the stop. That says more than the missing work.
            ends = [_end(leg, key[0]) for leg in (old, new)]
            if ends[0] != ends[1]:
                what, values = "the stop", ends
        return Divergence(number, key[0], what, *(_words(redact(value)) for value in values))
    return None


def _facts(leg: Leg, answer: Any) -> _Facts:
    facts: _Facts = {}
    for position, turn in enumerate(leg.turns):
        facts[turn.step, 0, position, 0] = "the model's reply", _reading(turn)
    for call in leg.calls:
        for aspect, (name, value) in enumerate(_aspects(call)):
            key = (call.step, 1, int(call.source[1:]), aspect)
            facts[key] = f"{name} {call.source} ({call.tool})", value
    if leg.stop:
        last = max([leg.step, *(turn.step for turn in leg.turns)])
        facts[last, 2, 0, 0] = "the stop", _end(leg, last)
        if leg.stop == Stop.answered:
            facts[last, 2, 0, 1] = "the answer", answer
    return facts


def _end(leg: Leg, step: int) -> str:
    if leg.stop is None or leg.step > step:
        return _GOES_ON
    return f"{leg.stop} ({', '.join(leg.pending)})" if leg.pending else leg.stop.value


def _reading(turn: Turn) -> str:
    if turn.failure:
        return f"failed ({turn.failure})"
    if turn.purpose != "step":
        return f"taken as a {turn.purpose}" + " summary" * (turn.purpose == "context")
    return "sent back for correction" if turn.corrected else "accepted"


def _aspects(call: Call) -> Iterator[tuple[str, Any]]:
    yield "the arguments of call", call.args
    gate, verdict = next(((g, v) for g, v in call.gates.items() if v != "pass"), ("", ""))
    yield "the gates of call", f"{verdict} at the {gate} gate" if gate else _PASSES
    if "shadow" in call.notes or call.repeat:
        yield "the effect of call", "the same write as before" if call.repeat else "shadowed"
    else:
        yield "the effect of call", "carried out"
    if call.message == NOT_RECORDED:
        yield "the result of call", "needs a result that was never recorded"
    else:
        yield "the result of call", f"error {call.error}" if call.error else {"data": call.data}


def _words(value: Any) -> str:
    return "nothing" if value is None else printable(cut(as_text(value), _SHOWN))


def pinned_changes(then: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the recorded value and today's value of each pinned version that changed."""
    now = json.loads(json.dumps(now))
    for name in then:
        old, new = then[name], now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            for key in {**old, **new}:
                if old.get(key) != new.get(key):
                    yield f"{name}.{key}", old.get(key), new.get(key)
        elif old != new:
            yield name, old, new


def context_change(then: Task, now: Task) -> int | None:
    """The first step whose request shrinks or drops other parts of the thread than it did."""
    old, new = ([turn for leg in task.legs for turn in leg.turns] for task in (then, now))
    return next((a.step for a, b in zip(old, new, strict=False) if a.left_out != b.left_out), None)
