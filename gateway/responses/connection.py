"""A WebSocket at `/v1/responses`. Turns with one `stream_id` are a lane and run in order; lanes run side by side."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal

import anyio
import msgspec
import structlog
from aiohttp import WSCloseCode, WSMsgType, web
from anyio.abc import TaskGroup
from msgspec import Meta

from greenroom.actors.runtime.logs import describe
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import MAX_BODY_BYTES, error_document, parse_json_aside, validate
from greenroom.gateway.http.upload import UPLOAD
from greenroom.gateway.responses.body import CreateResponse
from greenroom.gateway.responses.draft import Draft
from greenroom.gateway.responses.inbox import Inbox
from greenroom.gateway.responses.reply import Reply
from greenroom.gateway.responses.responder import Responder
from greenroom.gateway.responses.unstored import Unstored

log = structlog.get_logger()

Closing = Callable[[], Awaitable[WSCloseCode]]

MAX_TURNS = 64
MAX_HELD_BYTES = MAX_BODY_BYTES

_CLOSE_PATIENCE_S = 1.0
_PASSING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_DRAINING = "This connection is about to close. Send the request on a new one."


class _Envelope(msgspec.Struct):
    stream_id: Annotated[str, Meta(max_length=256)] | None = None
    response_id: str | None = None


@dataclass(eq=False)
class _Turn:
    lane: str | None
    size_bytes: int
    draft: Draft | None
    reply: Reply | None = None
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Connection:
    def __init__(self, responder: Responder, request: web.Request) -> None:
        self._request = request
        self._responder = responder
        self._socket: web.WebSocketResponse[Literal[False]] = web.WebSocketResponse(
            timeout=_CLOSE_PATIENCE_S, compress=False, max_msg_size=MAX_BODY_BYTES, decode_text=False
        )
        self._unstored = Unstored()
        self._turns: list[_Turn] = []
        self._hold = request[UPLOAD].hold.another()  # For the turns.
        self._draining = False
        self._close_code = WSCloseCode.OK

    async def serve(self, closing: Closing) -> web.StreamResponse:
        if not self._socket.can_prepare(self._request):
            raise ApiError("GET /v1/responses opens a WebSocket. To create a response over HTTP, use POST.")
        await self._socket.prepare(self._request)
        with self._hold:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._listen, Inbox(self._socket, self._request), tasks)
                self._close_code = await closing()
                await self._drain()
                tasks.cancel_scope.cancel()
        await self._socket.close(code=self._close_code)
        return self._socket

    async def _drain(self) -> None:
        self._draining = True
        for turn in self._turns:
            if turn.draft and not turn.draft.committed:  # Its client might never commit it.
                turn.draft.fail(ApiError(_DRAINING, status=HTTPStatus.SERVICE_UNAVAILABLE))
        while self._turns:
            await self._turns[0].ended.wait()

    async def _listen(self, inbox: Inbox, tasks: TaskGroup) -> None:
        try:
            while (data := await inbox.next()) is not None:
                await self._take(tasks, data)
                await anyio.lowlevel.checkpoint()  # Messages that are already buffered come with no pause.
        except ApiError as error:
            self._close_code = WSCloseCode.TRY_AGAIN_LATER if error.status in _PASSING else WSCloseCode.POLICY_VIOLATION
            await self._send(None, _error_event(error))
            await self._drain()
        tasks.cancel_scope.cancel()  # If the client has gone, its work goes with it.

    async def _take(self, tasks: TaskGroup, data: bytes) -> None:
        lane = None
        try:
            event = await parse_json_aside(data)
            envelope = validate(event, _Envelope)
            lane = envelope.stream_id
            self._handle(tasks, event, envelope, len(data))
            self._hold.resize(self._held_bytes())
        except ApiError as error:
            await self._send(lane, _error_event(error))

    def _handle(self, tasks: TaskGroup, event: dict[str, Any], envelope: _Envelope, size_bytes: int) -> None:
        lane = envelope.stream_id
        match event.get("type"):
            case "response.create" | "response.input.open" as kind:
                self._check_room(lane, size_bytes)
                body = CreateResponse.read(event)
                before = next((turn for turn in reversed(self._turns) if turn.lane == lane), None)
                self._turns.append(turn := _Turn(lane, size_bytes, None if kind == "response.create" else Draft(body)))
                tasks.start_soon(self._take_turn, turn, body, before)
            case "response.input.append":
                turn, draft = self._open_input(lane)
                try:
                    self._check_bytes(size_bytes)
                    draft.append(event)
                    turn.size_bytes += size_bytes
                except ApiError as error:  # An answer to the other pieces would be an answer to another question.
                    draft.fail(error)
            case "response.input.commit":
                self._open_input(lane)[1].commit()
            case "response.cancel":
                self._cancel(envelope)
            case kind:
                raise ApiError.unsupported(f"An event of type `{str(kind)[:100]}`", "type")

    def _check_room(self, lane: str | None, size_bytes: int) -> None:
        if self._draining:
            raise ApiError(_DRAINING, status=HTTPStatus.SERVICE_UNAVAILABLE)
        if len(self._turns) >= MAX_TURNS:
            reason = f"A connection may have {MAX_TURNS} unfinished responses."
            raise ApiError(reason, status=HTTPStatus.TOO_MANY_REQUESTS, code="too_many_responses")
        if self._composing(lane):
            raise ApiError("This lane has an open input. Commit or cancel it first.", code="input_already_open")
        self._check_bytes(size_bytes)

    def _check_bytes(self, size_bytes: int) -> None:
        if size_bytes + self._held_bytes() > MAX_HELD_BYTES:
            reason = f"A connection's unfinished requests may come to {MAX_HELD_BYTES} bytes."
            raise ApiError(reason, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        self._hold.check(size_bytes + self._held_bytes())

    def _held_bytes(self) -> int:
        return sum(turn.size_bytes for turn in self._turns)

    def _composing(self, lane: str | None) -> tuple[_Turn, Draft] | None:
        for turn in self._turns:
            draft = turn.draft
            if turn.lane == lane and draft and not (draft.committed or draft.failure or turn.scope.cancel_called):
                return turn, draft
        return None

    def _open_input(self, lane: str | None) -> tuple[_Turn, Draft]:
        if found := self._composing(lane):
            return found
        raise ApiError("This lane has no open input. Send `response.input.open` first.", code="input_not_open")

    def _cancel(self, envelope: _Envelope) -> None:
        """Finding nothing is no error: the response may have ended while the event was on its way."""
        for turn in self._turns:
            if envelope.response_id:
                meant = turn.reply is not None and turn.reply.id == envelope.response_id
            else:
                meant = turn.lane == envelope.stream_id
            if meant and not turn.scope.cancel_called:
                turn.scope.cancel()
                return

    async def _take_turn(self, turn: _Turn, body: CreateResponse, before: _Turn | None) -> None:
        try:
            if before:
                await before.ended.wait()
            await self._respond(turn, body)
        except ApiError as error:
            await self._fail(turn, error)
        except Exception as error:
            log.error("a turn failed", error=describe(error))
            await self._fail(turn, ApiError("Internal server error.", status=HTTPStatus.INTERNAL_SERVER_ERROR))
        finally:
            self._turns.remove(turn)
            self._hold.resize(self._held_bytes())
            turn.ended.set()

    async def _respond(self, turn: _Turn, body: CreateResponse) -> None:
        if turn.draft:
            with turn.scope:
                await self._compose(turn.lane, turn.draft)
            if turn.scope.cancel_called:
                await self._send(turn.lane, {"type": "response.input.discarded"})
                return
            body, turn.scope = turn.draft.body(), anyio.CancelScope()
        async with AsyncExitStack() as stack:
            with turn.scope as loading:
                desk, reply = await stack.enter_async_context(self._responder.replying(body))
            if loading.cancelled_caught:
                turn.reply = await self._responder.abandon(body, self._unstored)
            else:
                turn.reply, turn.scope, flush = reply, anyio.CancelScope(), partial(self._flush, turn)
                if loading.cancel_called:
                    turn.scope.cancel()
                await self._responder.respond(
                    desk, reply, flush, unstored=self._unstored, scope=turn.scope, counted=not turn.draft
                )
        await self._flush(turn)

    async def _compose(self, lane: str | None, draft: Draft) -> None:
        """Computes the input so far, again and again. Each pass finds the last one's KV in the prefix cache.

        Only the first counts as a request. A later one that is turned away costs only time, so the input stays open.
        """
        first = True
        while first or not draft.committed:
            receipt = {"pieces": draft.pieces, "input_tokens": None, "cached_tokens": None}
            body = draft.body()
            try:
                usage = (await self._responder.warm(body, self._unstored, counted=first)).usage()
                receipt["input_tokens"] = usage["input_tokens"]
                receipt["cached_tokens"] = usage["input_tokens_details"]["cached_tokens"]
            except ApiError as error:
                if first or error.status not in _PASSING:
                    draft.fail(error)
                    raise
            await self._send(lane, {"type": "response.input.received", **receipt})
            first = False
            if not draft.committed:
                await draft.changed()

    async def _fail(self, turn: _Turn, error: ApiError) -> None:
        if turn.reply and turn.reply.opened:
            turn.reply.fail(error)
            await self._flush(turn)
        else:
            await self._send(turn.lane, _error_event(error))

    async def _flush(self, turn: _Turn) -> None:
        while turn.reply and turn.reply.unsent:
            await self._send(turn.lane, turn.reply.unsent.popleft())

    async def _send(self, lane: str | None, event: dict[str, Any]) -> None:
        data = msgspec.json.encode(event if lane is None else {**event, "stream_id": lane})

        async def write() -> None:
            with suppress(ConnectionError):
                await self._socket.send_frame(data, WSMsgType.TEXT)

        await asyncio.shield(write())  # For a slow reader all lanes wait on one future, which none of them may cancel.


def _error_event(error: ApiError) -> dict[str, Any]:
    return {"type": "error", "status": error.status, **error_document(error)}
