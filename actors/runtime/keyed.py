"""ZMQ sockets over TCP that are encrypted, and that speak only with holders of the cluster's key."""

import hmac
import os
import socket
import threading
from functools import cache
from hashlib import blake2b
from typing import NamedTuple

import zmq
from zmq.utils import z85

from greenroom.actors.runtime.cluster import KEY_VARIABLE

_HANDSHAKE_MS = 10_000
_RECONNECT_MS = (20, 1000)  # The first wait, and the longest.
_KEEPALIVE_S = 60  # The kernel then begins to look for a peer that has vanished.


class _Pair(NamedTuple):
    public: bytes
    secret: bytes


def keyed_server(kind: int, max_message_bytes: int) -> "zmq.Socket[bytes]":
    """Yet to be bound. A peer that sends a larger message is disconnected."""
    server = _socket(kind, max_message_bytes)
    server.set(zmq.CURVE_SERVER, 1)
    server.set(zmq.CURVE_SECRETKEY, _pair(b"server").secret)
    server.set(zmq.ZAP_DOMAIN, b"greenroom")
    return server


def keyed_client(kind: int, max_message_bytes: int) -> "zmq.Socket[bytes]":
    """Yet to be connected."""
    client, own = _socket(kind, max_message_bytes), _pair(b"client")
    client.set(zmq.CURVE_SERVERKEY, _pair(b"server").public)
    client.set(zmq.CURVE_PUBLICKEY, own.public)
    client.set(zmq.CURVE_SECRETKEY, own.secret)
    client.set(zmq.CONNECT_TIMEOUT, _HANDSHAKE_MS)
    client.set(zmq.RECONNECT_IVL, _RECONNECT_MS[0])
    client.set(zmq.RECONNECT_IVL_MAX, _RECONNECT_MS[1])
    return client


def adopt_listener(server: "zmq.Socket[bytes]", listener_fd: int) -> None:
    """In place of `bind`, for a listening socket that outlives this process, so that its successor has the port."""
    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        listener.setblocking(False)  # Another process may take the connection first.
        server.set(zmq.USE_FD, listener.detach())
    server.bind("tcp://*:0")  # With a descriptor, ZMQ ignores the address.


def _socket(kind: int, max_message_bytes: int) -> "zmq.Socket[bytes]":
    made = _context(os.getpid()).socket(kind)
    made.set(zmq.LINGER, 0)
    made.set(zmq.IPV6, socket.has_ipv6)
    made.set(zmq.MAXMSGSIZE, max_message_bytes)
    made.set(zmq.HANDSHAKE_IVL, _HANDSHAKE_MS)
    made.set(zmq.TCP_KEEPALIVE, 1)
    made.set(zmq.TCP_KEEPALIVE_IDLE, _KEEPALIVE_S)
    return made


@cache
def _pair(side: bytes) -> _Pair:
    secret = z85.encode(blake2b(os.fsencode(os.environ[KEY_VARIABLE]), digest_size=32, person=side).digest())
    return _Pair(zmq.curve_public(secret), secret)


@cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """A context with no ZAP handler lets in whoever knows the server's public key. So this one never lacks it."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    handler = context.socket(zmq.REP)
    handler.bind("inproc://zeromq.zap.01")
    known = z85.decode(_pair(b"client").public)
    threading.Thread(target=_vet_peers, args=(handler, known), name="zap", daemon=True).start()
    return context


def _vet_peers(handler: "zmq.Socket[bytes]", known: bytes) -> None:
    while True:
        version, request_id, _, _, _, mechanism, *credentials = handler.recv_multipart()
        welcome = mechanism == b"CURVE" and hmac.compare_digest(b"".join(credentials), known)
        handler.send_multipart([version, request_id, b"200" if welcome else b"400", b"", b"", b""])
