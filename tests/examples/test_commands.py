import json
import os
import subprocess
import sys

import pytest
from support.checkout import ROOT
from support.endpoint import Endpoint, calls

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
DRAFT = {"category": "return", "clause": "P1", "source": "S2", "reply": "You get a refund."}


@pytest.mark.parametrize(
    ("name", "case", "script"),
    [
        (
            "weather",
            "chinese-question",
            [calls(("get_weather", {"city": "上海", "day": "tomorrow"})), "小雨"],
        ),
        (
            "livestream",
            "compare",
            [calls(("compare_turnover", {"first": "B1", "second": "B2"})), "656891.75"],
        ),
        (
            "tickets",
            "return",
            [
                calls(("read_ticket", {"ticket": "T-101"}), ("lookup_policy", {"query": "退货"})),
                calls(("final_answer", DRAFT | {"quote": "returned within 30 days"})),
            ],
        ),
    ],
)
def test_an_example_is_evaluated_on_an_endpoint_from_any_folder(name, case, script, tmp_path):
    folder = EXAMPLES / name
    command = [sys.executable, "-m", "checkrein", "eval", folder / "cases.yaml", "--json"]
    command += ["--agent", folder / "agent.py", "--gate", folder / "gate.yaml"]
    command += ["--only", case, "--trials", "1"]
    with Endpoint(*script) as model:
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | model.env(), capture_output=True
        )
    assert done.returncode == 0, done
    assert json.loads(done.stdout)["passed"] and not any(tmp_path.iterdir())
