import itertools
import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage
from support.agents import assert_valid, codes, lookup_tool, results, scripted

from checkrein import Budget, CheckreinError, ContextPolicy, Principal, Stop, tool
from checkrein.runtime.tokens import estimate_tokens
from checkrein.testing import call

ROOMY = Budget(steps=200, calls=200, attempts=200)


def pages(text="the quick brown fox jumps "):
    return tool(
        lambda n: f"page {n} says {text * 40}",
        effect="read",
        outside=False,
        name="page",
        description="Read one page of the report.",
    )


def reading(count):
    return [call("page", n=n) for n in range(1, count + 1)]


def sent(request):
    return "".join(m.text + str(getattr(m, "tool_calls", "") or "") for m in request["messages"])


@pytest.mark.parametrize("text", ["the quick brown fox jumps ", "退货须在三十天内。"])
def test_every_request_fits_and_keeps_the_task_the_newest_result_and_its_prefix(text):
    agent, model = scripted(
        [*reading(80), "ok"], pages(text), window=8000, budget=ROOMY, instructions="Be exact."
    )
    result = agent.run("Compare the pages.")
    for step, request in enumerate(model.requests[1:], 1):
        assert_valid(request["messages"])
        assert estimate_tokens(sent(request)) <= 8000
        assert "Be exact." in sent(request) and "Compare the pages." in sent(request)
        assert f"page {step} says" in request["messages"][-1].content
    extended = [sent(b).startswith(sent(a)) for a, b in itertools.pairwise(model.requests)]
    assert sum(extended) >= 0.85 * len(extended)
    assert {span["fate"] for span in result.context[-1]["spans"]} == {"shrink", "drop"}
    assert len(result.messages) == 162  # everything is stored


def test_chinese_is_estimated_at_a_token_a_character():
    assert 1000 <= estimate_tokens("退货须在三十天内提出" * 100) <= 1100


def test_a_shrunk_result_is_read_again_without_a_new_query():
    agent, model = scripted(
        [*reading(12), call("read_result", source="S1"), "ok"], pages(), window=3000
    )
    result = agent.run("go")
    stub = json.loads(next(m for m in model.requests[12]["messages"] if m.type == "tool").content)
    assert stub["left_out"] == {"read_result": {"source": stub["source"]}} and stub["covers"]
    assert results(result)[-1]["data"].startswith("page 1 says") and result.usage.attempts == 12


def test_errors_that_no_longer_matter_go_first():
    agent, _ = scripted([call("page", n=0), call("nope"), *reading(10), "ok"], pages(), window=3000)
    first = next(step for step in agent.run("go").context if step["spans"])
    assert {
        "first": 2,
        "last": 2,
        "fate": "drop",
        "why": "an error that no longer matters",
    } in first["spans"]


def test_parallel_results_share_the_window():
    agent, model = scripted([reading(6), "ok"], pages("many words " * 30), window=4000)
    assert agent.run("go").answer == "ok"
    assert estimate_tokens(sent(model.requests[1])) <= 4000


def test_a_long_conversation_fits_too():
    agent, model = scripted(lambda _: "an answer " * 60, window=1500)
    for turn in range(30):
        assert agent.run(f"question {turn}", thread_id="t").stop == Stop.answered
    assert estimate_tokens(sent(model.requests[-1])) <= 1500
    assert "question 28" in sent(model.requests[-1])


def test_reported_usage_corrects_the_estimate():
    numbers = itertools.count()

    def costly(messages):
        tokens = int(1.8 * estimate_tokens(sent({"messages": messages})))
        reported.append(tokens)
        usage = {"input_tokens": tokens, "output_tokens": 5, "total_tokens": tokens + 5}
        return AIMessage("", tool_calls=[call("page", n=next(numbers))], usage_metadata=usage)

    reported = []
    scripted(costly, pages(), window=4000)[0].run("go")
    assert 3000 < max(reported) <= 4000


def test_a_task_that_cannot_fit_is_an_error_and_stores_nothing():
    agent, _ = scripted([], window=500)
    with pytest.raises(CheckreinError, match="window holds 500"):
        agent.run("长" * 600)
    assert agent.storage.threads() == []


