"""Gives a reply's calls their place in the thread: an id that is unique there, and a source."""

import re
from dataclasses import replace

from checkrein.guard.verdicts import Call
from checkrein.models.reading import Reading
from checkrein.runtime.digests import digest
from checkrein.state.history import History

_USABLE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,40}")


def name_calls(reading: Reading, task: str, history: History) -> list[Call]:
    calls: dict[str, Call] = {}
    for number, asked in enumerate(reading.calls, history.calls + 1):
        call_id, repairs = asked.id or "", list(asked.repairs)
        if not _USABLE_ID.fullmatch(call_id) or call_id in history.call_ids or call_id in calls:
            repairs += ["replaced a reused or unusable id"] * bool(call_id)
            call_id = digest([task, number])[:9]  # the one shape that Mistral accepts
        calls[call_id] = Call(call_id, asked.name, asked.args, f"S{number}", repairs, asked.problem)
    return list(calls.values())


def with_ids(reading: Reading, task: str, history: History) -> Reading:
    named = zip(reading.calls, name_calls(reading, task, history), strict=True)
    return replace(reading, calls=[replace(asked, id=call.id) for asked, call in named])
