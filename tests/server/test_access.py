"""Every route, as every wrong person."""

import ast
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from support.files import encoded, png

import checkrein
from checkrein import Agent, CheckreinError, Guard, tool
from checkrein.server import create_app
from checkrein.testing import ScriptedModel, call

EVERYONE = {"ann", "ben", "nora", "sam", "lex", "otto", "namesake", "wang", "root"}
OPERATORS, FINANCE = {"otto", "root"}, {"nora", "sam"}
READERS = {"ann", *OPERATORS}
LISTS = "Each may ask, and finds nothing of Ann's unless they are among these"


def routes(pending, unknown, wait):
    """For each route: the action that it is tried on, its body, and the right people."""
    overseers = OPERATORS | FINANCE
    return {
        "GET /me": (None, None, (LISTS, {"ann", "namesake"})),
        "GET /threads": (None, None, (LISTS, {"ann"})),
        "GET /threads/{thread_id}": (None, None, READERS),
        "GET /threads/{thread_id}/events": (None, None, READERS),
        "GET /threads/{thread_id}/attachments/{number}": (None, None, READERS),
        "POST /threads/{thread_id}/messages": (None, {"text": "Hi"}, {"ann"}),
        "POST /threads/{thread_id}/stop": (None, None, READERS),
        "POST /threads/{thread_id}/resume": (None, None, READERS),
        "POST /threads/{thread_id}/results": (None, {"id": wait, "result": 1}, OPERATORS),
        "GET /actions": (None, None, (LISTS, READERS | FINANCE)),
        "GET /actions.csv": (None, None, (LISTS, READERS | FINANCE)),
        "GET /actions/{action_id}": (pending, None, READERS | FINANCE),
        "GET /actions/{action_id}/story": (pending, None, overseers),
        "GET /actions/{action_id}/trace": (pending, None, OPERATORS),
        "GET /actions/{action_id}/conversation": (pending, None, READERS | FINANCE),
        "GET /actions/{action_id}/attachments/{number}": (pending, None, READERS | FINANCE),
        "POST /actions/{action_id}/decision": (pending, {"approve": True}, FINANCE),
        "POST /decisions": (None, {"approve": False, "revisions": {pending: 0}}, FINANCE),
        "POST /actions/{action_id}/withdrawal": (pending, {}, {"ann"}),
        "POST /actions/{action_id}/settlement": (unknown, {"done": True}, OPERATORS),
        "POST /actions/{action_id}/undo": (pending, None, OPERATORS),
        "GET /unsettled": (None, None, (LISTS, OPERATORS)),
        "GET /stalled": (None, None, (LISTS, OPERATORS)),
        "GET /overview": (None, None, (LISTS, OPERATORS)),
        "GET /halts": (None, None, {"wang", *OPERATORS}),
        "POST /halts": (None, {"halted": True}, {"wang", *OPERATORS}),
        "POST /people/export": (None, {"id": "ann", "tenant": "north"}, OPERATORS),
        "POST /people/erasure": (None, {"id": "ann", "tenant": "north"}, OPERATORS),
    }


def test_no_route_serves_a_wrong_person_or_another_site(site):
    script = [call("export"), call("refund", order="secret", amount=5), ValueError("down")]
    site = site(script)
    [wait] = site.says("secret")["waiting"]
    photo = {"base64": encoded(png()), "mime_type": "image/png"}
    pending = site.says("secret", attachments=[photo])["actions"][-1]["id"]
    assert site.says("secret", "failed")["stop"] == "model_error"
    table = routes(pending, site.calls("wire", account=1), wait["id"])
    paths = site.nobody.get("/openapi.json").json()["paths"]
    assert {f"{m.upper()} {path}" for path in paths for m in paths[path]} == {*table, "GET /health"}
    before = site.agent.storage.revisions(["t", "failed"]), site.root.get("/actions").json()

    for route, (action, body, right) in table.items():
        method, path = route.format(thread_id="t", action_id=action, number=0).split()
        path += "?by=tenant" * (path == "/overview")

        def ask(who, **more):
            return getattr(site, who).request(method, path, json=body, **more)  # noqa: B023

        assert ask("nobody").status_code == 401, route
        if isinstance(right, tuple):
            finds = {
                who for who in EVERYONE if re.search('secret|"ann"|"north".*"tasks"', ask(who).text)
            }
            assert finds == right[1], route
            continue
        for who in EVERYONE - right:
            refusal = ask(who)
            assert refusal.status_code in (403, 404) and "secret" not in refusal.text, (route, who)
        for who in right:
            if method == "GET":
                assert ask(who).status_code == 200, (route, who)
                continue
            for headers in ({"origin": "http://evil.test"}, {"sec-fetch-site": "same-site"}):
                assert ask(who, headers=headers).json()["code"] == "cross_site", route
    assert before == (
        site.agent.storage.revisions(["t", "failed"]),
        site.root.get("/actions").json(),
    )
    assert (site.bank, site.agent.storage.halts()) == (["wire"], {})


