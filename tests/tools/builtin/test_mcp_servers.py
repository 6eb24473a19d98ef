import asyncio
import gc
import inspect
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp import StdioServerParameters, stdio_client

from checkrein import Agent
from checkrein.errors import CheckreinError, ToolError
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import mcp_session, mcp_tools

pytestmark = pytest.mark.slow

SHOP = [sys.executable, str(Path(__file__).parent / "samples" / "shop_server.py")]
HEADERS = {"X-Shop": "a\n"}  # as a key comes from a file


def connect(server, **options):
    return {tool.name: tool for tool in mcp_tools(server, **options)}


def wait_for_exit(pid):
    for _ in range(1000):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return
        time.sleep(0.01)
    pytest.fail("the server is still running")


@contextmanager
def serving(listener, path):
    fd = listener.fileno()
    with subprocess.Popen([*SHOP, str(fd), path], pass_fds=[fd]) as process:
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
        finally:
            process.kill()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def shop():
    return connect(shlex.join(SHOP), trusted=True, env={"SHOP": "上海"})


def test_one_session_serves_sync_callers_and_any_event_loop(shop):
    async def together():
        return await asyncio.gather(*(shop["shop_status"].ainvoke({}) for _ in range(5)))

    shop["add_note"].invoke({"text": "你好"})
    first = shop["shop_status"].invoke({})
    assert (first["notes"][-1], first["shop"]) == ("你好", "上海")
    assert asyncio.run(together()) == asyncio.run(together()) == [first] * 5


def test_a_failed_read_gives_the_servers_reason(shop):
    with pytest.raises(ToolError, match="No kettle"):
        shop["price"].invoke({"item": "kettle"})


def test_the_session_outlives_a_call_that_was_given_up(shop):
    pid = shop["shop_status"].invoke({})["pid"]
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(shop["shop_status"].ainvoke({"wait": 0.5}), 0.05))
    assert shop["shop_status"].invoke({"wait": 0.6})["pid"] == pid


def test_a_crash_during_a_write_leaves_it_unknown_and_the_server_is_restarted(shop):
    with pytest.raises(ToolError) as caught:
        shop["add_note"].invoke({"text": "crash"})
    assert caught.value.code == "outcome_unknown"
    assert shop["shop_status"].invoke({})["notes"] == []


def test_writes_are_not_lost_to_a_server_that_died_earlier(shop):
    pid = shop["shop_status"].invoke({})["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
    assert sorted(shop["add_note"].batch([{"text": "a"}] * 3)) == [1, 2, 3]


def test_a_server_gets_no_secrets_and_ends_with_its_tools(monkeypatch):
    monkeypatch.setenv("SHOP", "not for the server")
    status = connect(SHOP)["shop_status"].invoke({})
    assert status["shop"] is None
    gc.collect()
    wait_for_exit(status["pid"])


@pytest.mark.parametrize("path", ["mcp", "sse"])
def test_over_http_the_read_only_hint_counts_only_when_trusted(listener, path):
    with serving(listener, path) as url:
        trusted, other = (connect(url, headers=HEADERS, trusted=flag) for flag in (True, False))
        assert [tool.contract.effect for tool in trusted.values()] == ["read", "read", "write"]
        assert {(t.contract.effect, t.contract.outside) for t in other.values()} == {
            ("write", True)
        }
        with pytest.raises(ToolError, match=r"outcome_unknown.*No kettle"):
            other["price"].invoke({"item": "kettle"})
        with pytest.raises(CheckreinError, match=r"Cannot connect.*credentials are missing.*401"):
            mcp_tools(url)
    with serving(listener, path):
        assert trusted["add_note"].invoke({"text": "after a restart"}) == 1


def test_a_file_of_servers_includes_the_published_time_server(tmp_path, monkeypatch):
    monkeypatch.setenv("CITY", "北京")
    servers = {
        "time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]},
        "a": {"command": SHOP[0], "args": SHOP[1:], "env": {"SHOP": "${CITY}"}},
        "off": {"command": "absent", "disabled": True},
    }
    path = tmp_path / "my servers.json"
    path.write_text(json.dumps({"mcpServers": servers}), "utf-8-sig")
    tools = connect(str(path))
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Shanghai"}
    converted = tools["time_convert_time"].invoke({"time": "01:30", **zones})
    assert converted["target"]["datetime"].endswith("T09:30:00+08:00")
    assert tools["a_shop_status"].invoke({})["shop"] == "北京"


def test_a_file_under_the_home_folder_may_have_a_space_in_its_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "Application Support").mkdir()
    servers = {"mcpServers": {"shop": {"command": SHOP[0], "args": SHOP[1:]}}}
    (tmp_path / "Application Support" / "mcp.json").write_text(json.dumps(servers))
    assert "shop_status" in connect("~/Application Support/mcp.json")


EDITED = """// 项目的服务器
{
  "inputs": [{"type": "promptString", "id": "shop-city"}],
  "servers": {
    /* "old": {"command": "absent"}, */
    "shop": {
      "command": "${env:PYTHON_HERE}",
      "args": ["${workspaceFolder}${/}shop.py",],
      SETTINGS,
    },
    "off": {"serverUrl": "${NOT_SET_HERE}", "enabled": false},
  },
}"""


