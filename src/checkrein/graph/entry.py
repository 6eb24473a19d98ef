"""The way into the bare graph: who is calling, and from where."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.graph.state import CompiledStateGraph

from checkrein.runs import chat
from checkrein.runs.place import Place, branch_of
from checkrein.runs.run import Caller
from checkrein.runs.runtime import runtime_in
from checkrein.runs.setup import Setup
from checkrein.runs.uploads import check_input
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.schema import UNNAMED
from checkrein.state.tasks import check_owner

CALLER = "__checkrein_caller"  # the key under which the facade passes its `Caller`
_PLACE = "__checkrein_place"
_ADDRESS = {"thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map"}
Graph = CompiledStateGraph[Any, Any, Any, Any]


def guarded(graph: Graph, setup: Setup) -> Graph:
    """LangGraph stores a caller's input before any node runs, so a stranger is turned away here."""

    class Guarded(CompiledStateGraph[Any, Any, Any, Any]):
        def stream(self, input: Any, config: Any = None, **more: Any) -> Iterator[Any]:
            input, config = _admit(self, setup, input, config, more.get("context"))
            yield from super().stream(input, config, **more)

        async def astream(self, input: Any, config: Any = None, **more: Any) -> AsyncIterator[Any]:
            if not _is_facade(self, config):
                admitting = (self, setup, input, config, more.get("context"))
                input, config = await setup.database.threads.run(_admit, *admitting)
            stream: Any = super().astream(input, config, **more)
            async with aclosing(stream):
                async for chunk in stream:
                    yield chunk

        def bulk_update_state(self, config: Any, supersteps: Any) -> RunnableConfig:
            _admit_update(self, setup, config)
            return super().bulk_update_state(config, supersteps)

        async def abulk_update_state(self, config: Any, supersteps: Any) -> RunnableConfig:
            await setup.database.threads.run(_admit_update, self, setup, config)
            return await super().abulk_update_state(config, supersteps)

    graph.__class__ = Guarded
    return graph


def _settings(graph: Graph, config: Any) -> dict[str, Any]:
    """The `configurable` that LangGraph will go by. It takes a bare `thread_id` for one too."""
    configs = [graph.config or {}, config or {}]
    addressed = any(each.get("configurable", {}).get(key) for each in configs for key in _ADDRESS)
    settings = {} if addressed else ensure_config()["configurable"]
    for each in configs:
        bare = {key: value for key, value in each.items() if key in _ADDRESS and value is not None}
        settings = settings | each.get("configurable", {}) | bare
    return settings


def _is_facade(graph: Graph, config: Any) -> bool:
    """It has checked its caller. A graph inside one of its tools only inherits the key."""
    settings = _settings(graph, config)
    return CALLER in settings and not runtime_in(settings)


def _admit_update(graph: Graph, setup: Setup, config: Any) -> None:
    """`update_state` takes no context. If nothing names a principal, the program itself calls."""
    settings = _settings(graph, config)
    principal = _principal(setup, settings, None)
    if principal != ANONYMOUS and (thread := settings.get("thread_id")) is not None:
        check_owner(setup.database, str(thread), principal, claim=True)


def _admit(graph: Graph, setup: Setup, given: Any, config: Any, context: Any) -> tuple[Any, Any]:
    own, settings = (config or {}).get("configurable", {}), _settings(graph, config)
    parent = runtime_in(settings)
    if (thread := settings.get("thread_id")) is not None:
        context = parent.context if parent and context is None else context
        check_owner(setup.database, str(thread), _principal(setup, settings, context), claim=True)
    check_input(_messages(given), setup.lineup)
    place = Place(
        branch=branch_of(ensure_config(config)) if parent else "",
        checkpoint=settings.get("checkpoint_map", {}).get("", "") if parent else "",
        retry=parent.execution_info.node_attempt - 1 if parent and parent.execution_info else 0,
        remembers=bool(graph.checkpointer),
        addressed=not parent and bool(settings.get("checkpoint_id")),
    )
    if setup.chat_ui:
        given, place = chat.as_resume(given), replace(place, edit=chat.is_edit(given, place))
    if parent or "run_id" not in settings:  # a server names its input after the run
        given = _named(given)
    return given, {**(config or {}), "configurable": own | {_PLACE: place, CALLER: None}}


def _messages(given: Any) -> list[BaseMessage]:
    sent = given.get("messages") if isinstance(given, dict) else None
    return convert_to_messages(sent if isinstance(sent, list) else [sent]) if sent else []


def _named(given: Any) -> Any:
    """LangGraph would give a message with no id one that looks like the caller's own."""
    if not (messages := _messages(given)):
        return given
    for message in messages:
        message.id = message.id or UNNAMED + secrets.token_hex(12)
    return {**given, "messages": messages}


def find_caller(
    setup: Setup, config: RunnableConfig | None, loop: asyncio.AbstractEventLoop | None
) -> Caller:
    settings = (config or {})["configurable"]
    if isinstance(caller := settings.get(CALLER), Caller):
        return caller
    runtime, thread = runtime_in(settings), settings.get("thread_id")
    parents = settings.get("checkpoint_ns", "").split("|")[:-1]
    return Caller(
        setup,
        _principal(setup, settings, runtime and runtime.context),
        thread_id=None if thread is None else str(thread),
        place=replace(settings.get(_PLACE, Place()), parents=tuple(parents)),
        deps=_from_context(runtime and runtime.context, "deps"),
        approver=_approver(setup, settings, runtime and runtime.context),
        loop=loop,
    )


def _user(settings: dict[str, Any]) -> Any:
    user = settings.get("langgraph_auth_user")
    return user if hasattr(user, "identity") else None


def _principal(setup: Setup, settings: dict[str, Any], context: Any) -> Principal:
    if user := _user(settings):
        return Principal(user.identity, getattr(user, "tenant", None), user.permissions or ())
    candidates = (context, _from_context(context, "principal"))
    return next((found for found in candidates if isinstance(found, Principal)), setup.principal)


def _approver(setup: Setup, settings: dict[str, Any], context: Any) -> Principal | None:
    named = _from_context(context, "approver")
    if isinstance(named, Principal):
        return named
    return _principal(setup, settings, None) if _user(settings) else None


def _from_context(context: Any, name: str) -> Any:
    """Only real objects count: a server's client can send any JSON, but no object."""
    found = context.get(name) if isinstance(context, dict) else getattr(context, name, None)
    return None if type(found) in (dict, list, str, int, float, bool) else found
