"""Provider faults: what is tried again, what stops at once, and what the user is told."""

import asyncio
import threading
import time
from email.utils import formatdate

import pytest
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from support.endpoint import Endpoint, Raw, calls, chunk, error, says
from support.replies import OSLO

from checkrein import Agent, Budget, tool
from checkrein.evals import replay
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.request import ModelFailure, Request
from checkrein.runtime.concurrency import Started, agent_loop, run_sync
from checkrein.runtime.timing import Deadline

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
HELLO = Request([HumanMessage("Hello")])


@pytest.fixture(autouse=True)
def waits(no_waits):
    return no_waits


def asking(model, request=HELLO, on_text=None, timeout=10):
    return FallbackChain([model], timeout=timeout, prices={}).ask(
        request, Deadline.after(100), on_text
    )


def ask(server, request=HELLO, on_text=None, timeout=10, **settings):
    return run_sync(asking(server.model(**settings), request, on_text, timeout)).message


PASSING = [
    error(500, "boom"),
    error(503, "The load balancer is overloaded"),
    Raw("<html>Bad gateway</html>", 502),
    Raw("", 429),
    error(429, "Rate limit reached on tokens per min. Add a payment method at /account/billing."),
    error(429, "Requests rate limit exceeded", "Throttling.RateQuota"),
    error(429, "Allocated quota exceeded, please increase your quota limit.", "insufficient_quota"),
    error(429, "You exceeded your current quota, check your billing details. Please retry in 2s."),
    error(429, "Resource has been exhausted (e.g. check quota).", 429),
    error(429, "Quota exceeded for requests per minute"),
    error(429, "Too many tokens, please wait before trying again."),
    error(429, "您当前使用该API的并发数过高，请降低并发", "1302"),
    error(429, "每分钟配额已用完，请稍后重试"),
    error(400, "Request was throttled", "Throttling"),
    error(403, "API rate limit exceeded for this token"),
    error(498, "Flex tier capacity exceeded", "capacity_exceeded"),
    Raw({"error": {"message": "Rate limit reached: too many tokens"}}),
    Raw({"choices": []}),
    Raw({"choices": None}),
    Raw({"choices": [{"message": None}]}),
    Raw({"error": {"message": "Upstream is busy", "code": 502}}),
    Raw({"error": "busy"}),
    Raw({"choices": [{"message": {"content": "Par"}, "finish_reason": "error"}]}),
    Raw("<html>Welcome</html>"),
    Raw(""),
    Raw({"choices": [{"message": {"content": "Par"}}]}, drop=True),
]
NO_CREDIT = [
    error(
        429, "You exceeded your current quota, check your plan and billing.", "insufficient_quota"
    ),
    error(429, "余额不足或无可用资源包,请充值。", "1113"),
    error(429, "账户额度已用尽"),
    error(429, "Your account is suspended", "exceeded_current_quota_error"),
    Raw(
        {
            "error": {
                "message": "No quota",
                "type": "rate_limit_error",
                "code": "insufficient_quota",
            }
        },
        429,
    ),
    error(429, "Saldo insuficiente"),
    error(429, "You have run out of credits"),
    error(402, "Insufficient Balance"),
    error(400, "Access denied, please make sure your account is in good standing.", "Arrearage"),
    Raw({"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}),
]
OVERFLOWS = [
    error(400, "This model's maximum context length is 8192 tokens.", "context_length_exceeded"),
    error(
        400, "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 30720]"
    ),
    error(400, "Prompt exceeds max length", "1261"),
    error(400, "Prompt 超长"),
    error(400, "Your request exceeded model token limit: 8192"),
    error(400, "The input token count (9000) exceeds the maximum number of tokens allowed"),
    error(400, "prompt is too long: 9000 tokens > 8192 maximum"),
    Raw(
        {
            "error": {
                "code": 400,
                "message": "try increasing it",
                "type": "exceed_context_size_error",
            }
        },
        400,
    ),
    Raw({"object": "error", "message": "The prompt is longer than the maximum model length"}, 400),
    error(500, "the request exceeds the available context size"),
    error(413, "Request Entity Too Large"),
    error(400, "Total tokens of image and text exceed max message tokens", "InvalidParameter"),
    error(400, "The number of tokens to keep is greater than the context length"),
    error(400, "Trying to keep the first 9000 tokens when context the overflows"),
    error(400, "prompt token count of 9000 exceeds the limit of 8192"),
    error(400, "Input length 9000 exceeds the maximum allowed input length of 8192 tokens"),
    error(422, "Input validation error: `inputs` must have less than 4096 tokens. Given: 9000"),
    error(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 45000."),
    Raw({"error": {"message": "context length exceeded"}}),
]
LASTING = [
    error(400, "Range of max_tokens should be [1, 8192]"),
    error(400, "Invalid 'tools[0].function.description': string too long."),
    error(400, "max_tokens is too large: 9000. This model supports at most 4096 completion tokens"),
    error(404, "The model does not exist"),
    error(422, "Unknown field"),
    error(403, "Daily token limit exceeded"),
    Raw({"detail": [{"msg": "Field required", "input": "Was it blocked by moderation?"}]}, 422),
    Raw({"error": {"message": "Bad key", "code": "401"}}),
]

FILTERS = [
    error(400, "The response was filtered", "content_filter"),
    error(400, "Output data may contain inappropriate content.", "data_inspection_failed"),
    error(400, "Invalid prompt: it was flagged as potentially violating our usage policy."),
    error(400, "Output blocked by content filtering policy"),
    error(400, "Content Exists Risk"),
    error(400, "系统检测到输入或生成内容可能包含不安全或敏感内容", "1301"),
    error(400, "The request failed", "InputTextSensitiveContentDetected"),
    error(403, "This model requires moderation. Your input was flagged", 403),
    error(403, "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"),
    error(451, "The content you provided is blocked.", "censorship_blocked"),
    error(500, "output new_sensitive (1027)"),
    Raw({"base_resp": {"status_code": 1026, "status_msg": "not allowed"}}),
    Raw([chunk(content="Her "), {"error": {"code": "DataInspectionFailed", "message": "No"}}]),
]


@both_ways
@pytest.mark.parametrize("fault", PASSING, ids=lambda raw: ascii(raw.body)[:60])
def test_a_passing_fault_is_tried_again(desk, fault, stream):
    desk.server.play(fault, "Fine.")
    assert ask(desk.server, on_text=[].append if stream else None).text == "Fine."
    assert len(desk.server.requests) == 2


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        *((fault, "failed", "out of credit") for fault in NO_CREDIT),
        *((fault, "overflow", "too long") for fault in OVERFLOWS),
        *((fault, "failed", "HTTP 4") for fault in LASTING),
        (error(400, "llama2 does not support tools"), "failed", '"text:"'),
    ],
)
def test_a_lasting_fault_stops_at_once_with_its_cause(desk, fault, kind, words):
    desk.server.play(fault)
    with pytest.raises(ModelFailure, match=words) as failure:
        ask(desk.server)
    assert (failure.value.kind, len(desk.server.requests)) == (kind, 1)


@pytest.mark.parametrize("own", [False, True], ids=["ours", "a user's ChatOpenAI"])
def test_there_is_one_retry_layer_and_then_a_named_stop(desk, own):
    model = ChatOpenAI(model="m", base_url=desk.server.url, api_key="k") if own else None
    result = desk.run(error(500, "boom"), model=model)
    assert (result.stop, result.answer, len(desk.server.requests)) == ("model_error", None, 3)
    assert "HTTP 500: boom" in result.detail


@pytest.mark.parametrize(
    "ending",
    [[{"error": {"message": "busy"}}], [], ['{"choices": [{"del']],
    ids=["error chunk", "silence", "half a chunk"],
)
def test_the_output_of_a_stream_that_fails_is_dropped(desk, ending):
    begun = chunk(content="Let me ", tool_calls=calls(OSLO).message["tool_calls"])
    result = desk.run(Raw([begun, *ending]), "Fine.", stream=True)
    assert (result.answer, desk.ran) == ("Fine.", [])


@pytest.mark.parametrize(
    "header",
    [
        lambda: "20",
        lambda: formatdate(time.time() + 21, usegmt=True),
        lambda: time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(time.time() + 21)),
        lambda: time.asctime(time.gmtime(time.time() + 21)),
    ],
)
def test_retry_after_is_the_least_wait_in_each_of_its_forms(desk, waits, header):
    assert desk.run(error(429, "Slow down", headers={"Retry-After": header()}), "Fine.").answer
    assert 15 < waits[0] <= 21


