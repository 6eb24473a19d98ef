"""An agent's tools, and which of them a principal is offered."""

import asyncio
import copy
import logging
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from langchain_core.messages import ToolMessage

from checkrein.errors import UsageError
from checkrein.runtime.definitions import definition_tokens
from checkrein.state.history import receipt
from checkrein.state.principal import Principal
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.control import FINAL_ANSWER, FIND_TOOLS, READ_RESULT
from checkrein.tools.declaration.declare import DeclaredTool, Target, check_name, contract_of
from checkrein.tools.declaration.lint import duplicate_warnings
from checkrein.tools.declaration.undo import lifted, undoing
from checkrein.tools.limits import Service
from checkrein.tools.search.catalog import ToolIndex
from checkrein.tools.sources import ToolSource

Writes = Literal["off", "shadow", "ask", "allow"]
RELEVANT = 10  # tools offered for the task's words, and again for those used or found lately

log = logging.getLogger("checkrein.tools")


class Toolbox:
    def __init__(self, tools: Iterable[Target], writes: Writes, own: Sequence[Contract]) -> None:
        """`own` are the program's tools that are always on offer."""
        self.own = [contract.name for contract in own]
        self.contracts = {contract.name: contract for contract in (*own, READ_RESULT, FIND_TOOLS)}
        self.control = frozenset(self.contracts)
        self._writes = writes != "off"
        self._sources: dict[ToolSource, list[Contract]] = {}  # with the tools given from each
        for target in tools:
            self._add(contract_of(target), isinstance(target, DeclaredTool), writes)
        self._fixed = {name for name, c in self.contracts.items() if not c.source} - self.control
        self._add_undoing()
        self._given = self.contracts
        self.sensitive = {name for c in self._with_fallbacks() for name in c.sensitive}
        self.outside = {c.name for c in self._with_fallbacks() if c.is_outside}
        # A task keeps these two. Their content is swapped, so that it sees a change of the tools.
        self.schemas: ChainMap[str, Any] = ChainMap()
        self.writing: ChainMap[str, Contract] = ChainMap()
        self._follow_sources()
        self.sub_agents = {name: c.sub_agent for name, c in self.contracts.items() if c.sub_agent}
        self.injects = bool(self.sub_agents) or any(c.injected for c in self._with_fallbacks())
        self._direct = {name for name, c in self.contracts.items() if c.return_direct}
        self.targets: set[str] = {name for c in self.contracts.values() for name in c.targets}
        self.all_sensitive = {*self.sensitive}  # like the targets, with those of sub-agents
        for below in (each.toolbox for each in self.sub_agents.values()):
            self.targets |= below.targets
            self.all_sensitive |= below.all_sensitive
            self.outside |= below.outside
        self.final_answer = self.contracts[FINAL_ANSWER] if FINAL_ANSWER in self.own else None
        if self._direct and self.final_answer:
            warnings.warn(
                f"Tool {min(self._direct)!r} has return_direct, which has no effect beside "
                "output=, since its result is not of that type. "
                "Pass tool(..., return_direct=False).",
                stacklevel=4,
            )
            self._direct = set()
        self._check_services()
        self._check_quotas()
        self._check_trusted_fields()
        for warning in duplicate_warnings([contract.spec for contract in self._usable]):
            warnings.warn(warning, stacklevel=4)

    def _add(self, contract: Contract, declared: bool, writes: Writes) -> None:
        name = contract.name
        check_name(name)
        if name in self.contracts:
            whose = "checkrein's own tool" if name in self.control else "another tool"
            raise UsageError(
                f"Two tools are named {name!r}: one of yours and {whose}. "
                "Rename one with tool(..., name=...)."
            )
        if not declared and writes == "off":
            raise UsageError(
                f"Tool {name!r} declares no effect, so it counts as a write, and writes are off. "
                f'If it only reads, pass tool({name}, effect="read"); otherwise set writes="ask".'
            )
        self.contracts[name] = contract
        if contract.source:
            self._sources.setdefault(contract.source, []).append(contract)

    async def refresh(self, *, if_expired: bool = False) -> None:
        """Take up what has changed in the tools' sources. See `ToolSource.refresh`."""
        for below in self.sub_agents.values():
            await below.toolbox.refresh()
        if self._sources:
            await asyncio.gather(*(each.refresh(if_expired=if_expired) for each in self._sources))
            if self._revisions != [each.revision for each in self._sources]:
                self._follow_sources()

    def _follow_sources(self) -> None:
        """Work out all that depends on what the sources offer now.

        A tool that is withdrawn stays known, since earlier calls and `tool_choice` may name it.
        """
        self._revisions = [each.revision for each in self._sources]
        contracts = dict(self._given)
        offered = {*self._fixed}
        for source, given in self._sources.items():
            for contract in source.current(given):
                name = contract.name
                if name not in offered and contracts.get(name, contract).source is source:
                    contracts[name] = contract
                    offered.add(name)
                else:
                    log.warning("The new tool %r is left out, since its name is taken.", name)
        self.tokens = {name: definition_tokens(c.spec) for name, c in contracts.items()}
        self.outside = self.outside | {name for name, c in contracts.items() if c.is_outside}
        self.schemas.maps = [{name: c.arguments.schema for name, c in contracts.items()}]
        self.writing.maps = [{name: c for name, c in contracts.items() if c.effect == "write"}]
        self.contracts = contracts
        self._usable = [
            contract
            for name, contract in contracts.items()
            if name in offered and (self._writes or contract.effect == "read")
        ]
        for cached in ("hashes", "_index"):
            vars(self).pop(cached, None)

    def _add_undoing(self) -> None:
        """These tools are not usable, so only `undo` can call them."""
        for contract in [*self.contracts.values()]:
            below = contract.sub_agent.toolbox.contracts.values() if contract.sub_agent else ()
            made = [lifted(each, contract.name) for each in below if each.is_undo]
            made += [undoing(contract)] if contract.undo else []
            self.contracts |= {each.name: each for each in made}

    def _check_quotas(self) -> None:
        totals: dict[str, object] = {}
        for quota in (each for c in self.with_sub_agents.values() for each in c.quotas):
            if totals.setdefault(quota.name, quota.total) != quota.total:
                raise UsageError(
                    f"The quota {quota.name!r} is declared in two ways that cannot share a total. "
                    "Give its tools one and the same Quota, or give each its own name."
                )

    def _with_fallbacks(self) -> list[Contract]:
        contracts = list(self.contracts.values())
        return contracts + [contract.fallback for contract in contracts if contract.fallback]

    def _check_trusted_fields(self) -> None:
        """Only a warning, since a parent agent or a sibling may have the target."""
        for contract in self._with_fallbacks():
            for name, arguments in contract.trusted_fields.items():
                for argument in sorted({*arguments} - self.targets):
                    warnings.warn(
                        f"Tool {contract.name!r} trusts its field {name!r} for the argument "
                        f"{argument!r}, but no tool of this agent has that among its targets.",
                        stacklevel=5,
                    )

    def _check_services(self) -> None:
        services: dict[str, Service] = {}
        for contract in self._with_fallbacks():
            if (service := contract.service) and services.setdefault(
                service.name, service
            ) != service:
                raise UsageError(
                    f"The service {service.name!r} is declared with two sets of limits. "
                    "Give its tools one and the same Service."
                )

    def answers(self, result: ToolMessage) -> bool:
        """Whether this is from a `return_direct` tool, which has really done its work."""
        ran = result.name in self._direct and receipt(result).keys() & {"read", "action"}
        return bool(ran) and result.status != "error"

    def without_writes(self) -> "Toolbox":
        other = copy.copy(self)
        other._writes, other.schemas, other.writing = False, ChainMap(), ChainMap()
        other._follow_sources()
        return other

    def contracts_via(self, via: Sequence[Sequence[str]]) -> Mapping[str, Contract]:
        """The tools of the sub-agent at the end of this way down, if there still is one."""
        if not via:
            return self.contracts
        below = self.sub_agents.get(via[0][0])
        return below.toolbox.contracts_via(via[1:]) if below else {}

    def anywhere(self, name: str) -> list[Contract]:
        """The tool of this name, here or in a sub-agent. If several differ, it cannot be told."""
        found = [self.contracts[name]] if name in self.contracts else []
        found += [c for each in self.sub_agents.values() for c in each.toolbox.anywhere(name)]
        return found[:1] if len({*found}) == 1 else []

    @property
    def changing(self) -> set[str]:
        """The tools through which a write can be made."""
        return {*self.writing, *(n for n, s in self.sub_agents.items() if s.toolbox.changing)}

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: each.hash for name, each in self.contracts.items()}

    @property
    def with_sub_agents(self) -> dict[str, Contract]:
        """Every tool that a task can reach, by name. This agent's own come before a namesake."""
        below = [each.toolbox.with_sub_agents for each in self.sub_agents.values()]
        return dict(ChainMap(self.contracts, *below))

    def usable(self) -> list[Contract]:
        return [*self._usable]

    def permitted(self, principal: Principal) -> list[str]:
        """In the order of declaration, so that the prompt's prefix stays the same."""
        return [contract.name for contract in self._usable if contract.open_to(principal)]

    def search(self, query: str, among: Collection[str]) -> list[str]:
        return self._index.search(query, set(among), RELEVANT)

    @cached_property
    def _index(self) -> ToolIndex:
        return ToolIndex([contract.spec for contract in self._usable])
