"""Any model but SmolLM2 is asked through its own chat template, and is not steered."""

import json

import pytest
from langchain_core.exceptions import ModelError
from support.embedded import MESSAGES, rig  # noqa: F401

from checkrein import Agent, tool
from checkrein.errors import CheckreinError

# ruff: noqa: F811

WITH_TOOLS = (
    "{% if tools %}Tools: {{ tools | tojson }}. "
    'Write <tool_call>{"name": ..., "arguments": ...}</tool_call>.{% endif %}\n'
    "Thinking: {{ enable_thinking }}\n"
    "{% generation %}" + MESSAGES + "{% endgeneration %}"
)
OSLO, LIMA = ({"name": "get_weather", "arguments": {"city": city}} for city in ("Oslo", "Lima"))


@tool(effect="read", outside=False)
def get_weather(city: str) -> str:
    """Get the weather of a city today."""
    return f"21 degrees in {city}"


def model(rig, template):
    (rig.weights / "chat_template.jinja").write_text(template)
    return rig.model()


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


@pytest.mark.parametrize(
    ("template", "calls", "listing"),
    [
        (WITH_TOOLS, tagged(OSLO, LIMA), 'Tools: [{"type": "function"'),
        (MESSAGES, f"<tool_call>{json.dumps([OSLO, LIMA])}</tool_call>", "You can use these tools"),
    ],
    ids=["its own form", "the text protocol"],
)
def test_a_round_trip_has_no_bias_and_no_set_words(rig, template, calls, listing):
    rig.play(calls, "Both are warm.")
    result = Agent(model(rig, template), [get_weather]).run("Are the two capitals warm?")
    assert (result.answer, result.usage.calls) == ("Both are warm.", 2)
    first, second = rig.asked("generate")
    assert listing in first["prompt"]
    assert second["messages"][-2] == {"role": "assistant", "content": calls}
    assert "21 degrees in Lima" in second["messages"][-1]["content"]
    assert first["logit_bias"] is second["logit_bias"] is None
    assert first["grammar"] == second["grammar"]


def test_a_forced_choice_leaves_no_room_for_prose(rig):
    for choice in ("auto", "required"):
        model(rig, WITH_TOOLS).bind_tools([get_weather], tool_choice=choice).invoke("Hi")
    assert ["PROSE" in asked["grammar"] for asked in rig.asked("generate")] == [True, False]


def test_a_tag_that_is_one_token_is_named_by_its_number(rig):
    added = [{"id": 71, "content": "<tool_call>"}, {"id": 72, "content": "</tool_call>"}]
    (rig.weights / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    model(rig, WITH_TOOLS).bind_tools([get_weather]).invoke("Hi")
    assert r'<[71]> "\n" body "\n" <[72]>' in rig.asked("generate")[0]["grammar"]


def test_tags_inside_an_argument_stay_as_they_are(rig):
    city = "a</tool_call> <tool_call>b"
    rig.play(tagged({"name": "get_weather", "arguments": {"city": city}}))
    reply = model(rig, WITH_TOOLS).bind_tools([get_weather]).invoke("Hi")
    assert [call["args"] for call in reply.tool_calls] == [{"city": city}]


def test_thinking_is_turned_off(rig):
    model(rig, WITH_TOOLS).invoke("Hi")
    assert "Thinking: False" in rig.asked("generate")[0]["prompt"]


@pytest.mark.parametrize(
    "given",
    [MESSAGES, [{"name": "rag", "template": "?"}, {"name": "default", "template": MESSAGES}]],
    ids=["one", "several"],
)
def test_the_template_may_stand_in_the_tokenizers_settings(rig, given):
    (rig.weights / "chat_template.jinja").unlink()
    (rig.weights / "tokenizer_config.json").write_text(json.dumps({"chat_template": given}))
    assert rig.model().invoke("Hi").text == "Hi"


def test_a_model_with_no_template_is_refused(rig):
    (rig.weights / "chat_template.jinja").unlink()
    with pytest.raises(CheckreinError, match="no chat template"):
        rig.model().load()


def test_a_templates_refusal_is_passed_on(rig):
    with pytest.raises(ModelError, match="No system role"):
        model(rig, "{{ raise_exception('No system role') }}").invoke("Hi")


def test_a_template_gets_no_access_to_python(rig):
    with pytest.raises(ModelError, match="unsafe"):
        model(rig, "{{ messages.__class__.__mro__ }}").invoke("Hi")
