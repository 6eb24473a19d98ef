import pytest
from support.depot import NEW, OLD, serving


@pytest.fixture(params=[OLD, NEW])
def depot(request):
    with serving(request.param) as server:
        yield server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, cache):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"
