"""A stored thread as replay reads it, and as a case file holds it.

It names no task or action id, since those are new in every run, and it leaves out work that a
crash made the agent do again.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from checkrein.errors import Code
from checkrein.runtime.media import Attachment
from checkrein.state.actions import Status
from checkrein.state.budget import Budget, Stop
from checkrein.state.calls import State
from checkrein.state.schema import Facts, Origin


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")


class Turn(_Part):
    step: int
    purpose: Literal["step", "context", "summary"] = "step"
    message: dict[str, Any] | None = None  # the fields of the reply, as it arrived
    failure: Literal["overflow", "filtered", "deadline", "failed"] | None = None
    model: str | None = None
    entries: int = 0  # of the history, when it was asked
    left_out: list[tuple[int, int, str]] = []  # spans of the history that were shrunk or dropped
    corrected: bool = False  # the reply was sent back
    steps: int = 0  # spent so far, which includes those that a crash lost
    attempts: int = 0  # the same, with those of sub-agents
    seconds: float = 0
    others: int = 0  # how many of its task's `others` had come about by then


class Call(_Part):
    step: int
    source: str = Field(pattern=r"^S\d{1,9}$")
    tool: str
    args: dict[str, Any] = {}
    gates: dict[str, str] = {}
    asked: bool = False  # it passed the gates and reached its tool
    repeat: bool = False  # it stands for the same write as an earlier call
    borrowed: bool = False  # it repeats a write that another agent had made, or had yet to make
    followed: bool = False  # it was refused, as another agent wrote after the write that it repeats
    attempts: int = Field(0, ge=0, le=10_000)
    data: Any = None  # whole, also where the model saw a page
    notes: dict[str, Any] = {}
    error: Code | None = None
    message: str = ""
    origins: list[Origin] = []
    outside: bool = False
    # The next three are for a call to a sub-agent: whether it wrote, and the task's counts by then.
    wrote: bool = False
    calls: int = 0
    steps: int = 0
    later: Literal["result", "question", "interrupt"] | None = None
    stop: Stop | None = None
    others: int = 0  # as for a turn


class Decision(_Part):
    position: int = Field(0, ge=0)  # among the actions that were pending at the last stop
    source: str | None = None  # in its place, if the action has gone to the inbox since
    type: Literal["approve", "reject", "edit"]
    message: str | None = None
    args: dict[str, Any] | None = None
    roles: list[str] = []  # the approver's
    withdrawn: bool = False  # by the user who had asked
    stays: bool = False  # the action still needed another person

    @property
    def subject(self) -> str | int:
        return self.source or self.position


class Move(_Part):
    """A change to a stored call that no result accounts for, and who made it.

    The `run` makes one if it is cut off between a move and the call's result.
    """

    source: str
    status: State
    by: Literal["run", "user", "operator", "reconcile", "delivery", "time"]
    begins: bool = False  # a run has taken the call to its tool
    later: Literal["result", "question", "interrupt"] | None = None
    result: Any = None
    error: Code | None = None
    message: str = ""


class Leg(_Part):
    """A stretch of a task in which nothing else happened in its thread.

    It has no `stop` if a crash, another task or a person came first.
    """

    order: int = 0  # among all legs of its thread, since a task can go on after later ones
    detached: bool = False  # it holds only a decision or its calls, and the task did not go on
    is_cut: bool = False  # its run went no further than what it holds
    decisions: list[Decision] = []
    turns: list[Turn] = []
    calls: list[Call] = []
    stop: Stop | None = None
    step: int = 0  # at which it stopped
    pending: list[str] = []  # the tools of the actions that then awaited a decision
    moves: list[Move] = []  # they came after all of the above
    # Last of all, its user stopped the task, or a run took it up and got no further.
    then: Literal["cancelled", "reopened"] | None = None

    @property
    def has_run(self) -> bool:
        """Whether it holds more than what befell the task from outside."""
        begins = any(move.begins for move in self.moves)
        return bool(self.decisions or self.turns or self.calls or self.stop or begins)


class OpenWrite(_Part):
    """A write that an old task left without a result, and its status when this task began."""

    tool: str
    args: dict[str, Any]
    status: Literal["done", "not_done", "retry", "unknown"]
    result: Any = None


class OtherAction(_Part):
    """One state of another agent's action, such as a sub-agent's, as `check_answer` sees it."""

    number: int  # a later state of the same action has the same one
    place: int = Field(ge=0)  # among all actions that the check gets
    tool: str
    args: dict[str, Any]
    status: Status
    result: Any = None


class Caller(_Part):
    id: str = ""
    tenant: Any = None
    roles: list[str] = []


class Task(_Part):
    request: str = Field(min_length=1)
    attachments: list[Attachment] = []  # without their bodies, which no gate reads
    principal: Caller = Caller()
    choice: str | list[str] | None = None  # None when it was the agent's own
    pinned: dict[str, Any]
    history: list[dict[str, Any]] = []  # messages that a host sent before the request
    is_in_history: bool = False  # a larger graph had added others after it, and all are there
    lane: int = 0  # from 1, if tasks of its thread ran side by side
    is_afresh: bool = False  # no message came before it, although an earlier task did
    instructions: str = ""  # set for this task alone, like the budget
    budget: Budget | None = None
    call: dict[str, Any] | None = None  # its tool and args, if it is one call with no model
    is_old: bool = False  # a release that kept no moves began it, so `inferring` stands in
    taken_up: list[str] = []  # only `upgrade` reads this
    expired: list[str] = []  # the sources of earlier calls whose wait had run out
    open_writes: list[OpenWrite] = []
    facts: dict[str, Facts] = {}  # by the source of each call that has some
    others: list[OtherAction] = []
    legs: list[Leg] = Field(min_length=1)
    superseded: bool = False  # a new message ended its last wait
    answer: Any = None
    outside: str | None = None  # for a sub-agent: the tool that had brought outside content
    tool: str = ""  # for a sub-agent: its name as a tool
    children: list["Task"] = []


class Recording(_Part):
    format: int = 2
    redacted: bool = False
    tasks: list[Task] = Field(min_length=1)
