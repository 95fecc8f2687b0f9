"""Streaming input: a request that its client extends piece by piece, and then commits."""

import asyncio
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import validate
from greenroom.gateway.responses.body import CreateResponse
from greenroom.gateway.responses.items import Item, Message, Part, Reference, typed


class Piece(msgspec.Struct):
    text: str | None = None
    input: list[Item | Reference] | None = None


class Draft:
    def __init__(self, body: CreateResponse) -> None:
        self.pieces = 0
        self.committed = False
        self.failure: ApiError | None = None
        self._body = body
        self._unread: list[str | Item | Reference] = []
        self._changed = asyncio.Event()

    def append(self, event: dict[str, Any]) -> None:
        piece = validate(event | {"input": typed(event.get("input"))}, Piece)
        if (piece.text is None) == (piece.input is None):
            raise ApiError("`response.input.append` takes either `text` or `input`.", "text")
        self._unread += [piece.text] if piece.text else piece.input or []
        self.pieces += 1
        self._changed.set()

    def commit(self) -> None:
        self.committed = True
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self.failure = error
        self._changed.set()

    async def changed(self) -> None:
        """Waits until there is something that the last `body()` didn't have."""
        await self._changed.wait()

    def body(self) -> CreateResponse:
        """The request that would have brought all the pieces so far at once."""
        if self.failure:
            raise self.failure
        items = list(self._body.input)
        for is_text, group in groupby(self._unread, lambda piece: isinstance(piece, str)):
            if is_text:
                _extend(items, "".join(map(str, group)))
            else:
                items += [item for item in group if not isinstance(item, str)]
        self._body, self._unread = replace(self._body, input=items), []
        self._changed.clear()
        return self._body


def _extend(items: list[Item | Reference], text: str) -> None:
    last = items[-1] if items else None
    if isinstance(last, Message) and last.role == "user":
        parts = last.parts()
        tail = parts.pop() if parts and not parts[-1].is_image else Part("input_text", "")
        items[-1] = replace(last, content=[*parts, replace(tail, text=tail.words() + text)])
    else:
        items.append(Message("user", text))
