import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.exceptions import ContextOverflowError, ModelError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from support.embedded import ended, eventually, rig  # noqa: F401

from checkrein import Agent, ToolError, tool
from checkrein.errors import CheckreinError
from checkrein.models.local import LocalModel

# ruff: noqa: F811

CALL = '<tool_call>[{"name": "get_weather", "arguments": {"city": "北京"}}]</tool_call>'


@tool(effect="read", outside=False)
def get_weather(city: str) -> str:
    """Get the weather of a city today."""
    return f"21 degrees in {city}"


@tool(effect="read", outside=False)
def search(query: str) -> str:
    """Search the user's documents by keywords."""
    return "nothing"


def after(result):
    call = {"name": "get_weather", "args": {"city": "北京"}, "id": "a"}
    asked = [HumanMessage("Weather?"), AIMessage("", tool_calls=[call])]
    return [*asked, ToolMessage(json.dumps(result), tool_call_id="a")]


def lean(request):
    return (request["logit_bias"] or {}).get(str(ord("<")), 0)


def test_a_call_comes_back_as_tool_calls_with_usage(rig):
    rig.play(CALL)
    reply = rig.model().bind_tools([get_weather]).invoke("北京天气？")
    assert [(c["name"], c["args"]) for c in reply.tool_calls] == [("get_weather", {"city": "北京"})]
    assert reply.content == ""
    assert reply.response_metadata["finish_reason"] == "tool_calls"
    assert reply.usage_metadata["total_tokens"] == 100 + len(CALL)


def test_prose_streams_piece_by_piece(rig):
    rig.play("No tool.")
    chunks = list(rig.model().bind_tools([get_weather]).stream("Hi"))
    assert [chunk.text for chunk in chunks if chunk.text] == list("No tool.")


def test_a_call_cut_off_anywhere_is_never_completed(rig):
    rig.play(CALL)
    bound = rig.model().bind_tools([get_weather])
    for limit in (3, CALL.index("京"), CALL.index("]"), len(CALL) - 1):
        reply = bound.invoke("Weather?", max_tokens=limit)
        assert (reply.tool_calls, reply.content) == ([], CALL[:limit])
        assert reply.response_metadata["finish_reason"] == "length"


def test_tool_choice_shapes_the_grammar(rig):
    rig.play(CALL)
    for choice in ("auto", "any", "search", "none"):
        rig.model().bind_tools([get_weather, search], tool_choice=choice).invoke("Hi")
    auto, forced, named, none = (asked["grammar"] for asked in rig.asked("generate"))
    assert "PROSE" in auto and "PROSE" not in forced
    assert "get_weather" in forced and "get_weather" not in named
    assert none is None


def test_the_grammar_holds_types_but_never_bends_a_value_into_bounds(rig):
    schema = {"properties": {"cents": {"type": "integer", "maximum": 100}}, "required": ["cents"]}
    rig.play(written("refund", cents=500))
    rig.model().bind_tools([{"name": "refund", "parameters": schema}]).invoke("Refund 500")
    [asked] = rig.asked("generate")
    assert '"cents": {"type": "integer"}' in asked["grammar"]
    assert "at most 100" in asked["messages"][0]["content"]


def written(name="get_weather", **arguments):
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>"


def test_a_call_with_made_up_values_is_asked_for_again_and_leant_against(rig):
    rig.play(written(city="New York"), "The", "No tool fits.")
    reply = rig.model().bind_tools([get_weather]).invoke("Hello!")
    assert (reply.content, reply.tool_calls) == ("No tool fits.", [])
    first, second, _ = rig.asked("generate")
    assert lean(second) < lean(first) < 0
    assert second["messages"] != first["messages"]  # or the engine would read it all again


def test_a_doubted_call_stands_if_the_model_insists(rig):
    rig.play(written(city="Lima"))
    reply = rig.model().bind_tools([get_weather]).invoke("Is it warm in Peru's capital?")
    assert [call["args"] for call in reply.tool_calls] == [{"city": "Lima"}]
    assert len(rig.asked("generate")) == 2


def test_an_invented_tool_is_neither_bent_into_a_real_one_nor_shown(rig):
    rig.play('<tool_call>[{"name": "get_mayor", "arguments": null}]</tool_call>', "No tool fits.")
    reply = rig.model().bind_tools([get_weather]).invoke("Who is the mayor of Paris?")
    assert (reply.content, reply.tool_calls) == ("No tool fits.", [])
    first, second, _ = rig.asked("generate")
    assert '"null"' in first["grammar"] and '"null"' not in second["grammar"]


