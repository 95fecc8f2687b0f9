"""A debug command's connection to a running server."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import zmq

from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.rendezvous import find_servers
from greenroom.gateway.cli.errors import CommandError
from greenroom.messages.base import Message
from greenroom.messages.control import Refused

Expected = TypeVar("Expected", bound=Message)


class Connection(NamedTuple):
    folder: Path
    link: Link

    def ask(self, command: Message, expected: type[Expected], timeout_s: float | None = 10.0) -> Expected:
        self.link.socket.settimeout(timeout_s)
        try:
            self.link.send(command)
            answer, _ = self.link.wait()
        except TimeoutError as error:
            raise CommandError("the server's supervisor doesn't answer") from error
        if isinstance(answer, expected):
            return answer
        raise CommandError(answer.reason if isinstance(answer, Refused) else "the server has gone")

    @contextmanager
    def mailbox(self) -> Iterator[tuple[str, "zmq.Socket[bytes]"]]:
        """A socket in the server's private folder, which actors send to directly, and its address."""
        path = self.folder / f"cli-{os.urandom(4).hex()}"
        with zmq.Context() as context, context.socket(zmq.PULL) as inbox:
            inbox.bind(f"ipc://{path}")
            try:
                yield f"ipc://{path}", inbox
            finally:
                path.unlink(missing_ok=True)


@contextmanager
def connect(port: int) -> Iterator[Connection]:
    servers = find_servers(port)
    if len(servers) != 1:
        for _, link in servers:
            link.close()
        problem = "more than one Greenroom server of yours uses" if servers else "no Greenroom server of yours is on"
        raise CommandError(f"{problem} port {port}")
    with closing(servers[0][1]):
        yield Connection(*servers[0])
