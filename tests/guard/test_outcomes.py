"""Truthful outcomes: a write that its service refused, and a reply that has nothing to cite."""

import httpx
import pytest
import requests
from support.agents import lookup_tool, results, scripted
from support.endpoint import Endpoint, Raw

from checkrein import TaskContract, tool
from checkrein.evals import replay
from checkrein.testing import call

KEY = "correct-horse-battery"


@pytest.fixture(params=[httpx.Client, requests.Session])
def client(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with request.param() as made:
        made.headers["X-Shop"] = f"Key {KEY}"
        yield made


def refunding(send, **options):
    @tool(effect="write", **{"trust_refusals": True, **options})
    def refund(order: str) -> str:
        """Pay an order's price back."""
        send(order).raise_for_status()
        return "paid"

    agent, _ = scripted([call("refund", order="A-100200"), "Sorry."], refund, writes="allow")
    return agent, agent.run("Refund it.", thread_id="t")


def refunded(client, *answers, **options):
    with Endpoint(*answers) as shop:
        url = f"{shop.url}?sig=s1gn4ture&order="
        return refunding(lambda order: client.post(url + order, json={}), **options)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "invalid_arguments"),
        (401, "forbidden"),
        (404, "not_found"),
        (422, "invalid_arguments"),
    ],
)
def test_a_refused_write_is_not_done_and_the_model_gets_the_reason(client, status, code):
    agent, result = refunded(client, Raw({"detail": "订单 A-100200 已退款"}, status))
    [told] = results(result)
    assert (result.answer, result.actions[0].status) == ("Sorry.", "not_done")
    assert told["error"]["code"] == code
    assert told["error"]["message"].endswith('{"detail": "订单 A-100200 已退款"}')
    replay(agent, "t").check()


def test_the_reason_is_short_and_holds_no_secret(client):
    body = {"error": f"{KEY} does not match s1gn4ture", "password": "hunter22", "more": "x " * 999}
    _, result = refunded(client, Raw(body, 403))
    message = results(result)[0]["error"]["message"]
    assert "does not match" in message and len(message) < 600
    assert not any(secret in message for secret in (KEY, "s1gn4ture", "hunter22"))


@pytest.mark.parametrize(("status", "trusted"), [(400, False), (409, True), (500, True)])
def test_any_other_failure_stays_unknown(client, status, trusted):
    assert refunded(client, Raw("No.", status), trust_refusals=trusted)[1].stop == "outcome_unknown"


def test_a_refusal_says_nothing_of_an_earlier_attempt(client, no_backoff):
    _, result = refunded(client, Raw("", 504), Raw("Sent twice.", 400), honours_key=True)
    assert (result.stop, result.usage.attempts) == ("outcome_unknown", 2)
    assert result.actions[0].status == "unknown"


@pytest.mark.parametrize("path", ["/read-back", "/see-other", "/again"])
def test_a_refusal_says_nothing_of_an_earlier_request_of_the_tool(path):
    def shop(request):
        if request.url.path == "/see-other":
            return httpx.Response(303, headers={"Location": "/receipt"})
        return httpx.Response(404)

    client = httpx.Client(transport=httpx.MockTransport(shop), base_url="http://shop.test")

    def send(_):
        if path != "/again":
            method = "GET" if path == "/read-back" else "POST"
            return client.request(method, path, follow_redirects=True)
        try:
            raise httpx.ReadTimeout("The first request may have arrived.")
        except httpx.ReadTimeout:
            return client.post(path).raise_for_status()

    assert refunding(send)[1].stop == "outcome_unknown"


def accepted(*turns):
    """Whether the last reply of these (message, reply) pairs stands with no correction."""
    script = [call("lookup", key="a")]
    script += [reply for _, reply in turns] + ["See [S1]."]
    agent, _ = scripted(script, lookup_tool(), contract=TaskContract(cite=True))
    return [agent.run(said, thread_id="t") for said, _ in turns][-1].answer == turns[-1][1]


ANSWERED, OFFERED = ("How long?", "7 days [S1]."), ("How long?", "7 days [S1]. Shall I say more?")


@pytest.mark.parametrize(
    ("before", "said", "reply", "stands"),
    [
        (ANSWERED, "Thanks!", "You're welcome.", True),
        (ANSWERED, "好的，谢谢你的帮助～", "不客气，祝您有愉快的一天！", True),
        (ANSWERED, "ＯＫ", "Anything else?", True),
        (ANSWERED, "Good morning", "Good morning. How can I help?", True),
        (ANSWERED, "👍", "Glad to help.", True),
        (OFFERED, "No, thank you.", "Goodbye.", True),
        (OFFERED, "ok", "Returns are free.", False),
        (ANSWERED, "Thanks!", "You're welcome. Refunds take 30 days.", False),
        (ANSWERED, "谢谢", "不客气，退款需要三十天。", False),
        (ANSWERED, "Thanks!", "You're welcome [S9].", False),
        (ANSWERED, "Thanks. Are returns free?", "They are.", False),
        (ANSWERED, "没有收到", "已经发货。", False),
        (ANSWERED, "?", "Returns are free.", False),
    ],
)
def test_only_a_reply_to_a_courtesy_needs_no_citation(before, said, reply, stands):
    assert accepted(before, (said, reply)) is stands


def test_a_greeting_that_led_to_a_call_is_answered_with_its_source():
    assert not accepted(("Hello", "Your parcel is late."))
