"""The one `ToolMessage` that answers a call."""

from typing import Any

from langchain_core.messages import ToolMessage

from checkrein.errors import RETRYABLE, ToolError
from checkrein.guard.context import Outcome
from checkrein.guard.verdicts import Call, Judged, Refused
from checkrein.runtime.media import MAX_COUNT, holds_files, references
from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.attachments import with_references
from checkrein.state.history import Receipt, with_artifact
from checkrein.state.journal import Stored
from checkrein.state.records import load_tool_message
from checkrein.state.results import keep_result
from checkrein.state.store import TaskStore
from checkrein.tools.values import LARGEST_RESULT, TOO_LARGE, as_data, dumps
from checkrein.tools.values.paging import page

_MESSAGE_CHARACTERS = 1_000
_DECLINED = ("reject", "rejected", "expired", "withdrawn")  # at the gate of approval


def result_message(
    judged: Judged, outcome: Outcome, store: TaskStore, limit: int, most: int, task: str = ""
) -> ToolMessage:
    """Make the message for a call of `task`, which is by default the store's own.

    It shows about `limit` tokens, `most` of them text. The rest is stored, and read by the page.
    """
    call, intent, task = judged.call, judged.intent, task or store.id
    facts = Receipt(task=task, source=call.source, fingerprint=judged.fingerprint or "")
    outcome.data = with_references(store.database, store.thread, outcome.data)
    shown = {} if outcome.error else _bounded(judged, outcome, min(limit, most), store, facts)
    if holds_files(outcome.data) and shown:
        shown |= _attached(shown["data"], limit - estimate_tokens(dumps(shown)), facts)
    if error := outcome.error:
        facts["error"] = error.code
        shown = {"error": _describe(error)}
        if error.code == "outcome_unknown" and intent:
            facts["unknown"] = intent.action
    if isinstance(judged, Refused):
        facts["refused"] = "person" if judged.gates.get("approve") in _DECLINED else "gate"
    facts["question"], facts["unverified"] = outcome.was_question, "unverified" in outcome.notes
    if contract := outcome.served_by:
        facts["outside"] = contract.is_outside or facts.get("outside", False)
        facts["kept"] = sorted(contract.kept_fields)
        if not intent:
            facts["read"], facts["empty"] = True, outcome.empty
        elif not error and "shadow" not in outcome.notes:
            facts["action"], facts["reused"] = intent.action, "already_done" in outcome.notes
    notes, facts["waiting"] = judged.notes | outcome.notes, outcome.waiting or outcome.owed
    facts["settled"] = "" if outcome.attempts else outcome.settled
    facts["gist"] = outcome.gist
    facts["found"], facts["path"], facts["wrote"] = outcome.found, outcome.path, outcome.wrote
    # The model is warned of what is known to be an outsider's. The gates also distrust the rest.
    if not error and ("attachments" in facts or (contract and contract.outside)):
        notes["outside"] = True
    message = ToolMessage(
        as_data({"source": call.source, "tool": call.tool, **notes, **shown}),
        id=result_id(task, call.id),
        tool_call_id=call.id,
        name=call.tool,
        status="error" if error else "success",
        artifact={key: value for key, value in facts.items() if value},
    )
    return (
        message if error or outcome.artifact is None else with_artifact(message, outcome.artifact)
    )


def result_id(task: str, call: str) -> str:
    """Return a result's id. It is fixed, so that a result replaces whatever stood in for it."""
    return f"{task[:12]}:{call}"


def recorded_result(recorded: Stored, call: Call) -> ToolMessage:
    """Return a result from the journal as the answer to `call`, which may have a new id by now."""
    message = load_tool_message(recorded.raw)
    if message.tool_call_id == call.id:
        return message
    name = result_id(recorded.record.task_id, call.id)
    return message.model_copy(update={"id": name, "tool_call_id": call.id})


def _bounded(
    judged: Judged, outcome: Outcome, limit: int, store: TaskStore, facts: Receipt
) -> dict[str, Any]:
    data = outcome.data
    if isinstance(data, dict) and data.keys() == {"items", "page"}:
        facts["covers"] = str(data["page"].get("covers")) if isinstance(data["page"], dict) else ""
    body = dumps(data)
    if len(body) > LARGEST_RESULT:
        if judged.intent:  # the write has happened, and must not look like a failure
            return {"data": None, "note": "Done. Its result was too large to keep."}
        outcome.error = ToolError("too_large", TOO_LARGE)
        return {}
    whole = len(body) <= limit // 2 or "of" in outcome.notes  # a page is not paged again
    shown = {"data": data} if whole else page(data, judged.call.source, limit)
    if shown["data"] is not data:
        body = body.encode(errors="backslashreplace").decode() if not body.isascii() else body
        keep_result(store.database, facts["task"], judged.call.source, body)
        facts["paged"] = True
        if "page" in shown:
            facts["covers"] = f"{shown['page']['covers']} of {shown['page']['total']}"
    return shown


def _attached(data: Any, room: int, facts: Receipt) -> dict[str, Any]:
    """The files on the page go with it, as far as the window has room for them."""
    facts["outside"], facts["attachments"], left_out = True, [], 0
    for each in {each.id: each for each in references(data)}.values():
        if each.tokens <= room and len(facts["attachments"]) < MAX_COUNT:
            room -= each.tokens
            facts["attachments"].append(each.model_dump(exclude={"filename"}))
        else:
            left_out += 1
    facts["more"] = bool(left_out)
    note = f"{left_out} attachment(s), for lack of room. read_result with a path reads just one."
    return {"not_shown": note} if left_out else {}


def _describe(error: ToolError) -> dict[str, Any]:
    message = str(error.message)[:_MESSAGE_CHARACTERS]
    wait = {"retry_after": round(error.retry_after, 1)} if error.retry_after else {}
    return {"code": error.code, "message": message, "retryable": error.code in RETRYABLE, **wait}
