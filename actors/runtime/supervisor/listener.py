"""The HTTP socket. The supervisor holds it, so connections queue, and aren't refused, while a gateway is replaced."""

import errno
import socket
import ssl

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.supervisor.usher import Usher

BACKLOG = 4096


class Listener(socket.socket):
    flag = "--port"  # The one that chose its port.
    _usher: Usher | None = None

    def post_usher(self, tls: ssl.SSLContext | None) -> None:
        self._listen()
        self._usher = Usher(self, tls)

    def hand_over(self) -> None:
        """From now on, connections wait for a gateway."""
        self._dismiss_usher()
        self._listen()

    def close(self) -> None:
        self._dismiss_usher()
        super().close()

    def _dismiss_usher(self) -> None:
        if usher := self._usher:
            self._usher = None
            usher.shutdown()

    def _listen(self) -> None:
        try:
            self.listen(BACKLOG)
        except OSError as error:
            host, port = self.getsockname()[:2]
            raise _explain(error, host, port, self.flag) from error


def bind(host: str, port: int, flag: str = Listener.flag) -> Listener:
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0])  # IPv4 if there is a choice.
        listener = Listener(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _explain(error, host, port, flag) from error
    listener.flag = flag
    return listener


def url_of(listener: socket.socket, scheme: str) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _explain(error: Exception, host: str, port: int, flag: str) -> StartError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return StartError(f"port {port} is already in use on {host}: stop what holds it, or choose another with {flag}")
    return StartError(f"can't listen on {host} port {port}: {getattr(error, 'strerror', error)}")
