"""Deciding, settling, undoing, searching and operating, over HTTP."""

import csv
import io
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import get_args, get_type_hints

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from support.command import invoke

from checkrein import Action, CheckreinError, Guard, Storage, tool
from checkrein.server import search, views
from checkrein.testing import ScriptedModel, call

YES = {"approve": True}


def ids(response):
    return [each["id"] for each in response.json()["items"]]


def test_one_of_two_racing_approvers_decides_and_the_model_hears(site, location):
    site = site([call("refund", order="A", amount=5), "It was paid."], storage=location)
    assert site.says()["stop"] == "awaiting_approval"
    [action] = ids(site.nora.get("/actions?status=pending"))
    with ThreadPoolExecutor() as pool:
        answers = pool.map(
            lambda c: c.post(f"/actions/{action}/decision", json=YES), [site.nora, site.sam]
        )
    assert sorted(each.json().get("code", "won") for each in answers) == ["decided", "won"]
    thread = site.ann.get("/threads/t").json()
    assert (thread["stop"], thread["messages"][-1]["text"], site.bank) == (
        "answered",
        "It was paid.",
        [5],
    )
    story = site.nora.get(f"/actions/{action}/story").json()["changes"]
    assert [each["status"] for each in story] == ["pending", "approved", "started", "done"]


def test_an_edit_needs_another_approver_who_has_seen_it(site):
    site = site()
    path = f"/actions/{site.calls('refund', order='A', amount=50)}/decision"
    assert site.nora.post(path, json=YES | {"edit": {"amount": "x"}}).status_code == 400
    edited = site.nora.post(path, json=YES | {"edit": {"amount": 20}, "revision": 0}).json()
    assert (edited["status"], edited["args"]) == ("pending", {"order": "A", "amount": 20})
    assert site.nora.post(path, json=YES | {"revision": 1}).status_code == 403
    [hers], [his] = (c.get("/actions").json()["items"] for c in (site.nora, site.sam))
    assert [{"decide", "approve"} & {*each["can"]} for each in (hers, edited, his)] == [
        {"decide"},
        {"decide"},
        {"decide", "approve"},
    ]
    assert [each["before"] for each in his["arguments"]] == [None, "50"]
    assert '"50"' not in site.ann.get("/actions").text
    assert site.sam.post(path, json=YES | {"revision": 0}).json()["code"] == "changed"
    assert site.sam.post(path, json={"approve": "false"}).status_code == 422
    assert site.sam.post(path, json=YES | {"revision": 1}).json()["status"] == "done"
    assert site.bank == [20]


def test_the_next_approver_sees_what_a_sensitive_argument_was_before_its_edit(site):
    @tool(effect="write", approvers=["finance"], quorum=2, sensitive=["account"])
    def send(account: str, memo: str) -> str:
        """Send money."""
        return "sent"

    site = site(tools=[send])
    path = f"/actions/{site.calls('send', account='first-account', memo='Rent')}"
    site.nora.post(f"{path}/decision", json=YES | {"edit": {"account": "other-account"}})
    voted = site.sam.post(f"{path}/decision", json=YES | {"revision": 1}).json()
    assert [each["before"] for each in voted["arguments"]] == ["first-account", None]
    assert (voted["status"], "approve" in voted["can"]) == ("pending", False)


def test_no_number_is_shown_with_an_exponent(site):
    @tool(effect="write", approval=True)
    def send(code: str, exact: Decimal, rough: float, parts: dict[str, list[float]]) -> str:
        """Send money."""
        return "sent"

    site = site(tools=[send], facts=lambda action: {"Paid": 2e16})
    action = site.calls("send", code="1E+3", exact="1E+3", rough=1.5e16, parts={"a": [1e-7, 2.5]})
    shown = site.otto.get(f"/actions/{action}").json()
    texts = ["1E+3", "1000", "15000000000000000", '{"a": [0.0000001, 2.5]}']
    assert [each["text"] for each in shown["arguments"]] == texts
    assert shown["facts"] == {"Paid": "20000000000000000"}


def test_several_are_decided_together_or_not_at_all_and_the_quota_is_current(site):
    site = site()
    a, b, c, d = (site.calls("refund", order=name, amount=100) for name in "ABCD")
    assert site.ann.post(f"/actions/{d}/withdrawal").json()["status"] == "withdrawn"
    assert site.nora.post("/decisions", json=YES | {"revisions": {a: 0, d: 0}}).status_code == 409
    decided = site.nora.post("/decisions", json=YES | {"revisions": {a: 0, b: 0}}).json()
    assert ([each["status"] for each in decided], site.bank) == (["done", "done"], [100, 100])
    assert site.nora.get(f"/actions/{c}").json()["quotas"][0]["left"] == "300"


def test_an_undo_waits_for_a_second_person(site):
    site = site()
    path = f"/actions/{site.calls('refund', order='A', amount=5)}"
    site.nora.post(f"{path}/decision", json=YES)
    assert "is pending" in site.otto.post(f"{path}/undo").json()[0]["reason"]
    [undo] = site.sam.get("/actions?status=pending").json()["items"]
    assert [each["text"] for each in undo["arguments"]] == ["A", "5"]
    site.sam.post(f"/actions/{undo['id']}/decision", json=YES)
    assert (site.ann.get(path).json()["status"], site.bank) == ("undone", [5, -5])


