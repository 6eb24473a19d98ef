import asyncio
import sqlite3
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Annotated

import pytest
from langchain_core import tools as langchain
from pydantic import BaseModel, Field, RootModel, v1
from support.agents import codes, results, scripted

from checkrein import (
    Agent,
    CheckreinError,
    ContextPolicy,
    Limit,
    Page,
    Principal,
    Service,
    ToolContext,
    tool,
)
from checkrein.testing import call

ABOUT = "Report on the orders of a shop."


def outcome(declared, *calls, **options):
    return scripted([list(calls), "ok"], declared, **options)[0].run("go")


def test_a_signature_gives_typed_values_and_hides_the_context():
    @tool(effect="read", outside=False)
    def turnover(day: Annotated[date, "The day."], ctx: ToolContext, k: int = Field(3, le=10)):
        """Sum one day's orders."""
        return [day.year, k, ctx.principal.id]

    assert isinstance(turnover, langchain.StructuredTool)
    assert list(turnover.args) == ["day", "k"] and turnover.args["day"]["description"] == "The day."
    assert turnover.invoke({"day": "2031-01-02"}) == [2031, 3, ""]
    calls = [
        {"day": "2031-01-02"},
        {"day": "2031-01-02", "k": 11},
        {"day": "2031-01-02", "k": True},
        {"day": "2031-01-02", "ctx": {}},
    ]
    result = outcome(
        turnover, *(call("turnover", **args) for args in calls), principal=Principal("ann")
    )
    assert results(result)[0]["data"] == [2031, 3, "ann"]
    assert codes(result)[1:] == ["invalid_arguments"] * 3


@pytest.mark.parametrize(
    "name", ["config", "self", "run_manager", "schema", "model_config", "_x", "title", "城市"]
)
def test_any_argument_name_arrives(name):
    scope = {}
    exec(f"def echo({name}: str): return {name}", scope)
    echo = tool(scope["echo"], effect="read", outside=False, description=ABOUT)
    assert results(outcome(echo, call("echo", **{name: "v"})))[0]["data"] == "v"
    assert echo.invoke({name: "v"}) == asyncio.run(echo.ainvoke({name: "v"})) == "v"


def test_types_that_only_a_checker_imports_need_not_be_found():
    def orders(days: "list[date]", db: "Session", ctx: "ToolContext") -> "Frame":  # noqa: F821
        return days[0].year

    declared = tool(partial(orders, db=None), effect="read", outside=False, description=ABOUT)
    assert declared.invoke({"days": ["2031-01-02"]}) == 2031
    with pytest.raises(CheckreinError, match=r"'db'.*top level"):
        tool(orders, effect="read", outside=False, description=ABOUT)


def test_an_alias_and_a_description_inside_an_optional_reach_the_model():
    @tool(effect="read", outside=False, description=ABOUT)
    def trains(from_: str = Field(alias="from"), days: Annotated[int, "How far."] | None = None):
        return from_

    assert trains.args["days"]["description"] == "How far."
    assert results(outcome(trains, call("trains", **{"from": "Oslo"})))[0]["data"] == "Oslo"


@pytest.mark.parametrize(
    ("kind", "fix"),
    [
        (Callable[[], int], "plainer type"),
        (sqlite3.Connection, "functools.partial"),
        (Annotated[str, Field(pattern="^(?!0)")], "re.compile"),
        ([str], r"list\[str\]"),
        (sqlite3, "is a module"),
        (Enum("Rate", {"full": Decimal("0.13")}), "strings or numbers"),
    ],
)
def test_a_type_that_cannot_work_is_refused_with_the_fix(kind, fix):
    def orders(x: kind):
        """Report on the orders of a shop."""

    with pytest.raises(CheckreinError, match=fix):
        tool(orders, effect="read", outside=False)


def test_a_default_may_stand_in_the_annotation_but_not_come_from_pydantic_1():
    def orders(days: Annotated[int, Field(default=7)]):
        return days

    assert tool(orders, effect="read", outside=False, description=ABOUT).invoke({}) == 7
    with pytest.raises(CheckreinError, match="Import it from pydantic"):
        tool(lambda days=v1.Field(7): days, effect="read", outside=False, name="orders")  # noqa: B008


class Depends:
    """Stands in for FastAPI's."""


def test_what_a_web_framework_would_inject_is_not_left_to_the_model():
    def annotated(user: Annotated[str, Depends()]): ...
    def by_default(user: str = Depends()): ...

    for function in (annotated, by_default):
        with pytest.raises(CheckreinError, match="'user' to be injected"):
            tool(function, effect="read", outside=False, description=ABOUT)


