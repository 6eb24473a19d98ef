"""The support desk in Chromium, with its server in a process of its own and a scripted endpoint.

Each test leaves its screenshots in its `tmp_path`.
"""

import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from support.endpoint import USAGE, Endpoint, Raw, calls, chunk, event, says
from support.files import encoded, png
from support.processes import free_port

from checkrein import Storage

pytestmark = pytest.mark.real
expect.set_options(timeout=60_000)

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; {{ 7 * 7 }}'


class Desk:
    def __init__(self, folder, browser, model):
        self.folder, self.model, self.port = folder, model, free_port()
        self.url, self.state = f"http://127.0.0.1:{self.port}", folder / "checkrein"
        self.context = browser.new_context(viewport={"width": 1240, "height": 800})
        self.errors, self.server = [], None

    def start(self, **settings):
        own = {"XDG_STATE_HOME": str(self.folder), "DESK_PORT": str(self.port)}
        self.server = subprocess.Popen(
            [sys.executable, "-m", "examples.desk"],
            cwd=Path(__file__).parents[2],
            env=os.environ | self.model.env() | own | {"DESK_BANK_SECONDS": "0"} | settings,
        )
        while self.server.poll() is None:
            with suppress(httpx.TransportError):
                return httpx.get(self.url, trust_env=False).raise_for_status()
            time.sleep(0.1)
        raise AssertionError("The server did not start.")

    def kill(self):
        self.server.kill()
        self.server.wait()

    def page(self, name=None):
        page = self.context.new_page()
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("request", lambda r: r.url.startswith(self.url) or self.errors.append(r.url))
        page.goto(self.url)
        if name:
            page.get_by_role("link", name=name).click()
        return page

    def shoot(self, page, name):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.screenshot(path=self.folder / f"{name}.png")

    def refunds(self):
        with closing(sqlite3.connect(self.state / "example-shops.db")) as db:
            return [key for (key,) in db.execute("SELECT key FROM refunds")]


@pytest.fixture
def desk(tmp_path, browser):
    with Endpoint() as model:
        desk = Desk(tmp_path, browser, model)
        try:
            yield desk
        finally:
            desk.context.close()
            desk.kill()
    assert desk.errors == []


def say(page, text):
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#send")).to_be_enabled()
    page.locator("#text").fill(text)
    page.locator("#text").press("Enter")
    expect(page.locator("#text")).to_be_empty()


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


def test_an_answer_survives_a_reload_and_can_be_retracted_and_stopped(desk):
    gates = [threading.Event() for _ in range(3)]
    desk.model.play(
        calls(("list_orders", {}), text="Let me look."),
        held("Your kettle was delivered,", gates[0], " and the pan is on its way."),
        held("It costs 4", gates[1]),
        held("It takes two days. First,", gates[2], " never shown"),
        "You are welcome.",
    )
    desk.start()
    desk.shoot(door := desk.page(), "sign-in")
    expect(door.get_by_text("This sign-in is a stand-in.")).to_be_visible()
    ann = desk.page("Ann")
    expect(ann.locator(".order")).to_have_count(2)
    desk.shoot(ann, "welcome")

    say(ann, "Where are my orders?")
    said = ["Where are my orders?", "Let me look."]
    shows(ann, *said, "Your kettle was delivered,")
    ann.reload()
    shows(ann, *said, "Your kettle was delivered,")
    desk.shoot(ann, "reloaded")
    gates[0].set()
    shows(ann, *(said := [*said, "Your kettle was delivered, and the pan is on its way."]))
    assert len(desk.model.requests) == 2

    say(ann, "How long?")
    shows(ann, *said, "How long?", "It costs 4")
    gates[1].set()
    shows(ann, *(said := [*said, "How long?", "It takes two days. First,"]))
    ann.get_by_role("button", name="Stop").click()
    expect(ann.get_by_text("You stopped this answer.")).to_be_visible()
    ann.reload()
    shows(ann, *said)
    desk.shoot(ann, "stopped")
    say(ann, "Thanks.")
    shows(ann, *said, "Thanks.", "You are welcome.")
    assert "It takes two days. First," in desk.model.requests[-1]["messages"][-2]["content"]
    gates[2].set()


