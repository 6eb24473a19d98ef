"""How SmolLM2 is asked. It is too small to choose well between a call and an answer."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from checkrein.models.listing import BoundTools, list_tools, parameters
from checkrein.models.local.grammar import INVENTED
from checkrein.models.local.grounding import CHINESE, grounded
from checkrein.models.local.prompt import PROSE, Prompt
from checkrein.models.protocol import (
    OPEN,
    TextCall,
    TextTurn,
    as_chat,
    instructions,
    read_calls,
    turns,
)
from checkrein.state.history import receipt

# Added to the logit of the token that opens a call. Left alone, the model calls a tool even for
# "hello", makes up the answer to a follow-up, skips a search that it needs, and calls again when
# it has its result.
_AT_FIRST = -2.5
_ON_A_FOLLOW_UP = 1.5
_WITH_A_SEARCH = 2.0
_AFTER_RESULTS = -3.0
_IN_DOUBT = -2.8  # on top of the first two

# The order and the shape of the call are those that it was trained on.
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
# Beside the rules above, all that it says without a call is that the tools cannot answer.
_WITHOUT_TOOLS = (
    "You are a helpful assistant. Reply briefly. "
    "If the user needs records, live data or an action, say that you cannot do that."
)
# A reply that opens in lower case is a call without its tags, and one in quotes an echo.
_FIRST_WORD = r"/[^<\x22a-z\s]\S{0,20}/"
# Offered a search, the model wants it as much for a greeting as for a question in Chinese, so no
# lean can tell the two apart.
_GREETING = re.compile(
    r"(?:hello|hi|hey|good (?:morning|afternoon|evening)|how are you|thanks|thank you|goodbye|bye"
    r"|there|[你您]好|早上好|下午好|晚上好|谢谢你?|再见|\W)+",
    re.IGNORECASE,
)
_CORRECTABLE = {"invalid_arguments", "unknown_tool", "too_large"}
_QUERY_NAMES = {"query", "q", "question", "keywords"}
_LONGEST_QUERY = 60


def steered(
    messages: Sequence[BaseMessage], offer: BoundTools, generate: Callable[[Prompt], str]
) -> str:
    """Have the model reply, more than once if need be, and give the text of its calls."""
    system, written = instructions(messages), turns(messages, _plain)
    request = next((turn.text for turn in reversed(written) if turn.role == "user"), "")
    shown = _without_plain_replies(written)
    first = all(turn.role == "user" for turn in shown)
    tools = [_searching_for(request, tool) for tool in offer.tools] if first else offer.tools
    rules = _RULES.format(tools=list_tools(offer.tools)) if tools else ""
    with_rules = f"{system}\n\n{rules}".strip()
    results = _last_results(messages)

    if offer.forced or not (tools or results):
        return generate(Prompt(as_chat(with_rules, written), tools))
    if results:
        told, opening = _wording(results, request)
        chat = as_chat(with_rules, [*written, TextTurn("user", told.format(request))])
        prose = rf"{json.dumps(opening, ensure_ascii=False)} /(.|\n)*/"
        prompt = Prompt(chat, tools, prose, 0.0 if _correctable(results) else _AFTER_RESULTS)
        return _unless_made(prompt, _made(messages), generate)

    choice = Prompt(as_chat(with_rules, shown), tools, _FIRST_WORD, draft=True)
    if not any(map(_query_name, tools)):
        said = "\n".join([system, *(turn.text for turn in written)])
        lean = _AT_FIRST if first else _ON_A_FOLLOW_UP
        held = _if_sure(replace(choice, lean=lean), said, generate)
    elif _GREETING.fullmatch(request):
        held = ""
    else:  # only a search can tell whether a search helps
        held = generate(replace(choice, lean=_WITH_A_SEARCH))
    if held.startswith(OPEN[0]):
        return held
    return generate(Prompt(as_chat(f"{system}\n\n{_WITHOUT_TOOLS}".strip(), written), prose=PROSE))


def _without_plain_replies(written: list[TextTurn]) -> list[TextTurn]:
    """Drop the replies that neither made a call nor followed a result.

    Shown that it once answered without a call, even to a greeting, the model stops calling.
    """
    return [
        turn
        for before, turn in pairwise([TextTurn("user", ""), *written])
        if turn.role != "assistant" or before.role == "results" or OPEN in turn.text
    ]


def _unless_made(prompt: Prompt, made: list[TextCall], generate: Callable[[Prompt], str]) -> str:
    """If the model only repeats calls whose results it has, ask it for an answer instead."""
    held = generate(prompt)
    calls = read_calls(held)
    repeated = calls and all(call in made for call in calls)
    return generate(replace(_again(prompt), tools=())) if repeated else held


def _if_sure(prompt: Prompt, said: str, generate: Callable[[Prompt], str]) -> str:
    """Generate a reply, and ask again with a bias against calls if its call is doubtful.

    A call is doubtful if it names no real tool, or has values that are not in `said`.
    """
    held = generate(replace(prompt, any_name=True))
    calls = read_calls(held)
    doubtful = not grounded(calls, prompt.tools, said) if calls else INVENTED in held
    return generate(replace(_again(prompt), lean=prompt.lean + _IN_DOUBT)) if doubtful else held


def _again(prompt: Prompt) -> Prompt:
    """Return the prompt with a line break added, for asking a second time.

    The engine reuses what it has read only for a prompt that differs from the last.
    """
    *before, last = prompt.chat
    return replace(prompt, chat=[*before, {**last, "content": last["content"] + "\n"}])


def _made(messages: Sequence[BaseMessage]) -> list[TextCall]:
    """Return the calls since the user last spoke, except those that are worth trying again."""
    made: dict[str | None, TextCall] = {}
    for message in messages:
        if isinstance(message, HumanMessage):
            made = {}
        elif isinstance(message, AIMessage):
            made |= {call["id"]: (call["name"], call["args"]) for call in message.tool_calls}
        elif isinstance(message, ToolMessage) and _error(message).get("retryable"):
            made.pop(message.tool_call_id, None)
    return list(made.values())


def _correctable(results: list[ToolMessage]) -> bool:
    codes = [_error(result).get("code") for result in results]
    return all(codes) and not _CORRECTABLE.isdisjoint(codes)


def _wording(results: list[ToolMessage], request: str) -> tuple[str, str]:
    if all(map(_error, results)):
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
    """Fix a search tool's query to the user's own words, if those are short and Chinese.

    Otherwise the model translates the query, and finds nothing.
    """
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


def _error(result: ToolMessage) -> dict[str, Any]:
    """Return a result's error, or an empty dict if the call worked.

    A failure in another form than ours counts as wrong arguments.
    """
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