def test_a_retry_after_longer_than_the_time_left_stops_and_says_so(desk, waits):
    result = desk.run(error(429, "Slow down", headers={"Retry-After": "3600"}))
    assert (result.stop, waits, len(desk.server.requests)) == ("model_error", [], 1)
    assert "3600 s" in result.detail


@pytest.mark.parametrize(
    "fault", [error(500, "boom"), NO_CREDIT[0], error(429, "Wait", headers={"Retry-After": "60"})]
)
def test_a_fallback_answers_when_the_first_model_cannot(desk, waits, fault):
    with Endpoint("From the second.") as second:
        result = desk.run(fault, fallback_models=[second.model("second")])
    assert result.answer == "From the second."
    assert sum(waits) < 5


@pytest.mark.parametrize("fault", FILTERS, ids=lambda raw: ascii(raw.body)[:70])
def test_a_filtered_prompt_is_refused_and_goes_to_no_fallback(desk, fault):
    with Endpoint("From the second.") as second:
        result = desk.run(fault, fallback_models=[second.model("second")])
    assert (result.stop, len(desk.server.requests), second.requests) == ("refused", 1, [])
    assert "content filter" in result.detail


def test_a_request_too_large_for_the_accounts_rate_goes_to_the_fallback(desk):
    fault = error(429, "Request too large for m. The input or output tokens must be reduced.")
    with Endpoint("From the second.") as second:
        result = desk.run(fault, fallback_models=[second.model("second")])
    assert (result.answer, len(desk.server.requests)) == ("From the second.", 1)


