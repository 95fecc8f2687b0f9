"""A body or a message on its way in, which must keep coming and must fit beside all the others."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import anyio
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.quota import Hold

MIN_BYTES_A_SECOND = 8 << 10


class Upload:
    def __init__(self, hold: Hold, patience_s: float) -> None:
        self.hold = hold
        self._patience_s = patience_s
        self._scope = anyio.CancelScope()

    @contextmanager
    def arriving(self, first_wait_s: float | None = None) -> Iterator[None]:
        """The block reads it, and calls `add` for each piece."""
        with anyio.move_on_after(first_wait_s or self._patience_s) as self._scope:
            yield
        if self._scope.cancelled_caught:
            reason = f"The request came too slowly: it fell {self._patience_s:g} s behind {MIN_BYTES_A_SECOND} bytes/s."
            raise ApiError(reason, status=HTTPStatus.REQUEST_TIMEOUT)

    def add(self, size_bytes: int) -> None:
        """Bytes earn time, but a quick start saves up none for a stall."""
        self.hold.resize(self.hold.size_bytes + size_bytes)
        earned_s = self._scope.deadline + size_bytes / MIN_BYTES_A_SECOND
        self._scope.deadline = min(earned_s, asyncio.get_running_loop().time() + self._patience_s)


UPLOAD = web.RequestKey("upload", Upload)
