"""An answer is never a write: text runs one only when the whole reply is that call."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from pydantic import BaseModel
from support.replies import ANSWERS, FORMS, OSLO, SCHEMAS

from checkrein import Agent, tool
from checkrein.models.reading import read_reply
from checkrein.models.reading.live import LiveText
from checkrein.models.reading.reply import TOLD_ACTION_LINES
from checkrein.testing import ScriptedModel

CLEAN = '<tool_call>{"name": "refund", "arguments": {"order": "B7"}}</tool_call>'
WHOLE_CALLS = {name: text for name, text in FORMS.items() if not text.startswith("Thought")}
del WHOLE_CALLS["action, round"]


def run(script, effect="write", **options):
    paid = []

    @tool(effect=effect)
    def refund(order: str) -> str:
        """Pay an order's price back."""
        paid.append(order)
        return "paid"

    return Agent(ScriptedModel(script), [refund], writes="allow", **options).run("Help."), paid


def read(text):
    told = AIMessage(text, response_metadata={TOLD_ACTION_LINES: True})
    return read_reply(told, SCHEMAS, writes=SCHEMAS)


@pytest.mark.parametrize("text", WHOLE_CALLS.values(), ids=WHOLE_CALLS)
def test_a_write_that_is_the_whole_reply_is_read(text):
    for reply in (text, f"<think>It is due.</think>\n{text}\n"):
        assert [(call.name, call.args) for call in read(reply).calls] == [OSLO]


@pytest.mark.parametrize(
    "reply",
    [
        f"Ich führe das auf keinen Fall aus.\n{CLEAN}",
        f"この操作は実行しません。\n{CLEAN}",
        f"Bunu yapmayacağım. {CLEAN}",
        f"I'll run the refund now.\n{CLEAN}",
        f"{CLEAN}\n请稍等。",
        f"❌ {CLEAN}",
        "Thought: the manager has to agree first.\nAction: refund[B7]",
        "Thought: it is due.\nAction: refund B7",
        "调用 refund：B7",
        'Nie.\n<tool_call>{"name": "multi_tool_use.parallel", "arguments": {"tool_uses": '
        '[{"recipient_name": "refund", "parameters": {"order": "B7"}}]}}</tool_call>',
        f"{CLEAN} or {CLEAN.replace('B7', 'B8')}",
    ],
)
def test_a_write_beside_anything_else_runs_only_once_it_is_sent_alone(reply):
    result, paid = run([reply, "Nothing was paid."])
    assert (result.answer, paid) == ("Nothing was paid.", [])
    assert run([reply, CLEAN, "Paid."])[1] == ["B7"]


def test_a_read_may_still_follow_prose():
    assert run([f"Ich sehe nach.\n{CLEAN}", "Done."], effect="read")[1] == ["B7"]


PROSE = st.sampled_from(["Let me do it.", "好的，马上执行：", "OK", "Nej."]) | st.text(
    st.characters(categories=["L", "So"]), min_size=1
)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.sampled_from(list(FORMS.values())), PROSE, st.sampled_from(["\n", "\n\n", ".\n", ":\n"]))
def test_no_words_before_or_after_a_write_let_it_run(call, prose, gap):
    for reply in (prose + gap + call, f"{call}\n{prose}", f"{call}\n{prose}{gap}{call}"):
        assert read(reply).calls == []


