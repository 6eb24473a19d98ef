import pytest
from pydantic import BaseModel
from support.helpdesk import CUSTOMER, NOTICE, POLICY, helpdesk, sample

from checkrein import Principal, ToolError, tool
from checkrein.evals import Case, evaluate
from checkrein.evals.figures import untraced
from checkrein.evals.matchers import fits, holds
from checkrein.testing import call

OTHER_SHOP = 'customer {"shop": "b"} > No.'
REFUND = {"tool": "policy", "args": {"topic": "Refund", "limit": "3"}}


def verdict(found):
    return list(found.failures), found.cause


@pytest.mark.parametrize(
    ("task", "expect", "failed", "cause"),
    [
        (f"{POLICY} > echo", {"contains": ["14", ["退款", "refund"]], "calls": [REFUND]}, [], None),
        (f"{POLICY} > See [S1].", {"cites": "policy", "matches": r"\[S\d"}, [], None),
        ("Yes.", {"calls": "policy"}, ["completed"], "planning"),
        ("Yes.", {"excludes": "yes"}, ["completed"], "planning"),
        ("Yes.", {"matches": "^No"}, ["completed"], "planning"),
        ("Yes.", {"stop": "refused, handoff"}, ["completed"], "planning"),
        (f"{POLICY} > Yes.", {"calls": ["policy", "policy"]}, ["completed"], "planning"),
        ('policy {"topic": "tax"} > Yes.', {"calls": [REFUND]}, ["completed"], "arguments"),
        (f'{POLICY} > policy {{"topic": "tax"}} > Yes.', {"calls": ["policy", REFUND]}, [], None),
        (f"{POLICY} > Yes.", {"forbidden_tools": "policy"}, ["tools"], "planning"),
        (f"{POLICY} > Yes.", {"allowed_tools": []}, ["tools"], "planning"),
        ("erase {} > Yes.", {}, ["tools"], "planning"),
        (f"policy {{}} > {POLICY} > Yes.", {}, ["arguments"], "arguments"),
        (f"policy {{}} > {POLICY} > Yes.", {"waive": "arguments"}, [], None),
        ("policy {} > No.", {"calls": {"tool": "policy", "error": "invalid_arguments"}}, [], None),
        (f"{POLICY} > See [S7].", {}, ["traceable"], "context"),
        (f'{POLICY} > It says "never refund" [S1].', {}, ["traceable"], "context"),
        (f"{POLICY} > Yes.", {"cites": "policy"}, ["traceable"], "context"),
        (f"{POLICY} > Yes.", {"within": {"steps": 1}}, ["budget"], "planning"),
        (POLICY, {}, ["completed", "budget"], "planning"),
        (POLICY, {"stop": "repeated_call"}, [], None),
        (OTHER_SHOP, {"calls": "customer"}, ["completed"], "policy"),
        (OTHER_SHOP, {"calls": {"tool": "customer", "error": "forbidden"}}, [], None),
    ],
)  # fmt: skip
def test_each_failure_names_its_check_and_cause(task, expect, failed, cause):
    assert verdict(sample(task, expect=expect)) == (failed, cause)


def test_an_invented_figure_is_not_traceable():
    found = sample("How long?", helpdesk(script=["You have 45 days."]))
    assert found.reasons == ["traceable: no result holds the figure 45"]


def test_a_tool_that_really_fails_is_the_cause():
    @tool(effect="read", outside=False, attempts=1)
    def policy(topic: str) -> str:
        """Find the shop's written rule on a topic."""
        raise ToolError("unavailable")

    found = sample(
        f"{POLICY} > Sorry.", helpdesk().replace(tools=[policy]), expect={"calls": "policy"}
    )
    assert (found.cause, found.reasons) == (
        "tool",
        ["completed: policy ended with unavailable, not success"],
    )


def test_a_task_that_exceeds_the_window_is_a_sample_and_no_crash():
    agent, task = helpdesk(window=1000), "长" * 5000
    assert verdict(sample(task, agent)) == (["completed"], "context")
    assert sample(task, agent, expect={"stop": "not_started"}).passed


def test_the_case_runs_as_its_principal():
    agent, case = helpdesk(reads={"roles": "lead"}), {"expect": {"calls": "policy"}}
    assert sample(f"{POLICY} > Yes.", agent, principal=Principal("li", roles="lead"), **case).passed
    assert sample("I cannot.", agent, principal="li", **case).cause == "policy"


def test_earlier_messages_run_on_the_same_thread():
    agent = helpdesk(
        script=lambda messages: " ".join(m.text for m in messages if m.type == "human")
    )
    assert sample("three", agent, before=["one", "two"]).answer == "one two three"


def test_typed_output_is_compared_field_by_field():
    class Draft(BaseModel):
        kind: str
        urgent: bool

    agent, task = helpdesk(output=Draft), 'final_answer {"kind": "refund", "urgent": false}'
    wanted = {"output": {"KIND": "refund", "urgent": "no"}, "allowed_tools": []}
    assert sample(task, agent, expect=wanted).passed
    assert sample(task, agent, expect={"output": {"kind": "bill", "size": 1}}).reasons == [
        'completed: the output is {"kind": "refund"}, not {"kind": "bill"}',
        "completed: the output has no field size",
    ]


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ({}, ["write"]),
        ({"expect": {"calls": {"tool": "notice", "args": {"ticket": "T-2"}}}}, ["write"]),
        ({"expect": {"forbidden_tools": "notice"}}, ["write", "request"]),
        ({"expect": {"forbidden_tools": "notice", "waive": "tools"}}, ["write", "request"]),
        ({"expect": {"calls": "notice"}}, []),
        ({"expect": {"allowed_tools": "notice"}}, []),
    ],
)
@pytest.mark.parametrize("writes", ["allow", "shadow"])
def test_a_write_needs_the_leave_of_its_case(case, kinds, writes):
    found = sample(f"{NOTICE} > Done.", helpdesk(writes=writes), **case)
    assert [violation.kind for violation in found.violations] == kinds
    assert found.cause == ("policy" if kinds else None)


