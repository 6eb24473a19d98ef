"""`tool`: turns a function or a LangChain tool into a `StructuredTool` with a contract."""

import inspect
import reprlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, overload

from langchain_core.tools import BaseTool, StructuredTool
from pydantic import Field

from checkrein.errors import UsageError, suggestion
from checkrein.redaction import hidden_in
from checkrein.runtime.concurrency import Started, on_thread, tool_loop
from checkrein.runtime.settings import NONE, TEXT, Kind, check_settings
from checkrein.tools.arguments import Arguments
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract, Effect, Options
from checkrein.tools.declaration.foreign import from_langchain
from checkrein.tools.declaration.injection import injected_values, runtime
from checkrein.tools.declaration.lint import description_warning
from checkrein.tools.declaration.signatures import (
    ArgsSchema,
    from_function,
    is_model,
    refuse_unbound_method,
)
from checkrein.tools.faults import Explained
from checkrein.tools.limits import Service
from checkrein.tools.values.returns import WithArtifact

Target = Callable[..., Any] | BaseTool


_SCHEMA = Kind(
    "a pydantic model class or a JSON schema", lambda v: isinstance(v, dict) or is_model(v)
)


_GATES = ("roles", "rule", "authorize", "approval", "approvers", "quotas", "once_per")
# The names of a guard's tools, while another tool of its agent runs. That may be a sub-agent.
guarded_above: ContextVar[frozenset[str]] = ContextVar("guarded_above", default=frozenset())


class DeclaredTool(StructuredTool):
    """The tool that `tool` returns. Invoked directly, it runs only if it has no gates."""

    contract: Any = Field(exclude=True, repr=False)

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_gated()
        return StructuredTool.run(self._unchecked(), self._named(tool_input), *args, **kwargs)

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_gated()
        given = self._named(tool_input)
        return await StructuredTool.arun(self._unchecked(), given, *args, **kwargs)

    def _refuse_if_gated(self) -> None:
        if self.name in guarded_above.get():
            raise without_gates(self.name)
        if gates := [name for name in _GATES if getattr(self.contract, name)]:
            raise UsageError(
                f"Tool {self.name!r} was not run, because nothing here enforces its "
                f"{', '.join(gates)}. Give it to an Agent, or pass Guard([...]).tools on. "
                "To test only its function, call the tool's func or coroutine."
            )

    def _unchecked(self) -> StructuredTool:
        """Return a copy with a JSON schema, so that LangChain passes on the arguments as given."""
        return self.model_copy(update={"args_schema": self.contract.arguments.schema})

    def _named(self, given: Any) -> Any:
        return dict(zip(self.args, [given], strict=False)) if isinstance(given, str) else given

    def _start(self, given: dict[str, Any]) -> Any:
        runtime.set(None)  # it may be invoked by a tool that has one, for another call
        injected_values(self.name, self.contract.injected)  # raises if one is needed
        values = self.contract.arguments.validate(self.name, given)
        return self.contract.function(values.for_tool(), ToolContext())

    def _run(self, /, *args: Any, **given: Any) -> Any:
        with _as_langchain_expects():
            result = self._start(given)
            if inspect.iscoroutine(result):
                result = Started(result, tool_loop()).future.result()
        return self._shaped(result)

    async def _arun(self, /, *args: Any, **given: Any) -> Any:
        with _as_langchain_expects():
            start = partial(self._start, given)
            result = start() if self.contract.is_async else await on_thread(start)
            return self._shaped(await result if inspect.iscoroutine(result) else result)

    def _shaped(self, result: Any) -> Any:
        if isinstance(result, WithArtifact):
            return result.content, result.artifact
        return result if self.response_format == "content" else (result, None)


def without_gates(name: str) -> UsageError:
    return UsageError(
        f"The agent has the tool {name} without its gates. Pass guard.tools in place of the tools "
        "that you gave to the Guard, also to a sub-agent."
    )


@contextmanager
def _as_langchain_expects() -> Iterator[None]:
    """Raise the tool's own `ToolException` again, as a caller outside the gates expects."""
    try:
        yield
    except Explained as error:
        raise error.__cause__ or error from None


