"""Who may see and do what. Every route asks these functions, and decides nothing itself."""

from types import EllipsisType

from checkrein import Action, Principal

OPERATOR = "operator"


def is_operator(user: Principal) -> bool:
    return OPERATOR in user.roles


def runs_installation(user: Principal) -> bool:
    """Return whether this operator looks after every tenant, by belonging to none."""
    return is_operator(user) and user.tenant is None


def tenants_of(user: Principal) -> str | EllipsisType | None:
    """Return the `tenant` with which the storage is searched for this user."""
    return ... if runs_installation(user) else user.tenant


def is_same(user: Principal, other: Principal) -> bool:
    return (user.id, user.tenant) == (other.id, other.tenant)


def operates(user: Principal, owner: Principal) -> bool:
    """Return whether the user is an operator for the owner's tenant."""
    return is_operator(user) and user.tenant in (None, owner.tenant)


def may_read_thread(user: Principal, owner: Principal) -> bool:
    return is_same(user, owner) or operates(user, owner)


def may_decide(user: Principal, action: Action) -> bool:
    """Return whether decisions on this action are the user's to make, whatever its status."""
    if user.tenant != action.principal.tenant:
        return False
    if action.approvers:
        return not is_same(user, action.principal) and bool({*action.approvers} & {*user.roles})
    return is_same(user, action.principal) or is_operator(user)


def may_approve(user: Principal, action: Action) -> bool:
    """Return whether the user's approval would count. A second person is one with no part yet."""
    has_part = bool(action.approvers) and user.id in (
        *action.votes,
        *action.editors,
        action.ordered_by,
    )
    return may_decide(user, action) and not has_part


def may_withdraw(user: Principal, action: Action) -> bool:
    """An undo that another person has ordered is not its user's to take back."""
    return is_same(user, action.principal) and action.ordered_by is None


def oversees(user: Principal, action: Action) -> bool:
    """Return whether the user sees all of an action, with its result, quotas and people."""
    return operates(user, action.principal) or (bool(action.approvers) and may_decide(user, action))


def may_see(user: Principal, action: Action) -> bool:
    return is_same(user, action.principal) or oversees(user, action)


def may_read_conversation(user: Principal, action: Action) -> bool:
    """An approver reads the conversation behind an action only while it awaits a decision."""
    is_asked = action.status == "pending" and may_decide(user, action)
    return is_asked or may_read_thread(user, action.principal)