def test_a_requester_is_not_shown_what_is_for_the_staff(site):
    site = site(
        [call("refund", order="A", amount=5), "Paid."], facts=lambda action: {"Risk": "high"}
    )
    path = f"/actions/{site.says()['actions'][0]['id']}"
    hers, theirs = site.ann.get(path).json(), site.nora.get(path).json()
    assert (hers["quotas"], hers["facts"], hers["reason"], hers["can"]) == (
        [],
        {},
        None,
        ["withdraw", "read"],
    )
    assert (theirs["quotas"][0]["left"], theirs["facts"]) == ("500", {"Risk": "high"})
    site.nora.post(f"{path}/decision", json={"approve": True, "reason": "A nuisance."})
    assert not re.search("nora|nuisance|receipt", site.ann.get("/threads/t").text)
    assert site.nora.get(f"{path}/conversation").status_code == 403


def test_an_action_with_no_approvers_is_for_its_user_and_their_tenants_operator(site):
    site = site()
    for right in ("ann", "otto"):
        path = f"/actions/{site.calls('note', text=right)}/decision"
        for who in EVERYONE - {"ann", "otto"}:
            assert getattr(site, who).post(path, json={"approve": True}).status_code in (403, 404)
        assert getattr(site, right).post(path, json={"approve": True}).json()["status"] == "done"


def test_an_operator_halts_and_unhalts_no_other_tenant(site):
    site = site(lambda _: "Hello.")
    site.wang.post("/halts", json={"halted": True, "reason": "secret"})
    assert [site.says(thread=who, who=who)["stop"] for who in ("ann", "wang")] == [
        "answered",
        "halted",
    ]
    [theirs] = site.root.get("/halts").json()
    site.root.post("/halts", json={"halted": True, "tool": "refund"})
    for name in (None, "refund", theirs["tool"]):
        told = site.otto.post("/halts", json={"halted": False, "tool": name}).json()
        assert told == [{"tool": "refund", "reason": "", "can_lift": False}]
    assert len(site.agent.storage.halts()) == 2
    site.root.post("/halts", json={"halted": False, "tool": theirs["tool"]})
    assert site.wang.get("/threads/wang").json()["stop"] == "answered"


def test_own_pages_and_trusted_origins_may_change_things(site):
    site = site(trusted_origins=["https://shop.test"])
    trusted = {"origin": "https://shop.test", "sec-fetch-site": "cross-site"}
    for headers in ({"origin": "http://testserver"}, {"sec-fetch-site": "same-origin"}, trusted):
        assert site.root.post("/halts", json={"halted": False}, headers=headers).status_code == 200


def test_a_sign_in_that_fails_lets_nobody_in_and_shows_nothing(site):
    agent = site().agent
    for authenticate in (lambda request: True, lambda request: {}["password=hunter2"]):
        refusal = TestClient(create_app(agent, authenticate=authenticate)).get("/me")
        assert (refusal.status_code, "hunter2" in refusal.text) == (500, False)
    with pytest.raises(CheckreinError, match="functions"):
        create_app(agent, authenticate=None)


