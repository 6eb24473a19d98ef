import os
import subprocess
import sys

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from support.checkout import ROOT
from support.endpoint import Endpoint, calls

from checkrein.testing import ScriptedModel, call
from examples.refunds import after, before, shop


def command(*words, env, typed=""):
    done = subprocess.run(
        [sys.executable, "-m", "examples.refunds", *words],
        cwd=ROOT,
        env=os.environ | env,
        input=typed,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("version", "paid"), [(before, 60), (after, 30)], ids=["before", "after"])
def test_a_request_that_comes_twice_is_paid_once_only_with_the_guard(version, paid):
    script = [call("find_order", order="A1"), call("refund", order="A1", euros=30), "Done."]
    for thread in "12":
        agent = version.build(ScriptedModel(script), InMemorySaver())
        agent.invoke({"messages": ["Refund order A1."]}, {"configurable": {"thread_id": thread}})
    assert shop.refunded() == {"A1": paid}


@pytest.mark.slow
def test_the_command_asks_before_a_large_refund():
    with Endpoint(calls(("refund", {"order": "A3", "euros": 400})), "It is refunded.") as model:
        said = command("after", "Refund order A3.", env=model.env(), typed="y\n")
    assert "[y/N] It is refunded." in said and shop.refunded() == {"A3": 400}


@pytest.mark.real
def test_the_embedded_model_refunds_an_order_once_through_the_guard():
    for _ in range(2):
        command("after", "Refund 45 euros for order A2.", env={"CHECKREIN_MODEL": "local"})
        assert shop.refunded() == {"A2": 45}
