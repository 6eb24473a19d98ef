"""The command in this process, which is quick. `processes.py` runs it in a real one."""

from typer.testing import CliRunner

from checkrein.cli import app


def invoke(*words, **more):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False, **more)
