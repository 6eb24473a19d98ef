"""What becomes of each kind of reply from an MCP server over HTTP, in both eras of the protocol."""

import asyncio
import gzip
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mcp.client.oauth import ClientCredentialsAuth
from support.files import PDF, encoded, image, png

from checkrein import Agent, CheckreinError, ToolError, tool
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import mcp_tools

OLD, NEW = "2025-03-26", "2026-07-28"
JSON, EVENTS = {"Content-Type": "application/json"}, {"Content-Type": "text/event-stream"}
TOOLS = [
    {
        "name": name,
        "description": f"{name} a parcel in the depot.",
        "inputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": name == "find"},
    }
    for name in ("find", "ship")
]
ADVICE = "Write to li@example.com or call 13812345678."
IMAGE = {"type": "image", "data": encoded(png()), "mimeType": "image/png"}


def result(*blocks, **more):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"result": {"content": content, **more}}


def error(code, message):
    return {"error": {"code": code, "message": message}}


class Depot(BaseHTTPRequestHandler):
    """A call gets `server.reply`: a JSON-RPC reply, or a status, headers and pieces of a body."""

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/token":
            return self.send_json({"access_token": server.token, "token_type": "Bearer"})
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.send(401, {"WWW-Authenticate": 'Bearer error="invalid_token"'}, [])
        request = json.loads(body)
        reply = self.answer(request["method"], request.get("params", {}))
        if isinstance(reply, tuple):
            return self.send(*reply)
        if server.revision == NEW and "result" in reply:
            fixed = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            reply = {"result": reply["result"] | fixed}
        return self.send_json({"jsonrpc": "2.0", "id": request["id"], **reply})

    def answer(self, method, params):
        server = self.server
        if (method, server.revision) == ("server/discover", NEW):
            return {"result": {"supportedVersions": [NEW], "capabilities": {"tools": {}}}}
        if (method, server.revision) == ("initialize", OLD):
            server.session = str(time.time_ns())
            about = {"name": "depot", "version": "1"}
            return {"result": {"protocolVersion": OLD, "capabilities": {}, "serverInfo": about}}
        if server.revision == OLD and self.headers["Mcp-Session-Id"] != server.session:
            return 400, {}, [b"No valid session"]
        if method.startswith("notifications/"):
            return 202, {}, []
        if method == "tools/list":
            last = {"tools": TOOLS[1:]}
            return {
                "result": last if "cursor" in params else {"tools": TOOLS[:1], "nextCursor": "2"}
            }
        if method == "tools/call":
            server.calls += 1
            return server.reply
        return error(-32601, "No such method")

    def do_GET(self):
        if self.path != "/.well-known/oauth-authorization-server":
            return self.send(405 if self.path == "/mcp" else 404, {}, [])
        origin = self.server.origin
        places = {"token_endpoint": f"{origin}/token", "authorization_endpoint": f"{origin}/login"}
        return self.send_json({"issuer": origin, "response_types_supported": ["code"], **places})

    def send_json(self, value):
        self.send(200, JSON, [json.dumps(value).encode()])

    def send(self, status, headers, pieces):
        self.send_response(status)
        for header in {"Mcp-Session-Id": self.server.session, **headers}.items():
            self.send_header(*header)
        self.end_headers()
        try:
            for piece in pieces:
                self.wfile.write(piece)
        except OSError:
            self.server.hung_up.set()

    def log_message(self, *args):
        pass


@pytest.fixture(params=[OLD, NEW])
def depot(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Depot) as server:
        server.revision, server.reply, server.calls = request.param, result("ok"), 0
        server.session, server.token, server.hung_up = "none", None, threading.Event()
        server.origin = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def connect(depot, **options):
    return mcp_tools(f"{depot.origin}/mcp", trusted=True, **options)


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
        (error(-32602, "Too heavy"), "Too heavy", "invalid_arguments", "invalid_arguments"),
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
def test_a_failed_write_is_not_done_and_only_a_person_can_have_it_sent_again(depot, writes):
    depot.reply = result("The label is too long", isError=True)
    agent = Agent(ScriptedModel([call("ship"), call("ship")]), connect(depot), writes=writes)
    run = agent.run("Ship it.")
    if writes == "ask":
        run = agent.resume(run.thread_id, approve=[run.pending[0].id])
    assert (run.stop, run.actions[0].status, depot.calls) == ("awaiting_approval", "not_done", 1)
    assert "The label is too long" in run.messages[2].text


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
    depot.session = "forgotten"
    assert ship.invoke({}) == "ok"
    depot.session = "forgotten"
    run = Agent(ScriptedModel([call("find"), "Found."]), [find]).run("Look.")
    assert (json.loads(run.messages[2].text)["data"], depot.calls) == ("ok", 2)


def test_a_write_to_a_server_that_is_silent_is_not_sent(depot, monkeypatch):
    _, ship = connect(depot, timeout=0.5)
    monkeypatch.setattr(Depot, "do_POST", lambda self: depot.hung_up.wait())
    model, once = ScriptedModel([call("ship"), "No."]), tool(ship, effect="write", attempts=1)
    run = Agent(model, [once], writes="allow").run("Ship it.")
    depot.hung_up.set()
    assert (run.stop, run.actions[0].status) == ("answered", "not_done")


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
