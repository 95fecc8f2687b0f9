"""Chat and completions."""

from functools import partial

from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import read_json
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import ErrorDocument, Fields, Route
from greenroom.gateway.openai.chat import ChatCompletion
from greenroom.gateway.openai.completions import Completion
from greenroom.gateway.openai.conversation import Conversation
from greenroom.gateway.openai.generation import Generation, refuse_unsupported
from greenroom.gateway.openai.reply import Reply
from greenroom.gateway.openai.shapes import ChatChunk, ChatReply, CompletionReply
from greenroom.gateway.order import MAX_CHOICES


class OpenAiRoutes:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception

    def routes(self) -> list[Route]:
        return [
            Route(
                "POST",
                "/v1/chat/completions",
                partial(self._generate, ChatCompletion),
                "Answer a chat",
                body=Fields([Conversation, ChatCompletion], hidden=["conversation"]),
                reply=ChatReply,
                events=[ChatChunk, ErrorDocument],
            ),
            Route(
                "POST",
                "/v1/completions",
                partial(self._generate, Completion),
                "Complete a text, a list of token ids, or a list of either",
                body=Completion,
                reply=CompletionReply,
                events=[CompletionReply, ErrorDocument],
            ),
        ]

    async def _generate(self, schema: type[Generation], request: web.Request) -> web.StreamResponse:
        document = await read_json(request)
        body = schema.read(document)
        async with self._reception.desk(body.model, "generate") as desk:
            refuse_unsupported(document)
            prompts = body.prompts()
            choices = len(prompts) * body.n
            if choices > MAX_CHOICES:
                reason = f"A request may have {MAX_CHOICES} choices in all, and this one has {choices}."
                raise ApiError(reason, "prompt")
            ticket = desk.ticket(request, body, lanes=choices + 1)
            reply_id = f"{body.id_prefix}-{ticket.nonce}"
            async with desk.answer(
                request, ticket, reply_id, prompts, body.settings(), n=body.n, timeout_s=body.timeout
            ) as answer:
                reply = Reply(body, answer, ticket, body.model or desk.plan.served_name)
                return await (reply.stream(request) if body.stream else reply.whole())
