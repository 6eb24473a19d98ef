"""Messages, their events on several workers, and what the server does by itself."""

import json
import threading
from datetime import timedelta

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from httpx_sse import connect_sse
from support.files import encoded, png
from support.serving import until

from checkrein import ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import call


def events(client, last=None, thread="t"):
    headers = {"Last-Event-ID": last} if last else {}
    with connect_sse(client, "GET", f"/threads/{thread}/events", headers=headers) as source:
        yield from source.iter_sse()


def texts(thread):
    return [each["text"] for each in thread["messages"]]


def test_a_message_is_taken_once_and_lists_are_paged(site):
    site = site(["One.", "Two.", "Three."])
    for text, name in (("1", "a"), ("1", "a"), ("2", "b")):
        site.says(text, request_id=name)
    newest = site.ann.get("/threads/t?limit=3").json()
    assert texts(newest) == ["One.", "2", "Two."]
    assert texts(site.ann.get("/threads/t", params={"after": newest["next"]}).json()) == ["1"]
    site.says("3", "u")
    first = site.ann.get("/threads?limit=1").json()
    rest = site.ann.get("/threads", params={"after": first["next"]}).json()
    assert ([each["title"] for each in first["items"] + rest["items"]], rest["next"]) == (
        ["3", "1"],
        None,
    )


def test_bad_messages_are_refused_and_files_come_back_harmless(site):
    site = site(["Seen."])
    page = {"base64": encoded(b"<script>alert(1)</script>"), "mime_type": "text/html"}
    for body, status, code in (
        ({"text": " "}, 400, "refused"),
        ({"text": "字" * 20_001}, 422, "too_large"),
        ({"text": "a\ud800"}, 422, "invalid"),
        ({"attachments": [page | {"mime_type": "image/png"}]}, 400, "not_an_image"),
        ({"attachments": [{"base64": "not base64!", "mime_type": "image/png"}]}, 400, "invalid"),
    ):
        kind = {"content-type": "application/json"}
        refusal = site.ann.post("/threads/t/messages", content=json.dumps(body), headers=kind)
        assert (refusal.status_code, refusal.json()["code"]) == (status, code)
    assert site.nora.post("/decisions", json={"reason": "a" * 1_000_000}).status_code == 413
    assert site.ann.post("/threads/t/messages", content=b" " * 28_000_001).status_code == 413
    photo = png() + b"\0" * 1_000_000
    site.says(attachments=[{"base64": encoded(photo), "mime_type": "image/png"}, page])
    image, other = (site.ann.get(f"/threads/t/attachments/{n}") for n in (0, 1))
    assert (image.content == photo, image.headers["content-type"]) == (True, "image/png")
    assert other.headers["content-type"] == "application/octet-stream"


def test_a_user_answers_a_question_and_an_operator_reports_on_a_job(site):
    site = site([call("ask_user", question="Which month?"), call("export"), "Ready."])
    [question] = site.says()["waiting"]
    assert (
        site.ann.post(
            "/threads/t/results", json={"id": question["id"], "result": "May"}
        ).status_code
        == 202
    )
    list(site.agent.attach("t", principal=site.people["ann"]))
    [job] = site.ann.get("/threads/t").json()["waiting"]
    for _ in range(2):
        assert (
            site.otto.post(
                "/threads/t/results", json={"id": job["id"], "result": "a.csv"}
            ).status_code
            == 202
        )
        list(site.agent.attach("t", principal=site.people["ann"]))
    assert texts(site.ann.get("/threads/t").json()) == ["Help me.", "Which month?", "May", "Ready."]


def test_a_stream_resumes_on_another_worker_with_exactly_what_is_left(site, location):
    gate = threading.Event()

    @tool(effect="write")
    def pack(ctx: ToolContext) -> bool:
        """Pack a parcel."""
        ctx.progress("Box 1 of 2")
        return gate.wait(60)

    one, other = (
        site([call("pack"), "Packed."], tools=[pack], storage=location).listen() for _ in "ab"
    )
    one.ann.post("/threads/t/messages", json={"text": "Pack."})
    for event in events(other.ann):
        if event.event == "state" and event.json()["progress"]:
            assert event.json()["progress"] == {"tool": "pack", "text": "Box 1 of 2"}
            break
    assert other.ann.post("/threads/t/messages", json={"text": "Well?"}).json()["code"] == "busy"
    gate.set()
    rest = [each for each in events(one.ann, event.id) if each.event != "text"]
    assert [each.json()["text"] for each in rest if each.event == "message"] == ["Packed."]
    assert [each.json()["status"] for each in rest if each.event == "action"][-1] == "done"
    assert (rest[-1].json()["stop"], [*events(other.ann, rest[-1].id)]) == ("answered", [])

    whole = [*events(other.ann)]
    for place, each in enumerate(whole):
        assert [later.data for later in events(one.ann, each.id)] == [
            e.data for e in whole[place + 1 :]
        ]
    assert [each.event for each in events(one.ann, "1-x.0.0")][:2] == ["reset", "message"]


