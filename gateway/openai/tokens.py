"""`/tokenize` and `/detokenize`, as vLLM has them."""

import msgspec
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import json_response, read_json, validate
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Fields, Route
from greenroom.gateway.logprobs import spell
from greenroom.gateway.openai.conversation import Conversation
from greenroom.gateway.openai.generation import refuse_unsupported
from greenroom.messages.prompts import Text, TokenIds


class Tokenize(msgspec.Struct):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Detokenize(msgspec.Struct):
    tokens: tuple[int, ...]
    model: str = ""


class Tokenized(msgspec.Struct):
    count: int
    max_model_len: int
    tokens: tuple[int, ...]
    token_strs: list[str] | None


class Detokenized(msgspec.Struct):
    prompt: str


class TokenRoutes:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception

    def routes(self) -> list[Route]:
        either = Fields([Conversation, Tokenize], optional=["messages"])
        return [
            Route("POST", "/tokenize", self._tokenize, "A prompt's or a chat's tokens", body=either, reply=Tokenized),
            Route("POST", "/detokenize", self._detokenize, "The text of tokens", body=Detokenize, reply=Detokenized),
        ]

    async def _tokenize(self, request: web.Request) -> web.Response:
        document = await read_json(request)
        body = validate(document, Tokenize)
        refuse_unsupported(document)
        if (body.prompt is None) == (document.get("messages") is None):
            raise ApiError("Give either `prompt` or `messages`.", "prompt")
        prompt = (
            validate(document, Conversation).chat()
            if body.prompt is None
            else Text(body.prompt, body.add_special_tokens)
        )
        async with self._reception.desk(body.model) as desk:
            spelling = await desk.spell(request, prompt)
        texts = list(map(spell, spelling.pieces)) if body.return_token_strs else None
        return json_response(Tokenized(len(spelling.ids), desk.plan.max_model_len, spelling.ids, texts))

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = validate(await read_json(request), Detokenize)
        async with self._reception.desk(body.model) as desk:
            return json_response(Detokenized((await desk.spell(request, TokenIds(body.tokens))).text))