@pytest.mark.parametrize(
    ("settings", "shop"),
    [
        ('"env": {"SHOP": "${input:shop-city} // ${NOT_SET_HERE:-,]}", "A": null}', "北京 // ,]"),
        ('"envFile": "${workspaceFolder}/.env"', "上 海"),
    ],
)
def test_a_file_is_read_as_an_editor_saves_it(tmp_path, monkeypatch, settings, shop):
    monkeypatch.setenv("PYTHON_HERE", sys.executable)
    monkeypatch.setenv("SHOP_CITY", "北京")
    shutil.copy(SHOP[1], tmp_path / "shop.py")
    (tmp_path / ".env").write_text('# keys\nexport SHOP="上 海"\n', "utf-8-sig")
    (tmp_path / ".vscode").mkdir()
    (path := tmp_path / ".vscode" / "mcp.json").write_text(
        EDITED.replace("SETTINGS", settings), "utf-16", newline="\r\n"
    )
    assert connect(path)["shop_status"].invoke({})["shop"] == shop


@pytest.mark.parametrize(
    ("around", "choice"),
    [
        ('{"mcp": {"servers": %s}}', {"excludeTools": ["price", "add_note"]}),
        ('{"mcpServers": {}, "context_servers": %s}', {"includeTools": ["shop.status"]}),
    ],
)
def test_an_editors_settings_choose_the_tools(tmp_path, around, choice):
    entry = {"command": SHOP[0], "args": SHOP[1:], "env": {"SHOP": True}, **choice}
    (path := tmp_path / "settings.json").write_text(around % json.dumps({"shop": entry}))
    [status] = mcp_tools(path)
    assert status.invoke({})["shop"] == "true"


def test_the_sdks_server_announces_a_new_tool_through_a_subscription():
    tools = mcp_tools(SHOP, trusted=True, env={"SHOP": "growing"})
    model = ScriptedModel([call("open_till"), call("count_till"), "Seven."])
    run = Agent(model, tools).run("How much is in the till?")
    assert ["count_till" in each["tools"] for each in model.requests] == [False, True, True]
    assert json.loads(run.messages[-2].text)["data"] == 7


FORKING = """
import gc, os, sys
from checkrein.tools.builtin import mcp_tools

def server():
    return tools[0].invoke({})["pid"]

tools = mcp_tools(sys.argv[1:], timeout=120)
first = server()
for uses_it in (True, False):
    if not os.fork():
        assert not uses_it or first != server() == server()
        del tools
        gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    assert server() == first
"""


def test_a_forked_child_has_its_own_server_and_leaves_the_parents_alone():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, *SHOP]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


OLD = """
import json, sys
RESULTS = {
    "initialize": {"protocolVersion": "2024-11-05", "capabilities": {},
                   "serverInfo": {"name": "old", "version": "1"}},
    "ping": {},
    "tools/list": {"tools": [{"name": "say", "description": "Say yes, or go on without end.",
        "inputSchema": {"type": "object", "properties": {"endless": {"type": "boolean"}}}}]},
    "tools/call": {"content": [{"type": "text", "text": "yes"}]},
}
for request in map(json.loads, sys.stdin):
    while request.get("params", {}).get("arguments", {}).get("endless"):
        sys.stdout.write("y" * 100_000)
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": RESULTS[request["method"]]}
        print(json.dumps(reply), flush=True)
"""


def test_an_old_server_that_crashes_on_an_unknown_method_works_and_may_not_flood():
    [say] = mcp_tools([sys.executable, "-c", OLD])
    with pytest.raises(ToolError, match=r"outcome_unknown.*over 16,000,000 bytes"):
        say.invoke({"endless": True})
    assert say.invoke({}) == "yes"


def test_the_sdk_still_takes_no_limit_for_a_line():
    """If it gains one, use that and delete `tools/builtin/mcp_lines.py`."""
    options = {*StdioServerParameters.model_fields, *inspect.signature(stdio_client).parameters}
    launching = {"server", "errlog", "command", "args", "env", "cwd"}
    assert options == {*launching, "encoding", "encoding_error_handler"}


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("", "No MCP server is named"),
        ("a 'b", "No closing quotation"),
        ("no-such-program-here", "no-such-program-here cannot be run"),
        ([sys.executable, "-c", "exit('API key missing')"], "It said: API key missing"),
        ("absent.json", "Cannot read absent.json"),
    ],
)
def test_a_server_that_cannot_start_is_a_clear_error(server, message):
    with pytest.raises(CheckreinError, match=message):
        mcp_tools(server)


def test_a_silent_server_is_given_up(listener, monkeypatch):
    monkeypatch.setattr(mcp_session, "START_SECONDS", 0.3)
    with pytest.raises(CheckreinError, match="no answer"):
        mcp_tools(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{\n,}", "line 2"),
        ('{/* 北京\n */ "a": "C:\\Users"\n\n}', "line 2: Invalid escape"),
        ("[" * 100_000, "not valid JSON"),
        ('{"servers": {"a": {"url": "${input:not-set-here}"}}}', "variable NOT_SET_HERE"),
        ('{"servers": {"a": {"command": "${config:python.path}"}}}', "only an editor knows"),
        ('{"servers": {"a": {"command": "x", "envFile": "absent"}}}', "Cannot read .*absent"),
        ("[]", "names no server"),
        ('{"repository": {"type": "git", "url": "https://example.com/a"}}', "names no server"),
        ('{"servers": {"a": {"type": "ws", "url": "ws://example.com"}}}', "must start with http"),
        (
            '{"servers": {"a": {"url": "http://x", "headers": {"Key": "a\\u00a0b"}}}}',
            "'Key'.*U.00A0",
        ),
        ('{"mcpServers": {"a": {}}}', "server 'a': give either"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "server 'a': args"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET_HERE}"}}}', "variable NOT_SET_HERE"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_of_servers_names_its_fault(tmp_path, content, message):
    (tmp_path / "mcp.json").write_text(content)
    with pytest.raises(CheckreinError, match=message):
        mcp_tools(tmp_path / "mcp.json")