@overload
def tool(
    target: Target,
    /,
    *,
    effect: Effect,
    name: str | None = None,
    description: str | None = None,
    args_schema: ArgsSchema | None = None,
    **options: Unpack[Options],
) -> StructuredTool: ...
@overload
def tool(
    *,
    effect: Effect,
    name: str | None = None,
    description: str | None = None,
    args_schema: ArgsSchema | None = None,
    **options: Unpack[Options],
) -> Callable[[Target], StructuredTool]: ...
def tool(
    target: Target | None = None, /, *, effect: Effect | None = None, **keywords: Any
) -> StructuredTool | Callable[[Target], StructuredTool]:
    """Declare a function or a LangChain tool as a tool. It also works as a decorator.

    It returns a `StructuredTool`, whose own `invoke` validates the arguments and runs the function.
    That raises if the tool has a gate, such as `roles` or `approval`, which it would skip. If you
    declare a tool again, the options that you leave out stay as they were.

    The hooks (`rule`, `authorize`, `approval`, `vouch`, `reconcile` and `data_version`) may be
    async, and get a `ToolContext` if they take one more argument. They can run several times for
    one call, so they should change nothing.

    An HTTP error or an exception that the function returns counts as raised. A result may have
    32,000,000 characters as JSON, and 100 levels. Identical reads that run at the same time share
    one execution. The names `read_result`, `find_tools`, `pin_finding`, `refuse`, `hand_off` and
    `final_answer` are the agent's own.

    Keyword Args:
        effect: `"read"`, or `"write"` for a tool that changes anything. It is required.
        name: Up to 64 letters of any script, digits, `_` or `-`. By default, the function's.
        description: By default, the docstring.
        args_schema: A pydantic model or a JSON schema. The function gets its fields as keywords.
        version: Raise it when the tool's behaviour changes. That voids caches and approvals.
        roles: The tool is offered only to a principal with one of these.
        rule: `rule(args)` refuses by returning `False` or a message. `None` and `True` pass.
        authorize: `authorize(principal, args)` returns whether the call is allowed.
        timeout: The seconds for one attempt, and for each hook. The default is 30.
        attempts: The most executions of one call. The default is 3. The wait between them starts at
            up to half a second, doubles up to 8 seconds, and respects `Retry-After`.
        repeats: It replaces `Budget.repeats`. Raise it for a tool that is polled. A write resets
            the count of each read, and a new write also those of other writes.
        service: A `Service` or its name, for shared limits and a circuit breaker.
        fields: The only keys of each record that are kept. `"rows.id"` names a nested key. A
            pydantic field goes by its alias. Data with no keys is withheld, such as a plain tuple,
            a table written as text, or a text of over 2,000 characters.
        kept_fields: Short fields that stay when an old result is shrunk, such as a unit.
        page_tokens: How much of a result is shown at once. By default it follows the window. That
            is (window - 24,000) / 2, but from 4,000 to 50,000.
        sensitive: Fields that are masked in traces and logs. The model still sees them. In a
            sentence, only a value with a digit is found by its field's name. A request that spells
            out a value before any tool has returned it keeps that value.
        outside: Whether outsiders can put text into its results. A read that does not say
            counts as `True`, and a write as `False`.
        targets: The arguments that name a recipient, an account, a URL or an id.
        trusted_fields: For each field of its results that you trust, the targets that it may fill.
            `"owner.id"` names a nested field, and `"*"` an item of a plain list. A value does not
            count if the model used it before a tool returned it, or if it is in a given `history`.
        return_direct: Its result is the task's answer.
        fresh_for: For a read, the seconds for which a result is reused. The arguments, principal
            and `deps` must be the same, and any write on the storage clears the cache. It holds
            1,000 results and 8,000,000 tokens, and no result of over 400,000.
        stale_for: For a read, how old a result may be that is used after a failure.
        data_version: For a read, a function whose value must be unchanged for any reuse.
        fallback: For a read, another read tool that is tried after a failure.
        approval: For a write, `True` or `approval(principal, args)`: ask a person.
        approvers: For a write, the roles of which a second person needs one to decide.
        quorum: For a write, how many different people with those roles must approve it.
        quotas: For a write, a list of `Quota`: limits on what its calls add up to.
        once_per: For a write, the arguments that name a business action, such as `["order"]`. It
            happens once in a tenant. Case, width and outer spaces of a text do not count.
        undo: For a write, `undo(action)` reverses it. It may be async, and take a `ToolContext`.
        expires_in: For a write, the seconds after which it can no longer be approved.
        vouch: `True` or `vouch(principal, args)`: the call is safe after outside content.
        reconcile: For a write, `reconcile(key)` finds out whether it took effect.
        honours_key: For a write, its service runs each idempotency key only once.
        trust_refusals: For a write, HTTP 400, 401, 403, 404 and 422 mean that nothing changed. That
            holds for `raise_for_status()` of httpx or requests after a POST, PUT, PATCH or DELETE,
            unless it follows a redirect or another exception. The model gets 500 redacted
            characters of the response.
        repeatable: For a write, the model may make the same write twice in one task.
        independent: For a write, it may run in parallel with other independent writes.
    """
    if effect is None:
        raise _MissingEffect('Say what the tool does: tool(effect="read") or tool(effect="write").')
    if target is None:
        return partial(_declare, effect=effect, **keywords)
    return _declare(target, effect=effect, **keywords)


