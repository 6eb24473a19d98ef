import pytest

from checkrein import Storage
from conformance.hosts import HOSTS


@pytest.fixture(params=HOSTS)
def host(request, location):
    with Storage(location) as storage:
        yield HOSTS[request.param](storage)


@pytest.fixture
def shop(host):
    return host.shop
