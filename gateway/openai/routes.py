"""OpenAI's routes."""

import secrets
import time
from functools import partial
from http import HTTPStatus
from itertools import product
from typing import Any

import msgspec
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http import resume
from greenroom.gateway.http.bodies import json_response, read_json, validate
from greenroom.gateway.openai.chat import ChatCompletion
from greenroom.gateway.openai.completions import Completion
from greenroom.gateway.openai.generation import MAX_CHOICES, Generation, refuse_unsupported
from greenroom.gateway.openai.reply import Reply
from greenroom.messages.config import Plan
from greenroom.messages.requests import Prompt, Request


class OpenAiRoutes:
    def __init__(self, plan: Plan, exchange: Exchange) -> None:
        self._plan = plan
        self._exchange = exchange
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
        body = validate(document, schema)
        self._check_model(body.model or self._plan.served_name)
        refuse_unsupported(document)
        prompts = body.prompts()
        choices = len(prompts) * body.n
        if choices > MAX_CHOICES:
            raise ApiError(f"A request may have {MAX_CHOICES} choices in all, and this one has {choices}.", "prompt")
        ticket = resume.Ticket.issue(msgspec.json.encode(body), body.seed, self._plan.fingerprint)
        if last_event_id := request.headers.get(resume.HEADER):
            ticket = ticket.resumed(last_event_id, lanes=choices + 1)
        with self._exchange.ask(_requests(body, prompts, ticket)) as answer:
            await answer.accepted()
            reply = Reply(body, answer, ticket, self._plan.served_name)
            return await (reply.stream(request) if body.stream else reply.whole())

    async def _list_models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _show_model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._model_card())

    def _check_model(self, name: str) -> None:
        if name != self._plan.served_name:
            reason = f"The model `{name[:200]}` does not exist. This server has `{self._plan.served_name}`."
            raise ApiError(reason, "model", status=HTTPStatus.NOT_FOUND, code="model_not_found")

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._plan.served_name,
            "object": "model",
            "created": self._started_s,
            "owned_by": "greenroom",
            "max_model_len": self._plan.context_tokens,
        }


def _requests(body: Generation, prompts: list[Prompt], ticket: resume.Ticket) -> list[Request]:
    """Each id starts with the response's. A resumed stream's are new, as its first connection may still be open."""
    stem = f"{body.id_prefix}-{ticket.nonce}" + (f"-r{secrets.token_hex(4)}" if ticket.seen else "")
    settings, arrived_ns = body.settings(), time.time_ns()
    return [
        Request(
            f"{stem}-{index}" if index else stem, prompt, settings, ticket.seed, choice, ticket.created_s, arrived_ns
        )
        for index, (prompt, choice) in enumerate(product(prompts, range(body.n)))
    ]
