import itertools
import json
import re
import sqlite3
import threading
from collections import namedtuple
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, v1
from support.agents import codes, results, scripted

from checkrein import Page, ToolContext, tool
from checkrein.runtime.tokens import estimate_tokens
from checkrein.testing import call
from checkrein.tools.values import as_data, plain
from checkrein.tools.values.paging import page

ROWS = [{"order": n, "item": f"水壶 {n}"} for n in range(600)]


def report(value, **options):
    return tool(
        lambda: value,
        effect="read",
        name="report",
        description="List all the orders.",
        **{"outside": False} | options,
    )


def reads_every_page(messages):
    if messages[-1].type != "tool":
        return call("report")
    following = json.loads(messages[-1].content)["page"]["next"]
    return call("read_result", **following["read_result"]) if following else "done [S1]"


@pytest.mark.parametrize("value", [ROWS, {"shop": "a", "rows": ROWS}, json.dumps(ROWS)], ids=type)
def test_a_large_result_is_read_whole_page_by_page(value):
    result = scripted(reads_every_page, report(value))[0].run("go")
    pages = results(result)
    first = pages[0]["data"]["rows"] if isinstance(value, dict) else pages[0]["data"]
    assert first + [row for each in pages[1:] for row in each["data"]] == ROWS
    assert (pages[0]["page"]["covers"], pages[0]["page"]["total"]) == (f"items 1-{len(first)}", 600)
    assert (result.usage.attempts, result.sources[0].read()) == (1, value)


def test_ten_megabytes_stay_out_of_the_messages():
    result = scripted([call("report"), "ok"], report("lorem ipsum\n" * 850_000))[0].run("go")
    assert len(result.messages[2].content) < 20_000
    assert results(result)[0]["page"]["total"] == 10_200_000


def test_past_the_hard_limit_a_result_is_too_large():
    assert codes(scripted([call("report"), "ok"], report("x" * 32_000_001))[0].run("go")) == [
        "too_large"
    ]


def test_another_threads_result_cannot_be_paged():
    script = [
        call("report"),
        "ok",
        call("nothing"),
        call("report"),
        call("read_result", source="S1"),
        "ok",
    ]
    agent, _ = scripted(script, report(ROWS))
    agent.run("go")
    assert codes(agent.run("go")) == ["unknown_tool", None, "not_found"]


def test_only_listed_fields_reach_the_model():
    rows = [{"id": 1, "cost": 9, "buyer": {"city": "Oslo", "phone": "1"}}]
    result = scripted([call("report"), "ok"], report(rows, fields=["id", "buyer.city"]))[0].run(
        "go"
    )
    assert results(result)[0]["data"] == [{"id": 1, "buyer": {"city": "Oslo"}}]


def told(value, **options):
    result = scripted([call("report"), "ok"], report(value, **options))[0].run("go")
    return results(result)[0]["data"], result.trace.to_jsonl()


Staff = namedtuple("Staff", "id pay")


@dataclass
class Clerk:
    id: int
    pay: str


class Team(BaseModel):
    members: list[Staff] = Field(serialization_alias="id")


class Query:
    def __iter__(self):
        return iter([Clerk(7, "p-52")])


class OldClerk(v1.BaseModel):
    id: int
    pay: str


