"""Naming a model."""

import json
import os
import subprocess
import sys

import pytest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import FakeListChatModel
from langchain_openai import ChatOpenAI
from support.desk import Desk
from support.endpoint import Endpoint, error
from support.replies import OSLO, H

from checkrein import Agent
from checkrein.errors import CheckreinError
from checkrein.evals import without_model
from checkrein.models import default_model
from checkrein.models.names import default_window, describe_model, resolve_model
from checkrein.models.protocol import TextProtocol


@pytest.fixture(autouse=True)
def unconfigured(monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("spec", ["", "gpt-4o", "openai:", "text:", "claude:opus", None, 7])
def test_what_names_no_model_is_told_the_forms(spec):
    with pytest.raises(CheckreinError, match="openai:NAME"):
        resolve_model(spec)


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({}, "OPENAI_API_KEY is not set"),
        ({"OPENAI_API_KEY": " ", "OPENAI_BASE_URL": "https://api.openai.com/v1"}, "is not set"),
        ({"OPENAI_API_KEY": "你的密钥"}, "OPENAI_API_KEY holds"),
        ({"OPENAI_BASE_URL": "localhost:11434"}, "OPENAI_BASE_URL"),
        ({"OPENAI_BASE_URL": "http://localhost:port"}, "OPENAI_BASE_URL"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, environment, named):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CheckreinError, match=named):
        resolve_model("openai:gpt-4o")


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions", "\n"])
def test_ones_own_server_needs_no_key(monkeypatch, ending):
    with Endpoint("Hi.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + ending)
        agent = Agent("openai:qwen3:8b")
        assert agent.run("Hi").answer == "Hi."
    assert server.requests[0]["model"] == "qwen3:8b"
    assert str(resolve_model("openai:m").root_client.base_url) == server.url + "/"


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_protocol_sends_no_tools_and_leaves_retries_to_the_agent(stream):
    desk = Desk()
    with desk.server:
        model = TextProtocol(ChatOpenAI(model="m", base_url=desk.server.url, api_key="k"))
        assert desk.run(H, "Done.", model=model, stream=stream).answer == "Done."
        assert (desk.ran, "tools" in desk.server.requests[0]) == ([OSLO], False)
        desk.run(error(429, "Pay.", "insufficient_quota"), model=model, stream=stream)
        assert len(desk.server.requests) == 1


def test_a_model_that_retries_by_itself_is_warned_about():
    class Retrying(FakeListChatModel):
        max_retries: int = 2

    with pytest.warns(UserWarning, match="max_retries=0"):
        resolve_model(Retrying(responses=["a"]))


def test_a_model_without_tool_calling_is_told_of_the_text_protocol():
    desk = Desk()
    with desk.server:
        result = desk.run(model=FakeListChatModel(responses=["a"]))
    assert (result.stop, "TextProtocol" in result.detail) == ("model_error", True)


def test_a_description_holds_settings_and_no_secret():
    model = resolve_model(ChatOpenAI(model="gpt-4o", api_key="sk-secret", temperature=0.2))
    described = json.loads(json.dumps(describe_model(model)))
    assert described == {"name": "gpt-4o", "provider": "openai", "temperature": 0.2}


def test_the_window_follows_the_profile_and_leaves_room_for_the_reply():
    profile = {"max_input_tokens": 128_000, "max_output_tokens": 16_000}
    assert default_window(FakeListChatModel(responses=[], profile=profile)) == 112_000
    assert default_window(FakeListChatModel(responses=[])) == 32_000


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("anthropic:claude-haiku-5-5", "ANTHROPIC_API_KEY"),
        ("google_genai:gemini-3.5-flash", "GOOGLE_API_KEY"),
        ("deepseek:deepseek-flash", "DEEPSEEK_API_KEY"),
        ("azure_openai:gpt-6-luna", "AZURE_OPENAI_"),
        ("text:groq:any", "pip install langchain-groq"),
    ],
)
def test_a_missing_key_or_package_is_one_line_about_that_provider(spec, named):
    with pytest.raises(CheckreinError, match=named) as raised:
        Agent(spec)
    assert "\n" not in str(raised.value) and " OPENAI_API_KEY" not in str(raised.value)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google_genai", "deepseek"])
def test_an_agent_that_is_only_replayed_needs_no_key(provider):
    with without_model():
        Agent(f"{provider}:any")
        assert default_model() == "local"
    assert "no-key-is-set" not in os.environ.values()


@pytest.mark.parametrize("provider", ["openai", "google_genai", "deepseek"])
def test_a_model_that_the_user_builds_needs_the_placeholder_for_its_key(provider):
    """If a client stops raising here, `models/absence.py` need not set its key any more."""
    with pytest.raises(Exception, match=r"(?i)api.key"):
        init_chat_model("any", model_provider=provider)
    with without_model():
        Agent(init_chat_model("any", model_provider=provider))


def test_a_real_key_is_left_as_it_is_while_no_model_is_needed(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "real")
    before = dict(os.environ)
    with without_model():
        assert os.environ["OPENAI_API_KEY"] == "real"
    assert os.environ == before


@pytest.mark.parametrize(
    ("environment", "spec"),
    [
        ({"OPENAI_API_KEY": "k"}, "openai:gpt-6-luna"),
        ({"OPENAI_BASE_URL": "http://localhost:8000/v1"}, "openai:gpt-5.4-mini"),
        ({"OPENAI_API_KEY": "k", "OPENAI_MODEL": "mine"}, "openai:mine"),
    ],
)
def test_the_default_is_a_current_model_that_suits_the_server(monkeypatch, environment, spec):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert default_model() == spec
    assert (resolve_model(spec).profile or {}).get("status") != "deprecated"


def test_the_openai_client_is_imported_only_when_it_is_used():
    code = "import sys; from checkrein import Agent; sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
