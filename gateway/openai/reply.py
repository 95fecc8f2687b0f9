"""An Answer in OpenAI's shape, whole or as a stream."""

from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.exchange import Answer
from greenroom.gateway.http.bodies import error_document, json_response
from greenroom.gateway.http.events import EventStream
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.openai.chat import ChatCompletion
from greenroom.gateway.openai.generation import Generation
from greenroom.messages.requests import Delta

_DONE = msgspec.Raw(b"[DONE]")


class Reply:
    def __init__(self, body: Generation, answer: Answer, ticket: Ticket, served_name: str) -> None:
        self._body = body
        self._answer = answer
        self._ticket = ticket
        self._writer = body.writer()
        self._choices = len(answer.jobs)
        self._head = {
            "id": f"{body.id_prefix}-{ticket.nonce}",
            "object": body.chunk_name if body.stream else body.object_name,
            "created": ticket.created_s,
            "model": served_name,
            "system_fingerprint": ticket.fingerprint,
            "seed": ticket.seed,
        }

    async def whole(self) -> web.Response:
        deltas: list[list[Delta]] = [[] for _ in range(self._choices)]
        async for arrived in self._answer.deltas():
            for index, delta in arrived:
                deltas[index].append(delta)
        choices = [self._choice(index, self._writer.whole(own), own) for index, own in enumerate(deltas)]
        return json_response({**self._document(choices), "usage": self._usage()})

    async def stream(self, request: web.Request) -> web.StreamResponse:
        events = EventStream(self._ticket, lanes=self._choices + 1)
        with suppress(ConnectionError):  # The client has hung up.
            await events.response.prepare(request)
            try:
                await self._stream_choices(events)
            except ApiError as error:
                events.add_uncounted(error_document(error))
            else:
                if self._body.stream_options.include_usage:
                    events.add(self._choices, {**self._document([]), "usage": self._usage()})
            events.add_uncounted(_DONE)
            await events.flush()
        return events.response

    async def _stream_choices(self, events: EventStream) -> None:
        async for arrived in self._answer.deltas():
            for index, delta in arrived:
                if delta.index == 0 and (opening := self._writer.opening()):
                    events.add(index, self._document([self._choice(index, opening, [])]))
                if delta.text or delta.chosen or delta.finish_reason or self._body.return_token_ids:
                    events.add(index, self._document([self._choice(index, self._writer.piece(delta), [delta])]))
            await events.flush()

    def _choice(self, index: int, fields: dict[str, Any], deltas: list[Delta]) -> dict[str, Any]:
        choice = {
            "index": index,
            **fields,
            "finish_reason": deltas[-1].finish_reason if deltas else None,
            "stop_reason": deltas[-1].stop_reason if deltas else None,
        }
        if self._body.return_token_ids and deltas:
            choice["token_ids"] = [delta.token for delta in deltas]
            if deltas[0].index == 0:
                choice["prompt_token_ids"] = self._answer.jobs[index].prompt_ids
        return choice

    def _document(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        document = {**self._head, "choices": choices}
        if isinstance(self._body, ChatCompletion) and choices and "prompt_token_ids" in choices[0]:
            document["prompt_token_ids"] = choices[0]["prompt_token_ids"]  # Where vLLM's clients look for a chat's.
        return document

    def _usage(self) -> dict[str, Any]:
        firsts = range(0, self._choices, self._body.n)  # The choices of one prompt count it once.
        prompt_tokens = sum(len(self._answer.jobs[index].prompt_ids) for index in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._answer.output_tokens,
            "total_tokens": prompt_tokens + self._answer.output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._answer.cached_tokens[index] for index in firsts)},
        }
