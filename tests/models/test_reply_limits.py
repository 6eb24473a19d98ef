"""A budget limits each reply, and that must not break a server which takes less."""

import json

import pytest
from support.endpoint import calls, error
from support.replies import OSLO

from checkrein import Budget

BUDGET = Budget(tokens=100_000)


def limits(desk):
    return [request["max_tokens"] for request in desk.server.requests]


def reply_to(request):
    return "Sun." if request["messages"][-1]["role"] == "tool" else calls(OSLO)


@pytest.mark.parametrize(
    "said",
    [
        "<400> InvalidParameter: Range of max_tokens should be [1, 2000]",
        "max_tokens is too large: 8000. This model supports at most 2000 completion tokens.",
        "`max_tokens` must be less than or equal to `2000` (request 7312-aa)",
        "The maximum tokens you requested exceeds the model limit of 2,000",
        "max_tokens参数非法：限制数值范围[1,2000]",
    ],
)
def test_a_servers_own_maximum_is_learnt_from_one_refusal(desk, said):
    def server(request):
        return error(400, said) if request["max_tokens"] > 2000 else reply_to(request)

    assert desk.run(server, budget=BUDGET).answer == "Sun."
    assert limits(desk) == [8000, 2000, 2000]


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (
            400,
            "'max_tokens' is too large: {limit}. This model's maximum context length is 4096 "
            "tokens and your request has {prompt} input tokens",
        ),
        (400, "The maximum context length is 4096 tokens. However, you requested {total} tokens"),
        (400, "input length and `max_tokens` exceed context limit: {prompt} + {limit} > 4096"),
        (400, "max_tokens={limit} cannot be greater than max_model_len=4096"),
        (
            422,
            "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: {prompt} `inputs` tokens",
        ),
        (413, "Request too large for model m on tokens per minute: Limit 4096, Requested {total}"),
    ],
)
def test_a_limit_that_does_not_fit_beside_the_prompt_is_lowered_to_fit(desk, status, said):
    def server(request):
        prompt, limit = len(json.dumps(request)) // 5, request["max_tokens"]
        refusal = said.format(prompt=prompt, limit=limit, total=prompt + limit)
        return error(status, refusal) if prompt + limit > 4096 else reply_to(request)

    assert desk.run(server, budget=BUDGET).answer == "Sun."
    first, second, third = limits(desk)
    assert first > second > third > 2000


def test_a_refusal_with_no_figures_halves_the_limit(desk):
    def server(request):
        return error(400, "max_tokens is too large") if request["max_tokens"] > 3000 else "Sun."

    assert desk.run(server, budget=BUDGET).answer == "Sun."
    assert limits(desk) == [8000, 4000, 2000]


@pytest.mark.parametrize(
    "said",
    [
        "The maximum context length is 4096 tokens. However, you requested 13000 tokens "
        "(5000 in the messages, 8000 in the completion)",
        "`max_tokens` must be greater than `thinking.budget_tokens`",
        "Unknown field",
    ],
)
def test_the_limit_stays_if_a_lower_one_cannot_help(desk, said):
    assert desk.run(error(400, said), budget=BUDGET).stop == "model_error"
    assert set(limits(desk)) == {8000}


def test_lowering_has_an_end_and_is_forgotten_if_it_did_not_help(desk):
    with desk.agent(error(400, "max_tokens is too large"), budget=BUDGET) as agent:
        assert agent.run("Hello").stop == "model_error"
        assert len(desk.server.requests) < 10
        desk.server.play("Fine.")
        agent.run("Hello")
    assert limits(desk) == [8000]
