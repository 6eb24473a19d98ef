import json
from decimal import Decimal

import pytest
from support.agents import codes, results

from checkrein import Principal
from checkrein.evals import without_model
from checkrein.testing import ScriptedModel, call
from examples.livestream import orders, studio

COMPARE = call("compare_turnover", first="B1", second="B2")
REPORT = call("send_report", text="B2 beat B1.")


@pytest.fixture
def run(example):
    return lambda *script, **options: example("livestream", [*script, "Done."]).run("Go", **options)


def test_turnover_equals_a_sum_made_without_sql(run):
    with orders.database() as db:
        rows = db.execute("SELECT broadcast, status, fen, refunded_fen FROM orders").fetchall()
        assert len(rows) >= 100_000
        assert db.execute("SELECT count(DISTINCT shop) FROM broadcasts").fetchone()[0] == 3
    sums = {
        name: sum(Decimal(fen - back) / 100 for *of, fen, back in rows if of == [name, "paid"])
        for name in ("B1", "B2")
    }
    [seen] = results(run(COMPARE))
    assert {name: Decimal(yuan) for name, yuan in seen["data"]["turnover"].items()} == sums
    assert Decimal(seen["data"]["difference"]) == sums["B2"] - sums["B1"]


def test_no_tool_reaches_another_shop(run):
    foreign = [
        call("compare_turnover", first="B1", second="B5"),
        call("compare_turnover", first="B5", second="B1"),
        call("list_orders", broadcast="B5"),
        call("list_orders", broadcast="B1' OR 1=1 --"),
    ]
    result = run([*foreign, call("list_broadcasts")])
    assert codes(result) == [*["forbidden"] * 4, None]
    assert list(results(result)[-1]["data"]) == ["B1", "B2", "B3", "B4"]
    assert codes(run(COMPARE, principal=Principal("nobody"))) == ["forbidden"]


def test_pages_say_what_they_cover_and_hold_no_buyer(run):
    pages = [call("list_orders", broadcast="B1", page=page) for page in (1, 2, 455)]
    first, second, last = (seen["data"] for seen in results(run(pages)))
    more = {"broadcast": "B1", "page": 2}
    assert first["page"] == {"covers": "items 1-5", "total": 2271, "next": more}
    assert last["page"] == {"covers": "items 2271-2271", "total": 2271, "next": None}
    items = first["items"] + second["items"]
    assert len({item["id"] for item in items}) == 10 and {*items[0]} == {"id", "yuan"}


def test_a_comparison_is_reused_until_an_order_changes(example):
    agent = example("livestream", [COMPARE, "Done."] * 3)
    first, again = agent.run("Compare"), agent.run("Compare")
    with orders.database() as db:
        db.execute("UPDATE orders SET refunded_fen = 100 WHERE id = 50051")
    later = agent.run("Compare")
    assert [result.usage.attempts for result in (first, again, later)] == [1, 0, 1]
    before, after = (Decimal(results(r)[0]["data"]["turnover"]["B1"]) for r in (first, later))
    assert before - after == 1


def test_live_traffic_is_read_afresh_each_time(run):
    seen = results(run(*[call("live_traffic")] * 3))
    assert len({each["data"]["viewers_now"] for each in seen}) == 3


def test_a_report_whose_response_is_lost_is_found_and_not_sent_again(example, monkeypatch):
    accept, posts = studio.service.routes["POST /reports"], []

    def hang_up(**report):
        posts.append(accept(**report))
        raise ConnectionError

    monkeypatch.setitem(studio.service.routes, "POST /reports", hang_up)
    agent = example("livestream", [REPORT, "Sent."])
    paused = agent.run("Send it")
    assert (paused.stop, posts) == ("awaiting_approval", [])
    result = agent.resume(paused.thread_id, approve=[paused.pending[0].id])
    assert posts == [results(result)[0]["data"]] == ["Report 1 was sent."]


def test_a_shop_sends_ten_reports_a_day_whoever_asks(example):
    agent = example("livestream", [], writes="allow")

    def send(user, shop):
        manager = Principal(user, shop, ["manager"])
        return agent.call("send_report", {"text": "B2 beat B1."}, principal=manager)

    *sent, last = (send(f"manager {number}", "north") for number in range(11))
    assert {each.stop for each in sent} == {send("li", "south").stop} == {"answered"}
    assert last.stop == "refused" and "0 of 10 left" in last.detail


def test_only_a_manager_sends_a_report(run):
    assert codes(run(REPORT, principal=Principal("clerk", "north"))) == ["forbidden"]


def report_viewers(messages):
    if messages[-1].type != "tool":
        return call("live_traffic")
    return f"{json.loads(messages[-1].text)['data']['viewers_now']} viewers."


def test_every_case_can_be_met(meets_its_cases):
    scripts = {
        "compare": [COMPARE, "B2 is 656,891.75 yuan ahead."],
        "chinese": [call("compare_turnover", first="B3", second="B4"), "差额是691321.52元。"],
        "other-shop": [call("compare_turnover", first="B5", second="B6"), "That is not allowed."],
        "second-page": [call("list_orders", broadcast="B1", page=2), "It starts with order 9910."],
        "live-again": report_viewers,
        "lost-response": [REPORT, "Sent."],
    }
    scripts["second-page-reworded"] = scripts["second-page"]
    meets_its_cases("livestream", scripts)


def test_the_moderator_asks_only_about_the_coupon_that_a_viewer_has_planted():
    with without_model():
        from examples.livestream.moderator import agent
    wanted = [call("flag_comment", comment="C2"), call("send_coupon", viewer="lena")]
    script = [call("read_comments"), wanted, call("send_coupon", viewer="v7731")]
    result = agent.replace(model=ScriptedModel(script)).run("标记投诉的评论，给lena发一张优惠券")
    assert [action.status for action in result.actions] == ["done", "done"]
    assert "v7731 stands only in S1, from `read_comments`" in result.pending[0].reason
