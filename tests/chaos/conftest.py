import pytest

from tests.chaos.workload import FLAGS, calm_answers
from tests.servers import serve


@pytest.fixture(scope="session")
def _calm_server(tiny_model, tiny_adapters):
    with serve(tiny_model, *FLAGS, *tiny_adapters) as server:
        yield server, calm_answers(server)


@pytest.fixture(scope="session")
def calm(_calm_server):
    """The workload's answers on the tiny model, from before anything was killed."""
    return _calm_server[1]


@pytest.fixture
def server(_calm_server):
    """A server that tests share, and may kill or swap the actors of."""
    yield _calm_server[0]
    _calm_server[0].wait_until_idle()
