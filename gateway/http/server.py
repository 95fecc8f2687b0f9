"""The HTTP server: access, errors and draining."""

import asyncio
import logging
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

import structlog
from aiohttp import WSCloseCode, web
from aiohttp.typedefs import Handler, Middleware

from greenroom.actors.runtime.logs import describe
from greenroom.actors.runtime.supervisor.listener import BACKLOG
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.access import TENANT, Access
from greenroom.gateway.http.bodies import MAX_BODY_BYTES, ErrorShape, error_document, error_response
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Route

log = structlog.get_logger()

_SHUTTING_DOWN = "The server is shutting down."
_LINGER_S = 2.0  # A client may be about to reuse an idle connection. It gets its answer, and is told to reconnect.
_LAST_WORDS_S = 0.5
_POLL_S = 0.02
_SPARE_DESCRIPTORS = 256  # For refusing clients, and for reaching an actor's replacement.


class HttpServer:
    def __init__(self, listener_fd: int, reception: Reception, access: Access) -> None:
        self._listener_fd = listener_fd
        self._reception = reception
        self._access = access
        self.routes: list[Route] = []
        self._error_shapes: dict[str, ErrorShape] = {}
        self._keyless: set[str] = set()  # These paths are also answered under any load.
        self._handlers = 0
        self._draining = asyncio.Event()
        self._deadline_s: float | None = None  # Set when the whole server is going, and not just this gateway.
        self._app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        self._app.on_response_prepare.append(self._close_if_unwelcome)
        self._app.on_response_prepare.append(access.add_cors_headers)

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
        runner = web.AppRunner(self._app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WORDS_S)
        await runner.setup()
        site = web.SockSite(
            runner, socket.socket(fileno=self._listener_fd), ssl_context=self._access.tls, backlog=BACKLOG
        )
        await site.start()
        await self._draining.wait()
        if self._deadline_s is None:  # New connections are for the next gateway.
            await site.stop()
        await self._finish_open_requests()
        self._reception.cut_short(_SHUTTING_DOWN)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._flush(runner), _LAST_WORDS_S)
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
        if (self._draining.is_set() or _is_one_too_many(request)) and response.status != HTTPStatus.SWITCHING_PROTOCOLS:
            response.force_close()
            response.headers["Connection"] = "close"

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._handlers += 1
        try:
            response = await self._respond(request, handler)
            with suppress(ConnectionError):  # Written here, so that a drain waits for a slow reader.
                await response.prepare(request)
                await response.write_eof()
            return response
        finally:
            self._handlers -= 1

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        section = "/".join(request.path.split("/")[:3])  # An unknown path below a protocol's own gets its shape too.
        shape = self._error_shapes.get(section, error_document)
        try:
            if self._access.is_preflight(request):
                return web.Response(status=HTTPStatus.NO_CONTENT)
            if request.path not in self._keyless:
                if _is_one_too_many(request):
                    reason = "The server is overloaded: it has too many open connections."
                    raise ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE, code="overloaded")
                request[TENANT] = self._access.tenant(request)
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


def _is_one_too_many(request: web.Request) -> bool:
    """A connection gets the lowest free descriptor, so its number tells how many were in use."""
    connection = request.get_extra_info("socket")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
    return connection is not None and connection.fileno() >= most
