"""What a running tool can know about its call."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from checkrein.state.principal import ANONYMOUS, Principal

DepsT = TypeVar("DepsT", default=Any, covariant=True)


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[DepsT]):
    """Given to any parameter of this type. The model neither sees nor sets it."""

    principal: Principal = ANONYMOUS
    deps: DepsT = field(default=cast(Any, None), repr=False)  # what the run was given
    thread_id: str = ""
    task_id: str = ""
    attempt: int = 1
    # For a write: the same through every retry and restart of one action. Empty for a read.
    idempotency_key: str = ""
    # The id under which the result is delivered, if the tool returns `Later`.
    wait_id: str = ""
    # When the attempt is given up, on the clock of `time.monotonic`.
    deadline: float = field(default_factory=lambda: time.monotonic() + 30)
    # Set once nobody waits for the result any more.
    cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())
