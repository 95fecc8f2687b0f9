"""The HTTP server: access, errors and draining."""

import asyncio
import logging
import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import structlog
from aiohttp import WSCloseCode, hdrs, web
from aiohttp.typedefs import Handler, Middleware

from greenroom.actors.runtime.logs import describe
from greenroom.gateway.admission import Admission
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.access import TENANT, Access
from greenroom.gateway.http.bodies import ErrorShape, error_document, error_response
from greenroom.gateway.http.client import Client
from greenroom.gateway.http.door import Door
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Route
from greenroom.gateway.http.upload import UPLOAD, Upload
from greenroom.gateway.quota import Hold
from greenroom.messages.config import Options

log = structlog.get_logger()

_SHUTTING_DOWN = "The server is shutting down."
_LINGER_S = 2.0  # A client may be about to reuse an idle connection. It gets its answer, and is told to reconnect.
_LAST_WORDS_S = 0.5
_POLL_S = 0.02
_PIECE_BYTES = 64 << 10


class HttpServer:
    def __init__(
        self, listener_fd: int, reception: Reception, access: Access, admission: Admission, options: Options
    ) -> None:
        self._listener_fd = listener_fd
        self._reception = reception
        self._access = access
        self.routes: list[Route] = []
        self._admission = admission
        self._patience_s = options.client_timeout
        self._error_shapes: dict[str, ErrorShape] = {}
        self._keyless: set[str] = set()  # These paths are also answered under any load.
        self._handlers = 0
        self._draining = asyncio.Event()
        self._deadline_s: float | None = None  # Set when the whole server is going, and not just this gateway.
        self._app = web.Application(middlewares=[self._guard])
        self._app.on_response_prepare.append(self._close_if_unwelcome)
        self._app.on_response_prepare.append(access.origins.add_cors_headers)

    def add(self, routes: Sequence[Route], error_shape: ErrorShape = error_document) -> None:
        self.routes += routes
        self._app.add_routes(routes)
        self._keyless |= {route.path for route in routes if route.keyless}
        self._error_shapes |= {route.path: error_shape for route in routes}

    def wrap(self, middlewares: Sequence[Middleware]) -> None:
        """They see every request and its answer, refusals included."""
        self._app.middlewares[:0] = middlewares

    async def closing(self) -> WSCloseCode:
        """Returns when WebSockets should wind up, with the code that tells their clients why."""
        await self._draining.wait()
        return WSCloseCode.SERVICE_RESTART if self._deadline_s is None else WSCloseCode.GOING_AWAY

    def drain(self, grace_s: float | None) -> None:
        self._draining.set()
        if grace_s is not None:
            self._deadline_s = asyncio.get_running_loop().time() + grace_s
            self._reception.refusal = _SHUTTING_DOWN

    async def run(self) -> None:
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # It would quote the bytes of a malformed request.
        warnings.filterwarnings("ignore", module="aiohttp.multipart")  # And so would these, and keep each for good.
        runner = web.AppRunner(self._app, handler_cancellation=True, shutdown_timeout=_LAST_WORDS_S)
        await runner.setup()
        assert runner.server
        door = Door(self._listener_fd, partial(Client, runner.server, self._patience_s), self._access.tls)
        await self._draining.wait()
        if self._deadline_s is None:  # New connections are for the next gateway.
            door.close()
        await self._finish_open_requests()
        self._reception.cut_short(_SHUTTING_DOWN)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._flush(runner), _LAST_WORDS_S)
        door.close()
        await runner.cleanup()

    async def _finish_open_requests(self) -> None:
        clock = asyncio.get_running_loop().time
        linger_until_s = clock() + _LINGER_S
        while self._deadline_s is None or (self._handlers and clock() < self._deadline_s):
            if self._handlers:
                linger_until_s = clock() + _LINGER_S
            elif clock() > linger_until_s:
                return
            await asyncio.sleep(_POLL_S)

    async def _flush(self, runner: web.AppRunner) -> None:
        assert runner.server
        while self._handlers or any(  # noqa: ASYNC110
            handler.transport and handler.transport.get_write_buffer_size() for handler in runner.server.connections
        ):
            await asyncio.sleep(_POLL_S)

    async def _close_if_unwelcome(self, request: web.Request, response: web.StreamResponse) -> None:
        was_too_slow = response.status == HTTPStatus.REQUEST_TIMEOUT
        is_unwelcome = self._draining.is_set() or Client.of(request).is_one_too_many or was_too_slow
        if is_unwelcome and response.status != HTTPStatus.SWITCHING_PROTOCOLS:
            response.force_close()
            response.headers["Connection"] = "close"

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._handlers += 1
        try:
            response = await self._respond(request, handler)
            unread = Hold(self._admission.replies, request.get(TENANT), response.content_length or 0)
            with unread, suppress(ConnectionError):  # Written here, so that a drain waits for a slow reader.
                _send_in_pieces(response)
                await response.prepare(request)
                await response.write_eof()
            return response
        finally:
            self._handlers -= 1

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        section = "/".join(request.path.split("/")[:3])  # An unknown path below a protocol's own gets its shape too.
        shape = self._error_shapes.get(section, error_document)
        try:
            if self._access.origins.is_preflight(request):
                return web.Response(status=HTTPStatus.NO_CONTENT)
            if _route_path(request) not in self._keyless:
                if Client.of(request).is_one_too_many:
                    reason = "The server is overloaded: it has too many open connections."
                    raise ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE, code="overloaded")
                request[TENANT] = self._access.tenant(request)
                self._admission.replies.check(request[TENANT], 0)
            with Hold(self._admission.bodies, request.get(TENANT)) as hold:
                request[UPLOAD] = Upload(hold, self._patience_s)
                return await handler(request)
        except ApiError as error:
            return error_response(error, shape)
        except web.HTTPException as error:
            response = error_response(
                ApiError(f"{error.reason}: {request.method} {request.path}", status=error.status), shape
            )
            response.headers.update({name: error.headers[name] for name in ("Allow",) if name in error.headers})
            return response
        except Exception as error:
            log.error("a handler failed", error=describe(error))
            return error_response(ApiError("Internal server error.", status=HTTPStatus.INTERNAL_SERVER_ERROR), shape)


def _send_in_pieces(response: web.StreamResponse) -> None:
    """TLS takes one write of any size without a pause, so a long reply would seem to have been read at once."""

    async def pieces(body: memoryview) -> AsyncIterator[memoryview]:
        for start in range(0, len(body), _PIECE_BYTES):
            yield body[start : start + _PIECE_BYTES]

    if isinstance(response, web.Response) and isinstance(body := response.body, bytes) and len(body) > _PIECE_BYTES:
        response.headers[hdrs.CONTENT_LENGTH] = str(len(body))
        response.body = pieces(memoryview(body))


def _route_path(request: web.Request) -> str:
    """With its route's placeholders, if it has a route."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else request.path
