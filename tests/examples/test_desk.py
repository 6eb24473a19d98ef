"""The support desk over HTTP. Its pages are in `test_desk_pages.py`."""

import importlib
import re

import pytest
from fastapi.testclient import TestClient
from support.checkout import ROOT

from checkrein import SpendCap
from checkrein.testing import call
from examples.desk import shops

REFUND = call("refund", order="N-1001", reason="It leaks.")


class Visitor(TestClient):
    def says(self, text, thread="t"):
        """Return the thread once it has stopped."""
        sent = self.post(f"threads/{thread}/messages", json={"text": text})
        assert sent.status_code == 202, sent.text
        self.wait(thread)
        return self.get(f"threads/{thread}").json()

    def decides(self, action, approve=True):
        return self.post(f"actions/{action['id']}/decision", json={"approve": approve})

    @property
    def inbox(self):
        return self.get("actions?status=pending").json()["items"]

    def status(self, order):
        return self.get("orders").json()[order]["status"]


@pytest.fixture
def desk(example, monkeypatch, tmp_path):
    """Serves a script, and gives a visitor for each name."""

    def serve(script, *names, **changes):
        agent = example("desk", script, storage=tmp_path / "runs.db", **changes)
        app = importlib.import_module("examples.desk.app").create_desk(agent)
        monkeypatch.setattr(shops, "BANK_SECONDS", 0)

        def wait(thread):
            list(agent.attach(thread, principal=agent.storage.tasks(thread)[0].principal))

        monkeypatch.setattr(Visitor, "wait", staticmethod(wait), raising=False)
        return [Visitor(app, base_url=f"http://localhost/as/{name}/") for name in names]

    return serve


def test_an_order_has_one_request_which_a_supervisor_of_its_shop_decides(desk):
    again = [call("refund", order="N-1001", reason=why) for why in ("Broken.", "Cracked.")]
    script = [REFUND, again[0], "It is pending.", again[1], "It is pending.", "It is refunded."]
    ann, nora, wang = desk(script, "ann", "nora", "wang")
    for text, thread in (("Refund my kettle.", "t"), ("Money back!", "t"), ("Please.", "u")):
        ann.says(text, thread)
    [request] = nora.inbox
    assert (request["facts"], wang.inbox) == ({"Item": "Glass kettle", "Price": "$49.00"}, [])
    assert [who.decides(request).status_code for who in (ann, wang)] == [403, 404]
    assert ann.status("N-1001") == "delivered"
    assert nora.decides(request).json()["status"] == "done"
    assert (ann.status("N-1001"), nora.inbox) == ("refunded", [])
    assert ann.get("threads/t").json()["messages"][-1]["text"] == "It is refunded."


@pytest.mark.parametrize(("approve", "second"), [(True, "done"), (False, "rejected")])
def test_two_refunds_of_one_message_are_decided_apart_while_the_customer_writes(
    desk, approve, second
):
    both = [REFUND, call("refund", order="N-1004", reason="Chipped.")]
    ann, nora = desk([both, "Soon.", "That is settled."], "ann", "nora")
    ann.says("Refund both.")
    kettle, teapot = nora.inbox
    nora.decides(kettle)
    ann.says("How long?")
    nora.decides(teapot, approve)
    assert [each["status"] for each in ann.get("threads/t").json()["actions"]] == ["done", second]


def test_a_deleted_order_spoils_only_its_own_card(desk):
    ann, ben, nora = desk(
        [REFUND, call("refund", order="N-1003", reason="Blunt.")], "ann", "ben", "nora"
    )
    ann.says("Refund it.", "a")
    ben.says("Refund it.", "b")
    with shops.database() as db:
        db.execute("DELETE FROM orders WHERE id = 'N-1001'")
    odd, other = nora.inbox
    assert (odd["facts"], other["facts"]["Item"]) == (None, "Bread knife")
    assert nora.decides(odd).json()["status"] == "not_done"


def test_a_customer_reaches_nothing_of_another(desk):
    ben, ann, nora, eve = desk([REFUND, "That is not your order."], "ben", "ann", "nora", "eve")
    assert (ben.says("Refund N-1001.")["stop"], nora.inbox) == ("answered", [])
    assert [who.get("threads/t").status_code for who in (ann, eve)] == [404, 401]
    assert (eve.get("orders").status_code, [*ben.get("orders").json()]) == (401, ["N-1003"])
    assert ann.get("me", headers={"Host": "desk.example"}).status_code == 400


def test_one_shops_spending_does_not_stop_the_other(desk):
    visitors = desk(lambda _: "Hi.", "ann", "ben", "li", caps=[SpendCap(tokens=3000, per="tenant")])
    stops = [
        who.says("word " * 1500, thread)["stop"]
        for who, thread in zip(visitors, "abc", strict=True)
    ]
    assert stops == ["answered", "spend_cap", "answered"]


def test_the_desk_imports_only_public_names_and_its_pages_never_write_html():
    folder = ROOT / "examples" / "desk"
    source = "".join(file.read_text(encoding="utf-8") for file in folder.glob("*.py"))
    for module, names in re.findall(r"from (checkrein\S*) import (\([^)]*|.*)", source):
        assert {*re.findall(r"\w+", names)} <= {*importlib.import_module(module).__all__}
    for file in folder.glob("pages/*.js"):
        assert not re.search(r"\.\w+HTML|document\.write", file.read_text(encoding="utf-8"))
