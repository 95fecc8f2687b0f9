"""Chat, completions and the list of models."""

import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import json_response, read_json
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.openai.chat import ChatCompletion
from greenroom.gateway.openai.completions import Completion
from greenroom.gateway.openai.generation import Generation, refuse_unsupported
from greenroom.gateway.openai.reply import Reply
from greenroom.gateway.order import MAX_CHOICES


class OpenAiRoutes:
    def __init__(self, reception: Reception, desk: Desk) -> None:
        self._reception = reception
        self._desk = desk
        self._started_s = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", partial(self._generate, ChatCompletion)),
            web.post("/v1/completions", partial(self._generate, Completion)),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._show_model),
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

    async def _list_models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(self._cards().values()), "has_more": False})

    async def _show_model(self, request: web.Request) -> web.Response:
        name, cards = request.match_info["name"], self._cards()
        if name not in cards:
            raise self._desk.catalog.not_found(name)
        return json_response(cards[name])

    def _cards(self) -> dict[str, dict[str, Any]]:
        base = self._desk.plan.served_name
        adapters = {
            name: self._card(name, label.created_s) | {"parent": base, "root": label.origin}
            for name, label in self._desk.catalog.adapters().items()
        }
        return {base: self._card(base, self._started_s), **adapters}

    def _card(self, name: str, created_s: int) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created_s,
            "owned_by": "greenroom",
            "parent": None,
            "max_model_len": self._desk.plan.context_tokens,
            # Anthropic's clients ask at the same path, for these.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created_s, UTC),
            "lifecycle": "active",
            "max_input_tokens": self._desk.plan.context_tokens,
        }
