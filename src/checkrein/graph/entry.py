"""The graph as users call it themselves: who is calling, from where, and whether they may."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.graph.state import CompiledStateGraph

from checkrein.errors import StorageError, UsageError
from checkrein.graph import chat
from checkrein.graph.config import AgentConfig
from checkrein.graph.position import (
    GraphPosition,
    branch_of,
    levels_of,
    line_of,
    outermost_checkpoint,
)
from checkrein.graph.run import Invocation
from checkrein.graph.uploads import check_input
from checkrein.guard import leasing
from checkrein.guard.config import GuardConfig
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import run_of, runtime_in
from checkrein.runtime.settings import NONE, TEXT, ZONE, check_settings, instance_of
from checkrein.state.lease import Lease
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.requests import check_not_erased
from checkrein.state.saver import SAVING, Saving
from checkrein.state.schema import UNNAMED, State
from checkrein.state.threads import check_owner

INVOCATION = "__checkrein_invocation"  # the key under which the nodes find theirs
_ADDRESS = {"thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map"}
Graph = CompiledStateGraph[Any, Any, Any, Any]


@dataclass
class _Entrance:
    """One call of the graph by the user's code. Its first node makes the `Invocation` of it."""

    config: AgentConfig
    position: GraphPosition
    request: RunRequest | None  # None with no thread id
    is_nested: bool
    handle: RunHandle = field(default_factory=RunHandle)
    invocation: Invocation | None = None


class AgentGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """An agent's graph. A call holds its thread as `Agent.run` does, and a stranger is turned away.

    That must happen here, because LangGraph stores a caller's input before any node runs. Inside a
    larger graph only the owner is checked, since several agents may share that graph's thread.
    """

    def __init__(
        self, *, agent: AgentConfig, catch_up: Callable[[str, Lease | None], None], **parts: Any
    ) -> None:
        super().__init__(**parts)
        self.agent, self.catch_up = agent, catch_up

    @classmethod
    def of(cls, graph: Graph, **own: Any) -> Self:
        """Make one from the parts of a compiled graph, as `copy` does."""
        parts = {name: part for name, part in vars(graph).items() if not name.startswith("__")}
        return cls(**parts, **own)

    def stream(self, input: Any, config: Any = None, **more: Any) -> Iterator[Any]:
        entrance, input = self._entrance(input, config, more.get("context"))
        if entrance.request and leasing.local_holder(
            self.agent.guard.database, entrance.request.thread_id
        ):
            run_sync(self._make_way(entrance))
        holder, config = self._enter(entrance, input, config)
        try:
            stream: Any = super().stream(input, config, **more)
            with closing(stream):
                for chunk in stream:
                    with entrance.handle.rest():
                        yield chunk
        finally:
            _leave(entrance, holder)

    async def astream(self, input: Any, config: Any = None, **more: Any) -> AsyncIterator[Any]:
        threads = self.agent.guard.database.threads
        entrance, input = self._entrance(input, config, more.get("context"))
        await on_agent_loop(self._make_way(entrance))
        holder, config = await threads.run(self._enter, entrance, input, config)
        try:
            stream: Any = super().astream(input, config, **more)
            async with aclosing(stream):
                async for chunk in stream:
                    with entrance.handle.rest():
                        yield chunk
        finally:
            await threads.run(_leave, entrance, holder)

    def bulk_update_state(self, config: Any, supersteps: Any) -> RunnableConfig:
        self._check_editor(config)
        return super().bulk_update_state(config, supersteps)

    async def abulk_update_state(self, config: Any, supersteps: Any) -> RunnableConfig:
        await self.agent.guard.database.threads.run(self._check_editor, config)
        return await super().abulk_update_state(config, supersteps)

    def _settings(self, config: Any) -> dict[str, Any]:
        """Return the `configurable` that LangGraph will go by. A bare `thread_id` counts too."""
        configs = [self.config or {}, config or {}]
        addressed = any(
            each.get("configurable", {}).get(key) for each in configs for key in _ADDRESS
        )
        settings = {} if addressed else ensure_config()["configurable"]
        for each in configs:
            bare = {
                key: value for key, value in each.items() if key in _ADDRESS and value is not None
            }
            settings = settings | each.get("configurable", {}) | bare
        return settings

    def _check_editor(self, config: Any) -> None:
        """Check who edits the state. If nothing names a principal, the program itself does."""
        settings, guard = self._settings(config), self.agent.guard
        principal = request_in(settings, settings, guard, "").principal
        if principal != ANONYMOUS and (thread := settings.get("thread_id")) is not None:
            check_owner(guard.database, str(thread), principal, create=True)

    def _entrance(self, given: Any, config: Any, context: Any) -> tuple[_Entrance, Any]:
        settings = self._settings(config)
        parent, thread = runtime_in(settings), settings.get("thread_id")
        context = parent.context if parent and context is None else context
        request = request_in(settings, context, self.agent.guard, str(thread))
        retries = parent.execution_info.node_attempt - 1 if parent and parent.execution_info else 0
        position = GraphPosition(
            branch=branch_of(ensure_config(config)) if parent else "",
            checkpoint=outermost_checkpoint(settings) if parent else "",
            retry=retries and f"{retries} {run_of(settings)}",
            remembers=bool(self.checkpointer),
            addressed=not parent and bool(settings.get("checkpoint_id")),
        )
        if self.agent.chat_ui:
            position = replace(position, edit=chat.is_edit(given, position))
            given = chat.as_resume(given)
        if parent or "run_id" not in settings:  # a server names its input after the run
            given = _with_marked_ids(given)
        known = None if thread is None else request
        return _Entrance(self.agent, position, known, is_nested=bool(parent)), given

    async def _make_way(self, entrance: _Entrance) -> None:
        if entrance.request and not entrance.is_nested:
            await leasing.make_way(self.agent.guard.database, entrance.request)

    def _enter(
        self, entrance: _Entrance, given: Any, config: Any
    ) -> tuple[leasing.LocalHolder | None, Any]:
        """Admit a call, or raise. Return its hold on the thread, and the config for its nodes."""
        guard, request, holder = self.agent.guard, entrance.request, None
        if request and entrance.is_nested:
            check_owner(guard.database, request.thread_id, request.principal, create=True)
        check_input(_messages(given), self.agent.models)
        if request and not entrance.is_nested:
            for last in _messages(given)[-1:]:  # or the model would find it there, unanswered
                whose = (request.principal.key, request.thread_id)
                check_not_erased(guard.database, *whose, str(last.id))
            holder = leasing.take(guard, request, entrance.handle, True)
            try:
                if self.checkpointer is guard.database.saver and not entrance.handle.thread_is_new:
                    self.catch_up(request.thread_id, holder.lease)
            except BaseException:
                leasing.give_back(holder)
                raise
        own = {INVOCATION: entrance, SAVING: Saving(entrance.handle.lease)}
        config = config or {}
        return holder, {**config, "configurable": config.get("configurable", {}) | own}


