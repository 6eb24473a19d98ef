"""The two groups of settings that shape what the model sees and what counts as an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from checkrein.context.selection import Select, oldest_first
from checkrein.errors import UsageError
from checkrein.tools.settings import COUNT, NAMES, NONE, TEXT, check_settings, function_of


@dataclass(frozen=True, kw_only=True)
class ContextPolicy:
    """How each request is chosen from the thread. `docs/context.md` explains each field."""

    select: Select = oldest_first
    summarise: bool = False
    pins: bool = False
    max_tools: int = 32
    timezone: str | None = None

    def __post_init__(self) -> None:
        check_settings(
            "ContextPolicy",
            vars(self),
            select=function_of("items", "room"),
            max_tools=COUNT,
            timezone=TEXT | NONE,
        )
        try:
            if self.timezone:
                ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError):
            raise UsageError(
                f"{self.timezone!r} is no time zone. Use a name such as 'Asia/Shanghai'."
            ) from None


@dataclass(frozen=True, kw_only=True)
class TaskContract:
    """What an answer must rest on, and what happens when there is nothing to rest it on."""

    cite: bool = False
    on_empty: Literal["retry", "refuse", "handoff"] | None = None
    empty_tries: int = 1
    prefer: Sequence[str] = ()
    own_knowledge: bool = False

    def __post_init__(self) -> None:
        check_settings("TaskContract", vars(self), empty_tries=COUNT, prefer=NAMES)
        if isinstance(self.prefer, str):
            object.__setattr__(self, "prefer", [self.prefer])
        if self.on_empty not in (None, "retry", "refuse", "handoff"):
            raise UsageError(f'on_empty is "retry", "refuse" or "handoff", not {self.on_empty!r}.')
