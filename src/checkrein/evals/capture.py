"""A stored run as an evaluation case. It is made from the redacted trace, so it can be shared."""

import json
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

import yaml

from checkrein.errors import UsageError
from checkrein.evals.casefiles import JSON_LINES, parse_cases
from checkrein.runtime.jsondata import leaves
from checkrein.runtime.textfiles import read_text
from checkrein.state.records import Kind
from checkrein.tools.declaration import control
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.values import embedded_json
from checkrein.trace.records import Trace

MASK = "[redacted:"
_OWN = {c.name for c in vars(control).values() if isinstance(c, Contract)} | {control.FINAL_ANSWER}
_WORDING = r"\S\s+\S+\s+\S+\s+\S|[^\x00-\x7f]{12}|.{64}"
_UNSTABLE = re.compile(rf"{re.escape(MASK)}|\A\[?S\d+\]?\Z|{_WORDING}", re.DOTALL)
_NOT_IN_A_CASE = {  # by the key that marks it in a task's `start` record
    "attachments": "a task's attachments",
    "direct": "a call that was made with no model",
}


def case_from_run(traces: list[Trace]) -> dict[str, Any]:
    """The last of a thread's `traces`, as a case that expects what happened."""
    *earlier, trace = traces
    if not trace.of("stop"):
        raise UsageError("That task is unfinished. Resume its thread first.")
    starts = [record.data for each in traces for record in each.of("start")]
    for key, what in _NOT_IN_A_CASE.items():
        if any(key in start for start in starts):
            raise UsageError(
                f"A case cannot hold {what}. Keep this run with: "
                "checkrein replay THREAD --save FILE"
            )
    start, end = starts[-1], trace.of("stop")[-1].data
    decided = [each["decision"] for each in _records("approval", traces)][-1:]
    written = any(call["action"] for call in _records("call", earlier))
    used = [call["tool"] for call in _records("call", traces)] if written else []
    expect = {
        "stop": end["stop"],
        "output": _stable(end.get("output") or {}),
        "calls": _calls(trace),
        # The earlier tasks' writes must be allowed too, and only this field can do that.
        "allowed_tools": sorted(set(used) - _OWN),
    }
    case = {
        "id": f"run-{trace.task_id[:8]}",
        "note": f"The recorded answer: {end['answer'][:500]}" if end.get("answer") else "",
        "principal": _filled(start["principal"]),
        "before": [each["request"] for each in starts[:-1]],
        "task": start["request"],
        "approval": decided and ("reject" if decided == ["reject"] else "approve"),
        "results": _later_results(traces),
        "expect": _filled(expect),
    }
    return _filled(case)


def _records(kind: Kind, traces: list[Trace]) -> list[dict[str, Any]]:
    """The data of these tasks' records, and of their sub-agents' records."""
    return [record.data for trace in traces for each in trace.tree() for record in each.of(kind)]


def _calls(trace: Trace) -> list[dict[str, Any]]:
    """The calls that succeeded or were denied. Repeats and the model's mistakes are left out."""
    made = [call for call in _records("call", [trace]) if call["tool"] not in _OWN]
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


def _later_results(traces: list[Trace]) -> dict[str, Any]:
    """The result that each waiting call was given, such as the user's answer, by tool."""
    calls = _records("call", traces)
    waited = {(call["tool"], call["source"]) for call in calls if call.get("later")}
    shown = {
        c["tool"]: embedded_json(c["result"]) for c in calls if (c["tool"], c["source"]) in waited
    }
    return {tool: it["data"] for tool, it in shown.items() if isinstance(it, dict) and "data" in it}


def _stable(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out masked values, source ids and free text, which would differ in the next run."""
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
        target = path.resolve()  # a link to the file stays a link
        (draft := target.with_name(f".{target.name}.part")).write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def _ids(path: Path, text: str) -> list[str] | None:
    try:
        return [case.id for case in parse_cases(path, text)]
    except UsageError:
        return None