def _leave(entrance: _Entrance, holder: leasing.LocalHolder | None) -> None:
    if holder:
        leasing.give_back(holder)
    else:
        with suppress(StorageError):
            entrance.handle.count_time()


def _messages(given: Any) -> list[BaseMessage]:
    sent = given.get("messages") if isinstance(given, dict) else None
    return convert_to_messages(sent if isinstance(sent, list) else [sent]) if sent else []


def _with_marked_ids(given: Any) -> Any:
    """Mark each message that has no id. LangGraph's own id would look like the caller's."""
    if not (messages := _messages(given)):
        return given
    for message in messages:
        message.id = message.id or UNNAMED + secrets.token_hex(12)
    return {**given, "messages": messages}


def find_invocation(
    config: RunnableConfig | None, state: State, loop: asyncio.AbstractEventLoop | None
) -> Invocation:
    """Return the invocation to which a node with this config belongs."""
    settings = (config or {})["configurable"]
    found: Invocation | _Entrance = settings[INVOCATION]
    if isinstance(found, Invocation):
        return found
    if not found.invocation:
        parents = levels_of(settings)[:-1]
        position = replace(found.position, parents=parents, line=line_of(settings, parents))
        if (thread := settings.get("thread_id")) is None:
            outermost = digest(position.nodes[0])[:16] if position.nodes else secrets.token_hex(8)
            thread = state["task"]["thread"] if state.get("task") else outermost
        runtime, default = runtime_in(settings), found.config.guard
        request = request_in(settings, runtime and runtime.context, default, str(thread))
        found.handle.use_loop(loop)
        found.invocation = Invocation(
            found.config, request, found.handle, request.thread_id, hosted=True, position=position
        )
    return found.invocation


def request_in(
    settings: Mapping[str, Any], context: Any, default: GuardConfig, thread: str
) -> RunRequest:
    """Return who is calling: the server's signed-in user, or whoever the run's context names."""
    user, runtime = settings.get("langgraph_auth_user"), runtime_in(settings)
    deps = _from_context(context, "deps")
    is_served = "assistant_id" in settings or bool(runtime and runtime.server_info)
    if is_served and type(deps) in (dict, list, str, int, float, bool):
        raise UsageError("A server's client cannot send deps, since tools trust them.")
    deps = default.deps if deps is None else deps
    zone = zone if ZONE.fits(zone := _from_context(context, "timezone")) else None
    if user is not None and hasattr(user, "identity"):
        signed_in = Principal(user.identity, getattr(user, "tenant", None), user.permissions or ())
        return RunRequest(signed_in, thread, deps, signed_in, timezone=zone)
    principal = context if isinstance(context, Principal) else _from_context(context, "principal")
    approver = _from_context(context, "approver")
    named, kind = {"principal": principal, "approver": approver}, instance_of(Principal) | NONE
    check_settings("The run's context", named, principal=kind, approver=kind | TEXT)
    approver = approver if isinstance(approver, Principal) else None  # a name proves nothing
    if principal is None and "principal" in settings:
        raise UsageError('Pass the user as context={"principal": ...}, and not in config.')
    fields = context if isinstance(context, Mapping) else getattr(context, "__dict__", {})
    users = {name for name, each in fields.items() if isinstance(each, Principal)}
    if principal is None and (others := users - {"approver", "deps"}):
        raise UsageError(f"Name the user principal in the run's context, and not {min(others)}.")
    return RunRequest(principal or default.principal, thread, deps, approver, timezone=zone)


def _from_context(context: Any, name: str) -> Any:
    return context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
