"""How often the embedded model makes the right calls, with and without checkrein.

    python benchmarks/bfcl.py FOLDER [--each 20] [--skip 0] [--layers recipe,agent] [--model NAME]

FOLDER holds BFCL v4 cases with their `ground_truth`, one .jsonl file a category. Replies are
appended to --store as they come, so a run can be stopped and taken up again. Delete that file
after changing the model or its prompt. The layers are the `recipe` on SmolLM2's model card, and
checkrein's `agent`.
"""

import argparse
import json
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from bfcl_cases import CATEGORIES, Call, Case, Json, load
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from checkrein import Agent, Budget, tool
from checkrein.events import CallEvent, ResultEvent, StopEvent
from checkrein.models.local import LocalModel
from checkrein.models.local.chat import DEFAULT
from checkrein.models.reading import read_reply

STEPS = 3


@cache
def card_prompt(model: str) -> str:
    """The system prompt that the model's makers publish, read from their model card."""
    from huggingface_hub import hf_hub_download

    card = Path(hf_hub_download(model, "README.md")).read_text(encoding="utf-8")
    found = re.search(r'Template\("""(.*?)"""\)', card, re.DOTALL)
    return found[1] if found else sys.exit(f"The card of {model} has no function-calling recipe.")


def run_recipe(case: Case, model: LocalModel) -> Json:
    tools = json.dumps([{"type": "function", "function": each} for each in case.functions])
    system = card_prompt(model.name).replace("{{ tools }}", tools)
    return {"text": model.invoke([("system", system), ("user", case.question)]).text}


def run_agent(case: Case, model: LocalModel) -> Json:
    """Run the agent until the calls of one step are all valid, or it stops."""
    # Providers refuse dots in a name, and so does `tool`.
    names = {each["name"].replace(".", "_"): each for each in case.functions}
    declare = partial(tool, lambda **_: "done", effect="read", outside=False)
    tools = [
        declare(name=name, description=each["description"], args_schema=each["parameters"])
        for name, each in names.items()
    ]
    agent = Agent(
        model, tools, instructions=case.instructions, budget=Budget(steps=STEPS, seconds=900)
    )
    steps: list[Json] = []
    with agent, closing(agent.stream(case.question)) as events:  # type: ignore[type-var]
        for event in events:
            if isinstance(event, CallEvent):
                if not steps or steps[-1]["step"] != event.step:
                    steps.append({"step": event.step, "calls": [], "errors": []})
                called = names[event.tool]["name"] if event.tool in names else event.tool
                steps[-1]["calls"].append((called, event.args))
            elif isinstance(event, ResultEvent):
                steps[-1]["errors"].append(event.error)
            elif isinstance(event, StopEvent):
                result = event.result
    if result.stop in ("model_error", "deadline"):
        print(f"{case.id}: {result.detail}", file=sys.stderr)
    return {"steps": steps, "stop": result.stop, "answer": result.answer}


class UntilValid(LocalModel):
    """Ends the task once calls have run, since the answer after them is not scored."""

    async def _astream(self, messages: Any, *args: Any, **kwargs: Any) -> Any:
        if any(message.type == "tool" and message.status != "error" for message in messages):
            yield ChatGenerationChunk(message=AIMessageChunk("(not asked)"))
            return
        async for chunk in super()._astream(messages, *args, **kwargs):
            yield chunk


RUNS: dict[str, Callable[[Case, LocalModel], Json]] = {"recipe": run_recipe, "agent": run_agent}


def parsed_as_on_the_card(case: Case, reply: Json) -> list[Call]:
    found = re.search(r"<tool_call>(.*?)</tool_call>", reply["text"], re.DOTALL)
    try:
        return [(c["name"], dict(c["arguments"])) for c in json.loads(found[1])] if found else []
    except (ValueError, TypeError, KeyError):
        return []


def read_by_checkrein(case: Case, reply: Json) -> list[Call]:
    schemas = {each["name"]: each["parameters"] for each in case.functions}
    return [(c.name, c.args) for c in read_reply(AIMessage(reply["text"]), schemas).calls]


def first_step(case: Case, reply: Json) -> list[Call]:
    return [call for step in reply["steps"] if step["step"] == 1 for call in step["calls"]]


def first_valid(case: Case, reply: Json) -> list[Call]:
    """The calls that ran, of the first step in which any did."""
    for step in reply["steps"]:
        if not all(step["errors"]):
            ended = zip(step["calls"], step["errors"], strict=True)
            return [call for call, error in ended if not error]
    return []


ROWS = [
    ("The model card's recipe", "recipe", parsed_as_on_the_card),
    ("Its replies, read by checkrein", "recipe", read_by_checkrein),
    ("checkrein, first step", "agent", first_step),
    (f"checkrein, within {STEPS} steps", "agent", first_valid),
]


def table(cases: list[Case], stored: dict[tuple[str, str], Json]) -> str:
    lines = [f"| | {' | '.join(CATEGORIES)} | total |", "|---" * (len(CATEGORIES) + 2) + "|"]
    for title, layer, calls in ROWS:
        marks = {
            category: [
                case.accepts(calls(case, stored[layer, case.id]))
                for case in cases
                if case.category == category and (layer, case.id) in stored
            ]
            for category in CATEGORIES
        }
        if every := [mark for each in marks.values() for mark in each]:
            cells = " | ".join(f"{sum(each)}/{len(each)}" for each in [*marks.values(), every])
            lines.append(f"| {title} | {cells} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", type=int, default=20, help="cases of each category")
    parser.add_argument("--skip", type=int, default=0, help="tune on cases past the first 20")
    parser.add_argument("--layers", default="recipe,agent", help=f"any of {','.join(RUNS)}")
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, or a folder")
    parser.add_argument("--store", type=Path, default=Path(tempfile.gettempdir(), "bfcl.jsonl"))
    parser.add_argument("--minutes", type=float, default=1e9, help="stop after this long")
    options = parser.parse_args()
    layers = [layer for layer in options.layers.split(",") if layer]
    if unknown := set(layers) - set(RUNS):
        parser.error(f"there is no layer {min(unknown)!r}")
    try:
        cases = load(options.folder, options.each, options.skip)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. FOLDER holds the BFCL cases.")

    warnings.simplefilter("ignore")  # the cases' descriptions are not ours to improve
    options.store.touch()
    rows = map(json.loads, options.store.read_text(encoding="utf-8").splitlines())
    stored = {(row["layer"], row["id"]): row for row in rows}
    model, end = UntilValid(options.model), time.monotonic() + 60 * options.minutes
    for layer, case in ((layer, case) for layer in layers for case in cases):
        if (layer, case.id) in stored or time.monotonic() > end:
            continue
        started = time.monotonic()
        row = {**RUNS[layer](case, model), "layer": layer, "id": case.id}
        stored[layer, case.id] = row = {"seconds": round(time.monotonic() - started, 1), **row}
        with options.store.open("a", encoding="utf-8") as store:
            print(json.dumps(row), file=store)
        print(f"{layer} {case.id} {row['seconds']} s", file=sys.stderr)
    print(table(cases, stored))


if __name__ == "__main__":
    main()
