import pytest
from conformance.hosts import HOSTS

from checkrein import Storage


@pytest.fixture(params=HOSTS)
def host(request, location):
    with Storage(location) as storage:
        yield HOSTS[request.param](storage)


@pytest.fixture
def shop(host):
    return host.shop
