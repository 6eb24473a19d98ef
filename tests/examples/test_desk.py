"""The support desk's routes. Its pages are in `test_desk_pages.py`."""

import importlib
import json
import re
import secrets
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from support.agents import results

import checkrein
from checkrein import Principal, SpendCap
from checkrein.testing import call

REFUND = call("refund", order="N-1001", reason="It leaks.")


class Visitor:
    def __init__(self, client, name):
        self.client, self.headers = client, {"X-Stand-In-User": name}

    def get(self, path):
        return self.client.get(f"/api/{path}", headers=self.headers)

    def post(self, path, **body):
        return self.client.post(f"/api/{path}", headers=self.headers, json=body)

    def says(self, text, thread="t", **more):
        """The events of the task that this starts."""
        sent = self.post(f"threads/{thread}", **{"id": secrets.token_hex(4), "text": text} | more)
        assert sent.status_code == 202, sent.text
        return [*map(json.loads, self.get(f"threads/{thread}/events").text.splitlines())]

    @property
    def inbox(self):
        return self.get("inbox").json()["pending"]

    def status(self, order):
        return self.get("overview").json()["orders"][order]["status"]


@pytest.fixture
def desk(example, monkeypatch, location):
    """Serves a script, and gives the agent and then a visitor for each name."""

    def serve(script, *names, **changes):
        agent = example("desk", script, storage=location, **changes)
        module = importlib.import_module("examples.desk.app")
        monkeypatch.setattr(module, "agent", agent)
        monkeypatch.setattr("examples.desk.shops.BANK_SECONDS", 0)
        client = TestClient(module.app, base_url="http://localhost")
        return agent, *(Visitor(client, name) for name in names)

    return serve


def test_a_refund_waits_for_a_supervisor_of_the_same_shop(desk):
    script = [REFUND, "Within a day.", "It is refunded."]
    agent, ann, nora, wang = desk(script, "ann", "nora", "wang")
    ann.says("Refund my kettle.")
    ann.says("How long will it take?")
    [request] = nora.inbox
    path = f"inbox/{request['id']}"
    assert (request["order"]["price"], wang.inbox) == ("$49.00", [])
    assert [who.post(path, approve=True).status_code for who in (ann, wang)] == [403, 404]
    assert [who.get(path).status_code for who in (ann, wang, nora)] == [403, 404, 200]
    assert ann.status("N-1001") == "delivered"

    assert nora.post(path, approve=True).json() == {"status": "done"}
    assert nora.post(path, approve=True).status_code == 404
    assert (ann.status("N-1001"), agent.storage.actions()[0].approver) == ("refunded", "nora")
    assert ann.get("threads/t").json()[-1]["text"] == "It is refunded."


def test_two_requests_for_one_order_pay_once(desk):
    _, ann, nora = desk([REFUND, REFUND, "Done.", "It was done before."], "ann", "nora")
    ann.says("Refund it.", "one")
    ann.says("Refund it.", "two")
    decided = [nora.post(f"inbox/{each['id']}", approve=True).json() for each in nora.inbox]
    assert [each["status"] for each in decided] == ["done", "not_done"]


def test_a_customer_reaches_nothing_of_another(desk):
    script = [call("list_orders"), REFUND, "That is not your order."]
    agent, ben, ann, nora, nobody = desk(script, "ben", "ann", "nora", "eve")
    events = ben.says("Refund N-1001.")
    orders, refusal = results(agent.resume("t", principal=Principal("ben", "north")).messages)
    assert [order["id"] for order in orders["data"]] == ["N-1003"]
    assert ("no such order" in refusal["error"]["message"], nora.inbox) == (True, [])
    assert "N-1003" not in json.dumps(events)
    for who, status in ((ann, 404), (nobody, 401)):
        tries = [who.get("threads/t"), who.get("threads/t/events"), who.post("threads/t/stop")]
        tries.append(who.post("threads/t", id="1", text="Hello."))
        assert {each.status_code for each in tries} == {status}
    assert ann.get("overview").json()["threads"] == []
    assert ann.client.get("/", headers={"Host": "desk.example"}).status_code == 400


def test_a_message_that_is_sent_again_is_taken_once_and_a_bad_one_is_refused(desk):
    _, li = desk(["您好！"], "li")
    li.says("你好", id="1")
    li.says("你好", id="1")
    photo = {"base64": "not base64!", "mime_type": "image/png"}
    for message, cause in (({"text": " "}, "empty"), ({"text": "看", "photo": photo}, "base64")):
        refusal = li.post("threads/t", id="2", **message)
        assert (refusal.status_code, cause in refusal.json()["detail"]) == (400, True)
    assert [each["text"] for each in li.get("threads/t").json()] == ["你好", "您好！"]


def test_one_shops_spending_does_not_stop_the_other(desk):
    caps = [SpendCap(tokens=3000, per="tenant")]
    _, ann, ben, li, nora = desk(lambda _: "Hi.", "ann", "ben", "li", "nora", caps=caps)
    ann.says("word " * 1500, "a")
    for who, thread, stop in ((ben, "b", "spend_cap"), (li, "c", "answered")):
        who.says("word " * 1500, thread)
        assert who.get("overview").json()["threads"][0]["stop"] == stop
    assert 1500 < nora.get("inbox").json()["tokens"]["spent"] < 3000


def test_the_desk_imports_only_public_names_and_its_pages_never_write_html():
    folder = Path(__file__).parents[2] / "examples" / "desk"
    source = "".join(file.read_text(encoding="utf-8") for file in folder.glob("*.py"))
    public = {"checkrein.models": {"default_model"}, "checkrein.tools.builtin": {"ask_user"}}
    for module, names in re.findall(r"from (checkrein\S*) import (.*)", source):
        assert {*names.split(", ")} <= ({"checkrein": {*checkrein.__all__}} | public)[module]
    for file in folder.glob("pages/*.js"):
        assert not re.search(r"\.\w+HTML|document\.write", file.read_text(encoding="utf-8"))
