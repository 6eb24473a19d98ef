"""From the model's JSON to typed values, and when two sets of them are one request."""

import itertools
import json
import re
import threading
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import tools as langchain
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    RootModel,
    SecretBytes,
    SecretStr,
)
from support.agents import codes, scripted
from typing_extensions import TypedDict

from checkrein import ToolError, tool
from checkrein.testing import call

ABOUT = "Post an entry to the ledger of a shop."


def taking(kind, default=..., effect="read"):
    def post(x=default):
        return x

    post.__annotations__ = {"x": kind}
    return tool(post, effect=effect, description=ABOUT)


def validate(declared, **args):
    return declared.contract.arguments.validate("post", args)


def by_schema(schema):
    return tool(
        lambda **x: x,
        effect="read",
        outside=False,
        name="post",
        description=ABOUT,
        args_schema=schema,
    )


class Level(IntEnum):
    low = 1


class Line(BaseModel):
    price: float = Field(0, alias="unitPrice")
    at: datetime | None = None


class Tags(BaseModel, extra="allow"):
    line: Line | None = None


class Point(NamedTuple):
    lat: float


class Stay(TypedDict):
    nights: int


@dataclass
class Box:
    weight: float
    price: Decimal = Decimal("1.50")


class In(BaseModel):
    kind: Literal["in"] = "in"
    sum: int


class Out(BaseModel):
    kind: Literal["out"] = "out"
    sum: int


class Mail(BaseModel):
    to: str
    subject: str = ""


class Text(BaseModel):
    to: str
    urgent: bool = False


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Change(BaseModel):
    phone: str | None = None
    city: str | None = None


@dataclass
class Login:
    pin: SecretStr


@dataclass
class Batch:
    entry: In | Out


class Account:
    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()

    def __str__(self):
        return "an account"


def from_digits(text):
    return datetime.strptime(text, "%Y%m%d").date()


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((float, text) for text in ("NaN", " -inf", "Infinity", "1e999", "007")),
        (float, 2**53 + 1),
        (int, "007"),
        (int, 1e17),
        *((kind, True) for kind in (int, float, int | None, Level, Literal[1, 2])),
        (list[int], [2, True]),
        (set[float], [1, "nan"]),
        (dict[str, float], {"a": "NaN"}),
        (dict[int, str], {"1": "a", "+1": "b"}),
        (tuple[str, int], ["a", False]),
        (Line, {"unitPrice": "NaN"}),
        (list[Line], [{"at": "20300102"}]),
        (Point, {"lat": True}),
        (Stay, {"nights": True}),
        (Box, {"weight": "inf"}),
        (RootModel[list[float]], ["nan"]),
        (Iterable[int], ["many"]),
        (Json[list[float]], "[NaN]"),
        (Tags, {"line": {"colour": "red"}}),
        (Annotated[float, AfterValidator(lambda n: min(9.0, n))], "NaN"),
        *((datetime, value) for value in ("20300102", 20300102, "2030", "203001021200")),
        (Annotated[datetime, AfterValidator(datetime.date)], "20300102"),
        (date, "0"),
        (time, 930),
        (timedelta, "P30M"),
        (Path, ""),
        (Decimal, 1.123456789012345678),
        (Decimal, "1e1000000"),
        (Annotated[Decimal, Field(multiple_of=5, decimal_places=2)], "1e1000000"),
    ],
)
def test_a_value_that_would_be_bent_is_refused(kind, value):
    with pytest.raises(ToolError) as refusal:
        taking(kind).invoke({"x": value})
    assert refusal.value.code == "invalid_arguments"


@pytest.mark.parametrize(
    ("kind", "value", "typed"),
    [
        (int, "5", 5),
        (int, 5.0, 5),
        (float, "0.5", 0.5),
        (bool, "true", True),
        (int | bool, True, True),
        (set[int | bool], [2, True], {2, True}),
        (float | str, "NaN", "NaN"),
        (str, "007", "007"),
        (Decimal, 0.1, Decimal("0.1")),
        (Decimal, "1.123456789012345678", Decimal("1.123456789012345678")),
        (datetime, "2030-01-02", datetime(2030, 1, 2)),
        (datetime, 1893542400, datetime(2030, 1, 2, tzinfo=UTC)),
        (Annotated[date, BeforeValidator(from_digits)], "20300102", date(2030, 1, 2)),
        (timedelta, "P1DT30M", timedelta(days=1, minutes=30)),
        (Iterable[int], [1, "2"], [1, 2]),
        (Tags, {"colour": "red"}, Tags(colour="red")),
        (date, date(2030, 1, 2), date(2030, 1, 2)),
        (SecretStr, SecretStr("1234"), SecretStr("1234")),
    ],
)
def test_a_value_with_one_meaning_arrives(kind, value, typed):
    got = taking(kind).invoke({"x": value})
    assert (got, type(got)) == (typed, type(typed))


