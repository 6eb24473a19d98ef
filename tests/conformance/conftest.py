import pytest
from conformance.hosts import HOSTS, able_hosts
from support.postgres import empty_database, sql

from checkrein import Storage

_TABLES = """SELECT tablename FROM pg_tables WHERE schemaname = current_schema()
    AND tablename NOT IN ('rein_format', 'checkpoint_migrations')"""


@pytest.fixture(scope="session")
def shared_database():
    with empty_database() as made:
        Storage(made).close()
        yield made, "; ".join(f"DELETE FROM {name}" for (name,) in sql(made, _TABLES))


@pytest.fixture
def address(shared_database):
    """One database that is emptied for each scene, since a new one takes longer than the scene."""
    made, emptying = shared_database
    sql(made, emptying)
    return made


@pytest.fixture(params=able_hosts())
def host(request, location):
    with Storage(location) as storage:
        yield HOSTS[request.param](storage)


@pytest.fixture
def shop(host):
    return host.shop
