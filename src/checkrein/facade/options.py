"""The keywords of a run, checked before anything is stored. `Agent.run` explains each."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, cast

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from pydantic_core import to_jsonable_python

from checkrein.errors import UsageError
from checkrein.facade.driver import REQUEST
from checkrein.runs.run import Caller
from checkrein.runs.setup import INSTRUCTIONS, Instructions, Setup, ToolChoice
from checkrein.runtime.digests import digest
from checkrein.runtime.media import is_media
from checkrein.runtime.settings import NONE, check_settings, instance_of
from checkrein.state.budget import Budget
from checkrein.state.principal import Principal

Task = str | Sequence[str | dict[str, Any]]
_CONFIG = ("callbacks", "tags", "metadata", "run_name", "run_id", "configurable")
_ADDRESS = ("checkpoint_id", "checkpoint_ns", "checkpoint_map")


class CommonOptions(TypedDict, total=False):
    principal: Principal | None
    deps: Any
    config: RunnableConfig | None


class CallOptions(CommonOptions, total=False):
    thread_id: str | None
    request_id: str | None
    budget: Budget | None


class RunOptions(CallOptions, total=False):
    tool_choice: ToolChoice | None
    instructions: Instructions | None
    history: Iterable[Any] | None


class ResumeOptions(CommonOptions, total=False):
    approve: Iterable[str]
    reject: Mapping[str, str] | Iterable[str]
    edit: Mapping[str, Mapping[str, Any]]
    approver: str | Principal | None
    results: Mapping[str, Any]


def check_keywords(options: Mapping[str, Any], known: Any) -> None:
    if strange := options.keys() - known.__annotations__.keys():
        names = ", ".join(known.__annotations__)
        raise TypeError(f"Unexpected keyword argument {min(strange)!r}. There are: {names}.")


def caller_of(setup: Setup, thread_id: object, options: Mapping[str, Any]) -> Caller:
    """With no `thread_id`, the thread is new, or is the one that the `request_id` stands for."""
    principal, request_id = options.get("principal"), options.get("request_id")
    if not isinstance(principal, Principal | None):
        raise UsageError(f"principal is a checkrein.Principal, not {principal!r}.")
    if request_id is not None and not (isinstance(request_id, str) and _is_name(request_id)):
        raise UsageError("A request id is a string of 1 to 256 printable characters.")
    own = {name: options.get(name) for name in ("instructions", "budget")}
    check_settings(
        "A run", own, instructions=INSTRUCTIONS | NONE, budget=instance_of(Budget) | NONE
    )
    principal, config = principal or setup.principal, _config(options.get("config") or {})
    named = config.get("configurable", {}).get("thread_id", thread_id)
    if thread_id is not None and str(named) != str(thread_id):
        raise UsageError(f"config names the thread {named!r}, but thread_id is {thread_id!r}.")
    if named is None:
        named = digest([principal.key, request_id])[:24] if request_id else secrets.token_hex(8)
    if not _is_name(str(named)):
        raise UsageError("A thread id is 1 to 256 printable characters.")
    if own["budget"] and own["budget"].cost is not None:
        setup.lineup.require_prices()
    approver = options.get("approver")
    return Caller(
        setup,
        principal,
        str(named),
        choice=options.get("tool_choice"),
        deps=options.get("deps"),
        instructions=own["instructions"] or "",
        budget=own["budget"],
        config=config,
        approver=approver if isinstance(approver, Principal) else None,
    )


def _is_name(text: str) -> bool:
    return 0 < len(text) <= 256 and text.isprintable()


def _config(given: Any) -> RunnableConfig:
    if not isinstance(given, Mapping):
        raise UsageError(f"config is a dict such as {{'tags': [...]}}, not {given!r}.")
    address = given.get("configurable", {}).keys() & _ADDRESS
    if strange := (given.keys() - {*_CONFIG, "recursion_limit"}) | address:
        raise UsageError(f"config cannot set {min(strange)!r}. It takes: {', '.join(_CONFIG)}.")
    return cast(RunnableConfig, {name: given[name] for name in given.keys() & _CONFIG})


def message_id(options: Mapping[str, Any]) -> str:
    request_id = options.get("request_id")
    return REQUEST + request_id if request_id else secrets.token_hex(12)


def opening_of(
    setup: Setup, task: Task, options: RunOptions
) -> tuple[Caller, HumanMessage, list[BaseMessage]]:
    """Who starts a task, the request, and the history before it."""
    check_keywords(options, RunOptions)
    caller = caller_of(setup, options.get("thread_id"), options)
    return caller, _request(task, options), _history(options)


def _request(task: Task, options: Mapping[str, Any]) -> HumanMessage:
    """Its attachments are still inline. The driver checks and stores them."""
    parts = [*map(_part, task if isinstance(task, list | tuple) else [task])]
    parts = [part for part in parts if isinstance(part, dict) or part.strip()]
    if not parts:
        raise UsageError("The task is empty. Say in words what the agent should do.")
    blocks: Any = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    words = [part for part in parts if isinstance(part, str)]
    return HumanMessage("\n".join(words) if words == parts else blocks, id=message_id(options))


def _part(given: Any) -> str | dict[str, Any]:
    if is_media(given):
        return dict(given)
    text = given.get("text") if isinstance(given, dict) and given.get("type") == "text" else given
    if not isinstance(text, str):
        raise UsageError(
            'The task is no text, and no list of content blocks such as {"type": "text", "text": '
            '"..."} and {"type": "image", "base64": "...", "mime_type": "image/png"}.'
        )
    return text.encode(errors="replace").decode()


def _history(options: Mapping[str, Any]) -> list[BaseMessage]:
    """Copies with new ids, so that none can replace another or pass for one of the program's."""
    given = options.get("history") or ()
    try:
        if isinstance(given, str | Mapping):
            raise TypeError("this is a single one")
        messages = convert_to_messages(given)
    except (TypeError, ValueError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f'history is a list of messages, like [("user", "..."), ("assistant", "...")]: {cause}'
        ) from None
    return [each.model_copy(update={"id": secrets.token_hex(12)}) for each in messages]


def arguments_of(tool: str, args: Mapping[str, Any] | None) -> dict[str, Any]:
    """As JSON, which is how a model would have given them."""
    if not isinstance(tool, str) or not isinstance(args, Mapping | None):
        raise UsageError('Write agent.call("name", {"argument": value}).')
    try:
        return dict(to_jsonable_python(dict(args or {})))
    except ValueError as error:
        raise UsageError(f"The arguments of {tool} have no form as JSON: {error}") from None
