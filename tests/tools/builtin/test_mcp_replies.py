"""What becomes of each kind of reply from an MCP server over HTTP, in both eras of the protocol."""

import asyncio
import gzip
import itertools
import json
import subprocess
import sys

import pytest
from mcp.client.oauth import ClientCredentialsAuth
from support.depot import EVENTS, JSON, NEW, Depot, connect, error, result, spec
from support.files import PDF, encoded, image, png

from checkrein import Agent, CheckreinError, Storage, ToolError, tool
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import mcp_tools

ADVICE = "Write to li@example.com or call 13812345678."
UNKNOWN = "outcome_unknown"
TOO_HEAVY = json.dumps({"jsonrpc": "2.0", "id": None, **error(-32602, "Too heavy")}).encode()
IMAGE = {"type": "image", "data": encoded(png()), "mimeType": "image/png"}


def failure(tool):
    with pytest.raises(ToolError) as caught:
        tool.invoke({})
    return caught.value


def test_text_is_kept_beside_structured_content_unless_it_repeats_it(depot):
    find, _ = connect(depot)
    for blocks, structured, value in [
        (['{"id": 7}'], {"id": 7}, {"id": 7}),
        (["3"], {"result": 3.0}, 3.0),
        (["7"], {"result": "7"}, "7"),
        (['{"id": 1}', '{"id": 2}'], {"result": [{"id": 1}, {"id": 2}]}, [{"id": 1}, {"id": 2}]),
        (["正文"], {"content": "正文"}, {"content": "正文"}),
        (["正文", '{"id": 7}'], {"id": 7}, {"id": 7, "text": "正文"}),
        (["正文"], {"text": "title"}, {"result": {"text": "title"}, "text": "正文"}),
        ([IMAGE], {"id": 7}, {"id": 7, "attachments": [image()]}),
        (["A label", IMAGE], None, ["A label", image()]),
        (["正文", IMAGE], {"result": 3}, {"result": 3, "text": "正文", "attachments": [image()]}),
        ([{"type": "resource", "resource": {"uri": "a:b", "text": "[1]"}}], None, [1]),
    ]:
        depot.reply = result(*blocks, structuredContent=structured)
        assert find.invoke({}) == value


def test_images_and_files_reach_the_model_as_attachments(depot):
    bill = {"uri": "file:///%E5%8D%95.pdf?v=1", "mimeType": "application/pdf", "blob": encoded(PDF)}
    depot.reply = result(IMAGE, {"type": "resource", "resource": bill}, structuredContent={"id": 7})
    model = ScriptedModel([call("find"), "Seen."])
    Agent(model, connect(depot)[:1]).run("Show the parcel.")
    told, shown = model.requests[-1]["messages"][-2:]
    files = [block["base64"] for block in shown.content if block["type"] != "text"]
    assert files == [encoded(png()), encoded(PDF)]
    assert "单.pdf" in told.text and files[0] not in told.text


def test_an_error_says_what_happened_and_only_a_refusal_clears_a_write(depot):
    find, ship = connect(depot)
    for reply, words, of_read, of_write in [
        (error(-32603, "No depot in 拉萨"), "No depot in 拉萨", "internal", "outcome_unknown"),
        (error(-32602, "Too heavy"), "Too heavy", "invalid_arguments", UNKNOWN),
        (error(-32601, "No such method"), "No such method", "not_found", UNKNOWN),
        (error(-32042, "Not yet"), "signing in", "forbidden", "forbidden"),
        (error(-32021, "Not yet"), "feature of MCP", "rejected", "rejected"),
        (error(-32020, "Wrong header"), "Wrong header", "unavailable", UNKNOWN),
        (result("No label", isError=True), "No label", "rejected", UNKNOWN),
        ((400, JSON, [TOO_HEAVY]), "Too heavy", "invalid_arguments", UNKNOWN),
        ((500, JSON, [TOO_HEAVY]), "Too heavy", "invalid_arguments", UNKNOWN),
        ((200, JSON, [b"{"]), "parse", "internal", UNKNOWN),
        ((401, {}, []), "expired", "forbidden", "forbidden"),
        ((403, {}, []), "HTTP 403", "forbidden", "forbidden"),
        ((429, {"Retry-After": "7"}, []), "HTTP 429", "rate_limited", "rate_limited"),
        ((502, {}, []), "HTTP 502", "unavailable", "outcome_unknown"),
        ((200, {"Content-Type": "text/html"}, []), "text/html", "internal", "outcome_unknown"),
        ((200, EVENTS, []), "closed the connection", "unavailable", "outcome_unknown"),
        ({"result": {"content": 1}}, "ValidationError", "internal", "outcome_unknown"),
    ]:
        depot.reply, depot.calls = reply, 0
        errors = failure(find), failure(ship)
        assert [(e.code, words in e.message) for e in errors] == [(of_read, True), (of_write, True)]
        assert (errors[0].retry_after, depot.calls) == (7 if "429" in words else None, 2)


