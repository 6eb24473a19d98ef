import pytest


@pytest.fixture
def no_waits(monkeypatch):
    """The waits between a model's attempts, noted and not slept."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr("checkrein.models.lineup.sleep", note)
    return noted
