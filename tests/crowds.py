"""More clients than a server can take, not all of them good readers."""

import asyncio
import json
import re
import socket
from collections import Counter
from typing import NamedTuple

OVERLOAD = 10
_VARYING = re.compile(rb'id: .*\n|"id":"[^"]*"|"created":\d+')


class Habit(NamedTuple):
    name: str
    body: dict
    pause_s: float = 0.0  # Between reads of 4 KiB.
    stall_s: float = 0.0  # Once, after the first token.


async def open_stream(port, habit):
    """It shares the cores with the server, so it does as little as it can. HTTP/1.0 spares it the chunks."""
    loop, body, client = asyncio.get_running_loop(), json.dumps(habit.body | {"stream": True}), socket.socket()
    client.setblocking(False)
    if habit.pause_s or habit.stall_s:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)  # Or the kernel would read for it.
    await loop.sock_connect(client, ("127.0.0.1", port))
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    await loop.sock_sendall(client, (head + body).encode())
    return client


async def read_stream(client, habit, data=b""):
    """The whole reply, of which `data` has been read."""
    pieces, stall_s = [data], habit.stall_s
    while piece := await asyncio.get_running_loop().sock_recv(client, 4096 if habit.pause_s else 1 << 16):
        pieces.append(piece)
        if stall_s and b"data:" in piece:
            stall_s = await asyncio.sleep(stall_s, 0)
        await asyncio.sleep(habit.pause_s)
    return b"".join(pieces)


def answer_in(reply):
    return _VARYING.sub(b"", reply.partition(b"\r\n\r\n")[2])


class Crowd:
    """For each stream that ends, ten clients come. So it offers ten times what the server takes, on any machine."""

    def __init__(self, port, habits):
        """Clients take the `habits` in turn."""
        self.outcomes = Counter()  # By habit for those that were served.
        self.open = self.most_open = 0
        self._port, self._habits = port, habits
        self._calm, self._come = {}, 0

    async def press(self, first_clients, goes_on):
        """Fails unless each is refused with a 503, or gets the answer that it would alone."""
        for habit in {habit.name: habit._replace(pause_s=0, stall_s=0) for habit in self._habits}.values():
            with await open_stream(self._port, habit) as client:
                self._calm[habit.name] = answer_in(await read_stream(client, habit))
            assert self._calm[habit.name].endswith(b"data: [DONE]\n\n") and b'"error"' not in self._calm[habit.name]

        async def visit():
            if await self._visit() and goes_on():
                for _ in range(OVERLOAD):
                    tasks.create_task(visit())

        async with asyncio.TaskGroup() as tasks:
            for _ in range(first_clients):
                tasks.create_task(visit())

    async def _visit(self):
        self._come += 1
        habit = self._habits[self._come % len(self._habits)]
        with await open_stream(self._port, habit) as client:
            head = await asyncio.get_running_loop().sock_recv(client, 4096)
            if not head.startswith(b"HTTP/1.0 200"):
                assert head.startswith(b"HTTP/1.0 503") and b"\r\nRetry-After: " in head, head
                self.outcomes["refused"] += 1
                return False
            self.open += 1
            self.most_open = max(self.most_open, self.open)
            reply = await read_stream(client, habit, head)
            self.open -= 1
        assert answer_in(reply) == self._calm[habit.name], f"a {habit.name} reader's stream ends {reply[-300:]}"
        self.outcomes[habit.name] += 1
        return True