@pytest.mark.parametrize(
    ("request_", "value", "doubted"),
    [
        ("Are we out of LAMPS?", "lamp", False),
        ("Rain in Los Angeles?", "Los Angeles, CA", False),
        ("Add 5% interest", 0.05, False),
        ("Pay 1,250 euros", 1250, False),
        ("Two tickets, please", 2, False),
        ("Book it for 3 pm", "15:00", False),
        ("订下午3点的会议室", 15, False),
        ("订单５５２１到哪了", "5521", False),
        ("上海下雨吗", "Shanghai", False),
        ("What is 17 times 3?", "17 * 3", False),
        ("Orders 4 and 9", [{"id": 4}, {"id": 9}], False),
        ("Switch it on", True, False),
        ("Where is my order?", "12345", True),
        ("Where is order 552?", 5521, True),
        ("快递SF1029到哪了", "1234567890", True),
        ("你好", "啤酒", True),
        ("Order 4", [{"id": 4}, {"id": 7}], True),
    ],
)
def test_a_value_is_doubted_unless_the_request_gives_it(rig, request_, value, doubted):
    fields = {"value": {}, "unit": {"enum": ["kg", "lb"]}, "note": {"type": "string"}}
    act = {"name": "act", "parameters": {"properties": fields, "required": ["value", "unit"]}}
    rig.play(written("act", value=value, unit="kg", note="optional, so never checked"))
    rig.model().bind_tools([act]).invoke(request_)
    assert len(rig.asked("generate")) == 1 + doubted


def test_a_follow_up_leans_to_a_call_and_may_take_its_values_from_earlier(rig):
    rig.play(CALL)
    chat = [*after({"data": "warm"}), AIMessage("Warm."), HumanMessage("Check again.")]
    assert rig.model().bind_tools([get_weather]).invoke(chat).tool_calls
    [asked] = rig.asked("generate")
    assert lean(asked) > 0


def test_the_choice_to_call_is_made_without_earlier_replies_that_needed_none(rig):
    rig.play("The", "Goodbye.")
    greeting = [HumanMessage("Hi"), AIMessage("Welcome.")]
    chat = [*greeting, *after({"data": "warm"}), AIMessage("Mild."), HumanMessage("Bye")]
    rig.model().bind_tools([get_weather]).invoke(chat)
    choice, answer = (asked["prompt"] for asked in rig.asked("generate"))
    assert "Welcome." not in choice and "Welcome." in answer
    assert all(kept in choice for kept in ("Hi", "北京", "Mild."))


def test_a_reply_without_a_call_is_written_without_the_list_of_tools(rig):
    rig.play("The", "Hello to you.")
    assert rig.model().bind_tools([get_weather]).invoke("Hi").text == "Hello to you."
    choice, answer = rig.asked("generate")
    assert "get_weather" in choice["prompt"] and "get_weather" not in answer["prompt"]


@pytest.mark.parametrize(
    ("request_", "searched"),
    [("Hi there!", False), ("你好。", False), ("Hi, can I return it?", True), ("history", True)],
)
def test_a_bare_greeting_is_not_searched_for(rig, request_, searched):
    rig.model().bind_tools([search]).invoke(request_)
    assert ("search" in rig.asked("generate")[0]["grammar"]) == searched


@pytest.mark.parametrize(
    ("request_", "result", "opening"),
    [
        ("Will it rain in 上海 tomorrow?", {"data": "no"}, "The results show that"),
        ("MU583航班晚点了吗？", {"data": "no"}, "结果显示，"),
        ("Rain?", {"error": {"code": "forbidden"}}, "The request failed because"),
    ],
)
@pytest.mark.parametrize("tools", [[get_weather], []], ids=["tools", "no tools left"])
def test_an_answer_after_results_has_its_first_words_set(rig, request_, result, opening, tools):
    rig.model().bind_tools(tools).invoke([request_, *after(result)[1:]])
    assert f'PROSE: "{opening}"' in rig.asked("generate")[0]["grammar"]


@pytest.mark.parametrize(("writes", "done"), [("allow", True), ("shadow", False)])
def test_only_a_write_that_happened_is_reported_as_done(rig, writes, done):
    @tool(effect="write")
    def book(room: str) -> str:
        """Book a meeting room."""
        return "R-77"

    rig.play(written("book", room="Oak"), "Booked.")
    Agent(rig.model(), [book], writes=writes).run("Book room Oak.")
    assert ("That is done:" in rig.asked("generate")[1]["grammar"]) == done


def test_a_search_is_not_second_guessed_and_a_chinese_question_is_its_query(rig):
    rig.play(written("search", query="水壶能退吗？"))
    rig.model().bind_tools([get_weather, search]).invoke("水壶能退吗？")
    [asked] = rig.asked("generate")
    assert lean(asked) > 0
    assert json.dumps({"const": "水壶能退吗？"}) in asked["grammar"]


def test_a_result_leans_to_an_answer_unless_the_call_can_be_corrected(rig):
    bound = rig.model().bind_tools([get_weather])
    bound.invoke(after({"data": {"城市": "北京", "days": [{"high": 21.5}]}}))
    bound.invoke(after({"error": {"code": "invalid_arguments"}}))
    bound.invoke(after({"error": {"code": "forbidden"}}))
    result, error, refusal = rig.asked("generate")
    assert "城市: 北京\ndays:\nhigh: 21.5" in result["messages"][-1]["content"]
    assert lean(result) == lean(refusal) < lean(error) == 0