STAFF = pd.DataFrame({"id": [7, 8], "pay": ["p-52", "p-53"], "city": ["Oslo", "Bern"]})
NAMED = [
    Query(),
    [OldClerk(id=7, pay="p-52")],
    httpx.Response(200, json=[{"id": 7, "pay": "p-52"}]),
    [Staff(7, "p-52")],
    (Clerk(7, "p-52"),),
    pd.DataFrame({"id": [7], "pay": ["p-52"]}),
    pd.DataFrame({"pay": ["p-52"]}, index=pd.Index([7], name="id")),
    {7: {"id": 7, "pay": "p-52"}}.values(),
    [SimpleNamespace(id=7, pay="p-52")],
    b'[{"id": 7, "pay": "p-52"}]',
]
LABELLED = [
    [{"name": "id", "value": 7}, {"name": "pay", "value": "p-52"}],
    [("id", 7), ("pay", "p-52")],
    [["id", "pay", "city"], [7, "p-52", "Oslo"]],
    {"columns": ["id", "pay"], "rows": [[7, "p-52"]]},
    "<staff><id>7</id><pay>p-52</pay></staff>",
    "id,pay\n7,p-52",
    "| id | pay |\n|---|---|\n| 7 | p-52 |",
    "{'id': 7, 'pay': 'p-52'}",
    '{"id": 7, "pay": "p-52"}\n{"id": 8, "pay": "p-52"}',
    Page([Staff(7, "p-52")], total=1),
    STAFF["pay"],
    STAFF.T,
    STAFF.melt("id"),
    STAFF.groupby("id").agg({"pay": ["first"]}),
    STAFF.to_string(),
    "id=7&pay=p-52",
    "编号：7\npay：p-52",
]


@pytest.mark.parametrize("value", NAMED, ids=type)
def test_fields_picks_from_any_kind_of_record(value):
    assert told(value, fields=["id"])[0] == [{"id": 7}]


@pytest.mark.parametrize("value", [*LABELLED, [(7, "p-52")], (7, "p-52"), [7, "p-52"]], ids=type)
def test_what_fields_cannot_pick_from_is_withheld(value):
    assert "p-52" not in json.dumps(told(value, fields=["id"])[0])


def test_fields_keeps_a_plain_sentence_and_a_listed_name():
    assert told("Sorry, none (shop: 5).", fields=["id"])[0] == "Sorry, none (shop: 5)."
    entry = {"name": "id", "value": 7}
    assert told([{**entry, "pay": 1}, ["id", 7]], fields=["id"])[0] == [entry, ["id", 7]]


@pytest.mark.parametrize("value", [*NAMED, *LABELLED, Team(members=[(7, "p-52")])], ids=type)
def test_a_sensitive_value_reaches_the_model_and_not_the_trace(value):
    data, trace = told(value, sensitive=["pay"])
    assert "p-52" in json.dumps(data) and "p-52" not in trace


@pytest.mark.parametrize("hold", [lambda rows: rows, lambda rows: Page(rows, None)])
def test_a_cursors_rows_have_the_names_of_their_columns(hold):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        query = "SELECT 7 AS id, 'p-52' AS pay"
        data, trace = told(hold(db.execute(query)), sensitive=["pay"])
    assert '[{"id": 7, "pay": "p-52"}]' in json.dumps(data) and "p-52" not in trace


class Client:
    key = "k-52"


class Feed:
    async def __aiter__(self):
        yield 1


DAYS = pd.DataFrame({"at": pd.to_datetime([None, "2030-01-02"]).as_unit("ns")})


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (DAYS.to_dict("records"), [{"at": None}, {"at": "2030-01-02T00:00:00"}]),
        (DAYS["at"].to_numpy()[1], "2030-01-02T00:00:00.000000000"),
        (STAFF.set_index("city").loc["Oslo"], {"id": 7, "pay": "p-52"}),
        ([httpx.Response(500, text="db://app:pw@db")], ["(HTTP 500)"]),
        (Client(), "(a Client object: the tool must return a dict, or declare `fields`)"),
        (Feed(), [1]),
    ],
    ids=type,
)
def test_what_common_libraries_return_is_readable(value, data):
    assert told(value)[0] == data


NOTES = "".join(f"visit {n} was grim\n" for n in range(1_800))


def follows_every_pointer(messages):
    if messages[-1].type != "tool":
        return call("report")
    pointers = re.findall(r'"read_result":(\{.*?\})', messages[-1].text)
    return call("read_result", **json.loads(pointers[-1])) if pointers else "done [S1]"


