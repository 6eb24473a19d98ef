"""Everything that the program knows about one tool."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from checkrein.errors import UsageError
from checkrein.runtime.digests import digest
from checkrein.runtime.settings import (
    COUNT,
    FLAG,
    NAMES,
    NONE,
    PERIOD,
    SECONDS,
    Kind,
    check_settings,
    hook_of,
    instance_of,
)
from checkrein.state.actions import Action
from checkrein.state.calls import UNDO
from checkrein.state.principal import Principal, as_names
from checkrein.tools.arguments import Arguments
from checkrein.tools.arguments.schemas import declares
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.hooks import is_mixed_up
from checkrein.tools.declaration.injection import FROM_GRAPH, Injected
from checkrein.tools.declaration.quotas import Quota, argument_problem
from checkrein.tools.limits import Service
from checkrein.tools.sources import ToolSource

if TYPE_CHECKING:
    from checkrein.guard.config import SubAgent

Effect = Literal["read", "write"]
Args = dict[str, Any]
Judge = Callable[[Principal, Args], Any] | Callable[[Principal, Args, ToolContext], Any]
Rule = Callable[[Args], Any] | Callable[[Args, ToolContext], Any]
Reconcile = Callable[[str], Any] | Callable[[str, ToolContext], Any]
Undo = Callable[[Action], Any] | Callable[[Action, ToolContext], Any]
Version = Callable[[], object] | Callable[[ToolContext], object]


class Options(TypedDict, total=False):
    """The keywords of `tool`, whose docstring explains each."""

    version: str
    roles: Collection[str]
    rule: Rule
    authorize: Judge
    timeout: float
    attempts: int
    repeats: int
    service: Service | str | None
    fields: Collection[str]
    kept_fields: Collection[str]
    page_tokens: int | None
    sensitive: Collection[str]
    outside: bool
    targets: Collection[str]
    trusted_fields: Mapping[str, Collection[str]]
    return_direct: bool
    fresh_for: float
    stale_for: float
    data_version: Version | None
    fallback: Any
    approval: bool | Judge
    vouch: bool | Judge
    approvers: Collection[str]
    expires_in: float | None
    reconcile: Reconcile
    honours_key: bool
    trust_refusals: bool
    repeatable: bool
    independent: bool
    quotas: Collection[Quota]
    once_per: Collection[str]
    quorum: int
    undo: Undo | None


_ONLY_FOR = {
    "read": ("fresh_for", "stale_for", "data_version", "fallback"),
    "write": (
        *("approval", "approvers", "expires_in"),
        *("reconcile", "honours_key", "trust_refusals", "repeatable", "independent"),
        *("quotas", "once_per", "undo"),
    ),
}
_HOOKS = {
    "rule": ("args",),
    **dict.fromkeys(("authorize", "approval", "vouch"), ("principal", "args")),
}
_NAME_LISTS = ("roles", "fields", "kept_fields", "sensitive", "approvers", "once_per")
_JUDGE = hook_of("principal", "args")
_KINDS = {
    **dict.fromkeys(_NAME_LISTS, NAMES),
    **dict.fromkeys(("honours_key", "trust_refusals", "repeatable", "independent"), FLAG),
    "outside": FLAG | NONE,
    **dict.fromkeys(("fresh_for", "stale_for"), SECONDS),
    **dict.fromkeys(("approval", "vouch"), FLAG | _JUDGE),
    "return_direct": FLAG,
    "rule": hook_of("args") | NONE,
    "authorize": _JUDGE | NONE,
    "targets": NAMES,
    "trusted_fields": Kind(
        "a dict from each field to the arguments that it may fill",
        lambda v: isinstance(v, Mapping) and all(map(NAMES.fits, [v, *v.values()])),
    ),
    "timeout": PERIOD,
    "expires_in": PERIOD | NONE,
    "attempts": COUNT,
    "repeats": COUNT | NONE,
    "page_tokens": COUNT | NONE,
    "service": instance_of(Service) | NONE,
    "data_version": hook_of() | NONE,
    "reconcile": hook_of("key") | NONE,
    "quotas": Kind(
        "a list of Quota",
        lambda v: isinstance(v, list | tuple) and all(isinstance(each, Quota) for each in v),
    ),
    "quorum": COUNT,
    "undo": hook_of("action") | NONE,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Contract:
    name: str
    description: str
    effect: Effect
    arguments: Arguments
    # Takes the validated values and the context; gives the result, or an awaitable of it.
    function: Callable[[dict[str, Any], ToolContext], Any]
    is_async: bool = False
    sub_agent: "SubAgent | None" = None  # set by `Agent.as_tool`; it is run in place of `function`
    source: ToolSource | None = None  # where it came from, if that can change it
    # A sentence that says whose tool it is, where its name cannot. It starts the description, and
    # approvers are shown it. It adds nothing to what the name stands for, so the hash omits it.
    label: str = ""
    echoes: bool = False  # a model can make its results say anything, so they are no origin
    injected: Collection[Injected] = ()
    # A LangChain tool's own, for its runs.
    tags: Collection[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)

    version: str = "1"
    roles: Collection[str] = frozenset()
    rule: Rule | None = None
    authorize: Judge | None = None
    timeout: float = 30.0
    attempts: int = 3
    repeats: int | None = None
    service: Service | None = None
    fields: Collection[str] = frozenset()
    kept_fields: Collection[str] = frozenset()
    page_tokens: int | None = None
    sensitive: Collection[str] = frozenset()
    outside: bool | None = None
    targets: Collection[str] = ()
    trusted_fields: Mapping[str, Collection[str]] = field(default_factory=dict)
    return_direct: bool = False

    fresh_for: float = 0
    stale_for: float = 0
    data_version: Version | None = None
    fallback: "Contract | None" = None

    approval: bool | Judge = False
    vouch: bool | Judge = False
    approvers: Collection[str] = frozenset()
    expires_in: float | None = None
    reconcile: Reconcile | None = None
    honours_key: bool = False
    trust_refusals: bool = False
    repeatable: bool = False
    independent: bool = False
    quotas: Collection[Quota] = ()
    once_per: Collection[str] = frozenset()
    quorum: int = 1
    undo: Undo | None = None

    def __post_init__(self) -> None:
        check_settings(f"Tool {self.name!r}", vars(self), **_KINDS)
        for name in _NAME_LISTS:
            object.__setattr__(self, name, as_names(getattr(self, name)))
        object.__setattr__(self, "targets", sorted(as_names(self.targets)))
        trusted = {name: sorted(as_names(fills)) for name, fills in self.trusted_fields.items()}
        object.__setattr__(self, "trusted_fields", trusted)
        if self.approvers and self.approval is False:
            object.__setattr__(self, "approval", True)
        if problem := self._problem() or self._problem_of_limits():
            raise UsageError(f"Tool {self.name!r}: {problem}.")

    def _problem(self) -> str | None:
        if self.effect not in _ONLY_FOR:
            return f'effect is "read" or "write", not {self.effect!r}'
        for effect, names in _ONLY_FOR.items():
            for name in names:
                if effect != self.effect and getattr(self, name):
                    return f'{name} applies only to effect="{effect}"'
        for name, wanted in _HOOKS.items():
            if is_mixed_up(getattr(self, name), wanted):
                return f"{name} is a function of ({', '.join(wanted)}), and then ctx if it needs it"
        for target in self.targets:
            if not declares(schema := self.arguments.schema, target):
                known = ", ".join(schema.get("properties", {}))
                return f"the target {target!r} is none of its arguments ({known})"
        shown = {part for name in self.fields for part in name.split(".")}
        if shown and (lost := [n for n in self.kept_fields if not shown & {*n.split(".")}]):
            return f"kept_fields names {min(lost)!r}, which fields leaves out"
        if self.sub_agent and self.trusted_fields:
            return "a sub-agent's answer is a model's words, so none of its fields can be trusted"
        seen = [each.name for each in self.injected if each.kind in FROM_GRAPH]
        if seen and (self.fresh_for or self.stale_for):
            return f"its result depends on {seen[0]!r}, so it takes no fresh_for or stale_for"
        if self.sub_agent and (self.effect != "read" or self.fresh_for or self.stale_for):
            return 'a sub-agent takes effect="read" and no cache. Its own writes pass the gates'
        if self.fallback and (self.sub_agent or self.fallback.sub_agent):
            return "a sub-agent has no fallback, and is none"
        if self.fallback and self.fallback.effect != "read":
            return 'its fallback must be declared with tool(..., effect="read")'
        return None

    def _problem_of_limits(self) -> str | None:
        if self.quorum > 1 and not self.approvers:
            return "quorum needs approvers, the roles of those who may vote"
        if len({quota.name for quota in self.quotas}) < len(self.quotas):
            return "two of its quotas have the same name"
        named = [("once_per", path, False) for path in self.once_per]
        for quota in self.quotas:
            named += [(f"the quota {quota.name!r}", path, False) for path in quota.by]
            named += [(f"the quota {quota.name!r}", quota.of, True)] if quota.of else []
        for whose, path, numeric in named:
            if problem := argument_problem(self.arguments.schema, path, numeric=numeric):
                return f"in {whose}, {problem}"
        return None

    @property
    def is_undo(self) -> bool:
        return self.name.startswith(UNDO)

    @property
    def is_outside(self) -> bool:
        """Whether outsiders may have written its results. A read that does not say counts."""
        return self.effect == "read" if self.outside is None else self.outside

    @cached_property
    def spec(self) -> dict[str, Any]:
        """The definition that the model sees."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**function, "parameters": self.arguments.schema}}

    @cached_property
    def hash(self) -> str:
        plain = self.description.removeprefix(f"{self.label} ")
        spec = replace(self, description=plain).spec if self.label else self.spec
        return digest([spec, self.effect, self.version, sorted(self.roles)])[:12]

    def open_to(self, principal: Principal) -> bool:
        return not self.roles or any(role in self.roles for role in principal.roles)