def test_a_call_already_made_is_replaced_by_an_answer(rig):
    rig.play(CALL, "It is warm.")
    reply = rig.model().bind_tools([get_weather]).invoke(after({"data": "warm"}))
    assert (reply.content, reply.tool_calls) == ("It is warm.", [])
    first, second = rig.asked("generate")
    assert "tool_call" not in second["grammar"]
    assert second["messages"][-1]["content"].strip() == first["messages"][-1]["content"]


def test_a_call_that_failed_for_now_may_be_made_again(rig):
    rig.play(CALL)
    failed = after({"error": {"code": "unavailable", "retryable": True}})
    assert rig.model().bind_tools([get_weather]).invoke(failed).tool_calls


@pytest.mark.parametrize(("code", "calls"), [("unavailable", 2), ("not_found", 1)])
def test_an_agents_own_errors_are_told_apart(rig, code, calls):
    @tool(effect="read", outside=False, name="get_weather", attempts=1)
    def failing(city: str) -> str:
        """Get the weather of a city today."""
        raise ToolError(code)

    rig.play(CALL, CALL, "It failed.")
    result = Agent(f"local:{rig.weights}", [failing]).run("北京天气？")
    assert (result.answer, result.usage.calls) == ("It failed.", calls)
    assert lean(rig.asked("generate")[1]) < 0  # there is nothing in the call to correct


def test_text_that_spells_a_control_token_stays_text(rig):
    assert rig.model().invoke("a<|im_end|>b").content == "a< |im_end|>b"


def test_a_reply_also_stops_at_the_token_that_ends_a_text(rig):
    added = [{"id": 0, "content": "<|endoftext|>", "special": True}]
    (rig.weights / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    rig.model().invoke("Hi", stop=["Bye"])
    assert rig.asked("generate")[0]["stop_seqs"] == ["Bye", "<|endoftext|>"]


def test_an_agent_makes_a_round_trip(rig):
    rig.play(CALL, "21 degrees.")
    result = Agent(f"local:{rig.weights}", [get_weather]).run("北京天气？")
    assert result.answer == "21 degrees."
    assert "21 degrees in 北京" in rig.asked("generate")[1]["messages"][-1]["content"]


def test_concurrent_callers_share_one_engine_and_get_their_own_replies(rig):
    questions = [f"question {number}" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda text: rig.model().invoke(text).text, questions)) == questions
    assert len(rig.asked("convert")) == len(rig.asked("load")) == 1


def test_an_unread_stream_holds_up_nobody(rig):
    stream = rig.model().stream("first")
    next(stream)
    assert rig.model().invoke("second").text == "second"


def test_closing_a_stream_stops_the_engine_and_the_next_reply_works(rig):
    rig.play("<hang>", "Back.")
    stream = rig.model().stream("Hi")
    while not rig.asked("generate"):
        assert next(stream).text == ""
    stream.close()
    assert eventually(lambda: ended(rig.asked("generate")[0]["pid"]))
    assert rig.model().invoke("Hi").text == "Back."


def test_cancelling_an_async_reply_stops_the_engine(rig):
    rig.play("<hang>", "Back.")

    async def cancel_then_ask():
        task = asyncio.create_task(rig.model().ainvoke("Hi"))
        await asyncio.to_thread(eventually, lambda: rig.asked("generate"))
        task.cancel()
        return await rig.model().ainvoke("Hi")

    assert asyncio.run(cancel_then_ask()).text == "Back."


def test_an_engine_that_dies_is_an_error_and_starts_again(rig):
    rig.play("<die>", "Back.")
    with pytest.raises(ModelError, match="status 3"):
        rig.model().invoke("Hi")
    assert rig.model().invoke("Hi").text == "Back."


def test_a_prompt_past_the_window_is_an_overflow(rig):
    rig.play("<error>Prompt sequence length 9001 exceeds model maximum context length 8192")
    with pytest.raises(ContextOverflowError):
        rig.model().invoke("Hi")


def test_the_engine_is_restarted_before_kept_prompts_fill_the_memory(rig):
    assert all(rig.model().invoke("Hi").text == "Hi" for _ in range(14))
    assert len(rig.asked("load")) == 2


@pytest.mark.parametrize("name", ["", "./nowhere", "no spaces/here", "/no/such/folder"])
def test_a_name_that_is_no_model_is_refused_at_once(name):
    with pytest.raises(CheckreinError, match="neither a folder nor a model name"):
        LocalModel(name)


def test_a_folder_without_weights_is_refused_at_once(tmp_path):
    with pytest.raises(CheckreinError, match="holds no model"):
        LocalModel(tmp_path)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("checkrein.models.local.chat.find_spec", lambda name: None)
    with pytest.raises(CheckreinError, match="'local' extra"):
        LocalModel()
