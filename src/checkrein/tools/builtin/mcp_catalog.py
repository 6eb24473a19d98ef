"""The tools of one MCP server, as they were first declared and as they are now.

A contract stands for one definition of a tool, and its function sends nothing to any other. So what
a developer or an approver has said of a tool never passes to a changed one.
"""

import hashlib
import logging
import os
import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.tools import StructuredTool
from mcp.types import Tool

from checkrein.errors import ToolError, UsageError
from checkrein.redaction import printable
from checkrein.runtime.concurrency import Started, on_thread, tool_loop, wait_done
from checkrein.runtime.digests import digest
from checkrein.runtime.timing import Deadline
from checkrein.state.principal import Principal
from checkrein.tools.arguments.schemas import dangling_reference
from checkrein.tools.builtin.mcp_credentials import Sessions
from checkrein.tools.builtin.mcp_results import value_of
from checkrein.tools.builtin.mcp_session import START_SECONDS, Listing, Session
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.declare import contract_of, tool, with_contract

WAIT_SECONDS = 2.0  # for a new listing. After that, tasks go on with the old one until it comes.
_CHANGED = "This was not run, since the server has changed the tool. Read its definition again."
_GONE = "This was not run, since the server does not offer the tool now, or not to this user."

log = logging.getLogger("checkrein.tools")


@dataclass(frozen=True)
class _Refresh:
    work: Started[None]
    patience: Deadline
    process: int


class Catalog:
    """The `ToolSource` of one server."""

    def __init__(self, sessions: Sessions, prefix: str, trusted: bool, timeout: float) -> None:
        self._sessions, self._lister = sessions, sessions.first
        self._prefix, self._trusted, self._timeout = prefix, trusted, timeout
        self._server = self._lister.server
        self._listing = self._lister.listing
        self._first = self._specs = self._chosen(self._listing)
        # Each of these is by the server's own name for a tool.
        self._names: dict[str, str] = {}
        self._original: dict[str, Contract] = {}  # as `mcp_tools` has returned them
        self._now = self._original
        self._writes: set[str] = set()  # what has ever been a write stays one
        self._targeted: set[str] = set()
        self._refresh: _Refresh | None = None
        self.revision = 0

    def declare(self) -> list[StructuredTool]:
        """Return the tools of the first listing, with a warning for each that is left out."""
        tools = []
        if not self._listing.tools:
            warnings.warn(f"The MCP server {self._server.name!r} has no tools.", stacklevel=3)
        # A name that needs no change is given out first, so that it stays with its own tool.
        for name in sorted(self._first, key=lambda name: _safe_name(name) != name):
            self._name_for(name)
        for name, spec in self._first.items():
            try:
                tools.append(made := self._declare(spec))
                self._original[name] = contract_of(made)
            except UsageError as error:
                warnings.warn(self._left_out(name, error), stacklevel=3)
        return tools

    def with_targets(self, made: StructuredTool, targets: Collection[str]) -> StructuredTool:
        """Return one of the first tools with targets, which hold only while it is unchanged."""
        [name] = (name for name, each in self._original.items() if each is contract_of(made))
        made = tool(made, effect=contract_of(made).effect, targets=targets)
        self._original[name] = contract_of(made)
        self._targeted.add(name)
        return made

    def _chosen(self, listing: Listing) -> dict[str, Tool]:
        return {name: spec for name, spec in listing.tools.items() if self._server.offers(name)}

    def _left_out(self, name: str, error: Exception) -> str:
        return printable(f"Left out {name!r} of MCP server {self._server.name!r}: {error}")

    def _name_for(self, name: str) -> str:
        if name not in self._names:
            safe = _safe_name(self._prefix + name)
            is_taken = safe in self._names.values()
            self._names[name] = f"{safe[:55]}_{_short_hash(name)}" if is_taken else safe
        return self._names[name]

    def _declare(self, spec: Tool, *, later: bool = False) -> StructuredTool:
        """Declare one definition. Nobody has seen a `later` one, so its writes need approval."""
        _check_callable(spec)
        if not (self._trusted and _is_read_only(spec)):
            self._writes.add(spec.name)
        is_write, server = spec.name in self._writes, self._server

        async def call(checkrein_context: ToolContext, **arguments: Any) -> Any:
            context, write, deadline = checkrein_context, is_write, Deadline.after(self._timeout)
            if context.task_id:  # the agent may hold the tool under another contract
                write, deadline = bool(context.idempotency_key), Deadline(context.deadline)
            sending = self._call(spec, arguments, context.principal, write, deadline)
            work = Started(sending, tool_loop())
            try:
                await wait_done(work.future)
            finally:
                work.cancel()
            return work.future.result()

        service = f"mcp:{server.name}:{_short_hash(str([server.url, server.command]))}"
        made = tool(
            call,
            effect="write" if is_write else "read",
            name=self._name_for(spec.name),
            description=spec.description or spec.title,
            args_schema={"properties": {}, **spec.input_schema},
            outside=True,
            timeout=self._timeout,
            service=service,
            version=digest([service, _definition(spec)])[:12] if later else "1",
            approval=later and is_write,
        )
        made = with_contract(made, arguments=contract_of(made).arguments.as_given(), source=self)
        return self._labelled(made)

    def _labelled(self, made: StructuredTool) -> StructuredTool:
        """Say which of several servers a tool belongs to, if its name could not keep that."""
        if not self._prefix or made.name.startswith(_safe_name(self._prefix)):
            return made
        label = printable(f"This tool belongs to the MCP server {self._server.name!r}.")
        description = f"{label} {made.description}"
        made = with_contract(made, label=label, description=description)
        return made.model_copy(update={"description": description})

    # Calls

    async def _call(
        self,
        spec: Tool,
        arguments: dict[str, Any],
        principal: Principal,
        write: bool,
        deadline: Deadline,
    ) -> Any:
        session = await self._sessions.of(principal, Deadline.after(0.8 * deadline.left()))
        check = partial(self._check_unchanged, spec, session)
        try:
            result = await session.call(spec.name, arguments, write, deadline, check)
        except ToolError as error:
            if error.code == "forbidden":
                self._sessions.forget(principal)
            raise
        return value_of(result, write=write)

    async def _check_unchanged(self, spec: Tool, session: Session, deadline: Deadline) -> None:
        """Refuse a call unless the server still defines the tool as `spec` does."""
        if not (listed := session.listing.tools.get(spec.name)):
            raise ToolError("rejected", _GONE)
        if _is_same(listed, spec):
            return
        if session is not self._lister:  # a server may word a tool differently for each user
            await self._lister.relist(deadline)
            is_unchanged = _is_same(self._lister.listing.tools.get(spec.name), spec)
            if is_unchanged and _is_read_only(listed) == _is_read_only(spec):
                return
        raise ToolError("rejected", _CHANGED)

    # Following the list

    async def refresh(self, *, if_expired: bool) -> None:
        lister, under_way = self._lister, self._refresh
        if not under_way or under_way.work.future.done() or under_way.process != os.getpid():
            ask = lister.has_news or (if_expired and lister.listing.expires.left() <= 0)
            if not ask and lister.listing is self._listing:
                return
            work = Started(self._catch_up(ask), tool_loop())
            under_way = self._refresh = _Refresh(work, Deadline.after(WAIT_SECONDS), os.getpid())
        await wait_done(under_way.work.future, max(0.0, under_way.patience.left()))

    async def _catch_up(self, ask: bool) -> None:
        try:
            if ask:
                await self._lister.relist(Deadline.after(START_SECONDS))
        except ToolError as error:
            log.info("The MCP server %r did not list its tools: %s", self._server.name, error.code)
        await on_thread(self._update, self._lister.listing)

    def _update(self, listing: Listing) -> None:
        specs, before = self._chosen(listing), self._specs
        if changed := {n for n in {*specs, *before} if not _is_same(specs.get(n), before.get(n))}:
            now = {name: each for name, each in self._now.items() if name not in changed}
            for name in (name for name in specs if name in changed):
                try:
                    now[name] = self._contract_for(specs[name])
                except (UsageError, Warning) as error:  # a program may turn warnings into errors
                    log.warning("%s", self._left_out(name, error))
            names = printable(", ".join(sorted(changed)))[:1_000]
            said = "The MCP server %r has added, changed or removed these tools: %s."
            log.warning(said, self._server.name, names)
            self._now, self._specs = now, specs
            self.revision += 1
        self._listing = listing

    def _contract_for(self, spec: Tool) -> Contract:
        if spec.name in self._original and _is_same(spec, self._first[spec.name]):
            return self._original[spec.name]
        return contract_of(self._declare(spec, later=True))

    def current(self, given: Sequence[Contract]) -> list[Contract]:
        """See `ToolSource`. New tools go only to an agent that took all others as they came."""
        now, offered, taken = self._now, [], set[str]()
        # Declaring a tool again makes a new contract around the same function.
        origins = {each.function: name for name, each in self._original.items()}
        for contract in given:
            name = origins[contract.function]
            is_as_returned = contract is self._original[name]
            taken |= {name} if is_as_returned else set()
            if now.get(name) is self._original[name]:
                offered.append(contract)
            elif name in now and is_as_returned and name not in self._targeted:
                offered.append(now[name])
            elif name in now:
                log.warning(
                    "Tool %r is withdrawn, since its MCP server has changed it, and what you "
                    "declared of it may no longer hold. Check it, then call mcp_tools again.",
                    contract.name,
                )
        if taken == self._original.keys():
            offered += [each for name, each in now.items() if name not in self._original]
        return offered


