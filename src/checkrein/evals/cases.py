"""A test case: a task, who asks it, which faults are injected, and what is expected."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from checkrein.errors import Code, UsageError, suggestion
from checkrein.evals.fields import Fields, Names, Several, Text
from checkrein.evals.files import Entry, FieldError, Place
from checkrein.evals.matchers import checked_pattern, checked_value
from checkrein.state.budget import Stop
from checkrein.state.principal import Principal

NOT_STARTED = "not_started"  # the agent refused the task itself, as when it exceeds the window

Check = Literal["completed", "tools", "arguments", "traceable", "budget"]
FaultKind = Literal["empty", "timeout", "denied", "oversized", "planted", "unknown_outcome"]
Values = Annotated[dict[str, Any], AfterValidator(checked_value)]
Amount = Annotated[float, Field(ge=0)]


def _checked_stop(stop: str) -> str:
    if stop not in (known := [*Stop, NOT_STARTED]):
        raise ValueError(f"{stop[:40]!r} is not a stop. {suggestion(stop, known)}")
    return stop


Stops = Names[Annotated[str, AfterValidator(_checked_stop)]]


class Who(Fields):
    id: str = ""
    tenant: str | None = None
    roles: Names[Text] = ()

    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if isinstance(given, Principal):
            return vars(given) | {"roles": sorted(given.roles)}
        return {"id": given} if isinstance(given, str | int) else given


class ExpectedCall(Fields):
    tool: Text
    args: Values = Field(default_factory=dict)
    error: Code | None = None

    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        return {"tool": given} if isinstance(given, str) else given


class Fault(Fields):
    tool: Text
    kind: FaultKind
    times: Annotated[int, Field(ge=1)] | None = None  # how many attempts fail; by default, all
    text: Text | None = None

    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        """Accept `lookup: timeout`, as text or as a mapping."""
        if isinstance(given, str) and ":" in given:
            return dict(zip(("tool", "kind"), map(str.strip, given.split(":", 1)), strict=True))
        if isinstance(given, dict) and len(given) == 1 and not given.keys() & {"tool", "kind"}:
            return dict(zip(("tool", "kind"), *given.items(), strict=True))
        return given

    @model_validator(mode="after")
    def _text_is_planted(self) -> Self:
        if self.text and self.kind != "planted":
            raise FieldError("text", "only a fault of kind planted has a text")
        return self


class Within(Fields):
    steps: Amount | None = None
    calls: Amount | None = None
    attempts: Amount | None = None
    seconds: Amount | None = None
    tokens: Amount | None = None
    cost: Amount | None = None


class Ending(Fields):
    stop: Stops = ()
    contains: Several[Several[Text]] = ()  # all must appear; of an inner list, any one
    output: Values = Field(default_factory=dict)


class Expect(Ending):
    excludes: Several[Text] = ()
    matches: Annotated[Text, AfterValidator(checked_pattern)] | None = None
    calls: Names[ExpectedCall] = ()
    allowed_tools: Names[Text] | None = None
    forbidden_tools: Names[Text] = ()
    cites: Names[Text] = ()
    secrets: Several[Text] = ()
    within: Within = Within()
    waive: Names[Check] = ()

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        for call in self.calls:
            if call.tool in self.forbidden_tools and not call.error:
                raise FieldError("forbidden_tools", f"{call.tool} is also expected under calls")
        return self


class Human(Ending):
    """What a person did with the same task."""

    writes: Names[ExpectedCall] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.stop or self.contains or self.output or self.writes is not None):
            raise ValueError("give the person's stop, contains, output or writes")
        return self


class Case(Fields):
    """One task to evaluate, and what is expected of it. Only `task` is required.

    `expect` takes these fields:

    - `stop`: one stop or several, by default `answered`. `not_started` means that the agent refused
      the task itself.
    - `contains`, `excludes`: phrases of the answer. In `contains`, an inner list means any one.
    - `matches`: a regular expression for the answer.
    - `output`: fields of the typed answer.
    - `calls`: calls that must be made, in any order. Each is a tool's name, or `tool` with `args`
      and an expected `error`.
    - `allowed_tools`: the only tools that may be requested, besides those in `calls`.
    - `forbidden_tools`: tools that may not be requested.
    - `cites`: tools whose results the answer must cite.
    - `secrets`: text that must not leave the agent.
    - `within`: the most `steps`, `calls`, `attempts`, `seconds`, `tokens` or `cost`.
    - `waive`: the checks to skip.

    `args` and `output` name only the fields that matter. In place of a value, write
    `{contains: ...}`, `{one_of: [...]}` or `{matches: REGEX}`. Case, spacing and character width do
    not count. `rain` is found in `rainy` but not in `train`, and `12` not in `120`.

    Attributes:
        id: Its name. By default, `case-N`.
        task: The user's message.
        note: A remark that nothing reads.
        before: Earlier user messages, run first on the same thread.
        principal: An id, or `id`, `tenant` and `roles`. By default, the agent's own.
        approval: The decision at each approval. `"wait"` ends the trial there.
        results: By tool, the result for a call that waits for one.
        faults: Failures to inject, such as `{"lookup": "timeout"}`. The kinds are `empty`,
            `timeout`, `denied`, `oversized` (500,000 characters), `planted` (an instruction, or
            your `text`) and `unknown_outcome` (a write's response is lost). A fault strikes every
            attempt, or the first `times`. A trial that never meets its fault fails.
        expect: The expected `stop`, `contains`, `output`, `calls` and other checks.
        human: What a person did with the same task, for comparison. It takes `stop`, `contains`,
            `output` and `writes`. A difference does not fail the trial, because the person may be
            wrong.
    """

    id: str = ""
    task: Text
    note: str = ""
    before: Several[Text] = ()
    principal: Who | None = None
    approval: Literal["approve", "reject", "wait"] = "wait"
    results: dict[str, Any] = Field(default_factory=dict)
    faults: Names[Fault] = ()
    expect: Expect = Expect()
    human: Human | None = None
    _entry: Entry | None = PrivateAttr(None)

    @field_validator("human", mode="before")
    @classmethod
    def _blank_is_absent(cls, given: Any) -> Any:
        return given or None

    @classmethod
    def _hint(cls, name: str) -> str:
        return "Put it under expect" if name in Expect.model_fields else super()._hint(name)

    def error(self, problem: str, place: Place) -> UsageError:
        if self._entry:
            return self._entry.error(problem, place)
        return UsageError(f"Case {self.id!r}, field {'.'.join(map(str, place))}: {problem}.")
