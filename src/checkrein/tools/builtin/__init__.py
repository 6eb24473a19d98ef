"""Ready-made tools. Their extras are imported only when a tool needs them."""

from checkrein.tools.builtin.arithmetic import calculator
from checkrein.tools.builtin.documents import document_search, index_documents
from checkrein.tools.builtin.mcp_servers import mcp_tools
from checkrein.tools.builtin.questions import ask_user
from checkrein.tools.builtin.sandbox import python_sandbox
from checkrein.tools.builtin.web import http_reader

__all__ = [
    "ask_user",
    "calculator",
    "document_search",
    "http_reader",
    "index_documents",
    "mcp_tools",
    "python_sandbox",
]
