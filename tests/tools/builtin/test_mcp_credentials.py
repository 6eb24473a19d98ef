"""Each principal reaches an MCP server with their own credentials, and never with another's."""

import asyncio
import sys
from pathlib import Path

import pytest
from mcp.client.oauth import BearerAuth
from support.depot import connect, spec

from checkrein import Agent, CheckreinError, Guard, Principal, tool
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import mcp_credentials, mcp_tools

ECHO = [sys.executable, str(Path(__file__).parent / "samples" / "echo_server.py")]
ANN, BO, NOBODY = Principal("ann"), Principal("bo"), Principal("nobody")
KEYS = {"ann": "a", "bo": "b"}


async def token(principal):
    return KEYS[principal.id]


def keys_seen(depot):
    assert all(each.key == each.owner for each in depot.received)
    return [each.key for each in depot.received]


@pytest.mark.parametrize(
    "options",
    [
        {"auth": token},
        {"auth": lambda who: KEYS.get(who.id)},
        {"auth": lambda who: BearerAuth(KEYS[who.id])},
        {"headers": lambda who: {"Authorization": f"Bearer {KEYS[who.id]}"}},
    ],
    ids=["async", "token", "object", "headers"],
)
def test_each_principal_has_a_session_and_one_without_credentials_is_refused(depot, options):
    guard = Guard(connect(depot, list_as=ANN, **options))
    for who in (BO, ANN, BO):
        assert guard.call("find", {}, principal=who).output == "ok"
    for who in (NOBODY, None):
        assert "no credentials" in guard.call("find", {}, principal=who).messages[-1].text
    assert keys_seen(depot) == ["Bearer b", "Bearer a", "Bearer b"]
    assert len(depot.sessions) <= 3


def test_calls_at_the_same_time_keep_their_users_apart_when_sessions_are_few(depot, monkeypatch):
    monkeypatch.setattr(mcp_credentials, "MAX_SESSIONS", 1)
    taking = {"type": "object", "properties": {"user": {"type": "string"}}}
    depot.tools = [spec("find", read=True, inputSchema=taking)]
    guard = Guard(connect(depot, auth=lambda who: f"{who.tenant}-{who.id}"))
    users = [Principal("ann", "x"), Principal("ann", "y"), Principal("bo", "x")]

    async def together():
        calls = (guard.acall("find", {"user": f"{u.tenant}-{u.id}"}, principal=u) for u in users)
        return [run.output for run in await asyncio.gather(*calls)]

    assert asyncio.run(together()) == ["ok"] * 3
    assert all(each.key == f"Bearer {each.arguments['user']}" for each in depot.received)


def test_an_approved_write_is_sent_as_the_user_who_asked(depot):
    ship = tool(connect(depot, auth=token)[1], effect="write", approvers=["lead"])
    agent = Agent(ScriptedModel([call("ship"), "Sent."]), [ship], writes="allow")
    paused = agent.run("Ship it.", principal=BO)
    lead = Principal("ann", roles=["lead"])
    agent.resume(paused.thread_id, approve=[paused.pending[0].id], principal=BO, approver=lead)
    assert keys_seen(depot) == ["Bearer b"]


def test_a_user_whose_list_is_worded_differently_is_served_but_not_one_who_lacks_the_tool(depot):
    depot.tools_by_key["Bearer b"] = [spec("find", read=True, description="Find Bo's parcels.")]
    guard = Guard(connect(depot, auth=token, list_as=ANN), writes="allow")
    assert guard.call("find", {}, principal=BO).output == "ok"
    assert guard.call("ship", {}, principal=BO).actions[0].status == "not_done"
    assert depot.calls == 1


def test_a_command_runs_once_for_each_principal_and_again_when_a_key_changes():
    keys = dict(KEYS)
    guard = Guard(mcp_tools(ECHO, trusted=True, env=lambda who: {"KEY": keys[who.id]}))
    told = [guard.call("echo", {}, principal=who).output for who in (ANN, BO, ANN)]
    assert [each["key"] for each in told] == ["a", "b", "a"]
    assert told[0]["pid"] == told[2]["pid"] != told[1]["pid"]
    keys["ann"] = "new"
    assert guard.call("echo", {}, principal=ANN).output["key"] == "new"


def test_mistakes_with_personal_credentials_are_named(depot):
    depot.token, url = "a", {"url": f"{depot.origin}/mcp"}
    with pytest.raises(CheckreinError, match="pass list_as="):
        connect(depot, auth=token)
    with pytest.raises(CheckreinError, match="auth= raised KeyError for 'nobody'"):
        connect(depot, auth=token, list_as=NOBODY)
    with pytest.raises(CheckreinError, match="takes one argument, the principal"):
        connect(depot, headers=lambda: {})
    with pytest.raises(CheckreinError, match="for one URL"):
        mcp_tools({"a": url, "b": url}, headers=lambda who: {})