@pytest.mark.parametrize(
    ("said", "seconds"),
    [("Try again in 1m10s.", 70), ("Retry after 20 seconds", 20), ("'retryDelay': '37s'", 37)],
)
def test_a_wait_that_only_the_message_names_is_kept(desk, waits, said, seconds):
    assert desk.run(error(429, said), "Fine.", budget=Budget(seconds=200)).answer == "Fine."
    assert waits == [pytest.approx(seconds, rel=0.2)]


REJECTION = {
    "code": "tool_use_failed",
    "message": "get_weather lacks the property 'city'",
    "failed_generation": '{"name": "get_weather", "arguments": {"date": "prompt is too long"}}',
}


@both_ways
@pytest.mark.parametrize(
    "fault", [Raw({"error": REJECTION}, 400), Raw([chunk(content="So"), {"error": REJECTION}])]
)
def test_a_call_that_the_server_rejects_is_corrected(desk, fault, stream):
    result = desk.run(fault, calls(OSLO), "Sun.", stream=stream)
    assert (result.answer, desk.ran) == ("Sun.", [OSLO])
    assert "lacks the property 'city'" in desk.sent("user", 1)[-1]["content"]


def test_calls_that_the_server_keeps_rejecting_stop_the_task(desk):
    result = desk.run(Raw({"error": REJECTION}, 400))
    assert (result.stop, desk.ran) == ("invalid_reply", [])


@pytest.mark.filterwarnings("ignore:.*truncated the prompt")
def test_an_overflow_is_shrunk_and_asked_once_more(desk):
    with desk.agent("ok") as agent:
        for _ in range(6):
            agent.run("words " * 500, thread_id="t")
        desk.server.play(OVERFLOWS[1], "Fine.")
        assert agent.run("And?", thread_id="t").answer == "Fine."
        first, second = (len(str(request)) for request in desk.server.requests)
        assert second < first * 0.8
        desk.server.play(OVERFLOWS[1])
        assert agent.run("And?", thread_id="t").stop == "model_error"
        assert len(desk.server.requests) == 2


def test_a_server_that_reads_far_less_than_was_sent_is_warned_about(desk):
    with pytest.warns(UserWarning, match="truncated"):
        desk.run(says("Hm.", usage={"prompt_tokens": 2048}), instructions="words " * 6000)