@pytest.mark.parametrize("writes", ["allow", "ask"])
def test_a_write_that_reports_an_error_is_in_doubt_and_is_not_sent_again(depot, writes):
    depot.reply = result("The label is too long", isError=True)
    agent = Agent(ScriptedModel([call("ship"), call("ship")]), connect(depot), writes=writes)
    run = agent.run("Ship it.")
    if writes == "ask":
        run = agent.resume(run.thread_id, approve=[run.pending[0].id])
    assert (run.stop, run.actions[0].status, depot.calls) == (UNKNOWN, "unknown", 1)
    assert "The label is too long" in run.messages[2].text


@pytest.mark.parametrize("code", [-32602, -32601, -32020, -32022])
def test_no_code_that_a_tool_could_raise_after_its_change_lets_a_write_be_repeated(depot, code):
    depot.reply = error(code, "From another server")
    model = ScriptedModel([call("ship"), call("ship"), "No."])
    run = Agent(model, connect(depot), writes="allow").run("Ship.")
    assert (run.stop, run.actions[0].status, depot.calls) == (UNKNOWN, "unknown", 1)


@pytest.mark.parametrize("reply", [(403, {}, []), error(-32042, "No"), error(-32021, "No")])
def test_a_write_that_the_server_turns_away_is_not_done(depot, reply):
    depot.reply = reply
    run = Agent(ScriptedModel([call("ship"), "No."]), connect(depot), writes="allow").run("Ship.")
    assert (run.stop, run.actions[0].status, depot.calls) == ("answered", "not_done", 1)


@pytest.mark.parametrize("depot", [NEW], indirect=True)
def test_a_refusal_in_a_later_round_does_not_clear_a_write(depot, monkeypatch):
    def answer(self, method, params):
        if method != "tools/call":
            return first(self, method, params)
        if "requestState" in params:
            return error(-32042, "Sign in")
        body = {"resultType": "input_required", "requestState": "half done"}
        return 200, JSON, [json.dumps({"jsonrpc": "2.0", "id": self.id, "result": body}).encode()]

    first, ship = Depot.answer, connect(depot)[1]
    monkeypatch.setattr(Depot, "answer", answer)
    assert failure(ship).code == UNKNOWN


def test_leaving_a_default_out_does_not_get_round_a_limit(depot):
    fields = {"lane": {"type": "string", "default": "main"}}
    depot.tools = [spec("ship", inputSchema={"type": "object", "properties": fields})]
    once = tool(connect(depot)[0], effect="write", once_per=["lane"])
    agent = Agent(ScriptedModel([]), [once], writes="allow")
    assert agent.call("ship", {}).output == "ok"
    assert "already been done" in agent.call("ship", {"lane": "main"}).messages[-1].text
    assert depot.calls == 1


def test_defaults_are_left_to_the_server_but_a_rule_knows_them(depot):
    box = {"type": "object", "properties": {"fragile": {"default": False}}}
    fields = {"express": {"type": "boolean", "default": True}, "box": box}
    depot.tools = [spec("ship", inputSchema={"type": "object", "properties": fields})]
    [ship], judged = connect(depot), []
    checked = tool(ship, effect="write", rule=judged.append)
    agent = Agent(ScriptedModel([call("ship", box={}), "Sent."]), [checked], writes="ask")
    paused = agent.run("Ship it.")
    assert paused.pending[0].args == {"box": {}}
    assert judged[0] == {"express": True, "box": {"fragile": False}}
    assert agent.resume(paused.thread_id, approve=[paused.pending[0].id]).stop == "answered"
    ship.invoke({})
    ship.invoke({"express": True})
    assert [each.arguments for each in depot.received] == [{"box": {}}, {}, {"express": True}]


@pytest.mark.parametrize("reply", [result(ADVICE, isError=True), error(-32602, ADVICE)])
def test_the_model_reads_a_servers_error_whole_and_the_trace_masks_it(depot, reply):
    depot.reply = reply
    agent = Agent(ScriptedModel([call("find"), "Ask Li."]), connect(depot))
    run = agent.run("Look.")
    assert ADVICE in run.messages[2].text
    trace = str(agent.storage.trace(run.task_id).records)
    assert "Write to" in trace and "li@example.com" not in trace


def test_credentials_that_a_refusal_quotes_are_masked(depot):
    find, _ = connect(depot)
    body = {"jsonrpc": "2.0", "id": None, **error(-32001, "Bad header: Bearer 8f3a9c1d7e5b2046aa")}
    depot.reply = (403, JSON, [json.dumps(body).encode()])
    message = failure(find).message
    assert "Bad header" in message and "8f3a9c1d" not in message


