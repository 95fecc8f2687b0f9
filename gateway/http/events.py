"""Server-sent events that can be resumed."""

import msgspec
from aiohttp import web

from greenroom.gateway.http.resume import Ticket

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """Each lane's events must be a function of the request alone. How the lanes interleave is free."""

    def __init__(self, ticket: Ticket, lanes: int) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._ticket = ticket
        self._made = [0] * lanes
        self._seen = list(ticket.seen or self._made)
        self._unsent: list[bytes] = []

    def add(self, lane: int, data: object, name: str | None = None) -> None:
        self._made[lane] += 1
        if self._made[lane] > self._seen[lane]:
            self._seen[lane] = self._made[lane]
            self.add_uncounted(data, name)

    def add_uncounted(self, data: object, name: str | None = None) -> None:
        """An error or an end mark is no part of the answer, so it repeats the last id, and is never left out."""
        event_id = self._ticket.id_prefix + "-".join(map(str, self._seen))
        head = f"id: {event_id}\nevent: {name}\n" if name else f"id: {event_id}\n"
        self._unsent.append(b"%bdata: %b\n\n" % (head.encode(), msgspec.json.encode(data)))

    async def flush(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            await self.response.write(b"".join(unsent))
