"""An MCP server over HTTP on loopback, in either era of the protocol, that a test can steer."""

import json
import secrets
import threading
from collections import namedtuple
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from checkrein.tools.builtin import mcp_tools

OLD, NEW = "2025-03-26", "2026-07-28"
JSON, EVENTS = {"Content-Type": "application/json"}, {"Content-Type": "text/event-stream"}

# `owner` is the key with which the call's session was opened.
Received = namedtuple("Received", "tool arguments key owner")


def spec(name, read=False, **more):
    return {
        "name": name,
        "description": f"{name} a parcel in the depot.",
        "inputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": read},
        **more,
    }


def result(*blocks, **more):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"result": {"content": content, **more}}


def error(code, message):
    return {"error": {"code": code, "message": message}}


class Depot(BaseHTTPRequestHandler):
    """A call gets `server.reply`: a JSON-RPC reply, or a status, headers and pieces of a body."""

    session = "none"

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/token":
            return self.send_json({"access_token": server.token, "token_type": "Bearer"})
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.send(401, {"WWW-Authenticate": 'Bearer error="invalid_token"'}, [])
        request = json.loads(body)
        self.id = request.get("id")
        reply = self.answer(request["method"], request.get("params", {}))
        if isinstance(reply, tuple):
            return self.send(*reply)
        if server.revision == NEW and "result" in reply:
            fixed = {"resultType": "complete", "ttlMs": server.ttl, "cacheScope": "private"}
            reply = {"result": reply["result"] | fixed}
        return self.send_json({"jsonrpc": "2.0", "id": self.id, **reply})

    def answer(self, method, params):
        server, key = self.server, self.headers["Authorization"]
        if (method, server.revision) == ("server/discover", NEW):
            return {"result": {"supportedVersions": [NEW], "capabilities": {"tools": {}}}}
        if method == "initialize" and server.revision != NEW:
            self.session = secrets.token_hex()
            server.sessions[self.session] = key
            about = {"name": "depot", "version": "1"}
            able = {"protocolVersion": server.revision, "capabilities": {}}
            return {"result": {**able, "serverInfo": about}}
        if server.revision != NEW and self.headers["Mcp-Session-Id"] not in server.sessions:
            return 400, {}, [b"No valid session"]
        if method.startswith("notifications/"):
            return 202, {}, []
        if method == "tools/list":
            server.listings += 1
            tools = server.tools_by_key.get(key, server.tools)
            pages = server.pages or {None: (tools[:1], "2"), "2": (tools[1:], None)}
            if params.get("cursor") not in pages:
                return error(-32602, "No such cursor")
            page, cursor = pages[params.get("cursor")]
            return {"result": {"tools": page} | ({} if cursor is None else {"nextCursor": cursor})}
        if method == "tools/call":
            server.calls += 1
            owner = server.sessions.get(self.headers["Mcp-Session-Id"], key)
            server.received.append(Received(params["name"], params.get("arguments"), key, owner))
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
        for header in {"Mcp-Session-Id": self.session, **headers}.items():
            self.send_header(*header)
        self.end_headers()
        try:
            for piece in pieces:
                self.wfile.write(piece)
        except OSError:
            self.server.hung_up.set()

    def log_message(self, *args):
        pass


@contextmanager
def serving(revision):
    with ThreadingHTTPServer(("127.0.0.1", 0), Depot) as server:
        server.revision, server.reply, server.calls = revision, result("ok"), 0
        server.tools, server.pages = [spec("find", read=True), spec("ship")], None
        server.tools_by_key, server.ttl, server.listings, server.received = {}, 0, 0, []
        server.sessions = {}
        server.token, server.hung_up = None, threading.Event()
        server.origin = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def connect(depot, **options):
    return mcp_tools(f"{depot.origin}/mcp", **{"trusted": True, **options})
