"""What a small model is shown, and how far it is leant towards or away from a call."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from checkrein.models.listing import Offer, list_tools, parameters
from checkrein.models.local.grounding import CHINESE
from checkrein.models.protocol import Turn, as_chat, instructions, turns
from checkrein.state.history import receipt

# Added to the logit of the token that opens a call. Left alone, the model calls a tool even for
# "hello", makes up the answer to a follow-up, skips a search that it needs, and calls again when
# it has its result.
_AT_FIRST = -2.5
_ON_A_FOLLOW_UP = 1.5
_WITH_A_SEARCH = 2.0
_AFTER_RESULTS = -3.0
_IN_DOUBT = -2.8  # on top of the first two

# The order and the shape of the call are those that the default model was trained on.
_RULES = """\
You are an expert in calling functions. Given a question and a set of functions, make the one or \
more calls that achieve its purpose. If none of the functions can be used, or the question lacks \
required parameters, say so and refuse.

You have access to the following tools:
<tools>
{tools}
</tools>

The output MUST follow this format, with NO other text. If no call is needed, leave the list empty.
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more tool calls as required)
]</tool_call>"""
# What the model is told after results, and the first words of its answer. Free to open as it
# likes, it repeats the request or apologises. It repeats a Chinese one whenever it sees it twice.
_FOUND = "Answer from these results, in a sentence: {}", "The results show that"
_FOUND_IN_CHINESE = "根据这些结果，用一句话回答。", "结果显示，"
_DONE = "That was carried out. Tell me in a sentence what was done.", "That is done:"
_FAILED = (
    "That failed. Correct the call, or say what went wrong. The question was: {}",
    "The request failed because",
)
# Once the model has read its own refusal, it refuses whatever comes next.
_DECLINED = re.compile(r"The query (cannot|could not) be answered[^\n]*")
_CORRECTABLE = {"invalid_arguments", "unknown_tool", "too_large"}
_QUERY_NAMES = {"query", "q", "question", "keywords"}
_LONGEST_QUERY = 60


@dataclass(frozen=True)
class Prompt:
    chat: list[dict[str, str]]
    tools: Sequence[dict[str, Any]] = ()
    opening: str | None = ""  # the first words of prose, or None if there must be a call
    lean: float = 0.0
    said: str | None = None  # if given, a call must take its values from this, or is doubted

    def in_doubt(self) -> "Prompt":
        """Only a call that the model is sure of survives this."""
        return replace(self._again(), lean=self.lean + _IN_DOUBT, said=None)

    def in_prose(self) -> "Prompt":
        return replace(self._again(), tools=(), lean=0.0, said=None)

    def _again(self) -> "Prompt":
        """The engine reuses what it has read only for a prompt that differs from the last."""
        *before, last = self.chat
        return replace(self, chat=[*before, {**last, "content": last["content"] + "\n"}])


def prompt(messages: Sequence[BaseMessage], offer: Offer) -> Prompt:
    written = [turn for turn in turns(messages, _plain) if not _declines(turn)]
    system = instructions(messages)
    request = next((turn.text for turn in reversed(written) if turn.role == "user"), "")
    first = all(turn.role == "user" for turn in written)
    results = _last_results(messages)
    told, opening = _wording(results, request)
    if results and not offer.forced:
        written.append(Turn("user", told.format(request)))
    rules = _RULES.format(tools=list_tools(offer.tools)) if offer.tools else ""
    chat = as_chat(f"{system}\n\n{rules}".strip(), written)
    tools = [_searching_for(request, tool) for tool in offer.tools] if first else offer.tools

    if offer.forced:
        return Prompt(chat, tools, opening=None)
    if results:
        errors = [error_of(result).get("code") for result in results]
        correctable = all(errors) and not _CORRECTABLE.isdisjoint(errors)
        return Prompt(chat, tools, opening, 0.0 if correctable else _AFTER_RESULTS)
    if any(map(_query_name, tools)):  # only a search can tell whether a search helps
        return Prompt(chat, tools, lean=_WITH_A_SEARCH)
    said = "\n".join([system, *(turn.text for turn in written)])
    return Prompt(chat, tools, lean=_AT_FIRST if first else _ON_A_FOLLOW_UP, said=said)


def _declines(turn: Turn) -> bool:
    return turn.role == "assistant" and bool(_DECLINED.fullmatch(turn.text))


def _wording(results: list[ToolMessage], request: str) -> tuple[str, str]:
    if all(map(error_of, results)):
        return _FAILED
    # Asked for an answer after a write, the model says that the user can go and do it.
    if all("action" in receipt(result) for result in results):
        return _DONE
    chinese = len(CHINESE.findall(request)) > len(re.findall("[A-Za-z]+", request))
    return _FOUND_IN_CHINESE if chinese else _FOUND


def _query_name(tool: dict[str, Any]) -> str | None:
    required = parameters(tool).get("required", [])
    return required[0] if len(required) == 1 and required[0] in _QUERY_NAMES else None


def _searching_for(request: str, tool: dict[str, Any]) -> dict[str, Any]:
    """The model translates a Chinese query and finds nothing, so its first is the question."""
    name, schema = _query_name(tool), parameters(tool)
    fields = schema.get("properties", {})
    text = fields.get(name, {}).get("type") == "string"
    if not (text and CHINESE.search(request) and len(request) <= _LONGEST_QUERY):
        return tool
    return {**tool, "parameters": {**schema, "properties": {**fields, name: {"const": request}}}}


def _last_results(messages: Sequence[BaseMessage]) -> list[ToolMessage]:
    results = []
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            break
        results.append(message)
    return results


def error_of(result: ToolMessage) -> dict[str, Any]:
    """Empty if the call worked. A failure in another form than ours may be a wrong call."""
    with suppress(ValueError, RecursionError):
        match json.loads(result.text):
            case {"error": {"code": str()} as error}:
                return dict(error)
    return {"code": "invalid_arguments"} if result.status == "error" else {}


def _plain(result: str) -> str:
    """A JSON result as `name: value` lines: fewer tokens, and no escapes to misread."""
    try:
        return "\n".join(_lines(json.loads(result, parse_float=str, parse_int=str))).strip()
    except (ValueError, RecursionError):
        return result


def _lines(value: Any, label: str = "") -> Iterator[str]:
    if isinstance(value, dict) and value:
        yield from [label.rstrip()] if label else []
        for name, inner in value.items():
            yield from _lines(inner, f"{name}: ")
    elif isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        yield from [label.rstrip()] if label else []
        for each in value:
            yield from _lines(each)
            yield ""
    elif isinstance(value, list) and value:
        yield label + ", ".join(line for each in value for line in _lines(each))
    else:
        yield label + (value if isinstance(value, str) else json.dumps(value))
