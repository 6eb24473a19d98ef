"""What a type checker knows about an agent. Check it with `mypy --strict examples/typed.py`."""

from typing import assert_never, assert_type

from pydantic import BaseModel

from checkrein import Agent, Result, tool
from checkrein.testing import ScriptedModel, call


class Stock(BaseModel):
    item: str
    units: int


@tool(effect="read", outside=False)
def count(item: str) -> int:
    """Count the units of an item in the warehouse."""
    return 42


def build() -> Agent[Stock]:
    """The model is scripted, so this runs with no provider."""
    script = [call("count", item="tea"), call("final_answer", item="tea", units=42)]
    return assert_type(Agent(ScriptedModel(script), [count], output=Stock), Agent[Stock])


def report(result: Result[Stock]) -> None:
    assert_type(result.output, Stock | None)
    if result.output is None:  # any stop but `answered`
        print(f"{result.stop}: {result.detail}")
    else:
        print(f"{result.output.units} units of {result.output.item}")


def watch(agent: Agent[Stock], task: str) -> None:
    """In each branch, the event has only the fields of its type."""
    for event in agent.stream(task):
        if event.type == "text":
            print(event.text, end="")
        elif event.type == "call":
            print(f"calling {event.tool} with {event.args}")
        elif event.type == "result":
            print(f"{event.tool}: {event.error or 'ok'}")
        elif event.type == "stop":
            report(assert_type(event.result, Result[Stock]))
        else:
            assert_never(event)


if __name__ == "__main__":
    report(assert_type(build().run("How much tea is left?"), Result[Stock]))
    watch(build(), "How much tea is left?")
