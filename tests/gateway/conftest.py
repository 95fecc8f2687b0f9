import pytest

from tests.gateway.scripted import KEYS, scripted_checkpoint
from tests.servers import serve


@pytest.fixture(scope="session")
def _scripted_server(tmp_path_factory):
    keys = [word for key in KEYS for word in ("--api-key", key)]
    with serve(scripted_checkpoint(tmp_path_factory.mktemp("scripted")), *keys) as server:
        yield server


@pytest.fixture
def scripted_server(_scripted_server):
    """It wants one of `KEYS`."""
    yield _scripted_server
    _scripted_server.wait_until_idle(timeout_s=30)
    assert not any(_scripted_server.restarts().values())