def test_who_ordered_an_undo_is_shown_to_the_staff_and_cannot_approve_it(site):
    site = site()
    path = f"/actions/{site.calls('refund', 'namesake', order='A', amount=5)}"
    site.wang.post(f"{path}/decision", json=YES)
    site.wang.post(f"{path}/undo")
    [undo] = site.wang.get("/actions?status=pending").json()["items"]
    own = f"/actions/{undo['id']}"
    assert (undo["ordered_by"], undo["can"]) == ("wang", ["decide", "trace", "read"])
    assert site.wang.post(f"{own}/decision", json=YES).status_code == 403
    assert site.wang.get(f"{own}/story").json()["changes"][0]["by"] == "wang"
    assert site.wang.get("/actions.csv").text.endswith('"wang"\r\n')
    assert site.namesake.get(own).json()["can"] == ["read"]
    refused = site.namesake.post(f"{own}/withdrawal")
    assert refused.status_code == 403 and "operator has ordered this undo" in refused.text
    with pytest.raises(CheckreinError, match="undo that another person has ordered"):
        site.agent.withdraw(undo["id"], principal=site.people["namesake"])
    assert not any("wang" in site.namesake.get(each).text for each in (path, own, "/actions.csv"))


def test_an_action_shows_its_undos_and_offers_no_other_while_one_is_open(site):
    site = site(tools=[*site().tools, tool(sorted_out, effect="write", undo=lambda action: None)])
    path = f"/actions/{site.calls('refund', order='A', amount=5)}"
    site.nora.post(f"{path}/decision", json=YES)

    def standing():
        now = site.otto.get(path).json()
        return [u["status"] for u in now["undos"]], now["undo_is_halted"], "undo" in now["can"]

    def decide(approve):
        undo = site.sam.get(path).json()["undos"][-1]["id"]
        site.sam.post(f"/actions/{undo}/decision", json={"approve": approve})

    assert standing() == ([], False, True)
    site.otto.post(f"{path}/undo")
    assert standing() == (["pending"], False, False)
    decide(False)
    assert standing() == (["rejected"], False, True)
    site.otto.post(f"{path}/undo")
    decide(True)
    assert standing() == (["rejected", "done"], False, False)

    path = f"/actions/{site.calls('sorted_out')}"
    site.otto.post("/halts", json={"halted": True})
    site.otto.post(f"{path}/undo")
    assert standing() == ([], True, False)
    site.otto.post("/halts", json={"halted": False})
    assert standing() == (["done"], False, False)


def test_a_write_that_is_settled_as_not_done_is_carried_out(site):
    site = site([call("wire", account=12345678901234567891), "Wired."])
    assert site.says()["stop"] == "outcome_unknown"
    [action] = site.otto.get("/unsettled").json()["items"]
    assert action["arguments"][0]["text"] == "12345678901234567891"
    assert site.otto.post("/people/erasure", json={"id": "ann"}).status_code in (400, 409)
    site.otto.post(f"/actions/{action['id']}/settlement", json={"done": False})
    thread = site.ann.get("/threads/t").json()
    assert (thread["stop"], thread["actions"][0]["status"]) == ("answered", "done")
    assert "Wired." in site.otto.post("/people/export", json={"id": "ann"}).text
    assert site.otto.post("/people/erasure", json={"id": "ann"}).json()["threads"] == 1
    assert site.ann.get("/threads/t").status_code == 404


def test_what_was_approved_or_asked_during_a_halt_goes_on_when_it_is_lifted(site):
    site = site(["Hello."])
    path = f"/actions/{site.calls('refund', order='A', amount=5)}"
    assert site.root.post("/halts", json={"halted": True, "tool": "refunds"}).status_code == 400
    site.root.post("/halts", json={"halted": True, "reason": "Audit"})
    assert site.nora.post(f"{path}/decision", json=YES).json()["status"] == "approved"
    assert (site.says()["stop"], site.bank) == ("halted", [])
    site.root.post("/halts", json={"halted": False})
    assert (site.ann.get("/threads/t").json()["stop"], site.bank) == ("answered", [5])


def test_a_failed_task_is_listed_counted_and_tried_again(site):
    site = site([ValueError("key sk-internal"), "Hello."])
    assert "sk-internal" not in str(site.says())
    assert [each["stop"] for each in site.otto.get("/stalled").json()["items"]] == ["model_error"]
    assert not re.search("ValueError|internal", site.otto.get("/stalled").text)
    assert site.otto.get("/overview?timezone=Asia/Shanghai").json()["total"]["stops"] == {
        "model_error": 1
    }
    assert site.otto.get("/overview?timezone=../etc").status_code == 400
    site.otto.post("/threads/t/resume")
    assert (site.ann.get("/threads/t").json()["stop"], ids(site.otto.get("/stalled"))) == (
        "answered",
        [],
    )


