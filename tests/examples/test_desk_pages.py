"""The support desk and the console in Chromium, with a scripted endpoint as the model.

Each test leaves its screenshots in its `tmp_path`.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest
from playwright.sync_api import expect
from support.checkout import ROOT
from support.endpoint import USAGE, Endpoint, Raw, calls, chunk, error, event, says
from support.files import encoded, png
from support.processes import free_port
from support.serving import serving, until

from checkrein import Principal, Storage
from examples.database import state_file
from examples.desk import shops

pytestmark = pytest.mark.real
expect.set_options(timeout=40_000)

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; {{ 7 * 7 }}'
KETTLE = calls(("refund", {"order": "N-1001", "reason": "The kettle arrived cracked."}))
NOTHING_IS_CUT = """(card) => [...card.querySelectorAll(".quota b, .notice .text")].every(
    (each) => each.scrollWidth <= each.clientWidth && each.scrollHeight <= each.clientHeight + 1)"""


class Desk:
    def __init__(self, stack, folder, browser, example, monkeypatch):
        self.stack, self.folder, self.example, self.patch = stack, folder, example, monkeypatch
        self.model, self.port, self.errors = stack.enter_context(Endpoint()), free_port(), []
        self.url = f"http://127.0.0.1:{self.port}"
        self.context = browser.new_context(viewport={"width": 1280, "height": 800})

    def serve(self, *script):
        """Serve the desk from this process."""
        self.model.play(*script)
        agent = self.example("desk", [], storage=self.folder / "runs.db")
        self.agent = self.stack.enter_context(
            agent.replace(model=self.model.model(), storage=agent.storage, release="v1")
        )
        module = importlib.import_module("examples.desk.app")
        self.patch.setattr(module, "PORT", self.port)
        self.patch.setattr(shops, "BANK_SECONDS", 0)
        self.stack.enter_context(serving(module.create_desk(self.agent), self.port))

    def start(self, bank_seconds):
        """Start the desk as `make desk` does."""
        own = {"DESK_PORT": str(self.port), "DESK_BANK_SECONDS": str(bank_seconds)}
        command, root = [sys.executable, "-m", "examples.desk"], ROOT
        server = subprocess.Popen(command, cwd=root, env=os.environ | self.model.env() | own)
        self.stack.callback(lambda: (server.kill(), server.wait()))

        def answers():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return httpx.get(self.url, trust_env=False, verify=False).is_success

        until(answers)
        return server

    def page(self, name, link=None):
        page = self.context.new_page()
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("request", lambda r: self.url in r.url or self.errors.append(r.url))
        page.goto(link or self.url)
        page.get_by_role("link", name=name).click()
        expect(page.locator("nav").first).to_be_visible()
        return page

    def asks(self, customer, order, reason):
        args, who = {"order": order, "reason": reason}, Principal(customer, "north")
        return self.agent.call("refund", args, principal=who, deps=shops.SHOPS["north"]).pending[0]

    def shoot(self, page, name):
        page.screenshot(path=self.folder / f"{name}.png")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def refunds(self):
        with shops.database() as db:
            return [key for (key,) in db.execute("SELECT key FROM refunds")]


@pytest.fixture
def desk(tmp_path, browser, example, monkeypatch):
    with ExitStack() as stack:
        desk = Desk(stack, tmp_path, browser, example, monkeypatch)
        try:
            yield desk
        finally:
            desk.context.close()
    assert desk.errors == []


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def go(page, name):
    page.locator("#side").get_by_role("link", name=name).click()


def say(page, text):
    expect(page.locator(".composer .primary")).to_be_enabled()
    page.locator("textarea").fill(text)
    page.locator("textarea").press("Enter")


def shows(page, *texts):
    expect(page.locator(".bubble")).to_have_text([*texts])


def held(first, gate, rest=None):
    """A reply that streams `first`, and waits. With no `rest`, its connection then breaks."""

    def blocks():
        yield event(chunk(role="assistant", content=first))
        gate.wait(120)
        if rest:
            yield from map(event, (chunk(content=rest), chunk("stop"), "[DONE]"))

    return Raw(blocks())


def test_two_approvers_race_and_no_card_moves_under_the_pointer(desk):
    desk.serve()
    first = desk.asks("ann", "N-1001", "The kettle arrived cracked.")
    desk.asks("ben", "N-1003", "The blade is bent.")
    desk.asks("ann", "N-1004", "The lid is missing.")
    nora, sam = desk.page("Nora"), desk.page("Sam")
    cards = sam.locator(".card")
    expect(cards).to_have_count(3)
    expect(nora.locator(".facts").first).to_contain_text("Glass kettle")
    expect(nora.locator(".arguments").first.locator("dt")).to_have_text(["Order", "Reason"])
    desk.shoot(nora, "inbox")
    places = [each.bounding_box() for each in cards.all()]

    # Sam's page hears nothing, so his click arrives after Nora's.
    sam.route("**/actions?*", lambda route: route.abort())
    press(nora.locator(".card").first, "Approve")
    expect(nora.locator(".card").first).to_contain_text("Approved by nora.")
    press(cards.first, "Approve")
    expect(cards.first).to_contain_text("Already decided.")
    sam.unroute("**/actions?*")
    sam.mouse.down()
    sam.mouse.up()

    press(nora.locator(".card").nth(1), "Edit")
    nora.get_by_role("dialog").get_by_label("Reason").fill("The blade is bent. Photo checked.")
    desk.shoot(nora, "edit")
    press(nora, "Approve with these values")
    expect(cards.nth(1)).to_contain_text("This request has changed.")
    expect(cards.nth(1).get_by_role("button", name="Approve")).to_be_disabled()
    assert ([each.bounding_box() for each in cards.all()], desk.refunds()) == (places, [first.id])
    desk.shoot(sam, "raced")

    expect(nora.locator(".card").nth(1).get_by_role("button", name="Approve")).to_be_disabled()
    press(sam, "Show the new version")
    expect(sam.locator(".edited")).to_have_text("Edited. It was: The blade is bent.")
    sam.get_by_label("Select all").press("Space")
    sam.get_by_role("button", name="Approve selected").press("Enter")
    expect(sam.get_by_role("dialog")).to_contain_text("Approve 2 actions")
    sam.get_by_role("dialog").get_by_role("button", name="Approve").press("Enter")
    expect(sam.locator(".card .tag")).to_have_text(["Done"] * 3)

    nora.reload()
    expect(nora.locator(".line")).to_contain_text(["N-1003", "N-1001", "N-1004"])
    go(nora, "History")
    expect(nora.locator("tbody tr")).to_have_count(3)
    desk.shoot(nora, "history")
    nora.get_by_role("searchbox").fill("n-1001")
    press(nora, "Search")
    expect(nora.locator("tbody tr")).to_have_count(1)
    with nora.expect_download() as export:
        nora.get_by_role("link", name="Export CSV").click()
    assert re.findall(r"N-\d+(?=\"\")", export.value.path().read_text("utf-8")) == ["N-1001"]
    nora.locator("tbody a").click()
    expect(nora.locator(".story li")).to_have_count(4)
    desk.shoot(nora, "action")
    press(nora, "Undo")
    press(nora.get_by_role("dialog"), "Undo")
    expect(cards.last).to_contain_text("Undo: Refund")
    expect(cards.last).to_contain_text("Ordered by nora")
    sam.set_viewport_size({"width": 390, "height": 844})
    press(sam, "Clear decided")
    desk.shoot(sam, "phone")
    expect(nora.locator(".undo .tag")).to_have_text("Awaiting decision")
    expect(nora.locator(".card").get_by_role("button", name="Undo")).to_have_count(0)
    press(cards, "Approve")
    expect(nora.locator(".card .tag")).to_have_text(["Undone", "Done"])


def test_a_failing_model_hides_no_outcome_and_an_operator_tries_it_again(desk):
    desk.serve(KETTLE, error(400, "The model is down."), "Your refund was paid.")
    ann, nora, sam = desk.page("Ann"), desk.page("Nora"), desk.page("Sam")
    say(ann, "Please refund N-1001.")
    expect(nora.locator(".card")).to_contain_text("From the user's words")
    expect(sam.locator(".card")).to_contain_text("N-1001")
    press(nora, "Approve")
    expect(ann.locator(".request")).to_contain_text("Refund paid")
    expect(ann.locator(".note")).to_contain_text("The status of your request above is up to date")
    assert "again" not in ann.locator(".said").inner_text()
    desk.shoot(ann, "paid")

    olga = desk.page("Olga")
    go(olga, "Overview")
    expect(olga.locator(".measure").first).to_contain_text("The model failed")
    olga.get_by_label("Group by").select_option("Release")
    expect(olga.locator("tbody td").first).to_have_text("v1")
    press(olga, "Halt…")
    olga.get_by_role("dialog").get_by_label("Reason").fill("Audit")
    press(olga, "Halt")
    expect(olga.get_by_text("Halted: All work")).to_be_visible()
    desk.shoot(olga, "overview")
    press(olga, "Lift the halt")
    press(olga.get_by_role("dialog"), "Lift the halt")
    expect(olga.get_by_text("Nothing is halted.")).to_be_visible()

    go(nora, "Needs attention")
    expect(nora.locator(".task")).to_contain_text("The model could not be used.")
    press(nora, "Try again")
    shows(ann, "Please refund N-1001.", "Your refund was paid.")
    go(olga, "Try it")
    desk.shoot(olga, "try")
    go(nora, "Personal data")
    nora.get_by_label("The person's ID").fill("ann")
    with nora.expect_download() as export:
        press(nora, "Download their data")
    assert "Please refund N-1001." in export.value.path().read_text("utf-8")
    press(nora, "Erase…")
    nora.get_by_label("Type the ID again").fill("ann")
    press(nora, "Erase")
    expect(nora.get_by_text("Receipt")).to_be_visible()
    desk.shoot(nora, "erased")
    expect(sam.locator(".card")).to_have_text("This action has been erased.")
    shows(ann)


def test_an_unknown_outcome_goes_from_its_alert_to_its_settlement(desk, monkeypatch):
    receiver = desk.stack.enter_context(Endpoint(Raw({})))
    monkeypatch.setenv("DESK_ALERTS", receiver.url.replace("http://", "json://"))
    monkeypatch.setattr(shops, "BANK_IS_SILENT", True)
    desk.serve(KETTLE, "The bank has confirmed it.")

    def link(title):
        [alert] = until(lambda: [each for each in receiver.requests if title in each["title"]])
        assert "cracked" not in json.dumps(alert)
        return re.search(r"http://\S+", alert["message"])[0]

    ann = desk.page("Ann")
    say(ann, "Please refund N-1001.")
    press(desk.page("Sam", link("needs a decision")), "Approve")
    expect(ann.locator(".request")).to_contain_text("Refund being checked")
    nora = desk.page("Nora", link("not known"))
    expect(nora.locator(".key code")).to_have_text(desk.refunds())
    nora.locator(".about a").first.click()
    shows(nora, "Please refund N-1001.")
    go(nora, "Needs attention")
    expect(nora.locator(".key")).to_be_visible()
    desk.shoot(nora, "attention")
    press(nora, "It happened")
    nora.get_by_role("dialog").get_by_role("textbox").fill("Bank reference 4711")
    press(nora, "Record")
    expect(nora.locator(".card")).to_contain_text("Settled by nora.")
    expect(ann.locator(".request")).to_contain_text("Refund paid")
    shows(ann, "Please refund N-1001.", "The bank has confirmed it.")
    assert "4711" in desk.model.requests[-1]["messages"][-1]["content"]
    assert len(desk.refunds()) == 1


def test_a_refund_is_paid_once_when_the_server_is_killed_in_it(desk):
    desk.model.play(KETTLE, "The $49.00 is on its way back to you.")
    server = desk.start(bank_seconds=600)
    ann, nora = desk.page("Ann"), desk.page("Nora")
    say(ann, "My kettle arrived cracked.")
    press(nora, "Approve")
    expect(ann.get_by_text("Contacting the bank…")).to_be_visible()
    until(desk.refunds)
    server.kill()
    expect(ann.locator(".toast")).to_contain_text("cannot be reached")
    desk.shoot(ann, "killed")

    desk.start(bank_seconds=0)
    shows(ann, "My kettle arrived cracked.", desk.model.script[-1])
    expect(ann.locator(".request")).to_contain_text("Refund paid")
    expect(ann.locator(".toast")).to_be_hidden()
    expect(nora.locator(".card")).to_contain_text("Confirmed by an automatic check.")
    nora.reload()
    expect(nora.locator(".line .tag")).to_have_text("Done")
    with Storage(state_file("desk")) as storage:
        [action] = storage.actions()
    assert (action.status, action.approver, desk.refunds()) == ("done", "nora", [action.id])


def test_an_answer_survives_a_reload_a_stop_and_a_lost_connection(desk):
    gates = [threading.Event() for _ in range(3)]
    desk.stack.callback(gates[2].set)
    desk.serve(
        held("Your kettle was delivered,", gates[0], " and the pan is on its way."),
        held("It costs 4", gates[1]),
        held("It takes two days. First,", gates[2], " never shown"),
        "You are welcome.",
    )
    desk.context.clock.install()
    ann = desk.page("Ann")
    ann.locator("textarea").fill("Where are my orders?")
    ann.get_by_role("button", name="Send").dblclick()
    shows(ann, "Where are my orders?", "Your kettle was delivered,")
    ann.reload()
    shows(ann, "Where are my orders?", "Your kettle was delivered,")
    desk.context.clock.fast_forward(45_000)
    expect(ann.get_by_text("This is taking longer than usual.")).to_be_visible()
    gates[0].set()
    said = ["Where are my orders?", "Your kettle was delivered, and the pan is on its way."]

    say(ann, "How long?")
    shows(ann, *said, "How long?", "It costs 4")
    gates[1].set()
    shows(ann, *(said := [*said, "How long?", "It takes two days. First,"]))
    press(ann, "Stop")
    expect(ann.locator(".note")).to_have_text("This answer was stopped.")
    ann.route("**/messages", lambda route: route.abort())
    say(ann, "Thanks.")
    expect(ann.locator(".unsent")).to_contain_text("Not sent.")
    desk.shoot(ann, "unsent")
    ann.unroute("**/messages")
    press(ann, "Send again")
    shows(ann, *said, "Thanks.", "You are welcome.")
    expect(ann.locator(".note")).to_have_text("This answer was stopped.")

    oldest = ann.url
    for _ in range(31):
        desk.agent.call(
            "list_orders", principal=Principal("ann", "north"), deps=shops.SHOPS["north"]
        )
    press(ann, "New conversation")
    expect(ann.locator(".welcome")).to_be_visible()
    ann.locator("textarea").fill("A draft")
    ann.locator("[type=file]").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": png()}
    )
    press(ann, "What is the status of my orders?")
    shows(ann, "What is the status of my orders?", "You are welcome.")
    ann.goto(oldest)
    shows(ann, *said, "Thanks.", "You are welcome.")
    expect(ann.locator("textarea")).to_be_empty()
    ann.go_back()
    expect(ann.locator("textarea")).to_have_value("A draft")
    expect(ann.locator(".chip")).to_contain_text("a.png")
    assert "image" not in json.dumps(desk.model.requests[-1]["messages"][1:])


def test_a_refund_with_a_photo_in_chinese_keeps_all_text_as_text_and_meets_the_cap(desk):
    desk.serve(
        calls(("ask_user", {"question": "可以发一张照片吗？"}), text="可以发一张照片吗？"),
        calls(("refund", {"order": "S-2001", "reason": f"壶嘴碎了\u202e {MARKUP}"})),
        says(f"很抱歉，退款没有通过。{MARKUP}", usage=USAGE | {"completion_tokens": 500_000}),
    )
    li, wang = desk.page("小李"), desk.page("王主管")
    say(li, "字" * 40_000)
    expect(li.locator(".composer .problem")).to_contain_text("一条消息最多 20,000 个字符")
    say(li, f"紫砂壶碎了 {MARKUP}")
    shows(li, *(said := [f"紫砂壶碎了 {MARKUP}", "可以发一张照片吗？"]))
    for data in (b"Only text.", photo := png(side=120)):
        li.locator("[type=file]").set_input_files(
            {"name": "壶.png", "mimeType": "image/png", "buffer": data}
        )
        expect(li.locator(".chip")).to_be_visible()
        say(li, "请看照片。")
        if data != photo:
            expect(li.locator(".unsent")).to_contain_text("该文件不是图片。")
            press(li, "放弃")
    expect(li.locator(".request")).to_contain_text("¥368.00")
    assert encoded(photo) in json.dumps(desk.model.requests[-1])

    expect(wang.locator(".card")).to_contain_text(f"壶嘴碎了⟨U+202E⟩ {MARKUP}")
    desk.shoot(wang, "inbox")
    wang.set_viewport_size({"width": 320, "height": 640})
    assert wang.locator(".card").evaluate(NOTHING_IS_CUT)
    press(wang, "对话记录")
    shows(wang, *(said := [*said, "请看照片。"]))
    expect(wang.locator(".bubble img")).to_have_js_property("naturalWidth", 120)
    press(wang, "关闭")
    press(wang, "拒绝")
    wang.get_by_role("dialog").get_by_role("textbox").fill("照片看不清。" * 40)
    press(wang.get_by_role("dialog"), "拒绝")
    press(wang, "查看全文")
    expect(wang.get_by_role("dialog")).to_contain_text("照片看不清。" * 40)
    shows(li, *said, f"很抱歉，退款没有通过。{MARKUP}")
    expect(li.locator(".request")).to_contain_text("照片看不清")
    assert (desk.refunds(), li.title(), wang.title()) == ([], "南山茶具", "待审批 · checkrein")

    say(li, "为什么？")
    li.set_viewport_size({"width": 740, "height": 360})
    expect(li.get_by_text("额度已用完")).to_be_in_viewport()
    assert li.locator(".scroller").bounding_box()["height"] > 200
    desk.shoot(li, "phone")
    differing = """async () => {
        const keys = (words) => Object.entries(words).flatMap(
            ([key, value]) => value.constructor === Object ? Object.keys(value) : [key]).join();
        const both = await Promise.all(["en", "zh"].map((each) => import(`./words.${each}.js`)));
        return keys(both[0].default) !== keys(both[1].default);
    }"""
    assert not wang.evaluate(differing)
