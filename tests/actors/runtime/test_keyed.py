import socket

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from greenroom.actors.runtime import cluster, keyed
from greenroom.actors.runtime.core import StartError

PATIENCE_MS = 60_000
OUTCOMES = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setenv(cluster.KEY_VARIABLE, "k" * 32)
    with socket.create_server(("127.0.0.1", 0)) as listener, keyed.keyed_server(zmq.ROUTER, 1000) as server:
        keyed.adopt_listener(server, listener.fileno())
        yield server, f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def is_let_in(client, address):
    with client.get_monitor_socket(OUTCOMES) as monitor:
        client.connect(address)
        client.send(b"hello")
        assert monitor.poll(PATIENCE_MS)
        event = recv_monitor_message(monitor)["event"]
        client.monitor(None, 0)
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def stranger(server_key=None):
    client = zmq.Context.instance().socket(zmq.DEALER)
    client.linger = 0
    if server_key:
        client.curve_serverkey = server_key
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
    return client


def test_only_a_holder_of_the_key_is_heard(served):
    server, address = served
    for server_key in (None, zmq.curve_keypair()[0], keyed._pair(b"server").public):
        with stranger(server_key) as client:
            assert not is_let_in(client, address)
    assert not server.poll(0)
    with keyed.keyed_client(zmq.DEALER, 1000) as client:
        assert is_let_in(client, address)
        assert server.poll(PATIENCE_MS) and server.recv_multipart()[1] == b"hello"


@pytest.mark.parametrize("encrypts", [False, True])
def test_a_server_without_the_key_is_told_nothing(served, encrypts):
    with zmq.Context.instance().socket(zmq.ROUTER) as impostor, keyed.keyed_client(zmq.DEALER, 1000) as client:
        if encrypts:
            impostor.curve_server, impostor.curve_secretkey = True, zmq.curve_keypair()[1]
        assert not is_let_in(client, f"tcp://127.0.0.1:{impostor.bind_to_random_port('tcp://127.0.0.1')}")
        assert not impostor.poll(0)


def test_a_message_over_the_limit_ends_the_connection(served):
    server, address = served
    with keyed.keyed_client(zmq.DEALER, 1000) as client, client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        client.connect(address)
        client.send(bytes(2000))
        assert monitor.poll(PATIENCE_MS) and not server.poll(0)
        client.monitor(None, 0)


def test_a_short_key_is_refused_and_not_quoted():
    with pytest.raises(StartError, match="32 characters") as refusal:
        cluster.join("hunter2")
    assert "hunter2" not in str(refusal.value)
