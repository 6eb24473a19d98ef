"""Small pieces that many tests share."""

import json

from langchain_core.messages import AIMessage, ToolMessage

from checkrein import Agent, tool
from checkrein.testing import ScriptedModel


def scripted(script, *tools, **options):
    """An agent on a scripted model, and that model."""
    model = ScriptedModel(script)
    return Agent(model, tools, **options), model


def results(result):
    """What each call's result told the model."""
    messages = getattr(result, "messages", result)
    return [json.loads(m.content) for m in messages if isinstance(m, ToolMessage)]


def codes(result):
    return [each.get("error", {}).get("code") for each in results(result)]


def assert_valid(messages):
    """Each call is answered exactly once, straight after it, and no id is used twice."""
    waiting, seen = [], set()
    for message in messages:
        if isinstance(message, ToolMessage):
            assert message.tool_call_id in waiting, f"a result without its call: {message}"
            waiting.remove(message.tool_call_id)
            assert message.content
            continue
        assert not waiting, f"calls without results: {waiting}"
        if isinstance(message, AIMessage):
            waiting = [call["id"] for call in message.tool_calls]
            assert all(waiting) and len({*waiting} - seen) == len(waiting)
            seen.update(waiting)
    assert not waiting


def lookup_tool(seen=None, **options):
    @tool(effect="read", **{"outside": False} | options)
    def lookup(key: str, limit: int = 3) -> str:
        """Look up the value that is stored under a key."""
        if seen is not None:
            seen.append(key)
        return f"value of {key}"

    return lookup