def test_a_refund_with_a_photo_in_chinese_keeps_all_text_as_text_and_meets_the_cap(desk):
    desk.model.play(
        calls(("ask_user", {"question": "可以发一张照片吗？"})),
        calls(("refund", {"order": "S-2001", "reason": f"壶嘴碎了 {MARKUP}"})),
        "主管会在一天内审核。",
        says(f"很抱歉，退款没有通过。{MARKUP}", usage=USAGE | {"completion_tokens": 500_000}),
    )
    desk.start()
    li, wang, nora = map(desk.page, ("小李", "王主管", "Nora"))
    say(li, f"紫砂壶碎了 {MARKUP}")
    shows(li, *(said := [f"紫砂壶碎了 {MARKUP}", "可以发一张照片吗？"]))
    photo = {"name": "壶.png", "mimeType": "image/png", "buffer": png(side=120)}
    li.locator("#file").set_input_files(photo)
    expect(li.locator("#preview img")).to_be_visible()
    say(li, "请看照片，我要退款。")
    expect(li.locator(".request")).to_contain_text("¥368.00")
    sent = json.dumps(desk.model.requests[-1], ensure_ascii=False)
    assert encoded(photo["buffer"]) in sent and "南山茶具" in sent
    say(li, "要等多久？")
    shows(li, *(said := [*said, "请看照片，我要退款。", "要等多久？", "主管会在一天内审核。"]))
    desk.shoot(li, "requested")

    expect(wang.locator("blockquote")).to_have_text(f"壶嘴碎了 {MARKUP}")
    wang.get_by_text("对话记录").click()
    shows(wang, *said)
    expect(wang.locator(".bubble img")).to_have_js_property("naturalWidth", 120)
    desk.shoot(wang, "inbox")
    expect(nora.get_by_text("Nothing is waiting for you.")).to_be_visible()
    wang.get_by_placeholder("拒绝理由").fill("照片看不清")
    wang.get_by_role("button", name="拒绝").click()
    expect(wang.get_by_text("已拒绝")).to_be_visible()
    shows(li, *said, f"很抱歉，退款没有通过。{MARKUP}")
    assert "照片看不清" in desk.model.requests[-1]["messages"][-1]["content"]
    assert (desk.refunds(), li.title(), wang.title()) == ([], "南山茶具", "南山茶具")

    say(li, "为什么？")
    expect(li.get_by_text("今天的额度已用完")).to_be_visible()
    li.set_viewport_size({"width": 390, "height": 780})
    expect(li.get_by_text("今天的额度已用完")).to_be_in_viewport()
    desk.shoot(li, "phone")


def test_a_refund_is_paid_once_when_the_server_is_killed_in_it(desk):
    desk.model.play(
        calls(("refund", {"order": "N-1001", "reason": "The kettle arrived cracked."})),
        "The $49.00 is on its way back to you.",
    )
    desk.start(DESK_BANK_SECONDS="600")
    ann, nora = desk.page("Ann"), desk.page("Nora")
    say(ann, "My kettle arrived cracked. Please refund it.")
    expect(nora.locator("article")).to_contain_text("Glass kettle")
    desk.shoot(nora, "inbox")
    nora.get_by_role("button", name="Approve").click()
    expect(ann.get_by_text("Working on the refund…")).to_be_visible()
    while not desk.refunds():
        time.sleep(0.05)
    desk.kill()
    expect(ann.get_by_role("alert")).to_contain_text("cannot be reached")
    desk.shoot(ann, "killed")

    desk.start()
    shows(ann, "My kettle arrived cracked. Please refund it.", desk.model.script[-1])
    expect(ann.locator(".order").first).to_contain_text("Refunded")
    expect(ann.get_by_role("alert")).to_be_hidden()
    expect(ann.locator("#send")).to_be_visible()
    expect(nora.get_by_text("Nothing is waiting for you.")).to_be_visible()
    desk.shoot(ann, "recovered")
    with Storage(desk.state / "example-desk.db") as storage:
        [action] = storage.actions()
    assert (action.status, action.settled_by, action.approver) == ("done", "reconcile", "nora")
    assert desk.refunds() == [action.id]
