"""The main job as a user meets it: installed outside the checkout, on the embedded model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkrein import Agent, Budget, ToolError, tool

ROOT = Path(__file__).parent.parent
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


@pytest.mark.parametrize(
    ("task", "days"),
    [("Within how many days can I return a kettle?", "23"), ("电饭煲几天内可以退货？", "17")],
    ids=["English", "Chinese"],
)
def test_the_embedded_model_answers_from_the_users_own_files(command, tmp_path, task, days):
    (tmp_path / "资料").mkdir()
    (tmp_path / "资料/returns.md").write_text("# Returns\n\nKettles can be returned in 23 days.")
    (tmp_path / "资料/退货.txt").write_bytes("电饭煲在收货后17天内可以退货。".encode("gb18030"))
    ran = subprocess.run(
        [command, "run", task, "--docs", "资料", "--json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ran.returncode == 0, ran.stderr
    assert days in json.loads(ran.stdout)["answer"]


@tool(effect="read")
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
        ("Hello!", 0, ""),
    ],
)
def test_the_embedded_model_decides_whether_to_call_and_reports_the_outcome(task, calls, said):
    with Agent("local", [flight_status], budget=Budget(seconds=600)) as agent:
        result = agent.run(task)
    assert (result.stop, result.usage.calls) == ("answered", calls)
    assert said in result.answer
