"""What `models/subclasses.py` and `models/endpoint.py` assume of LangChain's model classes."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import FakeListChatModel
from langchain_core.tracers.context import collect_runs
from langchain_deepseek import ChatDeepSeek
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_ollama import ChatOllama
from langchain_openai import AzureChatOpenAI, ChatOpenAI
from langchain_openai.chat_models.base import BaseChatOpenAI
from support.agents import lookup_tool
from support.endpoint import Endpoint, Raw, calls
from support.providers import Claude

from checkrein import Agent
from checkrein.models import endpoint
from checkrein.models.subclasses import integrations, own_names

pytestmark = pytest.mark.usefixtures("no_waits")
KEY = {"model": "m", "api_key": "k"}


class Gateway(ChatOpenAI):
    """It has its own arguments, its own state, and an override that calls `super()`."""

    def __init__(self, url, team):
        super().__init__(**KEY, base_url=url)
        self._team = team

    async def _agenerate(self, *args, **kwargs):
        return await super()._agenerate(*args, **kwargs, user=self._team)


def azure(url):
    return AzureChatOpenAI(**KEY, base_url=url, api_version="1", validate_base_url=False)


BUILDERS = {
    "ChatOpenAI": lambda url: ChatOpenAI(**KEY, base_url=url),
    "AzureChatOpenAI": azure,
    "BaseChatOpenAI": lambda url: BaseChatOpenAI(**KEY, base_url=url),
    "ChatDeepSeek": lambda url: ChatDeepSeek(**KEY, api_base=url),
    "Gateway": lambda url: Gateway(url, "north"),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_given_model_gets_its_reasoning_back_keeps_its_name_and_is_not_changed(name):
    thinking = calls(("lookup", {"key": "a"}))
    thinking.message["reasoning_content"] = "Hm."
    with Endpoint(thinking, "Done.") as server, collect_runs() as collected:
        model = BUILDERS[name](server.url)
        before = type(model), type(model).__mro__, dict(vars(model)), set(model.model_fields_set)
        assert Agent(model, [lookup_tool()]).run("Go.").answer == "Done."
    [reply] = (each for each in server.requests[1]["messages"] if each["role"] == "assistant")
    assert reply["reasoning_content"] == "Hm."
    assert server.requests[1].get("user") == ("north" if name == "Gateway" else None)
    assert [run.name for run in collected.traced_runs if run.run_type == "llm"] == [name] * 2
    assert before == (type(model), type(model).__mro__, vars(model), model.model_fields_set)


@pytest.mark.parametrize("name", ["ChatOpenAI", "AzureChatOpenAI"])
def test_langchains_own_classes_get_a_declared_subclass_with_all_their_state(name):
    model = BUILDERS[name]("http://example.invalid/v1")
    model = model.model_copy(update={"use_responses_api": False, "cache": InMemoryCache()})
    model._langsmith_gateway_headers = {"X-Gateway": "1"}
    copy = endpoint.with_wire(model)
    assert type(copy) is getattr(endpoint, name)
    assert (dict(copy), copy.model_fields_set) == (dict(model), model.model_fields_set)
    assert copy.__pydantic_private__ == model.__pydantic_private__
    assert copy._get_llm_string() == model._get_llm_string()  # the key of its cache


@pytest.mark.parametrize(
    ("kind", "packages"),
    [
        (ChatOpenAI, ["langchain_openai"]),
        (ChatDeepSeek, ["langchain_deepseek", "langchain_openai"]),
        (ChatAnthropic, ["langchain_anthropic"]),
        (ChatGoogleGenerativeAI, ["langchain_google_genai"]),
        (ChatOllama, ["langchain_ollama"]),
        (FakeListChatModel, []),
    ],
)
def test_a_subclass_is_known_by_its_integration_and_by_its_own_methods(kind, packages):
    class Mine(kind):
        def _generate(self, *args, **kwargs):
            raise NotImplementedError

    methods = {"invoke", "ainvoke", "stream", "_generate", "_agenerate", "_stream", "_astream"}
    assert [*dict.fromkeys(integrations(Mine.model_construct()))] == packages
    assert own_names(Mine.model_construct()) & methods == {"_generate"}
    assert own_names(kind.model_construct()) & methods == set()


def test_a_claude_that_has_already_opened_its_clients_does_not_retry_by_itself(start):
    server = start(Claude)
    model = ChatAnthropic(model="claude-haiku-5-5", base_url=server.root, api_key="k")
    assert model.invoke("Hello").text == "Done."
    opened = dict(vars(model))
    server.play(Raw({"error": {"message": "Busy."}}, 500))
    assert Agent(model).run("Hello").stop == "model_error"
    assert len(server.requests) == 3 and vars(model) == opened
