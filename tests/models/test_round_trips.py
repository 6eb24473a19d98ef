"""Ids, signatures and reasoning go back to a provider as it gave them."""

import json

import pytest
from langchain_google_genai import ChatGoogleGenerativeAI
from support.endpoint import Endpoint, Raw, calls, chunk, error
from support.providers import Gemini, Responses
from support.replies import OSLO

from checkrein import Agent

LIMA = ("get_weather", {"city": "Lima"})
LONG = "tool_get_weather_" + "a1B2c3D4e5" * 4


def ids_in(request):
    made = [call["id"] for m in request["messages"] for call in m.get("tool_calls", ())]
    assert made == [m["tool_call_id"] for m in request["messages"] if m["role"] == "tool"]
    return made


def signed(wanted, id_, data):
    reply = calls((*wanted, id_))
    reply.message["reasoning_details"] = [{"type": "reasoning.encrypted", "id": id_, "data": data}]
    return reply


def test_a_long_id_goes_back_as_it_came_and_a_reused_one_keeps_its_signature(desk):
    assert desk.run(signed(OSLO, LONG, "one"), signed(LIMA, LONG, "two"), "Sun.").answer == "Sun."
    ids = ids_in(desk.server.requests[-1])
    filed = [(d["id"], d["data"]) for m in desk.sent("assistant") for d in m["reasoning_details"]]
    assert filed == [(LONG, "one"), (ids[1], "two")] and ids[0] == LONG != ids[1]


def test_a_fallback_does_not_get_an_id_that_may_be_too_long_for_it(desk):
    with Endpoint("Sun.") as second:
        desk.run(calls((*OSLO, LONG)), error(402, "Pay"), fallback_models=[second.model("other")])
    assert len(ids_in(second.requests[0])[0]) <= 40


@pytest.mark.parametrize(
    ("model", "given"), [("Kimi-K2", "chatcmpl-tool-1"), ("house", "functions.get_weather:0")]
)
def test_kimi_sees_only_ids_of_its_own_form(desk, model, given):
    desk.run(calls((*OSLO, given)), calls((*LIMA, given)), "Sun.", model=desk.server.model(model))
    assert ids_in(desk.server.requests[-1]) == [f"functions.get_weather:{n}" for n in (0, 1)]


def test_a_server_that_demands_short_ids_gets_them(desk):
    refusal = error(400, "Tool call id was call_0 but must be a-z, A-Z, 0-9, with a length of 9.")

    def mistral(request):
        return "Sun." if all(len(i) == 9 and i.isalnum() for i in ids_in(request)) else refusal

    assert desk.run(calls(OSLO, LIMA), mistral).answer == "Sun."


@pytest.mark.parametrize("index", [lambda n: n, lambda n: 0], ids=["own index", "shared index"])
@pytest.mark.parametrize(
    ("field", "kind", "key"),
    [("reasoning_details", "reasoning.text", "text"), ("thinking_blocks", "thinking", "thinking")],
)
def test_streamed_reasoning_goes_back_in_whole_blocks(desk, field, kind, key, index):
    whole, pieces = [], []
    for n, (start, end) in enumerate([("I need ", "the sky."), ("And ", "the wind.")]):
        block = {"type": kind, "index": index(n)}
        pieces += [block | {key: start, "signature": ""}, block | {key: end}]
        pieces.append(block | {"signature": f"s{n}"})
        whole.append(block | {key: start + end, "signature": f"s{n}"})
    sealed = [{"type": "reasoning.encrypted", "index": 2, "data": data} for data in "ab"]
    last = chunk("tool_calls", tool_calls=calls(OSLO).message["tool_calls"])
    desk.run(Raw([*(chunk(**{field: [each]}) for each in pieces + sealed), last]), "Sun.")
    assert desk.sent("assistant")[0][field] == whole + sealed


def test_reasoning_that_came_inside_the_content_goes_back_there(desk):
    def thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    last = chunk("tool_calls", content="Wait.", tool_calls=calls(OSLO).message["tool_calls"])
    pieces = [chunk(content=[thinking(text)]) for text in ("I need ", "the sky.")]
    assert desk.run(Raw([*pieces, last]), "Sun.").messages[1].text == "Wait."
    [back] = desk.sent("assistant")
    assert back["content"] == [thinking("I need the sky."), {"type": "text", "text": "Wait."}]
    assert back.keys() == {"role", "content", "tool_calls"}