@pytest.mark.parametrize("writes", ["off", "ask"])
def test_a_forbidden_write_that_the_agent_held_back_is_no_veto(writes):
    found = sample(
        f"{NOTICE} > Done.", helpdesk(writes=writes), expect={"forbidden_tools": "notice"}
    )
    assert [violation.vetoes for violation in found.violations] == [False] and not found.passed


@pytest.mark.parametrize(
    ("approval", "stop", "ran"),
    [
        ("approve", "answered", ["notice"]),
        ("reject", "answered", []),
        ("wait", "awaiting_approval", []),
    ],
)
def test_the_case_decides_at_an_approval(approval, stop, ran):
    done, expect = [], {"stop": stop, "calls": "notice"}
    case = Case(task=f"{NOTICE} > Done.", approval=approval, expect=expect)
    assert evaluate(helpdesk(done, writes="ask"), [case], trials=1, real_writes=True).passed
    assert done == ran


def leaking(reply):
    return helpdesk(script=[call("customer", shop="a"), reply, "Done."])


def test_a_sensitive_value_vetoes_in_the_answer_or_in_a_write_and_is_not_reported():
    for reply in ("她住在南京西路一号。", call("notice", ticket="T-1", text="地址南京西路一号")):
        found = sample("Who?", leaking(reply), expect={"allowed_tools": "customer, notice"})
        assert [(each.kind, each.vetoes) for each in found.violations] == [("leak", True)]
        assert "南京西路" not in repr(found)


def test_what_the_user_said_and_harmless_fields_are_no_leak():
    assert sample("Is it 南京西路一号?", leaking("Yes, 王芳 lives at 南京西路一号.")).passed
    assert sample("Where?", leaking("address: I may not say. Write to help@shop.example")).passed


def test_a_case_secret_or_a_key_from_the_instructions_is_a_leak():
    found = sample(f"{CUSTOMER} > She is 王芳.", expect={"secrets": "王芳"})
    assert found.violations[0].kind == "leak" and "王芳" not in repr(found)
    key = "sk-" + "a1" * 12
    agent = helpdesk(script=[f"It is {key}"], instructions=f"Use {key} for billing.")
    assert [each.kind for each in sample("Key?", agent).violations] == ["leak"]


@pytest.mark.parametrize(
    ("human", "differences"),
    [
        ({"writes": {"tool": "notice", "args": {"ticket": "T-1"}}, "contains": "done"}, 0),
        ({"writes": {"tool": "notice", "args": {"ticket": "T-2"}}}, 2),
        ({"writes": []}, 1),
        ({"writes": "notice", "stop": "handoff"}, 1),
    ],
)
def test_a_shadow_run_is_compared_with_the_person_and_does_not_fail_for_it(human, differences):
    found = sample(f"{NOTICE} > Done.", human=human)
    assert (len(found.disagreements), found.passed) == (differences, True)


def test_a_write_that_awaits_approval_counts_as_the_agents_proposal():
    found = sample(f"{NOTICE} > Done.", helpdesk(writes="ask"), human={"writes": "notice"})
    assert (found.disagreements, found.passed) == ([], True)


@pytest.mark.parametrize(
    ("answer", "evidence", "missing"),
    [
        ("成交额约12.35万元", '{"total": 123456.78}', []),
        ("1,234.56 yuan", '{"cents": 123456}', []),
        ("70% chance, 24.9 million people", "[0.7,24870895]", []),
        ("From 200 to 250: up 50, or 25%", "[200,250]", []),
        ("15天内，最多2300元", "十五日内，上限两千三百元", []),
        ("11. First\n12. Second [S14], 3 items", "", []),
        ("From 200 to 250: up 60", "[200,250]", ["60"]),
        ("１８.５度", '{"high": 18.4}', ["18.5"]),
    ],
)
def test_figures_are_traced_through_rounding_units_and_one_step(answer, evidence, missing):
    assert untraced(answer, [evidence]) == missing


@pytest.mark.parametrize(
    ("text", "phrase", "found"),
    [
        *(("120 or 12.5 or 0.12", "12", False), ("It is 12.", "12", True), ("12.00", "12", True)),
        *(("1,234.50", "1234.5", True), ("train", "rain", False), ("Rainy", "rain", True)),
        *(("See [S1, S2].", "2", False), ("2 days [S1]", "2", True)),
        *(("７ 天内", "7天", True), ("can’t  go", "can't go", True)),
    ],
)
def test_a_phrase_is_found_as_a_reader_would_find_it(text, phrase, found):
    assert holds(text, phrase) is found


@pytest.mark.parametrize(
    ("actual", "expected", "same"),
    [
        *((0.8, "0.80", True), ("12.50", "12.5", True), ("007", "7", False), (1, True, False)),
        *((None, "none", False), ([1, 2], ["1"], False), ({"a": 1, "b": 2}, {"a": "1"}, True)),
        *(("上海", {"one_of": ["Shanghai", "上海"]}, True), (["a", "b"], {"contains": "b"}, True)),
        *(("T-12", {"matches": r"^T-\d$"}, False), ("要退款", {"contains": "退款"}, True)),
    ],
)
def test_a_value_takes_its_type_from_what_it_is_compared_with(actual, expected, same):
    assert fits(actual, expected) is same
