import gc
import os
import shutil
import signal

import pytest
from support.postgres import empty_database, pooled

os.environ.update(
    LANGGRAPH_CLI_NO_ANALYTICS="1",
    LANGGRAPH_NO_VERSION_CHECK="true",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_DISABLE_TELEMETRY="1",
)
PROVIDERS = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "DEEPSEEK_", "OLLAMA_")
for name in list(os.environ):
    hosted = name.startswith(PROVIDERS) and "CHECKREIN_LIVE" not in os.environ
    if hosted or name in ("CHECKREIN_MODEL", "CHECKREIN_STORAGE", "CHECKREIN_KEY"):
        del os.environ[name]
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


# These files import what only the `dev` extra installs. All their tests are slow or real.
_NEED_DEV = {
    "examples/test_desk_pages.py",
    "examples/test_typed.py",
    "examples/test_workers.py",
    "project/test_notebooks.py",
    "server/test_schema.py",
}


def pytest_ignore_collect(collection_path, config):
    is_quick = config.getoption("markexpr") == "not real and not slow"
    return (is_quick and "/".join(collection_path.parts[-2:]) in _NEED_DEV) or None


def pytest_collection_finish():
    """All that has been imported stays, so the collector need not go over it again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def private_folders(request, tmp_path_factory, monkeypatch):
    """No test touches the user's threads or indexes. Real ones share the downloaded model."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        # They need no certificates on loopback, and each HTTP client would read all of them.
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.setenv("SSL_CERT_DIR", str(home))


@pytest.fixture
def no_backoff(monkeypatch):
    """Retries wait only as long as a tool asks them to."""
    monkeypatch.setattr("checkrein.guard.attempt.backoff", lambda failures, least: least or 0)


@pytest.fixture
def address():
    with empty_database() as made:
        yield made


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def location(request, tmp_path):
    """Where to store, on each back end in turn. A test can also ask for "pgbouncer"."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    address = request.getfixturevalue("address")
    return pooled(address) if request.param == "pgbouncer" else address


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on the PATH, and a font with Chinese in it."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
