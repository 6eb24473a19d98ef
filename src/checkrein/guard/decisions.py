"""The forms in which a person is asked, and in which their decisions arrive."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from checkrein.errors import UsageError
from checkrein.runtime.settings import NAMES
from checkrein.state.principal import Principal
from checkrein.tools.arguments.forms import as_json


class Edit(BaseModel):
    name: str | None = None
    args: Annotated[dict[str, Any], AfterValidator(as_json)]


class Decision(BaseModel):
    """Names its action, so that a decision sent twice or late can never land on another."""

    type: Literal["approve", "reject", "edit"]
    action_id: str
    message: str | None = None
    edited_action: Edit | None = None
    revision: int | None = None  # of the action as it was shown


class Decisions(BaseModel):
    decisions: list[Decision] = Field(min_length=1)
    approver: str | None = None


_MOST = 1_000  # actions that one call decides
_SHAPE = 'Send {"decisions": [{"type": "approve", "action_id": "..."}]}.'
_ADVICE = {
    "the value": _SHAPE,
    "decisions": _SHAPE,
    "action_id": "Each decision names the id of one pending action, as a string.",
    "args": "An edit gives all the arguments, as one JSON object.",
}


def question(
    actions: Sequence[dict[str, Any]], revisions: Mapping[str, int], detail: str | None
) -> dict[str, Any]:
    """Return the pending actions in the shape that LangChain's clients read from an interrupt."""
    return {
        "action_requests": [
            {"id": a["id"], "name": a["tool"], "args": a["args"], "description": a["reason"]}
            | {"revision": revisions.get(a["id"], 0)}
            for a in actions
        ],
        "review_configs": [
            {"action_name": tool, "allowed_decisions": ["approve", "edit", "reject"]}
            for tool in dict.fromkeys(action["tool"] for action in actions)
        ],
        "detail": detail,
    }


def read_decisions(value: Any) -> Decisions:
    try:
        return Decisions.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = next((part for part in first["loc"][::-1] if isinstance(part, str)), "the value")
        advice = _ADVICE.get(field, f"{first['msg']}.")
        raise UsageError(
            f"The decision is malformed, so nothing was changed. {field}: {advice}"
        ) from None


def decisions_from(approve: Any, reject: Any, edit: Any, approver: Any) -> Decisions | None:
    """Return the decisions that the keywords of `resume` stand for."""

    def by_id(given: Any) -> list[tuple[Any, Any]]:
        if isinstance(given, Mapping):
            return list(given.items())
        many = isinstance(given, Iterable) and not isinstance(given, str)
        return [(action, None) for action in (given if many else [given] * (given is not None))]

    if isinstance(approve, Mapping):  # {id: False} must not read as a yes
        raise UsageError("approve is a list of action ids.")
    decisions = [
        *({"type": "approve", "action_id": action} for action, _ in by_id(approve)),
        *({"type": "reject", "action_id": action, "message": why} for action, why in by_id(reject)),
        *(
            {"type": "edit", "action_id": a, "edited_action": {"args": new}}
            for a, new in by_id(edit)
        ),
    ]
    name = approver.id if isinstance(approver, Principal) else approver
    return read_decisions({"decisions": decisions, "approver": name}) if decisions else None


def decisions_for(actions: Any, approve: Any, options: Mapping[str, Any]) -> Decisions:
    """Return the decisions that the arguments of `decide` stand for."""
    edit, reason, seen = options.get("edit"), options.get("reason", ""), options.get("revision")
    actions, approver = [actions] if isinstance(actions, str) else actions, options.get("approver")
    if not isinstance(approve, bool) or (edit is not None and not approve):
        raise UsageError("approve is True or False, and an edit goes with True.")
    if not NAMES.fits(actions) or not isinstance(reason, str):
        raise UsageError("Write decide(action.id, approve=True), with any reason as a string.")
    if not 0 < len(actions) <= (_MOST if edit is None else 1):
        raise UsageError(f"Decide 1 to {_MOST:,} actions at a time, and edit only one.")
    decisions = [
        {
            "type": "edit" if edit is not None else "approve" if approve else "reject",
            "action_id": action,
            "message": reason or None,
            "edited_action": None if edit is None else {"args": edit},
            "revision": seen.get(action) if isinstance(seen, Mapping) else seen,
        }
        for action in actions
    ]
    name = approver.id if isinstance(approver, Principal) else approver
    return read_decisions({"decisions": decisions, "approver": name})
