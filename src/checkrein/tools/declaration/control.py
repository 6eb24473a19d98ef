"""The program's own tools. They act on the thread, not on the world, and cost no attempt."""

from typing import Annotated

from pydantic import BaseModel, Field

from checkrein.tools.arguments import Arguments
from checkrein.tools.declaration.contract import Contract


class _ReadResult(BaseModel):
    source: Annotated[str, Field(description="The result's source id, such as S3.")]
    path: str = ""
    offset: Annotated[int, Field(ge=0)] = 0


class _FindTools(BaseModel):
    query: Annotated[str, Field(description="What the tool should do.")]


class _PinFinding(BaseModel):
    finding: Annotated[str, Field(max_length=500)]
    quotation: Annotated[str, Field(max_length=500, description="Exact words from the source.")]
    source: Annotated[str, Field(description="A source id, such as S3.")]


class _Reason(BaseModel):
    reason: str


def _control(name: str, description: str, schema: type[BaseModel]) -> Contract:
    return Contract(
        name=name,
        description=description,
        effect="read",
        outside=False,
        arguments=Arguments(schema),
        function=lambda values, _: values,  # the graph acts on the validated values
    )


READ_RESULT = _control(
    "read_result",
    "Read the next page of a long result, or read an earlier result again.",
    _ReadResult,
)
FIND_TOOLS = _control(
    "find_tools", "Search for more tools when none of those on offer fits.", _FindTools
)
PIN_FINDING = _control(
    "pin_finding", "Keep a finding in view for later, with the words that support it.", _PinFinding
)
REFUSE = _control("refuse", "End the task because it cannot or must not be done.", _Reason)
HAND_OFF = _control("hand_off", "End the task and pass it to a person.", _Reason)
FINAL_ANSWER = "final_answer"


def final_answer(output: type[BaseModel]) -> Contract:
    return _control(FINAL_ANSWER, "Give the final answer, once you have all that it needs.", output)


NAMES = {FINAL_ANSWER, *(c.name for c in (READ_RESULT, FIND_TOOLS, PIN_FINDING, REFUSE, HAND_OFF))}