def test_search_pages_through_encrypted_actions_and_misses_none(site, location, monkeypatch):
    monkeypatch.setattr(search, "SCANNED", 4)
    with Storage(location, key="a key of some length") as storage:
        site = site(storage=storage)
        texts = ["Kettle", *"abcdef", "a kettle"]
        every = [site.calls("sign", text=text) for text in texts]
        refund = site.calls("refund", "ben", order="A", amount=5)

        def found(client, **query):
            page = client.get("/actions", params=query)
            after = page.json()["next"]
            return ids(page) + (found(client, **query | {"after": after}) if after else [])

        assert found(site.lex, limit=3) == found(site.ann, limit=3) == every
        assert found(site.nora, limit=1) == found(site.otto, q="BEN", limit=1) == [refund]
        assert found(site.otto, q="kettle", order="newest", limit=1) == [every[-1], every[0]]
        assert (
            found(site.otto, q=storage.action(refund).thread_id)
            == found(site.otto, q=refund)
            == [refund]
        )
        assert found(site.lex, q=refund) == found(site.otto, status="done") == []
        assert len(site.otto.get("/actions.csv?tool=sign").text.splitlines()) == 9


def test_the_export_keeps_text_as_text(site):
    site = site()
    reasons = ["=1+1", " @SUM(A1)", "\t-2", '茶壶, "碎了"\nagain']
    for place, reason in enumerate(reasons):
        path = f"/actions/{site.calls('sign', text=str(place))}/decision"
        site.lex.post(path, json={"approve": False, "reason": reason})
    rows = csv.DictReader(io.StringIO(site.otto.get("/actions.csv").content.decode("utf-8-sig")))
    assert [row["reason"] for row in rows] == [*(f"'{each}" for each in reasons[:3]), reasons[3]]


def test_the_server_knows_every_status():
    assert get_args(get_type_hints(Action)["status"]) == views.STATUSES


def test_a_settlement_of_an_earlier_attempt_does_not_send_the_write_again(site):
    sent = []

    @tool(effect="write")
    def post(text: str) -> str:
        """Post a notice. Every answer is lost."""
        sent.append(text)
        raise ConnectionResetError

    site = site(tools=[post])
    path = f"/actions/{(action := site.calls('post', text='Hi'))}/settlement"
    site.otto.post(path, json={"done": False})
    assert site.otto.post(path, json={"done": False}).json()["code"] == "changed"
    with pytest.raises(CheckreinError, match="tried again since"):
        site.agent.storage.settle(action, done=False, revision=0)
    assert site.otto.post(path, json={"done": True, "revision": 1}).json()["status"] == "done"
    assert sent == ["Hi", "Hi"]


def test_a_filter_or_a_person_that_is_not_known_is_named(site):
    site = site()
    site.calls("note", text="Hi")
    assert site.otto.get("/actions?tenant=south").status_code == 422
    assert site.root.post("/people/erasure", json={"id": "ann"}).status_code == 404


def test_a_server_whose_storage_has_since_got_a_key_is_unavailable(site, tmp_path, monkeypatch):
    site = site()
    assert site.ann.get("/health").status_code == 200
    monkeypatch.setenv("CHECKREIN_KEY", "a key of enough characters")
    assert invoke("encrypt", "--storage", f"{tmp_path}/runs.db").exit_code == 0
    paths = ("health", "actions", "unsettled", "stalled", "halts", "overview", "threads/t")
    answers = [site.otto.get(f"/{path}") for path in (*paths, "actions.csv")]
    answers.append(site.otto.post("/halts", json={"halted": True}))
    assert {each.status_code for each in answers} == {503}


@pytest.mark.parametrize("is_given", [True, False])
def test_a_guards_stalled_task_is_tried_again_only_through_continue_graph(site, tmp_path, is_given):
    def continue_graph(task):
        app.invoke(None, {"configurable": {"thread_id": task.thread_id}}, context=context)

    tools = [tool(sorted_out, effect="write")]
    guard = Guard(tools, writes="ask", storage=tmp_path / "runs.db")
    site = site(agent=guard, continue_graph=continue_graph if is_given else None)
    model = ScriptedModel([call("sorted_out"), ConnectionError(), "It is done."])
    app = create_agent(
        model, guard.tools, middleware=[guard.middleware()], checkpointer=InMemorySaver()
    )
    config, context = {"configurable": {"thread_id": "t"}}, {"principal": site.people["ann"]}
    app.invoke({"messages": [("user", "Sort it out.")]}, config, context=context)
    [action] = ids(site.otto.get("/actions?status=pending"))
    assert site.otto.post(f"/actions/{action}/decision", json=YES).json()["status"] == "done"
    guard.storage._database.rows("UPDATE rein_tasks SET updated = updated - 200")
    [task] = site.otto.get("/stalled").json()["items"]
    assert (task["stop"], task["can_retry"]) == ("model_error" if is_given else None, is_given)
    site.otto.post("/threads/t/resume")
    last = app.get_state(config).values["messages"][-1].text
    assert (last == "It is done.", not ids(site.otto.get("/stalled"))) == (is_given, is_given)


def sorted_out() -> str:
    """Sort a complaint out."""
    return "sorted"