@pytest.mark.parametrize("output", [RootModel[list[int]], list[int], BaseModel])
def test_an_output_that_is_no_object_is_refused_with_the_fix(output):
    with pytest.raises(CheckreinError, match=r"with (a|one) field"):
        scripted([], output=output)


@pytest.mark.parametrize(
    ("typed", "meant"), [("authorise", "authorize"), ("honors_key", "honours_key")]
)
def test_a_misspelt_option_is_refused_with_the_right_spelling(typed, meant):
    with pytest.raises(CheckreinError, match=f"Did you mean {meant}"):
        tool(lambda: None, effect="write", name="pay", description=ABOUT, **{typed: True})


def test_a_tool_may_have_a_chinese_name():
    @tool(effect="read", outside=False)
    def 查天气(城市: str) -> str:
        """查询一个城市今天的天气。"""
        return f"{城市}晴"

    assert results(outcome(查天气, call("查天气", 城市="北京")))[0]["data"] == "北京晴"


class Span(BaseModel):
    days: int = Field(ge=1)


class Query(BaseModel):
    span: Span


JSON_QUERY = {
    "type": "object",
    "properties": {
        "span": {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1}}}
    },
    "required": ["span"],
}


@pytest.mark.parametrize("schema", [Query, JSON_QUERY])
def test_a_schema_is_enforced_at_every_depth(schema):
    report = tool(
        lambda span: span,
        effect="read",
        outside=False,
        name="report",
        description=ABOUT,
        args_schema=schema,
    )
    spans = [{"days": 2}, {"days": 0}, {"days": 2, "dry_run": True}]
    result = outcome(report, *(call("report", span=span) for span in spans))
    assert codes(result) == [None, "invalid_arguments", "invalid_arguments"]
    assert "span.days" in results(result)[1]["error"]["message"]


def test_deeply_nested_arguments_are_refused():
    value = []
    for _ in range(40):
        value = [value]
    report = tool(lambda data: 1, effect="read", outside=False, name="report", description=ABOUT)
    assert codes(outcome(report, call("report", data=value))) == ["invalid_arguments"]


def test_what_the_host_has_bound_is_not_the_models_to_set():
    def report(shop: str, day: int) -> str:
        """Report on the orders of a shop."""
        return shop

    mine = tool(partial(report, shop="mine"), effect="read", outside=False)
    result = outcome(mine, call("report", day=1), call("report", day=1, shop="yours"))
    assert codes(result) == [None, "invalid_arguments"]


@langchain.tool
def double(n: int) -> int:
    """Multiply a whole number by two."""
    return 2 * n


@langchain.tool("double")
async def adouble(n: int) -> int:
    """Multiply a whole number by two."""
    return 2 * n


class Double(langchain.BaseTool):
    name: str = "double"
    description: str = "Multiply a whole number by two."

    def _run(self, n: int) -> int:
        return 2 * n


class AsyncDouble(Double):
    def _run(self, n: int) -> int:
        raise NotImplementedError(f"{self.name} is async")

    async def _arun(self, n: int) -> int:
        return 2 * n


@pytest.mark.parametrize("foreign", [double, adouble, Double(), AsyncDouble()])
def test_a_langchain_tool_goes_through_the_gates(foreign):
    result = outcome(
        tool(foreign, effect="read", outside=False), call("double", n=2), call("double", n=2, x=1)
    )
    assert (results(result)[0]["data"], codes(result)[1]) == (4, "invalid_arguments")


def test_an_undeclared_tool_is_a_write_and_the_error_shows_the_fix():
    with pytest.raises(CheckreinError, match=r'tool\(double, effect="read"\)'):
        scripted([], double)
    assert outcome(double, call("double", n=1), writes="ask").stop == "awaiting_approval"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "effect"),
        ({"effect": "delete"}, "effect"),
        ({"effect": "read", "name": "a.b"}, "a.b"),
        ({"effect": "read", "name": "1st"}, "1st"),
        ({"effect": "read", "timeut": 1}, "timeut"),
        ({"effect": "write", "fresh_for": 5}, "fresh_for"),
        ({"effect": "read", "args_schema": {"type": "dict"}}, "JSON schema"),
    ],
)
def test_a_bad_declaration_names_its_cause(options, message):
    with pytest.raises(CheckreinError, match=message):
        tool(double, **options)


