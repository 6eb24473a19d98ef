"""The two groups of settings that shape what the model sees and what counts as an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from checkrein.context.selection import Select, oldest_first
from checkrein.errors import UsageError
from checkrein.runtime.settings import COUNT, NAMES, NONE, TEXT, check_settings, function_of


@dataclass(frozen=True, kw_only=True)
class ContextPolicy:
    """How the messages and tools of each request are chosen.

    Attributes:
        select: `select(items, room)` returns `"keep"`, `"shrink"` or `"drop"` for each item.
            An item has `messages`, `tokens`, `shrunk_tokens`, its previous `fate`, the flags
            `required` and `obsolete`, and a `kind`: `system`, `user`, `answer`, `results`,
            `errors`, `feedback` or `orphan`. Required items always stay, and a dropped one never
            returns. If your choice is over `room` tokens, the default policy removes more.
        summarise: The model summarises what leaves the window, in at most 600 tokens. Each summary
            uses a step of the budget. One that fails is tried again later. Until then, requests
            quote the user's words and the writes that it lacks, in at most 2,000 tokens or a
            quarter of the window.
        pins: Offer the model the tool `pin_finding`, which works like `Agent.pin`.
        max_tools: If there are more tools than this, only some are offered. By default those are
            the 10 that best match the task, up to 10 that match the last three exchanges, and up to
            20 that were used lately.
        timezone: The zone of today's date, such as `"Asia/Shanghai"`. By default, the machine's.
    """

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
    """What an answer must be based on, and what happens when a read finds nothing.

    Attributes:
        cite: An answer must cite its sources. In a typed answer, a field named `quote` or
            `quotation` is checked against `source`, `sources` or `source_id`. A short reply to
            thanks or a greeting needs no citation, unless it holds a number.
        on_empty: `"retry"` tells the model to try other words. `"refuse"` and `"handoff"` stop the
            task, and let the model call `refuse` or `hand_off`. Empty means `None`, `""`, `[]`,
            `{}`, an object whose first field is `[]`, or the error `not_found`.
        empty_tries: How many empty reads of one tool cause that stop. A tool that has found
            something in the task never causes it.
        prefer: Tool names, the most trusted first. The model is told this order.
        own_knowledge: After a failed read, the model may answer from what it knows.
    """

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
