import subprocess
import sys

import checkrein

# OpenTelemetry is not listed: LangChain imports it whenever it is installed.
EXTRAS = """
    mistralrs huggingface_hub pydantic_monty mcp psycopg langgraph_api
    pypdfium2 anydoc office_oxide tokenizers safetensors ml_dtypes
"""
PROGRAM = """
import sys
from checkrein import Agent
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import calculator

script = [call("calculator", expression="1 + 1"), "Two."]
assert Agent(ScriptedModel(script), [calculator]).run("Add.").stop == "answered"
print(*sys.modules)
"""


def test_a_run_imports_no_extra_that_it_does_not_use():
    ran = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert not {*ran.stdout.split()} & {*EXTRAS.split()}


def test_every_exported_name_loads():
    assert [getattr(checkrein, name).__name__ for name in checkrein.__all__] == checkrein.__all__
