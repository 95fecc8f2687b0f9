"""`/v1/messages` and `/v1/messages/count_tokens`."""

from contextlib import suppress
from functools import partial

from aiohttp import web

from greenroom.gateway.answer import Answer
from greenroom.gateway.anthropic.body import CountTokens, CreateMessage
from greenroom.gateway.anthropic.errors import error_event
from greenroom.gateway.anthropic.reply import Reply
from greenroom.gateway.anthropic.shapes import EVENTS, AnthropicError, MessageReply, TokenCount
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import json_response, read_json
from greenroom.gateway.http.events import EventStream
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Route


class AnthropicRoutes:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception

    def routes(self) -> list[Route]:
        post = partial(Route, "POST", error=AnthropicError)
        return [
            post("/v1/messages", self._create, "Answer a chat", body=CreateMessage, reply=MessageReply, events=EVENTS),
            post("/v1/messages/count_tokens", self._count_tokens, "Count tokens", body=CountTokens, reply=TokenCount),
        ]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        body = CreateMessage.read(await read_json(request))
        async with self._reception.desk(body.model, "generate") as desk:
            ticket = desk.ticket(request, body)
            async with desk.answer(
                request, ticket, f"msg_{ticket.nonce}", [body.chat()], body.settings(), timeout_s=body.timeout
            ) as answer:
                reply = Reply(body, ticket, body.model or desk.plan.served_name, answer.jobs[0])
                if body.stream:
                    return await _stream(request, EventStream(ticket, lanes=1), answer, reply)
                (deltas,) = await answer.whole()
                return json_response(reply.whole(deltas))

    async def _count_tokens(self, request: web.Request) -> web.Response:
        body = CountTokens.read(await read_json(request))
        async with self._reception.desk(body.model, "generate") as desk:
            return json_response(TokenCount(len((await desk.spell(request, body.chat())).ids)))


async def _stream(request: web.Request, events: EventStream, answer: Answer, reply: Reply) -> web.StreamResponse:
    with suppress(ConnectionError):  # The client has hung up.
        await events.response.prepare(request)
        try:
            async for arrived in answer.deltas():
                for _, delta in arrived:
                    for event in reply.events(delta):
                        events.add(0, event, event.name)
                await events.flush()
        except ApiError as error:
            events.add_uncounted(error_event(error), "error")
            await events.flush()
    return events.response
