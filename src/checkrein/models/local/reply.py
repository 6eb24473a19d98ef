"""One reply of the embedded model, from the conversation to its last chunk."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    ToolMessage,
)
from langchain_core.messages.ai import UsageMetadata

from checkrein.models.listing import Offer
from checkrein.models.local.engine import Ask
from checkrein.models.local.grammar import INVENTED, grammar
from checkrein.models.local.grounding import grounded
from checkrein.models.local.process import Event
from checkrein.models.local.prompt import Prompt, error_of, prompt
from checkrein.models.protocol import OPEN, Call, Holdback, call_chunks, read_calls


def write_reply(
    messages: Sequence[BaseMessage],
    offer: Offer,
    sampling: dict[str, Any],
    ask: Ask,
    report: Callable[[AIMessageChunk], None],
) -> None:
    """Report prose as it is written, and calls only once they are whole."""
    endings: list[Event] = []

    def generate(asked: Prompt) -> str:
        gate = Holdback(prose=not asked.tools)
        ending = ask(
            "generate",
            lambda event: report(AIMessageChunk(content=gate.feed(event["text"]))),
            messages=asked.chat,
            grammar=_grammar(asked) if offer.tools or asked.opening else None,
            lean={OPEN[0]: asked.lean} if asked.tools and asked.lean else {},
            **sampling,
        )
        endings.append(ending)
        return gate.held

    asked = prompt(messages, offer)
    held = generate(asked)
    if asked.said is not None and _doubtful(held, asked.tools, asked.said):
        held = generate(asked := asked.in_doubt())
    calls = read_calls(held)
    made = _made(messages)
    if calls and not offer.forced and all(call in made for call in calls):
        held, calls = generate(asked.in_prose()), []  # it has these results already

    # Callers size their next prompt by `input_tokens`, so the conversation is counted once.
    read, written = endings[-1]["input_tokens"], sum(end["output_tokens"] for end in endings)
    finish = "tool_calls" if calls else endings[-1]["finish_reason"]
    last = AIMessageChunk(
        content="" if calls else held,
        tool_call_chunks=call_chunks(calls),
        usage_metadata=UsageMetadata(
            input_tokens=read, output_tokens=written, total_tokens=read + written
        ),
        response_metadata={"finish_reason": finish},
        chunk_position="last",
    )
    report(last)


def _grammar(asked: Prompt) -> str:
    return grammar(asked.tools, asked.opening, any_name=asked.said is not None)


def _doubtful(held: str, tools: Sequence[dict[str, Any]], said: str) -> bool:
    calls = read_calls(held)
    return not grounded(calls, tools, said) if calls else INVENTED in held


def _made(messages: Sequence[BaseMessage]) -> list[Call]:
    """The calls since the user last spoke, but for those that are worth trying again."""
    made: dict[str | None, Call] = {}
    for message in messages:
        if isinstance(message, HumanMessage):
            made = {}
        elif isinstance(message, AIMessage):
            made |= {call["id"]: (call["name"], call["args"]) for call in message.tool_calls}
        elif isinstance(message, ToolMessage) and error_of(message).get("retryable"):
            made.pop(message.tool_call_id, None)
    return list(made.values())
