"""What a running tool can know about its call."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from checkrein.state.principal import ANONYMOUS, Principal

DepsT = TypeVar("DepsT", default=Any, covariant=True)


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[DepsT]):
    """A tool gets this in any parameter of this type. The model cannot see or set it.

    Attributes:
        principal: The user for whom the call runs.
        deps: What the run was given. Write `ToolContext[Shop]` to name its type.
        thread_id: The thread's id.
        task_id: The task's id.
        attempt: 1, then 2 for the first retry. It starts again after a resume.
        idempotency_key: For a write, the same in every retry and restart. Empty for a read.
        wait_id: The id under which the result is delivered, if the tool returns `Later`.
        deadline: When this attempt is given up, on the clock of `time.monotonic`.
        cancelled: It is set once nobody waits for the result.
        progress: `ctx.progress("Page 3 of 10")` tells the user how far the tool is, in up to 200
            characters. It returns at once. `Storage.progress` and the server show the newest note.
    """

    principal: Principal = ANONYMOUS
    deps: DepsT = field(default=cast(Any, None), repr=False)
    thread_id: str = ""
    task_id: str = ""
    attempt: int = 1
    idempotency_key: str = ""
    wait_id: str = ""
    deadline: float = field(default_factory=lambda: time.monotonic() + 30)
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: Callable[[str], None] = field(default=lambda text: None, repr=False, compare=False)

    @property
    def seconds_left(self) -> float:
        """The time until `deadline`. Pass it to your HTTP client as its timeout."""
        return max(0.0, self.deadline - time.monotonic())