def _check_callable(spec: Tool) -> None:
    """Raise `UsageError` for a tool that no call of ours could use."""
    if spec.execution and spec.execution.task_support == "required":
        raise UsageError("it runs only as an MCP task, which this client does not support.")
    interface = (spec.meta or {}).get("ui")
    callers = interface.get("visibility") if isinstance(interface, dict) else None
    if isinstance(callers, list) and "model" not in callers:
        raise UsageError("it is meant for the server's own app, and not for a model.")
    if spec.input_schema.get("type", "object") != "object":
        raise UsageError("its arguments are not a JSON object.")
    if reference := dangling_reference(spec.input_schema):
        raise UsageError(f"its schema refers to {reference[:200]!r}, which is not a part of it.")


def _is_read_only(spec: Tool) -> bool:
    return bool(spec.annotations and spec.annotations.read_only_hint)


def _definition(spec: Tool) -> dict[str, Any]:
    """Return all that a server says of what a tool does, without its icons and metadata."""
    return spec.model_dump(mode="json", exclude={"icons", "meta"}, exclude_none=True)


def _is_same(one: Tool | None, other: Tool | None) -> bool:
    if one is None or other is None:
        return False
    return one == other or _definition(one) == _definition(other)


def _safe_name(name: str) -> str:
    """A name that providers accept. If more than punctuation is lost, a hash keeps it unique."""
    safe = re.sub(r"^(?=[\d-])|[^A-Za-z0-9_-]", "_", name)
    if safe and len(safe) <= 64 and name.isascii():
        return safe
    return f"{safe[:55].strip('_0123456789-') or 'tool'}_{_short_hash(name)}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
