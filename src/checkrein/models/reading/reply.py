"""Reads one reply.

A missed call costs one step, but a false call may cost money. So in doubt the model is asked again.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import AIMessage

from checkrein.models.reading.arguments import CUT_OFF, BadArguments, Unsendable, read_arguments
from checkrein.models.reading.endings import answer_text, ending_of, provider_calls, refusal_of
from checkrein.models.reading.formats.objects import calls_in
from checkrein.models.reading.names import bare_name, known_name, unknown_name
from checkrein.models.reading.schemas import Schemas, expected_shape
from checkrein.models.reading.text import TextReading, read_text
from checkrein.runtime.jsondata import sendable
from checkrein.runtime.sizes import MAX_CHARACTERS

# The key under which a message keeps its calls as they were sent. LangChain's `tool_calls` is not
# enough: it completes cut-off JSON, and loses the order between valid and invalid calls.
RAW_CALLS = "raw_tool_calls"
REJECTED = "rejected"  # also among its `additional_kwargs`: why the server itself refused its call
TOLD_ACTION_LINES = "told_action_lines"  # in its metadata, if its instructions showed that form

_AGAIN = "Make the tool call again, complete and with nothing after it, or give your final answer."
_UNFINISHED = {
    "cut": "Your reply was cut off at the length limit, and nothing ran. Send a shorter one.",
    "broken": "Your reply broke off before its end, and nothing ran. Send it again.",
}
_DOUBTS = {
    "made": f"Your tool call could not be read, so nothing ran. {_AGAIN}",
    "invented": "You wrote a tool's result yourself, and nothing ran. "
    "Send only the call, then wait for its real result.",
    "untaught": "Nothing ran, because an Action line does not call this tool. To call it, make a "
    "tool call that names each argument. Otherwise give your final answer.",
    "unsure": "It is unclear whether you meant to call a tool, so nothing ran. To call it, send "
    "only the call, with no other text. To show it, put it in a code block between two sentences.",
}


@dataclass(frozen=True)
class ProposedCall:
    """A call that the model asks for. With a `problem`, it is not run and the model is told why."""

    id: str
    name: str
    args: dict[str, Any]
    problem: str | None = None
    repairs: list[str] = field(default_factory=list)
    extra_content: Any = None  # the provider's own data, to be sent back with the call


@dataclass(frozen=True)
class Reading:
    """What a reply means: its text, its calls, or why it must be sent again.

    With no calls, no `feedback` and no `refusal`, `text` is the final answer.
    """

    text: str = ""
    calls: list[ProposedCall] = field(default_factory=list)
    feedback: str | None = None
    repairs: list[str] = field(default_factory=list)
    refusal: str | None = None
    paused: bool = False  # the provider paused its turn: store it, and ask again
    outside: list[str] = field(default_factory=list)  # the tools that the provider ran itself


def read_reply(message: AIMessage, schemas: Schemas, writes: Collection[str] = ()) -> Reading:
    """Read `message`. `schemas` has each tool's parameters, and `writes` names the write tools."""
    reading = _reading(message, schemas, writes)
    return replace(reading, outside=list(dict.fromkeys(provider_calls(message))))