def test_a_silent_model_times_out_and_is_asked_again(desk):
    desk.server.play(says("Late.", delay=30), "Fine.")
    assert ask(desk.server, timeout=0.5).text == "Fine."


def test_a_silent_model_does_not_outlast_the_task(desk):
    assert desk.run(says("Late.", delay=30), budget=Budget(seconds=0.3)).stop == "deadline"


def test_a_cancel_ends_the_wait(desk):
    cancel = threading.Event()
    desk.server.play(lambda _: cancel.set() or says("Late.", delay=30))
    work = Started(asking(desk.server.model()), agent_loop())
    assert cancel.wait(20)
    work.cancel()
    assert isinstance(work.future.exception(20), asyncio.CancelledError)


def test_an_unreachable_server_is_named(desk):
    with Endpoint() as gone:
        model = gone.model()
    result = desk.run(model=model)
    assert result.stop == "model_error"
    assert gone.url in result.detail


def test_a_key_that_the_server_echoes_is_not_shown(desk):
    desk.server.play(error(401, "Incorrect key: plain-secret-42"))
    model = ChatOpenAI(model="m", base_url=desk.server.url, api_key="plain-secret-42")
    with pytest.raises(ModelFailure, match="OPENAI_API_KEY") as failure:
        run_sync(asking(model))
    assert "secret" not in failure.value.message


def test_a_refused_tool_choice_is_left_out_and_still_enforced(desk):
    refusal = error(400, "Thinking mode does not support this tool_choice")
    replies = iter(["I guess rain.", calls(OSLO), "Sun."])
    script = lambda request: refusal if "tool_choice" in request else next(replies)  # noqa: E731
    assert desk.run(script, tool_choice="get_weather").answer == "Sun."
    assert len(desk.server.requests) == 4


def test_refused_stream_options_are_left_out(desk):
    refusal = error(422, "Extra inputs are not permitted: stream_options")
    script = lambda request: refusal if "stream_options" in request else "Fine."  # noqa: E731
    assert desk.run(script, stream=True).answer == "Fine."


def test_a_model_that_only_streams_is_streamed_to(desk):
    refusal = error(400, "This model only support stream mode, please enable the stream parameter")
    script = lambda request: "Fine." if request["stream"] else refusal  # noqa: E731
    assert desk.run(script).answer == "Fine."


@pytest.mark.parametrize(
    ("wanted", "own", "sent"), [(100, None, 100), (10**6, None, 8000), (100, 50, 50)]
)
def test_the_reply_limit_goes_out_under_the_name_that_servers_know(desk, wanted, own, sent):
    desk.server.play("Fine.")
    ask(desk.server, Request(HELLO.messages, max_tokens=wanted), max_tokens=own)
    assert desk.server.requests[0].get("max_tokens") == sent
    assert not desk.server.requests[0].keys() & {"max_completion_tokens", "timeout"}


@tool(effect="read", outside=False)
def policy() -> str:
    """Read the shop's policy on returns."""
    return "Kettles may be returned. " * 400


def test_a_newest_result_that_overflows_is_shrunk_too(desk):
    desk.server.play(calls(("policy", "{}")), OVERFLOWS[1], "Fine.")
    assert Agent(desk.server.model(), [policy]).run("Returns?").answer == "Fine."
    _, whole, shrunk = (len(str(request)) for request in desk.server.requests)
    assert shrunk < whole / 2


@pytest.mark.parametrize("blocked", ["Forbidden words", "Kettles may be"])
def test_what_a_filter_has_refused_is_not_sent_again(desk, blocked):
    refusal = error(400, "Input data may contain inappropriate content.", "data_inspection_failed")
    asking = [calls(("policy", "{}"))] if blocked == "Kettles may be" else []
    desk.server.play(*asking, refusal, "At nine.")
    agent = Agent(desk.server.model(), [policy])
    assert agent.run("Forbidden words", thread_id="t").stop == "refused"
    assert agent.run("几点开门？", thread_id="t").answer == "At nine."
    assert [blocked in str(each) for each in desk.server.requests[-2:]] == [True, False]
    assert agent.history("t")[0].text == "Forbidden words"
    replay(agent, "t").check()
