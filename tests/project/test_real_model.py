"""The main job as a user meets it: installed outside the checkout, on the embedded model."""

import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download
from support.checkout import ROOT

from checkrein import Agent, Budget, ToolError, tool
from checkrein.models.local import LocalModel

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """pip builds a wheel from the last commit, and installs it with only the `local` extra."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
    # Older versions of pip refuse a URL that has no host.
    wanted = f"checkrein[local] @ git+{ROOT.as_uri().replace('://', '://localhost')}"
    subprocess.run([*install, "--constraint", ROOT / "constraints.txt", wanted], check=True)
    return folder / "bin/checkrein"


# One process runs them all, so that the model is loaded once. `make demo` asks in English.
CASES = """\
version: 1
cases:
  - {id: search, task: 电饭煲几天内可以退货？, expect: {calls: [search_documents], contains: "17"}}
  - id: calculate
    task: What is 4831 * 77?
    expect: {allowed_tools: [calculator], calls: [calculator], matches: "371,?987"}
  - {id: greet, task: hello, expect: {allowed_tools: [], matches: "(?i)hello|hi"}}
"""


def test_with_the_users_own_files_the_model_searches_calculates_and_greets(command, tmp_path):
    (tmp_path / "资料").mkdir()
    (tmp_path / "资料/returns.md").write_text("# Returns\n\nKettles can be returned in 23 days.")
    (tmp_path / "资料/退货.txt").write_bytes("电饭煲在收货后17天内可以退货。".encode("gb18030"))
    (tmp_path / "cases.yaml").write_text(CASES, encoding="utf-8")
    ran = subprocess.run(
        [command, "eval", "cases.yaml", "--docs", "资料", "--trials", "1", "--concurrency", "1"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


@tool(effect="read", outside=False)
def flight_status(flight: str) -> dict[str, object]:
    """Get the status of a flight."""
    if flight != "MU583":
        raise ToolError("not_found", f"There is no flight {flight}.")
    return {"status": "delayed", "minutes_late": 45}


@pytest.mark.parametrize(
    ("task", "calls", "said"),
    [
        ("Is flight MU583 on time?", 1, "45"),
        ("Is flight CA12 on time?", 1, "The request failed because"),
    ],
)
def test_the_embedded_model_decides_whether_to_call_and_reports_the_outcome(task, calls, said):
    with Agent("local", [flight_status], budget=Budget(seconds=600)) as agent:
        result = agent.run(task)
    assert (result.stop, result.usage.calls) == ("answered", calls)
    assert said in result.answer


def test_the_embedded_model_greets_and_still_calls_in_the_next_turn():
    with Agent("local", [flight_status], budget=Budget(seconds=600)) as agent:
        greeted = agent.run("hello")
        asked = agent.run("Is flight MU583 on time?", thread_id=greeted.thread_id)
    assert (greeted.usage.calls, asked.usage.calls) == (0, 1)
    assert "Hello" in greeted.answer and "45" in asked.answer


OWN_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}
Call a tool like this: <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


@pytest.mark.parametrize("model_type", ["llama", "converted_by_the_engine"])
def test_a_folder_with_another_template_answers_and_obeys_a_forced_choice(
    tmp_path, monkeypatch, model_type
):
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    tiny = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(OWN_TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    model = LocalModel(folder)
    assert "Paris" in model.invoke("What is the capital of France?", max_tokens=10).text
    fields = {"state": {"enum": ["on", "off"]}}
    lamp = {"name": "lamp", "parameters": {"properties": fields, "required": ["state"]}}
    reply = model.bind_tools([lamp], tool_choice="required").invoke("Switch the lamp on.")
    assert {call["name"] for call in reply.tool_calls} == {"lamp"}
