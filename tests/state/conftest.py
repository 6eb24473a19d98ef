import shutil

import pytest
from support.marked import Bank

from checkrein import Storage


@pytest.fixture(scope="session")
def used_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("marked") / "runs.db"
    with Storage(file) as storage:
        return file, Bank(storage).use_everything().effects


@pytest.fixture
def bank(location, request):
    """A bank with no key, in which everything has been used. On SQLite that is done only once."""
    if "://" in location:
        with Storage(location) as storage:
            yield Bank(storage).use_everything()
        return
    file, effects = request.getfixturevalue("used_file")
    with Storage(shutil.copy(file, location)) as storage:
        (made := Bank(storage)).effects += effects
        yield made