def test_open_streams_share_one_look_at_the_storage(site, monkeypatch):
    site = site(lambda _: "Hello.").listen()
    for thread in "ab":
        site.says(thread=thread)
    storage, looks, reads = site.agent.storage, [], []
    revisions, tasks = storage.revisions, storage.tasks
    monkeypatch.setattr(
        storage, "revisions", lambda ids: looks.append(sorted(ids)) or revisions(ids)
    )
    monkeypatch.setattr(storage, "tasks", lambda thread: reads.append(thread) or tasks(thread))
    for thread in "ab" * 5:
        source = site.stack.enter_context(
            connect_sse(site.ann, "GET", f"/threads/{thread}/events?follow=true")
        )
        site.stack.callback((told := source.iter_sse()).close)
        next(told)
    looks.clear()
    until(lambda: len(looks) >= 2)
    reads.clear()
    until(lambda: len(looks) >= 4)
    assert (looks[-1], reads) == (["a", "b"], [])


def test_the_timer_lets_a_request_expire_and_its_stream_says_so(site, monkeypatch):
    @tool(effect="write", approvers=["finance"], expires_in=0.3)
    def pay() -> None:
        """Pay."""

    monkeypatch.setattr("checkrein.server.upkeep._IDLE", 0)
    site = site([call("pay"), "Nobody decided."], tools=[pay], every=0.1).listen()
    site.ann.post("/threads/t/messages", json={"text": "Pay."})
    with connect_sse(site.ann, "GET", "/threads/t/events?follow=true") as source:
        told = {}
        for event in source.iter_sse():
            told[event.event] = event.json()
            if told.get("state", {}).get("stop") == "answered":
                break
    assert (told["action"]["status"], told["message"]["text"]) == ("expired", "Nobody decided.")


def test_a_mounted_server_recovers_and_lets_a_started_write_finish_at_shutdown(site):
    began, gate = threading.Event(), threading.Event()

    @tool(effect="write")
    def pay() -> bool:
        """Pay."""
        began.set()
        return gate.wait(60)

    site = site([call("pay"), "Paid."], tools=[pay])
    site.agent.accept("Pay.", thread_id="t", principal=site.people["ann"])
    outer = FastAPI(lifespan=site.app.router.lifespan_context)
    outer.mount("/agent", site.app)
    with TestClient(outer) as client:
        assert client.get("/agent/health").json() == {"status": "ok"}
        assert client.get("/agent/console/main.js").status_code == 200
        began.wait(60)
        threading.Timer(0.2, gate.set).start()
    assert [each.status for each in site.agent.storage.actions()] == ["done"]
    assert site.agent.storage.tasks("t")[0].stop != "cancelled"
    site.agent.close()
    assert site.nobody.get("/health").status_code == 503


@pytest.mark.parametrize("cause", ["model_error", "halted"])
def test_stop_ends_a_stalled_task_so_that_it_can_be_pruned(site, cause):
    site = site([ValueError("down")])
    storage = site.agent.storage
    if cause == "halted":
        storage.halt()
    assert (site.says()["stop"], storage.prune(timedelta(0))) == (cause, [])
    assert site.otto.post("/threads/t/stop").status_code == 204
    assert (site.ann.get("/threads/t").json()["stop"], storage.stalled()) == ("cancelled", [])
    replay(site.agent, "t").check()
    assert storage.prune(timedelta(0)) == ["t"]


def test_its_user_can_still_resume_a_failed_task_that_was_stopped(site):
    site = site([ValueError("down"), "Hello."])
    site.says()
    site.otto.post("/threads/t/stop")
    site.ann.post("/threads/t/resume")
    assert site.ann.get("/threads/t").json()["messages"][-1]["text"] == "Hello."
    replay(site.agent, "t").check()


def test_stop_during_a_halt_loses_no_approved_write_and_no_ordered_undo(site):
    site = site()
    storage = site.agent.storage
    done, held = (site.calls("refund", order=order, amount=5) for order in "AB")
    site.nora.post(f"/actions/{done}/decision", json={"approve": True})
    storage.halt()
    site.nora.post(f"/actions/{held}/decision", json={"approve": True})
    site.otto.post(f"/actions/{done}/undo")
    for action in (done, held):
        assert site.ann.post(f"/threads/{storage.action(action).thread_id}/stop").status_code == 204
    assert storage.prune(timedelta(0)) == []
    site.root.post("/halts", json={"halted": False})
    assert (site.bank, [each.undoes for each in storage.pending()]) == ([5, 5], [done])
