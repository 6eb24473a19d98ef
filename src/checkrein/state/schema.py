"""The checkpointed state. Apart from messages it holds only JSON values, and none of them grows.

Every checkpoint stores each key but `messages` whole, so whatever grows with a thread is read
from the messages (see `history`) or kept in a table.
"""

import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    RemoveMessage,
    ToolMessage,
    convert_to_messages,
)
from langgraph.channels.delta import DeltaChannel
from typing_extensions import TypedDict  # pydantic needs this one to give Studio a schema

UNNAMED = "unnamed:"

Update = dict[str, Any]  # what a node changes in the state
Fate = Literal["keep", "shrink", "drop"]


def merge_messages(state: list[BaseMessage], writes: Sequence[Any]) -> list[BaseMessage]:
    """Replace by id, or else append; a result goes straight after its call.

    Stored threads are rebuilt by replaying their writes through this function, so its
    behaviour is part of the storage format.
    """
    # LangGraph's server reads the snapshot that starts a branch as plain dicts.
    merged = convert_to_messages(state) if state and isinstance(state[0], dict) else list(state)
    new = convert_to_messages(
        [item for write in writes for item in (write if isinstance(write, list) else [write])]
    )
    ids = {message.id for message in new if message.id}
    known: set[str | None] = {message.id for message in merged if message.id in ids}
    for message in new:
        if isinstance(message, RemoveMessage):
            merged = [old for old in merged if message.id not in (old.id, "__remove_all__")]
            known &= {old.id for old in merged}
        elif message.id in known:
            merged = [message if old.id == message.id else old for old in merged]
        else:
            if not message.id:
                message = message.model_copy(update={"id": _unnamed(merged, message)})
            merged.insert(_place(merged, message), message)
            known.add(message.id)
    return merged


def _unnamed(messages: list[BaseMessage], message: BaseMessage) -> str:
    """An id that comes out the same each time that the thread is rebuilt."""
    return f"{UNNAMED}{len(messages)}:{zlib.crc32(ascii(message.content).encode()):x}"


def _place(messages: list[BaseMessage], message: BaseMessage) -> int:
    if isinstance(message, ToolMessage):
        end = len(messages)
        for index in range(end - 1, -1, -1):
            earlier = messages[index]
            if isinstance(earlier, AIMessage) and message.tool_call_id in call_ids(earlier):
                return end
            if not isinstance(earlier, ToolMessage):
                end = index
    return len(messages)


def call_ids(message: AIMessage) -> list[str]:
    return [call["id"] or "" for call in (*message.tool_calls, *message.invalid_tool_calls)]


# A snapshot copies the whole thread, so regular ones would make storage quadratic.
Messages = Annotated[list[AnyMessage], DeltaChannel(merge_messages, snapshot_frequency=10**9)]


class Task(TypedDict):
    format: int
    id: str
    thread: str
    owner: str
    request: str  # the id of the message that opened it, or with which it last went on
    step: int  # replies that are in the messages; a reply lost in a crash is spent but not here
    choice: str | list[str]
    corrections: int  # unusable replies in a row
    scale: float  # reported tokens per estimated token
    today: NotRequired[str]  # fixed when it opens, since caches and signatures are bound to it
    new_days: NotRequired[
        list[list[str]]
    ]  # each later date, and the message after which it is told
    unfinished: NotRequired[bool]  # the provider has paused its turn, and is to be asked again
    asked: NotRequired[list[str]]  # the sub-agents' actions that a chat was shown at this pause
    draft: NotRequired[dict[str, Any]]  # an answer that joins the messages once it has passed
    room: NotRequired[int]  # what is left of the window after a provider's overflow


class Span(TypedDict):
    """Neighbouring entries of the history that were shrunk or dropped for one reason."""

    first: int
    last: int
    fate: Fate
    why: str


class Backlog(TypedDict):
    """Entries that have left the window, and that no summary covers yet."""

    ranges: list[list[int]]  # the first and the last entry of each
    failures: int  # summaries that have failed in a row
    due: int  # the next try waits until the thread has this many entries
    excerpt: int  # tokens that the request has for quoting them


class Plan(TypedDict):
    """What the next request holds. Entries in no span are kept."""

    tools: list[str]
    choice: str
    entries: int
    newest: str | None  # the id that opens the last of them
    spans: list[Span]
    tokens: int
    spare: int  # tokens that the next reply and its results may take
    summary: NotRequired[str]
    backlog: NotRequired[Backlog]


class Origin(TypedDict):
    """Where one value of a call came from."""

    argument: str
    value: str
    origin: str | None  # in words, or None if it has none
    target: bool  # or else an address inside another argument


class Total(TypedDict):
    """A quota as it stood before one call. The amounts are decimals."""

    used: str
    most: str
    resets: float | None


class Facts(TypedDict, total=False):
    """What the gates have read from other calls' records. Replay gives them the same again."""

    unseen: str  # an earlier write that the model cannot know of, in words for an approver
    doubt: str  # an earlier write of the tool whose outcome is unknown, in such words
    outside: str  # the tool that has brought outside content into the thread, but not its messages
    totals: dict[str, Total]  # by the quota's name
    over: list[str]  # the quotas that a person is asked to let it pass
    first: Literal["pending", "in doubt", "done"]  # how the same business action stands


class StoredCall(TypedDict):
    """A call or its verdict, as JSON. `guard/verdicts.py` has the types that it stands for."""

    id: str
    tool: str
    args: dict[str, Any]
    source: str
    ticket: NotRequired[str]
    repairs: NotRequired[list[str]]
    over_budget: NotRequired[bool]
    gates: NotRequired[dict[str, str]]  # each gate's verdict; absent until the call is judged
    error: NotRequired[list[str]]  # code and message, when a gate refused it
    fingerprint: NotRequired[str]
    notes: NotRequired[dict[str, Any]]  # shown to the model beside the result
    origins: NotRequired[list[Origin]]
    facts: NotRequired[Facts]
    values: NotRequired[dict[str, Any]]  # `args` with the defaults that were made for this call
    action: NotRequired[str]
    shown: NotRequired[dict[str, Any]]  # what the tool is to get
    contract: NotRequired[str]  # the hash of the tool as it was judged
    repeat: NotRequired[bool]  # an earlier call has asked for this very action
    again: NotRequired[bool]  # the model asks a second time, knowing of the first
    mode: NotRequired[str]  # the write mode under which it was judged
    ask: NotRequired[str]  # why a person must approve it, until one has decided
    approver: NotRequired[str]
    once: NotRequired[str]
    stop: NotRequired[list[str]]  # the stop and its detail, when this call ends the task


class Input(TypedDict):
    messages: Messages


class Output(Input):
    stop: str | None
    detail: str | None
    answer: str | None
    output: Any


class State(Output):
    task: Task
    context: Plan | None
    calls: list[StoredCall]  # the calls of the newest reply that have no final result yet
