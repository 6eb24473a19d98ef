"""The shapes in which other programs write down their MCP servers."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.depot import OLD

from checkrein import CheckreinError
from checkrein.tools.builtin import mcp_tools

ENTRY = '{"command": PYTHON, "args": ["echo.py", "a b"], "env": {"KEY": "${SECRET}"}}'
SHAPES = {
    "bare.json": '{"$schema": "x", "desk": ENTRY}',
    "single.json": "ENTRY",
    "dotted.json": '{"amp.mcpServers": {"desk": ENTRY, "off": {"disabled": true, "args": 1}}}',
    "a.code-workspace": '{"folders": [], "settings": {"mcp": {"servers": {"desk": ENTRY}}}}',
    "devcontainer.json": '{"customizations": {"vscode": {"mcp": {"servers": {"desk": ENTRY}}}}}',
    "projects.json": """{"mcpServers": {}, "projects": {HERE: {"mcpServers": {"desk": ENTRY}},
        "/other": {"mcpServers": {"other": {"command": "absent"}}}}}""",
    "plugin.json": """{"desk": {"command": PYTHON, "url": null, "tools": ["*"],
        "args": ["${CLAUDE_PLUGIN_ROOT}/echo.py", "a b"], "env": {"KEY": "$SECRET"}}}""",
    "opencode.json": """{"mcp": {"desk": {"type": "local", "enabled": true,
        "command": [PYTHON, "~/echo.py", "a b"], "environment": {"KEY": "{env:SECRET}"}}}}""",
    "zed.json": """{"context_servers": {"desk": {"settings": {}, "command":
        {"path": PYTHON, "args": ["echo.py", "a b"], "env": {"KEY": "{file:secret.txt}"}}}}}""",
    "line.json": '{"mcpServers": {"desk": {"command": LINE, "env": {"KEY": "${SECRET}"}}}}',
    "config.toml": """model = "any"
[mcp_servers.desk]
command = PYTHON
args = ["echo.py", "a b"]
env_vars = ["KEY"]
enabled_tools = ["echo"]""",
    "config.yaml": """mcpServers:
  - name: desk
    command: PYTHON
    args: [echo.py, a b]
    env:
      KEY: ${SECRET}""",
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_server_is_started_as_its_file_says(tmp_path, monkeypatch, name):
    shutil.copy(Path(__file__).parent / "samples" / "echo_server.py", tmp_path / "echo.py")
    monkeypatch.chdir(tmp_path)
    for variable, value in {"SECRET": "钥匙", "KEY": "钥匙", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(variable, value)
    (tmp_path / "secret.txt").write_text("钥匙\n", "utf-8")
    text, line = SHAPES[name].replace("ENTRY", ENTRY), [sys.executable, "echo.py", "a b"]
    for word, value in {"PYTHON": line[0], "HERE": str(tmp_path), "LINE": shlex.join(line)}.items():
        text = text.replace(word, json.dumps(value))
    (tmp_path / name).write_text(text)
    [echo] = mcp_tools(name)
    told = echo.invoke({})
    assert (told["key"], told["args"]) == ("钥匙", ["a b"])


def test_yaml_values_reach_the_server_as_they_are_written(tmp_path):
    echo = Path(__file__).parent / "samples" / "echo_server.py"
    (tmp_path / "mcp.yaml").write_text(f"""
        desk: {{command: {sys.executable}, args: [{echo}, NO, 1.10], env: {{KEY: 0123}}}}
        old: {{command: absent, disabled: yes}}""")
    told = mcp_tools(tmp_path / "mcp.yaml")[0].invoke({})
    assert (told["key"], told["args"]) == ("0123", ["NO", "1.10"])


@pytest.mark.parametrize("depot", [OLD], indirect=True)
@pytest.mark.parametrize(
    "settings",
    [
        {"transport": "streamable_http", "headers": {"Authorization": "Bearer $SECRET"}},
        {"bearer_token_env_var": "SECRET"},
        {"type": "remote", "env_http_headers": {"Authorization": "WHOLE"}},
        {"http_headers": {"Authorization": "Bearer s3"}},
    ],
)
def test_a_dict_names_a_url_with_its_key_and_its_choice_of_tools(depot, monkeypatch, settings):
    monkeypatch.setenv("SECRET", "s3")
    monkeypatch.setenv("WHOLE", "Bearer s3")
    depot.token = "s3"
    entry = {"url": f"{depot.origin}/mcp", "disabled_tools": ["ship"], **settings}
    assert [each.name for each in mcp_tools({"depot": entry})] == ["find"]


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", 'a = 1\nkey = hunter2"'), ("a.yml", "a: 1\nkey: hunter2: b")]
)
def test_a_broken_file_is_named_with_its_line_and_is_not_quoted(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(CheckreinError, match="line 2") as caught:
        mcp_tools(tmp_path / name)
    assert "hunter2" not in str(caught.value)