def test_a_tool_that_is_declared_again_as_a_read_is_retried(depot, no_backoff):
    depot.reply = (502, {}, [])
    again = tool(connect(depot)[1], effect="read", attempts=2)
    run = Agent(ScriptedModel([call("ship"), "It is down."]), [again]).run("Look.")
    assert (run.stop, depot.calls) == ("answered", 2)


def test_a_session_that_the_server_forgot_is_opened_again(depot, no_backoff):
    find, ship = connect(depot)
    depot.sessions.clear()
    assert ship.invoke({}) == "ok"
    depot.sessions.clear()
    run = Agent(ScriptedModel([call("find"), "Found."]), [find]).run("Look.")
    assert (json.loads(run.messages[2].text)["data"], depot.calls) == ("ok", 2)


@pytest.mark.slow
def test_a_write_to_a_server_that_is_silent_is_not_sent(depot, monkeypatch):
    _, ship = connect(depot, timeout=0.5)
    monkeypatch.setattr(Depot, "do_POST", lambda self: depot.hung_up.wait())
    model, once = ScriptedModel([call("ship"), "No."]), tool(ship, effect="write", attempts=1)
    run = Agent(model, [once], writes="allow").run("Ship it.")
    depot.hung_up.set()
    assert (run.stop, run.actions[0].status) == ("answered", "not_done")


EXITING = """
import sys
from checkrein import Agent
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import mcp_tools

model = ScriptedModel([call("ship"), "Sent."])
Agent(model, mcp_tools(sys.argv[1]), writes="allow", storage=sys.argv[2]).start("Ship it.")
sys.stdin.read()
"""


@pytest.mark.parametrize("depot", [NEW], indirect=True)
def test_a_started_write_finishes_when_python_exits(depot, monkeypatch, tmp_path):
    def answer(self, method, params):
        if method == "tools/call":
            child.stdin.close()
            depot.hung_up.wait(0.5)
        return first(self, method, params)

    first, path = Depot.answer, tmp_path / "runs.db"
    monkeypatch.setattr(Depot, "answer", answer)
    command = [sys.executable, "-c", EXITING, f"{depot.origin}/mcp", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        assert child.wait(120) == 0
    with Storage(path) as storage:
        assert [action.status for action in storage.actions()] == ["done"]


def test_a_token_provider_is_asked_again_when_its_token_expires(depot):
    depot.token = held = "first"

    async def fresh():
        return depot.token

    stale, renewed = connect(depot, auth=lambda: held)[1], connect(depot, auth=fresh)[1]
    depot.token = "second"
    assert renewed.invoke({}) == "ok"
    refused = failure(stale)
    assert (refused.code, "expired" in refused.message, depot.calls) == ("forbidden", True, 1)
    held = "second"
    assert stale.invoke({}) == "ok"


@pytest.mark.slow
def test_a_sign_in_that_outlasts_the_call_is_named_as_the_cause(depot):
    async def token():
        await asyncio.sleep(60 if depot.token == "second" and next(asked) else 0)
        return "first"

    depot.token, asked = "first", itertools.count()
    _, ship = connect(depot, auth=token, timeout=2)
    depot.token = "second"
    assert "HTTP 401" in failure(ship).message and not depot.calls


def test_oauth_gets_a_token_and_renews_it(depot):
    depot.token = "first"
    client = {"client_id": "app", "client_secret": "secret", "scopes": []}
    auth = ClientCredentialsAuth(f"{depot.origin}/mcp", issuer=depot.origin, **client)
    _, ship = connect(depot, auth=auth)
    depot.token = "second"
    assert (ship.invoke({}), depot.calls) == ("ok", 1)


def test_credentials_that_could_not_be_used_are_refused(depot):
    with pytest.raises(CheckreinError, match="goes in headers="):
        connect(depot, auth="a token")
    with pytest.raises(CheckreinError, match="for one URL"):
        mcp_tools("no-such-program-here", auth=lambda: "a token")


def test_a_reply_is_limited_by_its_unpacked_size(depot):
    find, _ = connect(depot)
    for headers, pieces in [
        (JSON, itertools.repeat(b" " * 100_000)),
        (EVENTS, itertools.repeat(b":" + b" " * 100_000 + b"\n\n")),
        ({**JSON, "Content-Encoding": "gzip"}, [gzip.compress(b" " * 17_000_000)]),
    ]:
        depot.reply = (200, headers, pieces)
        assert failure(find).code == "too_large"
    depot.reply = result("长" * 500_000)
    assert find.invoke({}) == "长" * 500_000


@pytest.mark.parametrize("headers", [JSON, EVENTS], ids=["json", "events"])
def test_a_reply_that_drips_is_hung_up_on_when_the_time_is_up(depot, headers):
    def drip():
        while not depot.hung_up.wait(0.01):
            yield b"\n"

    depot.reply = (200, headers, drip())
    find, _ = connect(depot, timeout=0.3)
    assert failure(find).code == "timeout"
    assert depot.hung_up.wait(60)
