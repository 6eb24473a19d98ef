"""What a pause asks of a person, and what their decisions do to the calls."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from checkrein.errors import NotApprover, ToolError, UsageError
from checkrein.state.budget import Stopped
from checkrein.state.ledger import unsettled_twin
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.waits import Wait
from checkrein.tools.approval.edits import meant
from checkrein.tools.arguments.forms import as_json
from checkrein.tools.checks import admit
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.scope import Scope
from checkrein.tools.verdicts import Awaiting, Ready, Refused, Verdict, findings


class Edit(BaseModel):
    name: str | None = None
    args: Annotated[dict[str, Any], AfterValidator(as_json)]


class Decision(BaseModel):
    """Names its action, so that a decision sent twice or late can never land on another."""

    type: Literal["approve", "reject", "edit"]
    action_id: str
    message: str | None = None
    edited_action: Edit | None = None


class Decisions(BaseModel):
    decisions: list[Decision] = Field(min_length=1)
    approver: str | None = None


NO_DECISION: dict[str, Any] = {"decisions": []}  # goes on with what has changed meanwhile
_SHAPE = 'Send {"decisions": [{"type": "approve", "action_id": "..."}]}.'
_ADVICE = {
    "the value": _SHAPE,
    "decisions": _SHAPE,
    "action_id": "Each decision names the id of one pending action, as a string.",
    "args": "An edit gives all the arguments, as one JSON object.",
}


def pending(verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
    """The actions that await a decision, with the values that their tools are to get."""
    return [
        {
            "id": each.action,
            "tool": each.call.tool,
            "args": each.shown,
            "reason": each.reason,
        }
        for each in verdicts
        if isinstance(each, Awaiting)
    ]


def question(actions: Sequence[dict[str, Any]], detail: str | None) -> dict[str, Any]:
    """The pending actions, in the shape that LangChain's clients read from an interrupt."""
    return {
        "action_requests": [
            {"id": a["id"], "name": a["tool"], "args": a["args"], "description": a["reason"]}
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
    """The decisions that the keywords of `resume` stand for."""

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


async def decide(
    verdicts: Sequence[Verdict],
    given: Decisions,
    contracts: Mapping[str, Contract],
    waits: Mapping[str, Wait],
    scope: Scope,
) -> list[Verdict]:
    """The verdicts after these decisions. One bad decision refuses them all. Nothing is stored."""
    waiting = {each.action: each for each in verdicts if isinstance(each, Awaiting)}
    decided: dict[str, Verdict] = {}
    for decision in given.decisions:
        if (asked := waiting.pop(decision.action_id, None)) is None:
            raise not_awaiting(decision.action_id, [each["id"] for each in pending(verdicts)])
        contract, wait = contracts.get(asked.call.tool), waits.get(decision.action_id)
        if wait:
            check_in_time(wait)
        roles = (contract and contract.approvers) or (wait.approvers if wait else ())
        check_approver(decision.action_id, roles, scope.principal, scope.approver)
        if decision.type != "reject" and not contract:
            raise UsageError(
                f"This agent has no tool {asked.call.tool}, so nothing was changed. "
                "Resume with the agent that paused, or reject the action."
            )
        if decision.type == "edit":
            asked = await _edited(asked, decision.edited_action, contracts[asked.call.tool], scope)
        found = findings(
            asked,
            gates=asked.gates | {"approve": decision.type},
            intent=asked.intent and replace(asked.intent, approver=given.approver),
        )
        why = ToolError("rejected", f"A person rejected this. {decision.message or ''}".strip())
        rejected = decision.type == "reject"
        decided[asked.call.id] = Refused(**found, error=why) if rejected else Ready(**found)
    return [decided.get(each.call.id, each) for each in verdicts]


def not_awaiting(action: str, others: Sequence[str]) -> UsageError:
    return UsageError(
        f"Action {action[:64]!r} is not awaiting a decision, or is decided twice, "
        f"so nothing was changed. Pending: {', '.join(others) or 'none'}."
    )


def check_in_time(wait: Wait) -> None:
    if wait.status == "expired":
        raise UsageError(
            f"The wait of {wait.tool} ({wait.id}) has expired, so nothing was changed. "
            "Resume the thread with nothing more, or send it a message, and the model is told."
        )


def check_approver(
    action: str, roles: Collection[str], requester: Principal, approver: Principal | None
) -> None:
    if not roles:
        return
    if approver is None:
        problem = "Pass approver=Principal(...)"
    elif approver.key == requester.key:
        problem = "The requester cannot decide it"
    elif tenant_key(approver.tenant) != tenant_key(requester.tenant):
        problem = "The approver is of another tenant"
    elif not any(role in roles for role in approver.roles):
        problem = "The approver has no such role"
    else:
        return
    raise NotApprover(
        f"Action {action} needs a second person with the role {' or '.join(sorted(roles))}, "
        f"so nothing was changed. {problem}."
    )


async def _edited(asked: Awaiting, edit: Edit | None, contract: Contract, scope: Scope) -> Awaiting:
    if edit is None or edit.name not in (None, contract.name):
        raise UsageError(f"An edit gives new arguments for {contract.name}, and no other tool.")
    store = scope.store
    try:
        args = await meant(edit.args, asked.values or asked.call.args, contract, scope)
        values = await admit(contract, args, scope)
    except (ToolError, Stopped) as error:
        raise UsageError(f"The edit is refused, so nothing was changed: {error}") from None
    same = (contract.name, values.fingerprint, values.shown)
    if twin := await store.run(unsettled_twin, store.database, store.thread, *same):
        raise UsageError(f"The edit would repeat action {twin.id}, whose outcome is unknown.")
    return replace(
        asked,
        call=replace(asked.call, args=args),
        fingerprint=values.fingerprint,
        values=values.args,
        origins=[],
        notes=asked.notes | {"edited_by_a_person": edit.args},
        intent=asked.intent and replace(asked.intent, shown=values.shown, contract=contract.hash),
    )
