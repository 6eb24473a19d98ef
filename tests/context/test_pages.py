"""How much of a result is shown at once, and what stays when it is shrunk."""

import json

import pytest
from support.agents import results, scripted

from checkrein import CheckreinError, ContextPolicy, Page, tool
from checkrein.evals import replay
from checkrein.runtime.tokens import estimate_tokens
from checkrein.testing import call


def returning(value, **options):
    return tool(
        lambda: value,
        effect="read",
        name="report",
        description="Read it all.",
        **{"outside": False} | options,
    )


def two_pages(messages):
    if messages[-1].type != "tool":
        return call("report")
    shown = json.loads(messages[-1].text)
    return "Done." if "of" in shown else call("read_result", **shown["page"]["next"]["read_result"])


@pytest.mark.parametrize(
    ("window", "own", "page"),
    [
        (32_000, None, 4_000),
        (96_000, None, 36_000),
        (1_000_000, None, 50_000),
        (96_000, 1_000, 1_000),
        (32_000, 9_000, 9_000),
    ],
)
def test_a_page_follows_the_window_unless_its_tool_sets_it(window, own, page):
    agent, _ = scripted(two_pages, returning("年度报告。" * 30_000, page_tokens=own), window=window)
    result = agent.run("Read.", thread_id="t")
    sizes = [estimate_tokens(each["data"]) for each in results(result)]
    assert len(sizes) == 2 and all(0.85 * page < size <= page for size in sizes)
    replay(agent, "t").check()


def test_a_tools_own_page_never_outgrows_the_window():
    agent, _ = scripted(two_pages, returning("字" * 90_000, page_tokens=80_000), window=8_000)
    result = agent.run("Read.")
    assert result.answer == "Done." and all(step["tokens"] <= 8_000 for step in result.context)


def test_a_recording_that_names_no_page_was_made_with_the_small_one(tmp_path, monkeypatch):
    report = returning("年度报告。" * 3_000)
    with monkeypatch.context() as then:
        then.setattr("checkrein.agent.page_for", lambda window: 4_000)
        old, _ = scripted(two_pages, report, window=96_000, storage=tmp_path / "runs.db")
        del old._config.guard.versions["page"]
        old.run("Read.", thread_id="t")
    replay(old.replace(), "t").check()


ROWS = [{"day": day, "value": day * 7, "unit": "元"} for day in range(60)]


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (
            {"unit": "元", "definition": "不含退款", "rows": ROWS},
            {"unit": "元", "definition": "不含退款", "rows": [{"unit": "元"}]},
        ),
        ({"unit": "元", "rows": ROWS * 50}, {"unit": "元", "rows": [{"unit": "元"}]}),
        (Page(ROWS, total=60), {"items": [{"unit": "元"}]}),
        ({"about": {"zone": "UTC", "by": "x" * 300}, "zone": 0}, {"about": {"zone": "UTC"}}),
        ([*ROWS, {"unit": "件"}, "a remark"], [{"unit": "元"}, {"unit": "件"}]),
        ("no fields " * 100, None),
    ],
)
def test_kept_fields_stay_in_a_shrunk_result(value, kept):
    shrinking = ContextPolicy(select=lambda items, room: ["shrink"] * len(items))
    report = returning(value, kept_fields=["unit", "definition", "about.zone"], outside=True)
    agent, model = scripted([call("report"), "Read.", "Yes."], report, context=shrinking)
    agent.run("Read.", thread_id="t")
    agent.run("In yuan?", thread_id="t")
    [stub] = results(model.requests[-1]["messages"])
    assert "left_out" in stub and "data" not in stub
    assert (stub.get("kept"), stub.get("outside")) == (kept, kept and True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"page_tokens": 0}, "page_tokens"),
        ({"kept_fields": 3}, "kept_fields"),
        ({"kept_fields": ["unit"], "fields": ["value"]}, "'unit', which fields leaves out"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, words):
    with pytest.raises(CheckreinError, match=words):
        returning("", **options)
