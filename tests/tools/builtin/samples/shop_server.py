"""An MCP server on the official SDK. Given a socket's descriptor, it serves HTTP there."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="CRITICAL")
READ = ToolAnnotations(readOnlyHint=True)
notes: list[str] = []


@server.tool(name="shop.status", annotations=READ)
async def status(wait: float = 0) -> dict[str, object]:
    """The server's process, notes and settings."""
    await asyncio.sleep(wait)
    return {"pid": os.getpid(), "notes": notes, "shop": os.environ.get("SHOP")}


@server.tool(annotations=READ)
def price(item: str) -> int:
    """The price of an item."""
    raise ToolError(f"No {item} in postgres://app:hunter2@db/shop")


@server.tool()
def add_note(text: str) -> int:
    """Add a note, and count them."""
    if text == "crash":
        os._exit(1)
    notes.append(text)
    return len(notes)


def count_till() -> int:
    """Count the coins in the till."""
    return 7


async def open_till(context: Context) -> None:
    """Unlock the drawer, which brings another tool."""
    server.add_tool(count_till, annotations=READ)
    await context.notify_tools_changed()


if os.environ.get("SHOP") == "growing":
    server.add_tool(open_till, annotations=READ)
if len(sys.argv) == 1:
    server.run()
else:
    app = server.sse_app() if sys.argv[2] == "sse" else server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"x-shop", b"a") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])
