"""Every token and search that a provider bills is counted, at its own rate."""

import pytest
from genai_prices import Usage, calc_price
from support.endpoint import Endpoint, Raw, chunk, says
from support.providers import Gemini

from checkrein import Agent, Budget, CheckreinError, tool

COUNTS = {"prompt_tokens": 50, "completion_tokens": 20}
THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 300}}


def listed(model, **counts):
    return pytest.approx(float(calc_price(Usage(**counts), model).total_price))


@pytest.mark.parametrize(
    ("reply", "written"),
    [
        (says("Hi.", usage=COUNTS | {"total_tokens": 370}), 320),
        (says("Hi.", usage=COUNTS | THOUGHT), 320),
        (says("Hi.", usage=COUNTS | THOUGHT | {"total_tokens": 370}), 320),
        (
            says("Hi.", usage=COUNTS | THOUGHT | {"completion_tokens": 320, "total_tokens": 370}),
            320,
        ),
        (
            says("Hi.", usage=COUNTS | THOUGHT | {"completion_tokens": 400, "total_tokens": 750}),
            700,
        ),
        (Raw([chunk("stop", content="Hi.") | {"x_groq": {"usage": COUNTS | THOUGHT}}]), 320),
    ],
)
def test_reasoning_is_counted_once_wherever_the_server_reports_it(reply, written):
    with Endpoint(reply) as server:
        usage = Agent(server.model()).run("Hello").usage
    assert (usage.input_tokens, usage.output_tokens, usage.reasoning_tokens) == (50, written, 300)


@pytest.mark.parametrize("name", ["deepseek-r1", "gpt-oss-120b", "qwen3:8b", "house-7b.gguf"])
def test_an_open_model_on_this_machine_is_free(name):
    with Endpoint("Hi.") as server:
        result = Agent(server.model(name), budget=Budget(cost=1)).run("Hello")
    assert (result.answer, result.usage.cost) == ("Hi.", 0)


def test_a_model_behind_a_gateway_on_this_machine_is_not_taken_to_be_free():
    with Endpoint("Hi.") as server:
        assert Agent(server.model("gpt-5.4")).run("Hello").usage.cost > 0
        with pytest.raises(CheckreinError, match="price"):
            Agent(server.model("our-alias"), budget=Budget(cost=1))


def gemini_run(start, model, usage=None, parts=({"text": "Here."},), tools=(), **candidate):
    server = start(Gemini)
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 1300} | (usage or {})
    candidate |= {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    Endpoint.play(server, Raw([{"candidates": [candidate], "usageMetadata": usage}]))
    return Agent(f"google_genai:{model}", tools, writes="allow").run("Hello")


def test_geminis_images_cost_what_images_cost(start):
    usage = {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1290}]}
    cost = gemini_run(start, model := "gemini-2.5-flash-image", usage).usage.cost
    assert cost == listed(model, input_tokens=1000, output_tokens=1300, output_image_tokens=1290)
    assert cost > 0.03


@pytest.mark.parametrize("cached", [0, 200])
def test_sound_costs_what_sound_costs(start, cached):
    usage = {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 600}]}
    usage["cacheTokensDetails"] = [{"modality": "AUDIO", "tokenCount": cached}]
    usage["cachedContentTokenCount"] = 300
    counts = {"input_tokens": 1000, "output_tokens": 1300, "cache_read_tokens": 300}
    cost = gemini_run(start, model := "gemini-2.5-flash", usage).usage.cost
    assert cost == listed(model, **counts, input_audio_tokens=600, cache_audio_read_tokens=cached)


@pytest.mark.parametrize(
    ("model", "grounding", "searches"),
    [
        ("gemini-2.5-flash", {"webSearchQueries": ["a", "b"]}, 1),
        ("gemini-3.5-flash", {"webSearchQueries": ["a", "b"]}, 2),
        ("gemini-3.5-flash", {"groundingChunks": [{"retrievedContext": {"text": "a file"}}]}, 0),
        ("gemini-3.5-flash", {"groundingChunks": [{"web": {"title": "a fetched page"}}]}, 0),
    ],
)
def test_only_web_searches_are_priced_as_such(start, model, grounding, searches):
    cost = gemini_run(start, model, groundingMetadata=grounding).usage.cost
    assert cost == listed(model, input_tokens=1000, output_tokens=1300, web_searches=searches)


@pytest.mark.parametrize(
    "found",
    [
        {"groundingMetadata": {"groundingChunks": [{"retrievedContext": {"text": "a file"}}]}},
        {
            "urlContextMetadata": {
                "urlMetadata": [{"urlRetrievalStatus": "URL_RETRIEVAL_STATUS_SUCCESS"}]
            }
        },
    ],
)
def test_what_gemini_read_for_free_is_still_outside_content(start, found):
    pay = tool(lambda: "paid", effect="write", name="pay", description="Pay the open bill.")
    parts = [{"functionCall": {"name": "pay", "args": {}}}]
    result = gemini_run(start, "gemini-3.5-flash", parts=parts, tools=[pay], **found)
    assert result.stop == "awaiting_approval"
