"""What checkrein raises. Expected endings of a run are results, never exceptions."""

import difflib
from collections.abc import Iterable
from typing import Literal, get_args

Code = Literal[
    "invalid_arguments",
    "unknown_tool",
    "forbidden",
    "rejected",
    "not_found",
    "too_large",
    "rate_limited",
    "timeout",
    "unavailable",
    "circuit_open",
    "budget_exhausted",
    "outcome_unknown",
    "internal",
    "pending",
    "skipped",
]
RETRYABLE: frozenset[str] = frozenset({"rate_limited", "timeout", "unavailable"})
IN_DOUBT: frozenset[str] = frozenset({"timeout", "outcome_unknown", "internal"})  # of a write


class CheckreinError(Exception):
    """The base of the errors below. The message says what happened and what to do next."""


class UsageError(CheckreinError, ValueError):
    """An argument that cannot be right."""


class StorageError(CheckreinError):
    """The storage cannot be opened, read or written."""


class ThreadBusy(CheckreinError):
    """Another run holds the thread."""


class Overloaded(CheckreinError):
    """The agent's queue is full. Nothing was started."""


class NotOwner(CheckreinError, PermissionError):
    """The thread belongs to another principal."""


class NotApprover(UsageError, PermissionError):
    """This person may not decide the action."""


class ToolError(Exception):
    """A tool raises this to give the model an error code and a message of up to 1,000 characters.

    From a write, every code except `timeout`, `outcome_unknown` and `internal` states that nothing
    was changed. `retry_after` is the least number of seconds before a retry.
    """

    def __init__(self, code: Code, message: str = "", retry_after: float | None = None) -> None:
        if code not in get_args(Code):
            raise UsageError(f"{code!r} is no error code. Use one of: {', '.join(get_args(Code))}.")
        if not isinstance(retry_after, int | float | None):
            raise UsageError(f"retry_after is a number of seconds, not {retry_after!r}.")
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message or code.replace("_", " ")
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def suggestion(name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, 1)
    return f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known) or 'none'}"


def missing_extra(extra: str, feature: str) -> CheckreinError:
    return CheckreinError(
        f"{feature} needs the '{extra}' extra. "
        f"Install it with pip install '.[{extra}]' in a checkout of checkrein, "
        f"or with pip install 'checkrein[{extra}] @ URL' from its git URL or wheel."
    )