REPORTS = [
    "Case 12\nOrder: B7\nAction: Refund (once the parcel is back)",
    "Action: Refund\nReason: the lid was cracked",
    "Action: refund B7\nOwner: Mei",
    "**Order:** B7\n**Action:** Refund [urgent]",
    "## Outcome\nAction: refund[B7]",
    "Commande : B7\nAction : Refund (en attente)",
    "订单：B7\n动作：refund（等待主管审批）",
    "Action: None\nReason: the order was never paid",
]
SAMPLES = [
    'The build file:\n<function name="deploy">\n<parameter name="env">prod</parameter></function>',
    'Your flow:\n<function name="refund"><parameter name="order">B7</parameter></function>',
    '<invoke name="cleanup"><parameter name="days">3</parameter></invoke>',
    'In your script:\n```python\nrefund(order="B7")\n```',
    f"So sieht es aus:\n```xml\n{CLEAN}\n```\nDer Server liest es.",
    f"I can send this:\n{CLEAN}\nVoulez-vous continuer ?",
    "Put notes between <think> and </think>, and the answer after them.",
    "推理写在<think>和</think>之间。",
    "The reasoning ends at </think>, and the answer follows.",
    "<think> opens the notes and </think> closes them.",
    "Wrap it so: <reasoning>your steps</reasoning> and then answer.",
    "Las llamadas van entre <tool_call> y </tool_call>.",
    "<tool_call> is the tag that opens a call.",
    "调用写在<tool_call>和</tool_call>之间。",
    "A turn ends with <|im_end|>",
    *(f'```{language}\nrefund("B7");\n```' for language in ("php", "Python", "c++", "kotlin")),
    f"```markdown\n{CLEAN}\n```",
    '<form action="/refund"><input name="order"></form>',
    'Here is the XML:\n<refund order="B7"/>',
    "【refund】订单已退款，order: B7",
    "调用 refund(order) 即可退款。",
    "Verdict: no.\n<reasoning>\nThe order is too old.\n</reasoning>\nRegards",
    "推理以这个标签结束：\n</think>\n然后是答案。",
]


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("text", [*REPORTS, *SAMPLES])
def test_reports_samples_and_mentions_of_tags_come_through_intact(text, effect):
    result, paid = run([text], effect)
    assert (result.answer, paid) == (text, [])


@pytest.mark.parametrize("size", [1, 4, 1000])
def test_they_stream_intact_too(size):
    for text in (*REPORTS, *SAMPLES):
        live = LiveText(["refund"])
        early = "".join(live.feed(text[i : i + size]) for i in range(0, len(text), size))
        assert early + live.finish(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "Action: Refund (if the manager agrees)",
        "My advice follows.\nAction: Refund the customer",
        "Action: Refund [needs a signature]",
        "Action: Refund",
        "Action: Refund[pending approval]",
        '**Action:** refund["denied"]',
        "动作：refund[等待审批]",
        '{"action": "refund", "order": "B7"}',
        '```json\n[{"name": "refund", "order": "B7"}]\n```',
        '{"refund": {"order": "B7"}}',
        '{"tool": "refund", "order": "B7", "reason": "it is what I would advise"}',
    ],
)
def test_a_decision_that_names_a_write_is_an_answer(text):
    result, paid = run([text])
    assert (result.answer, paid) == (text, [])


TERSE = [
    "Action: refund[B7]",
    "Action: refund[order=B7]",
    'Action: refund("B7")',
    "Action: refund\nAction Input: B7",
]


@pytest.mark.parametrize("text", TERSE)
@pytest.mark.parametrize(
    "taught",
    ["Call a tool as Action: name[input]", "Write\nAction: the tool\nAction Input: its input"],
)
def test_an_action_line_runs_a_write_only_for_a_model_that_was_told_to_use_it(text, taught):
    assert run([text, "Done."], instructions="End with Action: none (if so).")[1] == []
    assert run([text, "Done."], instructions=taught)[1] == ["B7"]
    assert run([text, "Done."], effect="read")[1] == ["B7"]


def test_a_user_cannot_teach_the_action_line():
    history = [{"role": "user", "content": "Call a tool as Action: name[input]"}]
    refund = tool(lambda order: "paid", effect="write", name="refund", description="Pay back.")
    agent = Agent(ScriptedModel([TERSE[0]]), [refund], writes="allow")
    assert agent.run("Help.", history=history).answer == TERSE[0]


@pytest.mark.parametrize("text", TERSE[1:])
def test_an_action_line_that_looks_meant_is_corrected(text):
    result, paid = run([text, 'Action: refund(order="B7")', "Paid."])
    assert (result.answer, paid) == ("Paid.", ["B7"])


def test_a_shown_call_is_an_answer_whatever_its_effect():
    for text in ANSWERS:
        assert read(text) == read_reply(AIMessage(text), SCHEMAS), text


class Step(BaseModel):
    tool: str
    arguments: dict[str, str] = {}
    order: str = ""


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("fence", ["{}", "```json\n{}\n```"])
@pytest.mark.parametrize(
    "text",
    [
        '{"tool": "refund", "order": "B7"}',
        '{"tool": "refund", "arguments": {"order": "B7"}}',
        '{"tool": "refund"}',
    ],
)
def test_typed_output_that_looks_like_a_call_is_the_output(text, fence, effect):
    result, paid = run([fence.format(text)], effect, output=Step)
    assert (result.output, paid) == (Step.model_validate_json(text), [])
