"""Calls written as text: which run, which are answers, and which are asked for again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from support.replies import ANSWERS, ASKED_AGAIN, CALLS, FORMS, OSLO, SCHEMAS, H, J

from checkrein.models.reading import read_reply
from checkrein.models.reading.live import LiveText
from checkrein.runtime.sizes import MAX_CHARACTERS


def read(text, finish="stop", schemas=SCHEMAS):
    return read_reply(AIMessage(text, response_metadata={"finish_reason": finish}), schemas)


def runnable(reading):
    return [(c.name, c.args) for c in reading.calls if not c.problem and c.name in SCHEMAS]


def streamed(text, size):
    live = LiveText(SCHEMAS)
    early = "".join(live.feed(text[i : i + size]) for i in range(0, len(text), size))
    return early, early + live.finish(read(text).text)


@pytest.mark.parametrize(("text", "expected"), CALLS)
def test_a_call_written_as_text_is_read_and_recorded_as_a_repair(text, expected):
    reading = read(text)
    assert (runnable(reading), reading.feedback) == (expected, None)
    assert len(reading.calls) == len(expected)
    assert reading.repairs
    assert not set(reading.text) & set("{[")


@pytest.mark.parametrize("text", ANSWERS)
def test_a_call_that_is_only_shown_is_an_answer(text):
    reading = read(text)
    assert (reading.calls, reading.feedback) == ([], None)
    assert text.endswith(reading.text)
    assert reading.text == text or any(
        mark in text for mark in ("</think>\n", "THINK", "Action: None", "Final", "<|", "[]<")
    )


@pytest.mark.parametrize("text", ASKED_AGAIN)
def test_a_reply_that_is_neither_runs_nothing_and_is_no_answer(text):
    reading = read(text)
    assert runnable(reading) == []
    assert reading.feedback or reading.calls


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_no_prefix_runs_anything_but_the_whole_call(text):
    arguments_end = text.index("Oslo") + len("Oslo")
    for end in range(len(text)):
        assert read(text[:end], "length").calls == []
        # Servers that stop on a closing tag leave it out; all that can be missing is such a tag.
        allowed = [[], [OSLO]] if end > arguments_end else [[]]
        assert runnable(read(text[:end])) in allowed, text[:end]


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_no_form_runs_when_it_is_quoted_declined_or_only_thought_of(text):
    for setting in (
        "For example:\n{}",
        "它的格式是这样的：\n{}\n服务端会解析它。",
        "I will not run this:\n{}",
        "<think>\n{}\n</think>\nHello.",
        "The syntax:\n````\n{}\n````\nHope that helps.",
    ):
        reading = read(setting.format(text))
        assert (reading.calls, reading.feedback) == ([], None), setting


def test_feedback_shows_the_shape_and_not_the_bad_text():
    feedback = read('<tool_call>{"name": "get_weather", "arguments": {"town" Oslo}}').feedback
    assert '{"city": string, "date": string (optional)}' in feedback
    assert "Oslo" not in feedback


def test_an_answer_cut_at_the_length_limit_is_no_answer():
    assert "cut off" in read("The three reasons are, first", "length").feedback


def test_with_no_tools_json_is_always_an_answer_and_markup_never():
    assert read(J, schemas={}).text == J
    assert read(H, schemas={}).calls


def test_a_reply_past_the_size_limit_is_refused():
    assert "characters" in read("a" * (MAX_CHARACTERS + 1)).feedback


PIECES = sorted({text[i : i + 9] for text in FORMS.values() for i in range(0, len(text), 9)})
SOUP = st.lists(st.sampled_from([*PIECES, *FORMS.values()]) | st.text(max_size=4)).map("".join)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(SOUP, st.integers(1, 9))
def test_no_text_crashes_a_reader(text, size):
    reading = read(text)
    assert reading.calls or reading.feedback or reading.text
    assert not (reading.calls and reading.feedback)
    streamed(text, size)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_markup_never_streams_as_text(size):
    for text in FORMS.values():
        if not text.startswith("Thought"):
            assert streamed(f"Let me check.\n{text}", size)[1] == "Let me check.", text
        assert "Oslo" not in streamed(text, size)[1], text
    for text, _ in CALLS:
        if "<think>" in text or "</think>" not in text:
            assert streamed(text, size)[1] == read(text).text
    for text in ASKED_AGAIN:
        assert not set(streamed(text, size)[0]) & set("<{[@⟦✿"), text


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_an_answer_streams_as_exactly_its_text(size):
    for text in ANSWERS:
        assert streamed(text, size)[1] == read(text).text


def test_prose_and_code_stream_before_the_reply_ends():
    text = (
        "See [1], where a < b.\n```python\nx = {'a': [1]}\n```\nThen run `make`. " + "好的。" * 40
    )
    early, _ = streamed("<think>Hm.</think>\n" + text, 2)
    assert early == text