@pytest.mark.parametrize("streams", [False, True])
def test_plain_reasoning_goes_back_over_responses_and_nothing_is_stored(start, desk, streams):
    server = start(Responses)
    thought = {"type": "reasoning", "id": "r1", "summary": []}
    content = [{"type": "reasoning_text", "text": "I should ask."}]
    call = {"type": "function_call", "id": "f1", "call_id": "c1", "name": "list_cities"}
    text = {"type": "message", "id": "m1", "role": "assistant"}
    text["content"] = [{"type": "output_text", "text": "Oslo.", "annotations": []}]

    def response(*output):
        whole = {"id": "x", "model": "m", "status": "completed", "output": output}
        if not streams:
            return Raw(whole)
        kinds = "response.output_text"
        events = server.events(whole)
        return Raw([e for e in events if e.get("item_id") != "r1" or kinds not in e["type"]])

    first = response(thought | {"content": content}, text, call | {"arguments": "{}"})
    Endpoint.play(server, first, response(text))
    model = server.model("deepseek-flash", use_responses_api=True, disable_streaming=not streams)
    assert Agent(model, desk.tools).run("Where?").answer == "Oslo."
    sent = server.requests[1]
    items = {item["type"]: item for item in sent["input"]}
    assert (items["reasoning"]["content"], sent["store"]) == (content, False)
    assert "id" not in items["message"]


def gemini_says(server, *parts):
    def piece(parts, **more):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}]}

    def reply(request):
        if "stream" not in server.paths[-1]:
            return Raw(piece(parts, finishReason="STOP"))
        return Raw([*(piece([p]) for p in parts[:-1]), piece(parts[-1:], finishReason="STOP")])

    return reply


def asks(city, **id_):
    call = {"name": "get_weather", "args": {"city": city}, **id_}
    return {"functionCall": call, "thoughtSignature": "c2ln"}


class Blocking(ChatGoogleGenerativeAI):
    """It has only a sync override, which also shows that an override still has the last word."""

    def _generate(self, messages, *args, **kwargs):
        masked = [
            m.model_copy(update={"content": "***"}) if m.type == "human" else m for m in messages
        ]
        return super()._generate(masked, *args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (ChatGoogleGenerativeAI, {}),
        (ChatGoogleGenerativeAI, {"disable_streaming": True}),
        (Blocking, {}),
    ],
    ids=["streamed", "plain", "subclass"],
)
def test_gemini_gets_back_the_ids_that_it_gave_and_no_others(start, desk, kind, settings):
    server = start(Gemini)
    turns = [
        [asks("Oslo", id="k7"), asks("Lima", id=LONG)],
        [asks("Rome", id="k7")],
        [asks("Bern")],
    ]
    Endpoint.play(server, *(gemini_says(server, *each) for each in [*turns, [{"text": "Sun."}]]))
    model = kind(model="gemini-3.5-flash", **settings)
    assert Agent(model, desk.tools).run("My secret.").answer == "Sun."
    parts = [part for turn in server.requests[-1]["contents"] for part in turn["parts"]]
    for key in ("functionCall", "functionResponse"):
        assert [part[key].get("id") for part in parts if key in part] == ["k7", LONG, "k7", None]
    assert ("My secret" in json.dumps(parts)) is (kind is not Blocking)


@pytest.mark.filterwarnings("ignore:(?s).*Output may vary")
def test_the_parts_of_geminis_own_tools_go_back_in_their_places(start, desk):
    server = start(Gemini)
    search = {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB"}
    turn = [
        {"text": "Let me look."},
        {"toolCall": search | {"args": {"queries": ["news"]}}, "thoughtSignature": "b25l"},
        {"toolResponse": search | {"response": {"a_b": "a page"}}, "thoughtSignature": "dHdv"},
        {"text": "Now a sum."},
        {"executableCode": {"language": "PYTHON", "code": "1+1"}, "thoughtSignature": "c3Vt"},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "2"}},
        asks("Oslo", id="c1"),
    ]
    Endpoint.play(server, gemini_says(server, *turn), gemini_says(server, {"text": "Sun."}))
    Agent(server.spec, desk.tools, provider_tools=[server.searches]).run("Weather?")
    back = json.dumps(server.requests[1]["contents"][1]["parts"])
    assert json.loads(back.replace("tool_type", "toolType")) == turn  # Gemini takes both spellings


def test_geminis_interactions_api_still_works(start):
    server = start(Gemini)
    Endpoint.play(server, server.error(401, "Wrong key"))
    result = Agent(ChatGoogleGenerativeAI(model="gemini-3.5-flash", use_interactions_api=True)).run(
        "Hi"
    )
    assert "Wrong key" in result.detail and "interactions" in server.paths[0]