# The hashes are those of release 0.1.0, which stored ledgers hold.
STORED = [
    (str, "茶", "b842ab0e2b"),
    (float, 100.0, "6458e8b3b3"),
    (Decimal, "100.50", "538e2827ec"),
    (Decimal | str, "5", "00d33d6954"),
    (datetime, "2030-01-02T03:04:05+08:00", "66da2e1089"),
    (set[str], ["b", "a"], "3023b10143"),
    (bytes, "??>", "3f7aa4ab6d"),
    (SecretStr, "1234", "1bf1975b94"),
    (Level, 1, "7cc4aaf78a"),
    (dict[date, float], {"2030-01-02": 1.5}, "add8ceba1b"),
    (In, {"kind": "in", "sum": 1}, "18eb368e65"),
    (In | None, {"sum": 1}, "18eb368e65"),
    (tuple[In, Out], [{"sum": 1}, {"sum": 2}], "1bc9c2bec4"),
    (In | Mail, {"to": "a", "subject": ""}, "fce939fe10"),
    (Cat | Dog, {"kind": "dog"}, "d91750b732"),
    (list[Line], [{"unitPrice": 2.0}], "d331af8f88"),
    (Box, {"weight": 2}, "f3a93b9ace"),
    (Point, [1.0], "725d7c9cfd"),
    (Change, {"city": "Oslo"}, "e2b230a2c5"),
    (RootModel[list[int]], [1], "e7589955d2"),
    (Any, {"a": [1.0, None]}, "43c431e780"),
]


@pytest.mark.parametrize(("kind", "value", "stored"), STORED)
def test_a_fingerprint_that_was_right_stays_as_stored(kind, value, stored):
    assert validate(taking(kind), x=value).fingerprint.startswith(stored)


def objects(**choices):
    optional = {name: st.sampled_from(values) for name, values in choices.items()}
    return st.fixed_dictionaries({}, optional=optional)


ENTRIES = objects(kind=["in", "out"]).map(lambda entry: {**entry, "sum": 1})
NOTES = objects(subject=["", "a"], urgent=[False, True]).map(lambda note: {**note, "to": "a"})
WORDS = st.sampled_from(["a", "b", "1", "**********"])
LONG = "1." + "0" * 30
KINDS = [
    (In | Out, ENTRIES),
    (Annotated[In | Out, Field(discriminator="kind")], ENTRIES),
    (list[In] | list[Out], st.lists(ENTRIES, max_size=2)),
    (dict[str, In | Out], st.dictionaries(WORDS, ENTRIES, max_size=2)),
    (Batch, ENTRIES.map(lambda entry: {"entry": entry})),
    (Annotated[dict, AfterValidator(lambda e: (Out if "kind" in e else In)(sum=1))], ENTRIES),
    (Mail | Text, NOTES),
    (Mail | dict[str, Any], NOTES),
    (Decimal, st.sampled_from([1, "1.0", LONG, LONG + "1", LONG + "2"])),
    (str | Decimal, st.sampled_from([1, "1", "1.0"])),
    (SecretStr, WORDS),
    (SecretBytes, WORDS),
    (Login, WORDS.map(lambda pin: {"pin": pin})),
    (frozenset[str], st.lists(WORDS, max_size=3)),
    (float, st.sampled_from([1, 1.0, "1", 1.5])),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=range(len(KINDS)))
def test_arguments_share_a_fingerprint_exactly_if_the_tool_gets_equal_values(kind, values):
    declared = taking(kind)

    @settings(derandomize=True, max_examples=40, deadline=None)
    @given(values, values)
    def check(first, second):
        try:
            one, other = validate(declared, x=first), validate(declared, x=second)
        except ToolError:
            return
        assert (one.fingerprint == other.fingerprint) == (one.copy() == other.copy())
        assert validate(declared, **json.loads(json.dumps(one.args))).copy() == one.copy()

    check()


SCALARS = st.sampled_from(
    [0, 1, 1.0, 2**53, 0.5, "1", "1.0", "01", "a", "茶", "", "NaN", True, None]
)
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2)
)
TYPES = st.recursive(
    st.sampled_from([int, float, str, bool, Decimal, Level, Path, bytes, Any]),
    lambda inner: (
        inner.map(lambda kind: list[kind])
        | inner.map(lambda kind: dict[str, kind])
        | st.tuples(inner, inner).map(lambda kinds: Union[kinds])  # noqa: UP007
    ),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(TYPES, st.lists(SCALARS | JSON, min_size=12, max_size=12))
def test_for_any_type_stored_arguments_and_a_fingerprint_stand_for_one_value(kind, candidates):
    declared, by_fingerprint = taking(kind), {}
    for candidate in candidates:
        try:
            values = validate(declared, x=candidate)
        except ToolError as refusal:
            assert refusal.code == "invalid_arguments"
            continue
        again = validate(declared, **json.loads(json.dumps(values.args)))
        assert again == values and values.copy() == {"x": declared.invoke({"x": candidate})}
        assert by_fingerprint.setdefault(values.fingerprint, values.copy()) == values.copy()


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        (In | Out, {"kind": "in", "sum": 9}, {"kind": "out", "sum": 9}),
        (Change, {"phone": None}, {"city": None}),
        (Annotated[str, AfterValidator(Account)], "DE1", "DE2"),
    ],
)
def test_a_different_write_is_not_taken_for_done(kind, first, second):
    script = [call("post", x=first), call("post", x=second), call("post", x=first), "ok"]
    result = scripted(script, taking(kind, effect="write"), writes="allow")[0].run("go")
    assert result.usage.attempts == 2


