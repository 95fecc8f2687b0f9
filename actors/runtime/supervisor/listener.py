"""The HTTP socket. The supervisor holds it, so connections queue, and aren't refused, while a gateway is replaced."""

import errno
import socket

from greenroom.actors.runtime.core import StartError

BACKLOG = 4096


def bind(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0])  # IPv4 if there is a choice.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _explain(error, host, port) from error
    return listener


def start_listening(listener: socket.socket) -> None:
    """Put off until the model is loaded, so that an early client is refused and doesn't hang."""
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        raise _explain(error, *listener.getsockname()[:2]) from error


def url_of(listener: socket.socket, scheme: str) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _explain(error: Exception, host: str, port: int) -> StartError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return StartError(f"port {port} is already in use on {host}: stop what holds it, or choose another with --port")
    return StartError(f"can't listen on {host} port {port}: {getattr(error, 'strerror', error)}")
