"""A WebSocket's messages, under the limits of a body. aiohttp shows none of one until it has it all."""

import math
from http import HTTPStatus
from typing import Literal

import anyio
from aiohttp import WSMsgType, web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.client import Client
from greenroom.gateway.http.upload import UPLOAD
from greenroom.gateway.quota import SMALL_BYTES

MAX_SILENCE_S = 3600.0


class Inbox:
    def __init__(self, socket: "web.WebSocketResponse[Literal[False]]", request: web.Request) -> None:
        self._socket = socket
        self._upload = request[UPLOAD]
        self._arrived_bytes = 0  # Since the last whole message.
        self._refusal: ApiError | None = None
        self._waiting = anyio.CancelScope()
        Client.of(request).admits = self._admits

    async def next(self) -> bytes | None:
        """None once the client has gone. After an ApiError no more can be read."""
        if self._refusal:
            raise self._refusal
        first_wait_s = None if self._upload.hold.size_bytes else math.inf  # The clock runs once a message has begun.
        with self._upload.arriving(first_wait_s), anyio.move_on_after(MAX_SILENCE_S) as self._waiting:
            message = await self._socket.receive()
            self._arrived_bytes = 0
            self._upload.hold.resize(0)
            return message.data if message.type in (WSMsgType.TEXT, WSMsgType.BINARY) else None
        silence = f"The connection has had no message for {MAX_SILENCE_S:g} s."
        raise self._refusal or ApiError(silence, status=HTTPStatus.REQUEST_TIMEOUT)

    def _admits(self, size_bytes: int) -> bool:
        self._arrived_bytes += size_bytes
        if self._arrived_bytes > SMALL_BYTES and not self._refusal:  # Less may be pings, which start no clock.
            try:
                self._upload.add(size_bytes)
            except ApiError as error:
                self._refusal = error
                self._waiting.cancel()
        return not self._refusal
