import pytest
from support.desk import Desk


@pytest.fixture
def no_waits(monkeypatch):
    """The waits between a model's attempts, noted and not slept."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr("checkrein.models.fallbacks.sleep", note)
    return noted


@pytest.fixture
def start(monkeypatch):
    """Starts one of `support.providers`, and points the environment at it."""
    started = []

    def start(kind):
        started.append(server := kind())
        for name, value in server.env().items():
            monkeypatch.setenv(name, value)
        return server

    yield start
    for server in started:
        server.close()


@pytest.fixture
def desk():
    made = Desk()
    with made.server:
        yield made
