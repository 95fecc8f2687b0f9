import json

import pytest


@pytest.fixture
def server(shared_server):
    """Recovery would hide a request that crashes an actor, so the same processes must be there afterwards."""
    pids = shared_server.pids()
    yield shared_server
    shared_server.wait_until_idle(timeout_s=30)
    assert shared_server.pids() == pids


@pytest.fixture
def post(server):
    def post(path, status=200, **body):
        actual, text = server.request(path, body)
        assert actual == status, text
        return json.loads(text) if status == 200 else json.loads(text)["error"]

    return post
