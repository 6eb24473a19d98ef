"""Repairs to native calls: each has one possible meaning, and each is recorded."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, message_to_dict, messages_from_dict
from support.replies import FIELD_REPLIES, SCHEMAS, H

from checkrein.models.envelope import Completion
from checkrein.models.reading import expected_shape, read_reply

ORDER = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "amount": {"type": "number"},
        "count": {"type": "integer"},
        "rush": {"type": "boolean"},
        "size": {"enum": ["S", "L"]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}},
        "params": {"type": "object"},
        "anything": {},
    },
    "$defs": {
        "Line": {
            "properties": {"sku": {"type": "string"}, "n": {"type": "integer"}},
            "required": ["sku"],
        }
    },
}
TOOLS = {**SCHEMAS, "order": ORDER}
OSLO = {"city": "Oslo"}


def received(message, finish="tool_calls"):
    body = {"choices": [{"message": message, "finish_reason": finish}]}
    completion = Completion()
    completion.feed(json.dumps(body).encode())
    completion.feed(None)
    return completion.message()


def read(name, arguments, finish="tool_calls", tools=TOOLS):
    call = {"id": "a", "function": {"name": name, "arguments": arguments}}
    return read_reply(received({"tool_calls": [call]}, finish), tools).calls


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Oslo",}',
        "{city: 'Oslo'}",
        "｛“city”：“Oslo”｝",
        '{"city": "Oslo" "date": null}',
        '{"city": "Oslo", // the capital\n"date": None}',
        '{"city": "Oslo"}}',
        '{"city": "Oslo"}\n</tool_call>',
        '```json\n{"city": "Oslo"}\n```',
        '{}{"city": "Oslo"}',
        '{"city": "Oslo"}{"city": "Oslo"}',
        '{"city": "Oslo"}""',
        '[{"city": "Oslo"}]',
        '{"arguments": {"city": "Oslo"}}',
        '{"arguments": "{\\"city\\": \\"Oslo\\"}"}',
        '{"name": "get_weather", "parameters": {"city": "Oslo"}}',
        '{"type": "object", "properties": {"city": "Oslo"}}',
        '{"get_weather": {"city": "Oslo"}}',
        '{"City": "Oslo"}',
        '{"": "", "city": "Oslo"}',
        '{\\"city\\": \\"Oslo\\"}',
        '{\\n  "city": "Oslo"\\n}',
        json.dumps(json.dumps(json.dumps(OSLO))),
    ],
)
def test_a_slip_of_spelling_or_wrapping_is_repaired_and_recorded(arguments):
    (call,) = read("get_weather", arguments)
    assert (call.args, call.problem) == (OSLO, None)
    assert call.repairs


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            {"count": "7", "amount": "12.5", "rush": "True"},
            {"count": 7, "amount": 12.5, "rush": True},
        ),
        ({"count": "７"}, {"count": 7}),
        ({"count": 3.0, "note": 40417}, {"count": 3, "note": "40417"}),
        ({"count": "null", "size": None, "note": None}, {"note": None}),
        ({"lines": '[{"sku": 1, "n": "2"}]'}, {"lines": [{"sku": "1", "n": 2}]}),
        ({"lines": {"sku": "a", "n": None}}, {"lines": [{"sku": "a"}]}),
        ({"params": '{"a": "1"}'}, {"params": {"a": "1"}}),
    ],
)
def test_values_are_fitted_to_the_schema(sent, meant):
    (call,) = read("order", json.dumps(sent))
    assert json.dumps(call.args) == json.dumps(meant)
    assert call.repairs


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("order", {"count": "007", "amount": "1,000", "rush": "yes", "size": "s"}),
        ("order", {"count": 2.5, "note": 1.10, "rush": 1, "amount": True}),
        ("order", {"count": "7]", "amount": "12 // or 13\n", "rush": ""}),
        ("order", {"note": "null", "anything": "7", "lines": '[{"sku": "a"'}),
        ("order", {"params": {"count": 1}}),
        ("order", {"note": "逗号，冒号：“引号”,}"}),
        ("order", {"note": 'Use <tool_call> or <parameter name="x">1</parameter>.'}),
        ("search_knowledge", {"query": None, "k": 99, "tags": "a, b", "unknown": None}),
        ("get_weather", {"city": "Oslo", "City": "Bern"}),
    ],
)
def test_what_has_no_single_meaning_is_left_for_validation(name, sent):
    (call,) = read(name, json.dumps(sent, ensure_ascii=False))
    assert (json.dumps(call.args), call.repairs, call.problem) == (json.dumps(sent), [], None)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Oslo", "city": "Bern"}',
        '[{"city": "Oslo"}, {"city": "Bern"}]',
        '{"city": "Oslo"}{"date": "Monday"}',
        '{"city": "Oslo"}{"city": "Oslo", "date": "Monday"}',
        '{"city": "Oslo"}{"city": "Be',
        '{"city": "Oslo"}, "date": "Monday"}',
        '{"city": "Oslo"} or maybe not',
        '{"city": Oslo}',
        '{"city": "Os"lo"}',
        '{"city": "C:\\data\\new"}',
        '{"city": "Oslo</parameter>"}',
        '{"city": "Oslo<｜tool▁call▁end｜>"}',
        '{"city": 1e999}',
        '"Oslo"',
        'city="Oslo"',
        "7",
        '{"city": %s}' % ("[" * 40 + "]" * 40),
    ],
)
def test_unreadable_arguments_get_a_problem_that_does_not_quote_them(arguments):
    (call,) = read("get_weather", arguments)
    assert call.args == {}
    assert expected_shape(SCHEMAS["get_weather"]) in call.problem
    assert "Oslo" not in call.problem


@pytest.mark.parametrize(
    "name",
    [
        *("functions.get_weather:0", "default_api.get_weather", "GetWeather", "get-weather"),
        *(" get_weather\n", "get_weather<|channel|>commentary", "get_weatherget_weather"),
        *("get_weather()", "get\\_weather", "functions_get_weather", "<tool_call>get_weather"),
    ],
)
def test_a_decorated_name_is_still_the_tools(name):
    (call,) = read(name, json.dumps(OSLO))
    assert (call.name, call.args, bool(call.repairs)) == ("get_weather", OSLO, True)


@pytest.mark.parametrize(
    "name", ["get_wether", "weather", "billing.get_weather", "get.weather", "", "查天气"]
)
def test_a_neighbouring_name_is_never_guessed_and_can_be_replayed(name):
    (call,) = read(name, json.dumps(OSLO))
    assert call.name not in TOOLS
    assert call.name.isascii() and call.name.isidentifier()


def test_a_name_that_fits_two_tools_is_neither():
    tools = {"get_user": {}, "getUser": {}}
    assert read("GetUser", "{}", tools=tools)[0].name not in tools


def test_at_the_length_limit_only_a_closed_call_runs():
    assert read("get_weather", json.dumps(OSLO), "length")[0].problem is None
    assert "cut off" in read("list_cities", "", "length")[0].problem
    parsed = AIMessage(
        "",
        tool_calls=[{"name": "get_weather", "args": OSLO, "id": "a"}],
        response_metadata={"stop_reason": "max_tokens"},
    )
    assert "cut off" in read_reply(parsed, TOOLS).calls[0].problem


def test_a_call_sent_both_natively_and_as_text_runs_once():
    message = AIMessage(
        f"Checking.\n{H}", tool_calls=[{"name": "get_weather", "args": OSLO, "id": "a"}]
    )
    reading = read_reply(message, TOOLS)
    assert (len(reading.calls), reading.text) == (1, "Checking.")


def test_the_legacy_function_call_field_is_a_call():
    message = received({"function_call": {"name": "get_weather", "arguments": json.dumps(OSLO)}})
    assert read_reply(message, TOOLS).calls[0].args == OSLO


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(VALUES, st.booleans())
def test_any_value_arrives_unchanged_and_no_prefix_of_it_runs(value, escaped):
    whole = json.dumps({"anything": value}, ensure_ascii=escaped)
    for spelling in (whole, whole[:-1] + ",}"):
        assert read("order", spelling)[0].args == {"anything": value}
        for end in range(1, len(spelling)):
            assert read("order", spelling[:end])[0].problem


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*"{}[]\"',:\\ 1e-", '"count"', '"lines"', "null", "\\u"])).map(
        "".join
    )
)
def test_no_arguments_crash_the_reader(arguments):
    for call in read("order", arguments):
        json.dumps(call.args, allow_nan=False, ensure_ascii=False).encode()


AMOUNT = {"pay": {"properties": {"amount": {"anyOf": [{"type": "number"}, {"type": "string"}]}}}}


@settings(derandomize=True, deadline=None)
@given(st.from_regex(r"-?[1-9][0-9]{0,24}\.[0-9]{1,24}(e-?[0-9]{1,3})?", fullmatch=True))
def test_a_decimal_keeps_every_digit_however_the_call_is_written(digits):
    texts = [
        f'<tool_call>{{"name": "pay", "arguments": {{"amount": {digits}}}}}</tool_call>',
        f"[pay(amount={digits})]",
        f"<function=pay><parameter=amount>{digits}</parameter></function>",
    ]
    calls = [call for text in texts for call in read_reply(AIMessage(text), AMOUNT).calls]
    calls += read("pay", f'{{"amount": {digits}}}', tools=AMOUNT)
    assert [Decimal(str(call.args["amount"])) for call in calls] == [Decimal(digits)] * 4


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("amount", "3.14159265358979323846", 3.141592653589793),
        ("count", "9007199254740993.0", 9007199254740993),
        ("count", "1.0000000000000000001", None),
        ("count", '"1.0000000000000000001"', "1.0000000000000000001"),
        ("anything", "[0.1234567890123456789]", None),
        ("amount", "1e-400", None),
        ("amount", "1e99999999999999999999", None),
    ],
)
def test_only_a_float_parameter_rounds_a_long_number(name, written, value):
    [call] = read("order", f'{{"{name}": {written}}}')
    assert (call.args.get(name), bool(call.problem)) == (value, value is None)


def test_a_raw_reply_reads_the_same_after_it_was_stored_as_json():
    for case in FIELD_REPLIES:
        raw = received(case["message"], case["finish_reason"])
        (loaded,) = messages_from_dict([json.loads(json.dumps(message_to_dict(raw)))])
        assert read_reply(loaded, SCHEMAS) == read_reply(raw, SCHEMAS)


def test_the_expected_shape_shows_nesting_choices_and_ranges():
    assert '"size": "S" | "L" (optional)' in expected_shape(ORDER)
    assert '[{"sku": string, "n": integer (optional)}, ...]' in expected_shape(ORDER)
    assert "integer 1 to 10" in expected_shape(SCHEMAS["search_knowledge"])
    assert expected_shape(SCHEMAS["list_cities"]) == "{}"