def _reading(message: AIMessage, schemas: Schemas, writes: Collection[str]) -> Reading:
    if refusal := refusal_of(message):
        return Reading(refusal=sendable(refusal))
    if why := message.additional_kwargs.get(REJECTED):
        said = f"The server rejected your reply, and nothing ran: {sendable(str(why))}. {_AGAIN}"
        return Reading(feedback=said + _shapes(f"{why} {message.text}", schemas))
    ending = ending_of(message)
    content = sendable(answer_text(message))
    if len(content) > MAX_CHARACTERS:
        return Reading(feedback=f"Your reply was over {MAX_CHARACTERS:,} characters. Be brief.")
    told = bool(message.response_metadata.get(TOLD_ACTION_LINES))
    text = (
        read_text(content.lstrip("\ufeff"), schemas, writes, told) if content else TextReading("")
    )
    if calls := _native_calls(message, schemas, ending in _UNFINISHED):
        prose = text.prose if content else sendable(message.text)  # commentary announces calls
        return Reading(prose, calls, repairs=["call markup dropped"] if text.spans else [])
    if ending == "paused":
        return Reading(text.prose, paused=True)
    if ending in _UNFINISHED:
        feedback = _UNFINISHED[ending]
    elif text.doubt:
        feedback = _DOUBTS[text.doubt] + _shapes(content, schemas)
    elif text.spans:
        return _written_calls(text, schemas)
    elif ending == "calling":
        feedback = f"Your reply announced a tool call but held none. {_AGAIN}"
    elif not text.prose:
        feedback = (
            "Your reply was empty; reasoning does not count. Call a tool or give your answer."
        )
    else:
        return Reading(text.prose)
    return Reading(text.prose, feedback=feedback)


def _shapes(content: str, schemas: Schemas) -> str:
    named = [name for name in schemas if name in content][:3]
    return "".join(f" {name} takes {expected_shape(schemas[name])}." for name in named)


def _native_calls(message: AIMessage, schemas: Schemas, cut: bool) -> list[ProposedCall]:
    sent: list[Any] = message.additional_kwargs.get(RAW_CALLS) or [
        *message.tool_calls,
        *message.invalid_tool_calls,
    ]
    legacy = message.additional_kwargs.get("function_call")
    if not sent and isinstance(legacy, dict) and any(legacy.values()):
        sent = [{"name": legacy.get("name"), "args": legacy.get("arguments")}]
    calls = []
    for call in sent:
        given = call.get("args")
        # If the reply was cut off, the last call is known to be complete only if its arguments came
        # as text, where the closing brace can be seen.
        doubtful = cut and call is sent[-1] and not (isinstance(given, str) and given.strip())
        first, *others = _proposed(str(call.get("name") or ""), given, schemas, [], doubtful)
        identity = sendable(str(call.get("id") or ""))
        calls += [replace(first, id=identity, extra_content=call.get("extra_content")), *others]
    return calls


def _written_calls(text: TextReading, schemas: Schemas) -> Reading:
    calls = [
        call
        for span in text.spans
        for written in span.calls
        for call in _proposed(written.name, written.arguments, schemas, [*span.repairs])
    ]
    forms = dict.fromkeys(f"call written as text ({span.format.name})" for span in text.spans)
    return Reading(text.prose, calls, repairs=list(forms))


def _proposed(
    written: str, given: Any, schemas: Schemas, repairs: list[str], cut: bool = False
) -> list[ProposedCall]:
    known = known_name(written, schemas)
    name = known or unknown_name(written, schemas)
    if known and known != written:
        repairs.append("tool name respelled")
    schema = schemas[known] if known else {}
    try:
        if cut:
            raise BadArguments(CUT_OFF)
        if isinstance(given, str) and len(given) > MAX_CHARACTERS:
            raise BadArguments(f"The arguments were over {MAX_CHARACTERS:,} characters")
        arguments = read_arguments(given, name, schema, repairs)
    except Unsendable as error:
        advice = "No other spelling helps. Tell the user that this tool cannot take the number."
        return [ProposedCall("", name, {}, f"{error}, so the call did not run. {advice}")]
    except BadArguments as error:
        shape = f" Send them again as {expected_shape(schema)}." if known else ""
        return [ProposedCall("", name, {}, f"{error}, so the call did not run.{shape}")]
    if not known and bare_name(written) in ("multi_tool_use.parallel", "parallel"):
        bundled = [
            call
            for inner in calls_in(arguments, schemas)
            for call in _proposed(inner.name, inner.arguments, schemas, ["parallel wrapper"])
        ]
        if bundled:
            return bundled
    return [ProposedCall("", name, args, None, list(dict.fromkeys(repairs))) for args in arguments]