@pytest.mark.parametrize(("kind", "value", "_"), STORED)
def test_what_is_shown_can_be_sent_back(kind, value, _):
    values = validate(declared := taking(kind), x=value)
    again = validate(declared, **json.loads(json.dumps(values.shown)))
    assert (again.copy(), again.fingerprint) == (values.copy(), values.fingerprint)


def test_no_serializer_hides_a_value_from_the_approver():
    class Transfer(BaseModel):
        to: str = Field(exclude=True)
        cents: Annotated[int, AfterValidator(lambda n: n * 100)] = Field(serialization_alias="n")

    values = validate(taking(Transfer), x={"to": "Ann", "cents": 5})
    assert values.shown == {"x": {"to": "Ann", "cents": 500}}


def test_what_a_default_factory_made_is_stored_and_is_no_part_of_the_request():
    @dataclass
    class Parcel:
        code: uuid.UUID = field(default_factory=uuid.uuid4)

    class Order(BaseModel):
        code: uuid.UUID = Field(default_factory=uuid.uuid4)
        parcels: list[Parcel] = []

    declared = taking(list[Order])
    values = validate(declared, x=[{"parcels": [{}]}])
    assert validate(declared, **values.args).copy() == values.copy()
    assert validate(declared, x=[{}]).fingerprint == validate(declared, x=[{}]).fingerprint
    counted = taking(int, Field(default_factory=itertools.count().__next__))
    assert validate(counted).args == {"x": 0}


def test_each_copy_is_its_own():
    values = validate(taking(list[list[int]]), x=[[1]])
    values.copy()["x"][0].clear()
    assert values.copy() == values.shown == {"x": [[1]]}


def test_a_json_schemas_defaults_are_filled_in():
    rules = {"limit": {"type": "integer", "default": 9}, "q": {"type": "string", "default": None}}
    declared = by_schema({"properties": rules})
    assert declared.invoke({}) == validate(declared).shown == {"limit": 9}
    assert validate(declared).fingerprint == validate(declared, limit=9).fingerprint


def test_a_langchain_tools_model_is_applied_once_and_before_the_gates():
    class Payment(BaseModel):
        cents: Annotated[int, AfterValidator(lambda n: n * 100)]
        at: datetime | None = None

    class Pay(langchain.BaseTool):
        name: str = "post"
        description: str = ABOUT
        args_schema: type[BaseModel] = Payment

        def _run(self, cents, at):
            return cents

    declared = tool(Pay(), effect="write")
    assert declared.invoke({"cents": 5}) == validate(declared, cents=5).shown["cents"] == 500
    with pytest.raises(ToolError):
        declared.invoke({"cents": 5, "at": "20300102"})


SLOW, NEAR_MISS = r"^(a|aa|a{3})+$", "a" * 80 + "!"
BRANCH = {"items": {"$ref": "#/$defs/n"}, "type": "array"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"x": {"pattern": SLOW}}}, NEAR_MISS),
        ({"properties": {"x": {"propertyNames": {"pattern": SLOW}}}}, {NEAR_MISS: 1}),
        (
            {"properties": {"x": {"patternProperties": {SLOW: {}}, "additionalProperties": False}}},
            {NEAR_MISS: 1},
        ),
        (
            {
                "properties": {
                    "x": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": SLOW}
                }
            },
            NEAR_MISS,
        ),
        (
            {"properties": {"x": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"anyOf": [BRANCH] * 3}}},
            json.loads("[" * 25 + "1" + "]" * 25),
        ),
    ],
)
@pytest.mark.slow
def test_a_check_that_would_never_end_refuses_the_call(schema, value):
    result = scripted([call("post", x=value), "ok"], by_schema(schema))[0].run("go")
    assert codes(result) == ["invalid_arguments"]


def test_pythons_own_engine_is_spared_a_near_miss():
    declared = taking(Annotated[str, Field(pattern=re.compile(SLOW, re.IGNORECASE))] | None)
    assert declared.invoke({"x": "AAA"}) == "AAA"
    with pytest.raises(ToolError):
        declared.invoke({"x": NEAR_MISS})


def test_patterns_for_keys_and_unique_items_still_hold():
    keyed = {"patternProperties": {r"^\p{Han}+$": {"uniqueItems": True}}}
    declared = by_schema({"properties": {"x": {**keyed, "additionalProperties": False}}})
    assert declared.invoke({"x": {"茶": [1, True]}}) == {"x": {"茶": [1, True]}}
    for wrong in ({"tea": []}, {"茶": [{"n": 1}, {"n": 1.0}]}):
        with pytest.raises(ToolError):
            declared.invoke({"x": wrong})