def test_vague_and_near_duplicate_tools_are_warned_about():
    with pytest.warns(UserWarning, match="description"):
        tool(lambda: 1, effect="read", outside=False, name="query")
    twins = [
        tool(double, effect="read", outside=False, name=name)
        for name in ("double_number", "double_numbers")
    ]
    with pytest.warns(UserWarning, match="double_number"):
        scripted([], *twins)


def loop():
    value = []
    value.append(value)
    return value


def row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute("SELECT 1 AS n").fetchone()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (None, None),
        ([], []),
        (Decimal("0.10"), "0.10"),
        ({1: date(2031, 1, 2)}, {"1": "2031-01-02"}),
        (float("nan"), "NaN"),
        (b"\xff", "(a bytes that JSON cannot hold)"),
        ("half \ud83d", "half \ud83d"),
        ("nul \x00", "nul \x00"),
        (loop(), ["(nested too deeply)"]),
        (Span(days=1), {"days": 1}),
        (row(), {"n": 1}),
        (iter([1, 2]), [1, 2]),
        (
            Page([7], total=9, offset=3, next={"page": 5}),
            {"items": [7], "page": {"covers": "items 4-4", "total": 9, "next": {"page": 5}}},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_return_value_becomes_one_valid_message(value, shown):
    report = tool(lambda: value, effect="read", outside=False, name="report", description=ABOUT)
    assert results(outcome(report, call("report")))[0]["data"] == shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attempts": "3"}, "attempts is a whole number"),
        ({"fresh_for": None}, "fresh_for is a number of seconds"),
        ({"roles": None}, "roles is a list of names"),
        ({"authorize": False}, "authorize is a function"),
        ({"authorize": lambda user: True}, r"\(principal, args\).*not a function of \(user\)"),
        ({"service": Limit(rate=1)}, "service is a Service"),
        ({"args_schema": dict}, "args_schema is a pydantic model"),
        ({"args_schema": {"properties": {"m": {}}}}, "does not fit.*'m'"),
    ],
)
def test_an_option_of_the_wrong_kind_is_refused_when_it_is_declared(options, message):
    with pytest.raises(CheckreinError, match=message):
        tool(double, effect="read", **{"outside": False} | options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Service("orders", failures=0), "failures"),
        (lambda: Principal("ann", ["admin"]), "roles"),
        (lambda: scripted([], budget={"steps": 3}), "budget is a Budget"),
        (lambda: scripted([], prices={"m": (1, 2)}), "a Price"),
        (lambda: scripted([], principal="ann"), "principal is a Principal"),
        (lambda: scripted([], fallback_models="openai:m"), "lists"),
        (lambda: Agent("openai:m", double), "lists"),
        (lambda: ContextPolicy(select=lambda items: []), "items, room"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_refused_before_any_run(build, message):
    with pytest.raises(CheckreinError, match=message):
        build()


def by_argument(n: int, user: Annotated[str, langchain.InjectedToolArg]):
    """Report on the orders of a shop."""


@pytest.mark.parametrize("wrap", [lambda function: function, langchain.tool])
def test_an_argument_that_langchain_would_leave_to_its_caller_is_refused(wrap):
    with pytest.raises(CheckreinError, match="'user' to be injected"):
        tool(wrap(by_argument), effect="read", outside=False)


def test_an_injected_argument_with_a_default_is_not_the_models_to_set():
    @tool(effect="read", outside=False, description=ABOUT)
    def orders(user: Annotated[str, langchain.InjectedToolArg] = "guest"):
        return user

    assert codes(outcome(orders, call("orders", user="root"), call("orders"))) == [
        "invalid_arguments",
        None,
    ]


def test_a_langchain_tool_can_take_the_context():
    @langchain.tool(description=ABOUT)
    def orders(ctx: ToolContext):
        return ctx.attempt

    assert (
        results(outcome(tool(orders, effect="read", outside=False), call("orders")))[0]["data"] == 1
    )


def test_a_method_is_declared_on_its_instance():
    class Shop:
        def orders(self):
            """Report on the orders of a shop."""
            return Page(iter([7]), total=1)

    with pytest.raises(CheckreinError, match=r"instance\.orders"):
        tool(Shop.orders, effect="read", outside=False)
    [page] = results(outcome(tool(Shop().orders, effect="read", outside=False), call("orders")))
    assert page["data"]["items"] == [7]


def test_an_async_generator_is_run_to_its_end():
    @tool(effect="write", description=ABOUT)
    async def orders():
        yield 1
        yield 2

    assert outcome(orders, call("orders"), writes="allow").actions[0].result == [1, 2]