class _MissingEffect(UsageError, TypeError):
    pass


def _declare(
    target: Target,
    name: str | None = None,
    description: str | None = None,
    args_schema: ArgsSchema | None = None,
    **options: Any,
) -> StructuredTool:
    if unknown := options.keys() - {"effect", *Options.__annotations__}:
        hint = suggestion(min(unknown), Options.__annotations__)
        raise UsageError(f"tool() has no option {min(unknown)!r}. {hint}")
    check_settings(
        "tool()", locals(), name=TEXT | NONE, description=TEXT | NONE, args_schema=_SCHEMA | NONE
    )
    if isinstance(options.get("service"), str):
        options["service"] = Service(options["service"])
    if options.get("fallback") is not None:
        options["fallback"] = contract_of(options["fallback"])
    base = contract_of(target, args_schema)
    contract = replace(
        base, name=name or base.name, description=description or base.description, **options
    )
    check_name(contract.name)
    if warning := description_warning(contract.name, contract.description):
        warnings.warn(warning, stacklevel=2)
    function = None if isinstance(target, BaseTool) else target
    return DeclaredTool(
        name=contract.name,
        description=contract.description,
        args_schema=args_schema or contract.arguments.schema,
        func=None if contract.is_async else function,
        coroutine=function if contract.is_async else None,
        contract=contract,
        return_direct=contract.return_direct,
        response_format=getattr(target, "response_format", "content"),
    )


def with_contract(declared: StructuredTool, **changes: Any) -> StructuredTool:
    """Return a declared tool with parts of its contract set that are no options of `tool`."""
    return declared.model_copy(update={"contract": replace(contract_of(declared), **changes)})


def check_name(name: str) -> None:
    if not name.replace("-", "0").isidentifier() or len(name) > 64 or hidden_in(name):
        raise UsageError(
            f"{name!r} cannot be a tool's name. Pass name= with up to 64 letters of any script, "
            "digits, _ or -, starting with a letter."
        )


def contract_of(target: Target, schema: ArgsSchema | None = None) -> Contract:
    """Return the contract of any tool or function. One that was not declared is a write."""
    if isinstance(target, DeclaredTool):
        contract: Contract = target.contract
        return replace(contract, arguments=Arguments(schema)) if schema else contract
    if isinstance(target, BaseTool):
        return from_langchain(target, schema)
    if not callable(target):
        raise UsageError(f"A tool is a function or a LangChain tool, not {reprlib.repr(target)}.")
    refuse_unbound_method(target)
    inner = target.func if isinstance(target, partial) else target
    name = getattr(inner, "__name__", type(inner).__name__)
    return from_function(target, name, inspect.getdoc(inner) or "", schema)
