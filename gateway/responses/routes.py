"""`/v1/responses` and the paths below it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import error_document, json_response, read_json
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.events import EventStream
from greenroom.gateway.http.route import Route
from greenroom.gateway.responses.body import FIELDS, CreateResponse
from greenroom.gateway.responses.connection import Closing, Connection
from greenroom.gateway.responses.reply import Reply
from greenroom.gateway.responses.responder import Responder
from greenroom.gateway.responses.shapes import EVENTS, Deleted, InputItems, InputTokens, Response


class Paging(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ResponsesRoutes:
    def __init__(self, responder: Callable[[web.Request], Responder], closing: Closing) -> None:
        self._responder = responder
        self._closing = closing

    def routes(self) -> list[Route]:
        get, post = partial(Route, "GET"), partial(Route, "POST", body=FIELDS)
        return [
            post("/v1/responses", self._create, "Create a response", reply=Response, events=EVENTS),
            get("/v1/responses", self._connect, "Open a WebSocket for responses", websocket=True),
            post("/v1/responses/input_tokens", self._count_tokens, "Count tokens", reply=InputTokens),
            get("/v1/responses/{id}", self._retrieve, "Show a stored response", reply=Response),
            Route("DELETE", "/v1/responses/{id}", self._delete, "Delete a stored response", reply=Deleted),
            get("/v1/responses/{id}/input_items", self._list_inputs, "List its input", query=Paging, reply=InputItems),
        ]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        body, responder = CreateResponse.read(await read_json(request)), self._responder(request)
        async with responder.replying(body, resumable=True) as (desk, reply):
            if body.stream:
                return await _stream(request, responder, desk, reply)

            async def drop_events() -> None:
                reply.unsent.clear()

            await responder.respond(desk, reply, drop_events)
            return json_response(reply.document())

    async def _connect(self, request: web.Request) -> web.StreamResponse:
        return await Connection(self._responder(request), request).serve(self._closing)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        count = await self._responder(request).count_tokens(CreateResponse.read(await read_json(request)))
        return json_response(InputTokens(object="response.input_tokens", input_tokens=count))

    async def _retrieve(self, request: web.Request) -> web.Response:
        if request.query.get("stream", "").lower() == "true":
            raise ApiError.unsupported("Streaming a stored response", "stream")
        return json_response(msgspec.Raw(await self._responder(request).retrieve(_response_id(request))))

    async def _delete(self, request: web.Request) -> web.Response:
        await self._responder(request).delete(_response_id(request))
        return json_response(Deleted(id=_response_id(request), object="response.deleted", deleted=True))

    async def _list_inputs(self, request: web.Request) -> web.Response:
        try:
            paging = msgspec.convert(dict(request.query), Paging, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ApiError(f"Invalid query: {error}") from error
        items = await self._responder(request).input_items(_response_id(request))
        if paging.order == "desc":
            items.reverse()
        if paging.after is not None:
            places = {item.id: place for place, item in enumerate(items)}  # The last of a repeated id, so paging ends.
            if paging.after not in places:
                raise ApiError("`after` is not the id of one of the response's input items.", "after")
            items = items[places[paging.after] + 1 :]
        page = items[: paging.limit]
        first, last = (page[0].id, page[-1].id) if page else (None, None)
        has_more = len(items) > len(page)
        return json_response(InputItems(object="list", data=page, first_id=first, last_id=last, has_more=has_more))


def _response_id(request: web.Request) -> str:
    return request.match_info["id"].encode(errors="replace").decode()  # A path need not be valid UTF-8.


async def _stream(request: web.Request, responder: Responder, desk: Desk, reply: Reply) -> web.StreamResponse:
    events = EventStream(reply.ticket, lanes=1)

    async def flush() -> None:
        await events.response.prepare(request)
        while reply.unsent:
            event = reply.unsent.popleft()
            events.add(0, event, event["type"])
        await events.flush()

    with suppress(ConnectionError):  # The client has hung up.
        try:
            await responder.respond(desk, reply, flush)
        except ApiError as error:
            if not reply.opened:
                raise
            await flush()
            reply.fail(error)
            failed = reply.unsent.pop()
            # The SDK raises only on an event with an `error`, and other clients look only for `response.failed`.
            number, document = failed["sequence_number"], error_document(error)
            events.add_uncounted({**document["error"], **document, "type": "error", "sequence_number": number}, "error")
            events.add_uncounted({**failed, "sequence_number": number + 1}, failed["type"])
        await flush()
    return events.response
