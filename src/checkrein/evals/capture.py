"""A stored run as an evaluation case. It is made from the redacted trace, so it can be shared."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from checkrein.errors import UsageError
from checkrein.evals.casefiles import JSON_LINES, parse_cases
from checkrein.jsondata import leaves
from checkrein.textfiles import read_text
from checkrein.tools import control
from checkrein.tools.contract import Contract
from checkrein.trace.records import Trace

MASK = "[redacted:"
_OWN = {c.name for c in vars(control).values() if isinstance(c, Contract)} | {control.FINAL_ANSWER}
_WORDING = r"\S\s+\S+\s+\S+\s+\S|[^\x00-\x7f]{12}|.{64}"
_UNSTABLE = re.compile(rf"{re.escape(MASK)}|\A\[?S\d+\]?\Z|{_WORDING}", re.DOTALL)


def case_from_run(traces: list[Trace]) -> dict[str, Any]:
    """The last of a thread's `traces`, as a case that expects what happened."""
    *earlier, trace = traces
    if not trace.of("stop"):
        raise UsageError("That task is unfinished. Resume its thread first.")
    if any("attachments" in each.of("start")[0].data for each in traces):
        raise UsageError(
            "A case cannot hold a task's attachments. Keep this run with: "
            "checkrein replay THREAD --save FILE"
        )
    start, end = trace.of("start")[0].data, trace.of("stop")[-1].data
    decided = [r.data["decision"] for t in (*earlier, trace) for r in t.of("approval")][-1:]
    calls = _calls(trace)
    written = [r.data["tool"] for t in earlier for r in t.of("call") if r.data["action"]]
    used = [r.data["tool"] for t in (*earlier, trace) for r in t.of("call")] if written else []
    expect = {
        "stop": end["stop"],
        "output": _stable(end.get("output") or {}),
        "calls": calls,
        # Writes of the earlier tasks need leave too, and this is the only field that gives it.
        "allowed_tools": sorted(set(used) - _OWN),
    }
    case = {
        "id": f"run-{trace.task_id[:8]}",
        "note": f"The recorded answer: {end['answer'][:500]}" if end.get("answer") else "",
        "principal": _filled(start["principal"]),
        "before": [each.of("start")[0].data["request"] for each in earlier],
        "task": start["request"],
        "approval": decided and ("reject" if decided == ["reject"] else "approve"),
        "expect": _filled(expect),
    }
    return _filled(case)


def _calls(trace: Trace) -> list[dict[str, Any]]:
    """What succeeded or was denied. A repeat or a slip of the model's is nothing to expect."""
    made = [record.data for record in trace.of("call") if record.data["tool"] not in _OWN]
    wanted = [
        call
        for call in made
        if call["error"] in (None, "not_found", "rejected", "outcome_unknown")
        or call["gates"].get("authorise") == "forbidden"
    ]
    calls: list[dict[str, Any]] = []
    for call in [*wanted, *trace.of("stop")[-1].data.get("pending", ())]:
        denied = "forbidden" if call.get("error") == "forbidden" else None
        entry = _filled({"tool": call["tool"], "args": _stable(call["args"]), "error": denied})
        calls += [entry] * (entry not in calls)
    return calls


def _stable(values: dict[str, Any]) -> dict[str, Any]:
    """Without masked values, source ids, and free text that a model words anew each time."""
    return {
        name: value
        for name, value in values.items()
        if not any(_UNSTABLE.search(str(leaf)) for leaf in leaves(value))
    }


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def as_yaml(case: dict[str, Any]) -> str:
    return yaml.safe_dump([case], allow_unicode=True, sort_keys=False, width=96)


def append_case(path: Path, case: dict[str, Any]) -> None:
    """Add to the end of a file, so that its comments and layout stay as they are."""
    if path.suffix.lower() not in (".yaml", ".yml", *JSON_LINES):
        raise UsageError(f"A case is added to a .yaml or .jsonl file, and {path} is neither.")
    old = read_text(path) if path.exists() else ""
    ids = [known.id for known in parse_cases(path, old)]
    if case["id"] in ids:
        raise UsageError(f"{path} already has a case {case['id']!r}. Give this one another --id.")
    old += "\n" * bool(old and not old.endswith("\n"))
    if path.suffix.lower() in JSON_LINES:
        endings = [json.dumps(case, ensure_ascii=False) + "\n"]
    else:  # as the next item of the list, at whatever depth that is, or else as a new document
        depths = (textwrap.indent(as_yaml(case), " " * depth) for depth in range(5))
        endings = [*depths, f"---\n{as_yaml(case)}"]
    text = next((old + end for end in endings if _ids(path, old + end) == [*ids, case["id"]]), None)
    if text is None:
        raise UsageError(f"The case does not fit at the end of {path}. Print it, and paste it in.")
    try:
        (draft := path.with_name(f".{path.name}.part")).write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def _ids(path: Path, text: str) -> list[str] | None:
    try:
        return [case.id for case in parse_cases(path, text)]
    except UsageError:
        return None
