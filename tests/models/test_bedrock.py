"""Bedrock through langchain-aws, whose errors and streams are unlike those of the other clients."""

import json
import struct
import zlib

import pytest
from langchain_aws import ChatBedrockConverse
from support.endpoint import Raw
from support.replies import OSLO

pytestmark = pytest.mark.usefixtures("no_waits")
USAGE = {"inputTokens": 9, "outputTokens": 2, "totalTokens": 11}


@pytest.fixture
def model(desk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield ChatBedrockConverse(
            model="us.amazon.nova-pro-v1:0",
            endpoint_url=desk.server.url,
            region_name="us-east-1",
            aws_access_key_id="key-for-loopback",
            aws_secret_access_key="key-for-loopback",
            disable_streaming=False,
            max_retries=0,
        )


def frame(name, body, kind="event"):
    """One message of AWS's binary event stream."""
    named = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    head = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in named.items()
    )
    payload = json.dumps(body).encode()
    message = struct.pack(">II", len(head) + len(payload) + 16, len(head))
    message += struct.pack(">I", zlib.crc32(message)) + head + payload
    return message + struct.pack(">I", zlib.crc32(message))


def stream(*frames, end="end_turn"):
    last = frame("messageStop", {"stopReason": end}) + frame("metadata", {"usage": USAGE})
    return Raw(frame("messageStart", {"role": "assistant"}) + b"".join(frames) + last)


def use(index, name, args, **more):
    at, start = {"contentBlockIndex": index}, {"toolUseId": f"use_{index}", "name": name, **more}
    opening = frame("contentBlockStart", at | {"start": {"toolUse": start}})
    delta = {"delta": {"toolUse": {"input": json.dumps(args)}}}
    return opening + frame("contentBlockDelta", at | delta)


FINE = stream(frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Fine."}}))


def failure(status, name, message="Too many tokens, please wait.", **headers):
    return Raw({"__type": name, "message": message}, status, headers)


@pytest.mark.parametrize(
    "fault",
    [
        failure(429, "ThrottlingException"),
        failure(400, "ThrottlingException"),
        failure(503, "ServiceUnavailableException", "Not now"),
        failure(502, "SomethingNew", "Not now"),
        stream(frame("throttlingException", {"message": "Too many tokens"}, "exception")),
        stream(frame("modelStreamErrorException", {"message": "Not now"}, "exception")),
        Raw(FINE.body[:40], drop=True),
    ],
)
def test_a_passing_fault_is_tried_again(desk, model, fault):
    assert desk.run(fault, FINE, model=model).answer == "Fine."
    assert len(desk.server.requests) == 2


def test_its_retry_after_is_kept(desk, model, no_waits):
    desk.run(failure(429, "ThrottlingException", **{"Retry-After": "20"}), FINE, model=model)
    assert no_waits == [pytest.approx(20, rel=0.2)]


def test_a_lasting_fault_stops_at_once_with_its_cause(desk, model):
    result = desk.run(failure(403, "AccessDeniedException", "Not yours"), model=model)
    assert "HTTP 403: Not yours" in result.detail and len(desk.server.requests) == 1


def test_the_input_of_its_own_tool_does_not_spoil_a_call(desk, model):
    own = use(0, "nova_code_interpreter", {"snippet": "1+1"}, type="server_tool_use")
    result = desk.run(stream(own, use(1, *OSLO), end="tool_use"), FINE, model=model)
    assert (result.answer, desk.ran) == ("Fine.", [OSLO])
