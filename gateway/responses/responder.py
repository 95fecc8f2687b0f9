"""One response from its body to its record, whichever way its events travel."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from http import HTTPStatus
from typing import NamedTuple

import anyio
import msgspec
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.access import TENANT, Access
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.http.upload import UPLOAD
from greenroom.gateway.responses.body import CreateResponse
from greenroom.gateway.responses.items import Item, Reference, completed
from greenroom.gateway.responses.reply import Reply
from greenroom.gateway.responses.store import Record, Store, check_conversation_size
from greenroom.gateway.responses.unstored import Unstored

Flush = Callable[[], Awaitable[None]]

_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}  # The engine's, and ours.


class _Context(NamedTuple):
    history: list[Item]
    inputs: list[Item]


class Responder:
    """Acts for the caller of one HTTP request, or of one WebSocket."""

    def __init__(self, reception: Reception, store: Store, access: Access, http: web.Request) -> None:
        self._reception = reception
        self._store = store
        self._http = http
        self._owner = access.owner(http[TENANT])

    @asynccontextmanager
    async def replying(self, body: CreateResponse, *, resumable: bool = False) -> AsyncIterator[tuple[Desk, Reply]]:
        """The model stays loaded until the block ends."""
        async with self._reception.desk(body.model, "generate") as desk:
            ticket = (
                desk.ticket(self._http, body)
                if resumable
                else Ticket.issue(b"", body.seed, desk.plan.fingerprint, desk.catalog.find(body.model))
            )
            yield desk, Reply(body, ticket, body.model or desk.plan.served_name)

    async def respond(
        self,
        desk: Desk,
        reply: Reply,
        flush: Flush,
        *,
        unstored: Unstored | None = None,
        scope: anyio.CancelScope | None = None,
        counted: bool = True,
    ) -> None:
        """Cancelling `scope` ends the response early. The last events are left for the caller to send."""
        async with self._context(reply.body, unstored) as context:
            with scope or nullcontext():
                await self._generate(desk, reply, context, flush, counted)
            await self._conclude(reply, context, unstored)

    async def abandon(self, body: CreateResponse, unstored: Unstored) -> Reply:
        """A response that was cancelled while it waited for its model, which has no fingerprint yet."""
        reply = Reply(body, Ticket.issue(b"", body.seed, ""), body.model)
        async with self._context(body, unstored) as context:
            await self._conclude(reply, context, unstored)
        return reply

    async def warm(self, body: CreateResponse, unstored: Unstored, *, counted: bool) -> Reply:
        """Leaves the prompt's KV in the prefix cache, and no record."""
        quiet = msgspec.structs.replace(body, generate=False)
        async with self.replying(quiet) as (desk, reply), self._context(body, unstored) as context:
            await self._generate(desk, reply, context, anyio.lowlevel.checkpoint, counted)
        return reply

    async def count_tokens(self, body: CreateResponse) -> int:
        async with self._reception.desk(body.model, "generate") as desk, self._context(body, None) as (history, inputs):
            return len((await desk.spell(self._http, body.chat(history + inputs))).ids)

    async def retrieve(self, response_id: str) -> bytes:
        if document := await self._store.document(self._owner, response_id):
            return document
        raise _not_found(response_id)

    async def delete(self, response_id: str) -> None:
        if not await self._store.delete(self._owner, response_id):
            raise _not_found(response_id)

    async def input_items(self, response_id: str) -> list[Item]:
        if conversation := await self._store.conversation(self._owner, response_id):
            return conversation.inputs
        raise _not_found(response_id)

    async def _generate(self, desk: Desk, reply: Reply, context: _Context, flush: Flush, counted: bool) -> None:
        body = reply.body
        chat, settings = body.chat(context.history + context.inputs), body.settings()
        try:
            async with desk.answer(
                self._http, reply.ticket, reply.id, [chat], settings, timeout_s=body.timeout, counted=counted
            ) as answer:
                reply.open(answer.jobs[0])
                await flush()
                async for arrived in answer.deltas():
                    for _, delta in arrived:
                        reply.add(delta)
                    await flush()
        except ApiError as error:
            error.param = _PARAMS.get(error.param or "", error.param)
            raise

    async def _conclude(self, reply: Reply, context: _Context, unstored: Unstored | None) -> None:
        body, (history, inputs) = reply.body, context
        reply.close()
        document = reply.document()
        inputs = [completed(item, reply.ticket.derive_id("item", place)) for place, item in enumerate(inputs)]
        outputs = msgspec.convert(document["output"], list[Item])
        # Before the client hears that it is complete, since its next turn may come at once and to another gateway.
        if body.store:
            record = Record(reply.id, body.previous_response_id, history, inputs, outputs, document)
            await self._store.put(self._owner, record)
        elif unstored:
            unstored.put(reply.id, body.previous_response_id, [*history, *inputs, *outputs])
        reply.announce()

    @asynccontextmanager
    async def _context(self, body: CreateResponse, unstored: Unstored | None) -> AsyncIterator[_Context]:
        """A short body may call up a long conversation, which counts as if it had been sent."""
        history = await self._history(body.previous_response_id, unstored) if body.previous_response_id else []
        references = [item.id for item in body.input if isinstance(item, Reference)]
        found = iter(await self._store.items(self._owner, references) if references else ())
        context = _Context(history, [next(found) if isinstance(item, Reference) else item for item in body.input])
        check_conversation_size(size_bytes := len(msgspec.json.encode(context)))
        with self._http[UPLOAD].hold.another() as hold:
            hold.resize(size_bytes if history or references else 0)
            yield context

    async def _history(self, response_id: str, unstored: Unstored | None) -> list[Item]:
        if unstored and (items := unstored.get(response_id)) is not None:
            return items
        if conversation := await self._store.conversation(self._owner, response_id):
            return conversation.inputs + conversation.outputs
        reason = (
            f"Previous response with id '{response_id}' not found. It was not stored, or it or one before it has been "
            "deleted or evicted. Send the whole conversation as `input`."
        )
        raise ApiError(reason, "previous_response_id", code="previous_response_not_found")


def _not_found(response_id: str) -> ApiError:
    reason = f"Response with id '{response_id[:200]}' not found. It was not stored, or has been deleted or evicted."
    return ApiError(reason, status=HTTPStatus.NOT_FOUND)
