"""What a clean shutdown reports."""

import logging
import threading

from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call


def test_closing_during_a_write_logs_no_failure(tmp_path, caplog):
    entered, may_end, logged = threading.Event(), threading.Event(), threading.Event()

    @tool(effect="write")
    def pay(order: str) -> str:
        """Pay out one order's price."""
        entered.set()
        may_end.wait(0.2)
        return "paid"

    def model(messages):
        if messages[-1].type != "tool":
            return call("pay", order="1")
        may_end.wait(60)
        return "Paid."

    def note(record):
        if "of thread" in record.getMessage():
            logged.set()
        return True

    agent = Agent(ScriptedModel(model), [pay], writes="allow", storage=tmp_path / "runs.db")
    with caplog.at_level(logging.INFO, "checkrein"), caplog.filtering(note):
        agent.start("Pay.")
        assert entered.wait(60)
        agent.close()
        may_end.set()
        assert logged.wait(60)
    assert "left to `recover`" in caplog.text and "failed" not in caplog.text