def test_the_date_and_time_zone_are_supplied():
    agent, model = scripted(["ok"], context=ContextPolicy(timezone="Asia/Shanghai"))
    days = [datetime.now(ZoneInfo("Asia/Shanghai"))]
    agent.run("go")
    days.append(datetime.now(ZoneInfo("Asia/Shanghai")))
    assert any(
        f"{day:%Y-%m-%d}, in time zone Asia/Shanghai" in sent(model.requests[0]) for day in days
    )


def test_one_function_replaces_the_policy_but_not_the_guarantees():
    forgetful = ContextPolicy(select=lambda items, room: ["drop"] * len(items))
    agent, model = scripted([*reading(3), "ok"], pages(), context=forgetful)
    result = agent.run("my task")
    last = sent(model.requests[-1])
    assert "my task" in last and "page 3 says" in last and "page 2 says" not in last
    assert result.context[-1]["spans"][-1]["why"] == "chosen by the policy"
    hoarding = ContextPolicy(select=lambda items, room: ["keep"] * len(items))
    agent, model = scripted([*reading(15), "ok"], pages(), context=hoarding, window=2000)
    assert agent.run("go").answer == "ok" and estimate_tokens(sent(model.requests[-1])) <= 2000


def test_pins_outlive_their_source_and_need_a_true_quotation():
    def pin(quotation):
        return call("pin_finding", finding="It starts here", quotation=quotation, source="S1")

    script = [*reading(1), [pin("page 1 says"), pin("never said")], *reading(30)[1:], "ok", "ok"]
    agent, model = scripted(
        script, pages(), window=2000, budget=ROOMY, context=ContextPolicy(pins=True)
    )
    assert codes(agent.run("go", thread_id="t"))[1:3] == [None, "invalid_arguments"]
    agent.pin("t", "From the host", quotation="page 2 says", source="S4")
    with pytest.raises(CheckreinError, match="not in S4"):
        agent.pin("t", "Invented", quotation="page 9 says", source="S4")
    agent.run("and?", thread_id="t")
    note = model.requests[-1]["messages"][1].content
    assert "It starts here" in note and "From the host" in note and "never said" not in note


def test_a_summary_is_paid_for_and_keeps_only_real_sources():
    script = iter([*reading(12), "ok"])

    def reply(messages):
        return "Foxes jump [S1] [S999]." if messages[0].type == "human" else next(script)

    agent, model = scripted(reply, pages(), window=3000, context=ContextPolicy(summarise=True))
    result = agent.run("go")
    assert result.usage.steps == len(model.requests) > 13
    note = model.requests[-1]["messages"][1].content
    assert "Foxes jump [S1]" in note and "S999" not in note


@pytest.mark.filterwarnings("ignore")
def test_among_200_tools_a_few_are_offered_and_the_rest_can_be_found():
    def made(name, description, **options):
        return tool(
            lambda: name,
            effect="read",
            name=name,
            description=description,
            **{"outside": False} | options,
        )

    tools = [made(f"filler_{n}", f"Read gauge number {n} of the plant.") for n in range(197)]
    tools += [
        made("weather", "查询城市的天气预报。"),
        made("rates", "Convert money between currencies."),
        made("salaries", "Convert staff money to currencies, and 天气.", roles="hr"),
    ]
    script = [call("rates"), call("find_tools", query="convert currencies"), call("rates"), "ok"]
    agent, model = scripted(script, *tools, lookup_tool())
    result = agent.run("明天天气如何", principal=Principal("ann"))
    assert "weather" in model.requests[0]["tools"] and len(model.requests[0]["tools"]) <= 12
    assert codes(result) == ["forbidden", None, None]
    assert "salaries" not in str(model.requests)


def test_pins_cannot_fill_the_window():
    pins = [
        call("pin_finding", finding=f"{n}{'修' * 400}", quotation="page 1 says", source="S1")
        for n in range(6)
    ]
    policy = ContextPolicy(pins=True)
    agent, _ = scripted([*reading(1), *pins, "ok"], pages(), window=3000, context=policy)
    result = agent.run("go")
    assert (result.answer, codes(result)[1], codes(result)[-1]) == ("ok", None, "too_large")