def test_a_guard_gets_actions_and_the_console_but_no_conversations(site):
    first = site()
    site = site(agent=Guard(first.tools, writes="allow"))
    path = f"/actions/{site.calls('refund', order='A', amount=5)}"
    assert site.nora.get(f"{path}/conversation").json() == []
    assert site.nora.post(f"{path}/decision", json={"approve": True}).json()["status"] == "done"
    assert site.ann.post("/threads/t/messages", json={"text": "Hi"}).status_code == 404
    assert site.ann.get("/me").json()["has_chat"] is False
    assert "default-src 'self'" in site.nobody.get("/console/").headers["content-security-policy"]


def test_the_server_runs_on_public_names_and_its_pages_never_write_html():
    folder = Path(checkrein.__file__).with_name("server")
    for file in folder.glob("*.py"):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        assert not re.search(r"(?<!self)\._[a-z]", ast.unparse(tree)), file
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("checkrein"):
                is_public = node.module == "checkrein" or node.module.startswith("checkrein.server")
                assert is_public, (file, node.module)
    for file in folder.glob("console/*.js"):
        assert not re.search(r"\.\w+HTML|document\.write|https?://", file.read_text("utf-8")), file


def paying(**options):
    @tool(effect="write", undo=lambda action: "back", **options)
    def pay(order: str) -> str:
        """Pay an order."""
        return "paid"

    return pay


def offered(site, *names):
    """Return what each person's inbox offers for its one action, or None if it is empty."""
    inboxes = (getattr(site, name).get("/actions?status=pending").json()["items"] for name in names)
    return [{"decide", "approve"} & {*items[0]["can"]} if items else None for items in inboxes]


@pytest.mark.parametrize("before", [{"approvers": ["finance"]}, {"approval": True}])
def test_pending_actions_pass_to_the_approvers_of_a_new_deployment(site, before):
    path = f"/actions/{site(tools=[paying(**before)]).calls('pay', order='A')}"
    new = site(tools=[paying(approvers=["legal"])])
    assert offered(new, "lex", "nora", "otto", "ann") == [{"decide", "approve"}, None, set(), set()]
    for client, status in ((new.nora, 404), (new.otto, 403), (new.ann, 403)):
        assert client.post(f"{path}/decision", json={"approve": True}).status_code == status
    assert new.lex.post(f"{path}/decision", json={"approve": True}).json()["result"] == "paid"
    assert new.lex.get(path).json()["approvers"] == ["legal"]


def test_a_pending_undo_passes_to_the_new_approvers_too(site):
    old = site(tools=[paying(approvers=["finance"])])
    path = f"/actions/{old.calls('pay', order='A')}"
    old.nora.post(f"{path}/decision", json={"approve": True})
    old.otto.post(f"{path}/undo")
    new = site(tools=[paying(approvers=["legal"])])
    assert offered(new, "lex", "nora") == [{"decide", "approve"}, None]


def test_a_sub_agents_action_goes_by_its_own_tool_and_not_by_a_namesake(site, tmp_path):
    def deployed(role):
        clerk = Agent(
            ScriptedModel([call("pay", order="A")]), [paying(approvers=[role])], writes="allow"
        )
        tools = [
            clerk.as_tool(name="clerk", description="Hand work over."),
            paying(approvers=["finance"]),
        ]
        model = ScriptedModel([call("clerk", task="Pay A.")])
        return site(agent=Agent(model, tools, writes="allow", storage=tmp_path / "runs.db"))

    [action] = deployed("finance").says()["actions"]
    new, path = deployed("legal"), f"/actions/{action['id']}/decision"
    assert new.nora.post(path, json={"approve": True}).status_code == 404
    assert new.lex.post(path, json={"approve": True}).json()["status"] == "done"


@pytest.mark.parametrize("change", ["tool is gone", "off", "shadow"])
def test_an_approval_is_not_offered_if_the_action_cannot_run(site, tmp_path, change):
    site(tools=[paying(approval=True)]).calls("pay", order="A")
    tools, writes = ([], "allow") if change == "tool is gone" else ([paying(approval=True)], change)
    new = site(agent=Guard(tools, writes=writes, storage=tmp_path / "runs.db"))
    assert offered(new, "ann") == [{"decide"}]
