"""What a long chat costs in CPU, and a long document in tokens."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from langchain_core.messages import BaseMessage

from benchmarks.speed.contenders import BARE, CONTENDERS, OURS, Runner
from benchmarks.speed.work import Work, read_page
from checkrein import Agent, Budget, tool
from checkrein.testing import ScriptedModel, call

_EARLY = 20


def cpu_per_turn(turns: int) -> dict[str, dict[str, float]]:
    """Milliseconds for a message and its answer. A short and a long thread take turns."""
    figures = {}
    for name in (OURS, BARE):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "runs.db"
            run = CONTENDERS[name](Work(0), path)
            for thread, length in (("short", _EARLY), ("long", turns)):
                for _ in range(length - 5):
                    run(thread)
            pairs = [(_cpu(run, "short"), _cpu(run, "long")) for _ in range(10)]
            early, late = map(statistics.median, zip(*pairs, strict=True))
            reopened = _cpu(CONTENDERS[name](Work(0), path), "long")
            figures[name] = {"early": early, "late": late, "ratio": late / early, "cold": reopened}
    return figures


def _cpu(run: Runner, thread: str) -> float:
    started = time.process_time()
    assert run(thread) == "done"
    return (time.process_time() - started) * 1000


def whole_document() -> dict[str, dict[str, int]]:
    """A model that reads all pages of 99 KB, with the window that a context of 128,000 gives."""
    text = "\n".join(read_page(page) for page in range(97))[:99_000]
    return {"default": _read(lambda: text), "4,000 a page": _read(lambda: text, page_tokens=4_000)}


def _read(document: Callable[[], str], **options: Any) -> dict[str, int]:
    def reply(messages: list[BaseMessage]) -> Any:
        if messages[-1].type != "tool":
            return call("report")
        more = json.loads(messages[-1].text).get("page", {}).get("next")
        return call("read_result", **more["read_result"]) if more else "done"

    model = ScriptedModel(reply, profile={"max_input_tokens": 128_000})
    report = tool(
        document,
        effect="read",
        name="report",
        description="Read the report.",
        **{"outside": False} | options,
    )
    result = Agent(model, [report], budget=Budget(steps=50)).run("Read the whole report.")
    assert result.answer == "done"
    return {"steps": result.usage.steps, "input tokens": result.usage.input_tokens}
