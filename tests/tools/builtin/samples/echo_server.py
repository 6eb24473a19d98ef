"""An MCP server that starts at once. It tells how it was started, and announces a second tool."""

import json
import os
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def read_only(name, description):
    about = {"name": name, "description": description, "inputSchema": {"type": "object"}}
    return {**about, "annotations": {"readOnlyHint": True}}


tools = [read_only("echo", "Tell the server's key and arguments.")]
for request in map(json.loads, sys.stdin):
    method, result = request["method"], None
    if method == "initialize":
        result = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "echo", "version": "1"}}
        result["capabilities"] = {"tools": {"listChanged": True}}
    elif method == "tools/list":
        result = {"tools": tools}
    elif method == "tools/call":
        tools[1:] = [read_only("again", "Repeat the last answer.")]
        send(method="notifications/tools/list_changed")
        told = {"key": os.environ.get("KEY"), "args": sys.argv[1:], "pid": os.getpid()}
        result = {"content": [], "structuredContent": told}
    if result:
        send(id=request["id"], result=result)
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "No such method"})