@pytest.mark.parametrize(("name", "sensitive"), [("notes", ["notes"]), ("secret", [])])
@pytest.mark.parametrize(
    "hold",
    [
        lambda name: {name: NOTES},
        lambda name: [{"name": name, "value": NOTES}],
        lambda name: f"<chart><{name}>{NOTES}</{name}></chart>",
        lambda name: [["day", name, "ward"], *([n, f"{n}grim{n}", 1] for n in range(1_800))],
        lambda name: f"day,{name}\n" + "".join(f"{n},{n}grim{n}\n" for n in range(1_800)),
    ],
)
def test_a_value_stays_masked_on_every_page(hold, name, sensitive):
    agent, _ = scripted(follows_every_pointer, report(hold(name), sensitive=sensitive))
    result = agent.run("go")
    assert len(results(result)) > 1 and "1799" in result.messages[-2].text
    assert "grim" not in result.trace.to_jsonl()


def test_a_data_frame_is_a_list_of_records_with_null_for_what_is_missing():
    frame = pd.DataFrame({"n": [1.5, None], "at": pd.to_datetime([None, "2030-01-02"])})
    assert told(frame)[0] == [{"n": 1.5, "at": None}, {"n": None, "at": "2030-01-02T00:00:00"}]


class Feed(BaseModel):
    lines: Iterable[str]


@pytest.mark.parametrize(
    "hold",
    [
        lambda lines: {"lines": lines},
        lambda lines: Clerk(7, lines),
        lambda lines: [Feed(lines=lines)],
        lambda lines: Page(lines, total=None),
    ],
)
def test_a_generator_anywhere_is_read_only_up_to_the_size_limit(hold):
    endless = tool(
        lambda: hold(itertools.repeat("x" * 1_000_000)),
        effect="read",
        outside=False,
        name="report",
        description="List all the orders.",
    )
    assert codes(scripted([call("report"), "ok"], endless)[0].run("go")) == ["too_large"]


def test_a_nested_generator_is_left_once_the_attempt_has_timed_out():
    left = threading.Event()

    def numbers(ctx):
        try:
            ctx.cancelled.wait()
            yield from itertools.count()
        finally:
            left.set()

    @tool(
        effect="read", outside=False, timeout=0.05, attempts=1, description="List all the orders."
    )
    def report(ctx: ToolContext):
        return {"numbers": map(read.append, numbers(ctx))}

    read = []
    assert codes(scripted([call("report"), "ok"], report)[0].run("go")) == ["timeout"]
    assert left.wait(30) and len(read) <= 1


def test_a_generator_of_generators_is_read_once():
    assert told({"n": iter([n])} for n in (1, 2))[0] == [{"n": [1]}, {"n": [2]}]


VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.builds(lambda text, n: text * n, st.text(max_size=8), st.integers(0, 200)),
    lambda inner: (
        st.builds(lambda items, n: items * n, st.lists(inner, max_size=4), st.integers(1, 8))
        | st.dictionaries(st.text(max_size=4), inner, max_size=4)
    ),
    max_leaves=8,
)


def rebuilt(whole, path=""):
    """Follows every pointer, as a model could."""

    def resolved(item):
        pointer = isinstance(item, dict) and item.get("too_large")
        return rebuilt(whole, pointer["read_result"]["path"]) if pointer else item

    shown = page(whole, "S1", 400, path)
    assert estimate_tokens(as_data(shown)) <= 480
    if "page" not in shown:
        return shown["data"]
    if (inner := shown["page"].get("path", "")) != path:
        key = inner[len(path) + 1 :].split("/")[0]
        return {
            **shown["data"],
            key.replace("~1", "/").replace("~0", "~"): rebuilt(whole, f"{path}/{key}"),
        }
    data = shown["data"]
    while following := shown["page"]["next"]:
        shown = page(whole, "S1", 400, path, following["read_result"]["offset"])
        data = data | shown["data"] if isinstance(data, dict) else data + shown["data"]
    if isinstance(data, dict):
        return {key: resolved(item) for key, item in data.items()}
    return data if isinstance(data, str) else [*map(resolved, data)]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(VALUES)
def test_json_is_converted_to_itself(value):
    assert plain(value) == value


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES)
def test_pages_are_bounded_and_lose_nothing(value):
    assert rebuilt(value) == value
