"""The console words the library's reasons by their text. Here the library says each of them."""

import re
from datetime import UTC, timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from playwright.sync_api import expect
from pydantic import Field
from support.serving import until

from checkrein import Agent, Guard, Principal, Quota, SpendCap, ToolError, tool
from checkrein.testing import ScriptedModel, call

pytestmark = pytest.mark.real
YES = {"approve": True}
NAMES = r"\b([0-9a-f]{12,}|pay|hold|tip|note|order|amount|count|daily|tips|nora|token|id)\b"


def lose(action):
    raise ToolError("timeout")


@tool(
    effect="write",
    approvers=["finance"],
    quorum=2,
    once_per=["order"],
    quotas=[Quota("daily", most=100, of="amount", period="day")],
    undo=lose,
)
def pay(order: str, amount: Decimal, count: Annotated[int, Field(gt=0)] = 1) -> str:
    """Pay for an order."""
    return "paid"


@tool(effect="write", quotas=[Quota("tips", most=5, of="amount", over="ask")], undo=lambda _: None)
def tip(amount: float) -> str:
    """Give a tip."""
    return "given"


@tool(effect="write", approval=True, expires_in=0.01)
def hold() -> str:
    """Hold an order."""
    return "held"


@tool(effect="write", approval=True)
def note(text: str) -> str:
    """Keep a note."""
    return "kept"


def reasons_of(site):
    """Yield what people are told, as the routes give it out."""

    def post(who, path, **body):
        answer = getattr(site, who).post(path, json=body).json()
        return answer[0]["reason"] if isinstance(answer, list) else answer.get("detail")

    def reason(action):
        return site.otto.get(f"/actions/{action}").json()["reason"]

    def refused(**args):
        return site.agent.call("pay", args, principal=site.people["ann"]).detail.partition(": ")[2]

    def stalled():
        return [each["detail"] for each in site.otto.get("/stalled").json()["items"]]

    path = f"/actions/{(paid := site.calls('pay', order='A', amount=60))}"
    late = site.calls("pay", order="B", amount=60)
    yield from (reason(paid), refused(order="A", amount=1), reason(site.calls("tip", amount=9)))
    for edit in ({"amount": 900}, {"amount": "1,200", "count": "1,2"}, {"count": 0}):
        yield post("nora", f"{path}/decision", **YES, edit=edit)
    post("nora", f"{path}/decision", **YES, edit={"amount": 70})
    yield from (reason(paid), post("nora", f"{path}/decision", **YES, revision=1))
    post("sam", f"{path}/decision", **YES, revision=1)
    yield post("sam", f"{path}/decision", **YES, revision=1)
    post("fay", f"{path}/decision", **YES, revision=1)
    for who in ("sam", "fay"):
        post(who, f"/actions/{late}/decision", **YES)
    yield from (reason(late), refused(order="A", amount=1), post("ann", f"{path}/withdrawal"))

    yield post("boss", f"{path}/undo")
    [undo] = site.sam.get("/actions?status=pending").json()["items"]
    yield post("boss", f"/actions/{undo['id']}/decision", **YES)
    yield post("ann", f"/actions/{undo['id']}/withdrawal")
    for who in ("sam", "fay"):
        post(who, f"/actions/{undo['id']}/decision", **YES)
    yield from (post("otto", f"{path}/undo"), post("otto", "/people/erasure", id="ann"))
    post("otto", f"/actions/{undo['id']}/settlement", done=False, retry=False)
    yield post("otto", "/people/erasure", id="nobody")

    post("ann", f"/actions/{(taken := site.calls('note', text='a'))}/withdrawal")
    site.agent.call("hold", {}, principal=site.people["ann"])
    [held] = until(lambda: site.otto.get("/actions?status=expired").json()["items"])
    yield from (reason(taken), held["reason"])
    site.says(thread="again")
    site.says(thread="again")  # its new message withdraws the note, and then the model fails
    site.says(thread="capped", who="ben")
    yield from stalled()

    tipped = site.calls("tip", amount=1)
    site.otto.post("/halts", json={"halted": True, "tool": "tip"})
    site.agent.call("tip", {"amount": 2}, principal=site.people["ann"])
    site.otto.post("/halts", json={"halted": True})
    yield from (post("otto", f"/actions/{tipped}/undo"), *stalled())
    for each in site.otto.get("/actions").json()["items"]:
        yield from filter(None, [each["reason"]])
        yield from (
            c["what"] for c in site.otto.get(f"/actions/{each['id']}/story").json()["changes"]
        )
    yield from site.otto.post("/people/erasure", json={"id": "ann"}).json()["kept"]
    yield from site.otto.post("/people/erasure", json={"id": "ben"}).json()["kept"]


def test_the_console_says_why_in_the_readers_language_and_time(site, browser, monkeypatch):
    def caps(user):
        return [SpendCap(tokens=1)] if user.id == "ben" else []

    model = ScriptedModel([call("note", text="b"), ValueError("secret-host is down")])
    tools = [pay, tip, hold, note]
    talking = site(agent=Agent(model, tools, writes="allow", caps=caps))
    for name, roles in (("fay", ["finance"]), ("boss", ["finance", "operator"])):
        monkeypatch.setitem(talking.people, name, Principal(name, "north", roles))
    reasons = [*dict.fromkeys(reasons_of(talking))]
    assert all(reasons)

    site = site(agent=Guard(tools, writes="allow")).listen()
    site.calls("pay", order="A", amount=5)
    with browser.new_context(locale="zh-CN", timezone_id="Asia/Kathmandu") as context:
        context.set_extra_http_headers({"x-user": "nora"})
        (page := context.new_page()).goto(f"{site.url}/console/")
        translate = "async (all) => all.map((await import('./words.js')).phrase)"
        said = page.evaluate(translate, reasons)
        assert [
            s for s in said if re.search("[a-z]{2}", re.sub(NAMES, "", s.lower(), flags=re.A))
        ] == []

        page.get_by_role("button", name="修改").click()
        page.get_by_label("Amount").fill("900")
        page.get_by_role("button", name="按这些值批准").click()
        resets = site.agent.quotas(site.people["ann"])["daily"].resets
        there = resets.astimezone(UTC) + timedelta(hours=5, minutes=45)
        problem = page.locator("dialog .problem")
        expect(problem).to_contain_text(re.compile(f"只剩 100.*{there.day}日 {there:%H:%M} 重置"))

        page.evaluate("localStorage.setItem('checkrein.language', 'en')")
        context.set_extra_http_headers({"x-user": "otto"})
        page.goto(f"{site.url}/console/?#/threads/t")  # an alert's link, where there is no chat
        expect(page.locator("h1")).to_have_text("Needs attention")
        plain = " ".join(page.evaluate(translate, reasons))
        assert "Amount must be a number." in plain
        assert not re.search(r"expected|invalid_arguments|forbidden|secret|:\d\d[+-]\d", plain)
