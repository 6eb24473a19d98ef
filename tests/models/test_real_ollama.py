"""An OpenAI-compatible server that is not ours. `.ci/ollama.sh` prepares it."""

import os
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
from support.embedded import eventually
from support.processes import free_port

from checkrein import Agent, tool

HOME = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "checkrein", "ollama")
pytestmark = pytest.mark.real


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def ollama():
    assert (HOME / "imported").exists(), "Run .ci/ollama.sh first."
    host = f"127.0.0.1:{free_port()}"
    settings = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(HOME / "models"), "OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen(
        [HOME / "env/bin/ollama", "serve"],
        env={**os.environ, **settings, "HOME": str(HOME)},
        start_new_session=True,
    )
    try:
        eventually(lambda: answers(f"http://{host}"))
        yield f"http://{host}/v1"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("model", ["openai:smollm2", "text:openai:smollm2"])
def test_a_tool_round_trip(ollama, monkeypatch, model, streamed):
    monkeypatch.setenv("OPENAI_BASE_URL", ollama)
    asked = []

    @tool(effect="read", outside=False)
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return "23 degrees"

    # Ollama ignores the choice, but a model that answers too early is then asked again.
    agent = Agent(model, [get_temperature], tool_choice="required")
    task = "Get the current temperature in Oslo."
    if streamed:
        *events, last = agent.stream(task)
        result = last.result
        pieces = [e.text for e in events if e.type == "text" and e.step == result.usage.steps]
        assert len(pieces) > 1 and "".join(pieces).strip() == result.answer
    else:
        result = agent.run(task)
    assert (result.stop, asked) == ("answered", ["Oslo"])
    assert "23" in result.answer
