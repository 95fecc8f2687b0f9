"""An Answer in OpenAI's shape, whole or as a stream."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from greenroom.gateway.answer import Answer
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import error_document, json_response
from greenroom.gateway.http.events import EventStream
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.logprobs import by_token_id
from greenroom.gateway.openai.generation import Choice, Generation
from greenroom.messages.requests import Delta

_DONE = msgspec.Raw(b"[DONE]")


class Reply:
    def __init__(self, body: Generation, answer: Answer, ticket: Ticket, served_name: str) -> None:
        self._body = body
        self._answer = answer
        self._ticket = ticket
        self._writers = [
            body.writer(Choice(index, ticket, answer.spellings.get(index))) for index in range(answer.choices)
        ]
        self._head = {
            "id": f"{body.id_prefix}-{ticket.nonce}",
            "object": body.chunk_name if body.stream else body.object_name,
            "created": ticket.created_s,
            "model": served_name,
            "system_fingerprint": ticket.fingerprint,
            "seed": ticket.seed,
        }

    async def whole(self) -> web.Response:
        choices = []
        for index, deltas in enumerate(await self._answer.whole()):
            choices.append(self._choice(index, self._writers[index].whole(deltas), deltas))
            await asyncio.sleep(0)  # Many long choices take seconds, and other streams shouldn't wait for them all.
        return json_response({**self._document(choices), "usage": self._total_usage()})

    async def stream(self, request: web.Request) -> web.StreamResponse:
        events = EventStream(self._ticket, lanes=self._answer.choices + 1)
        with suppress(ConnectionError):  # The client has hung up.
            await events.response.prepare(request)
            try:
                async for arrived in self._answer.deltas():
                    for index, delta in arrived:
                        self._add_events(events, index, delta)
                    await events.flush()
            except ApiError as error:
                events.add_uncounted(error_document(error))
            else:
                if self._body.stream_options.include_usage:
                    events.add(self._answer.choices, {**self._document([]), "usage": self._total_usage()})
            events.add_uncounted(_DONE)
            await events.flush()
        return events.response

    def _add_events(self, events: EventStream, index: int, delta: Delta) -> None:
        writer = self._writers[index]
        if delta.index == 0 and (opening := writer.opening()):
            events.add(index, self._chunk(self._choice(index, {**opening, "finish_reason": None}, []), 0))
        if piece := writer.piece(delta):
            events.add(index, self._chunk(self._choice(index, piece, [delta]), delta.index + 1))

    def _chunk(self, choice: dict[str, Any], output_tokens: int) -> dict[str, Any]:
        options, chunk = self._body.stream_options, self._document([choice])
        if options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self._usage([choice["index"]], output_tokens)
        return chunk

    def _choice(self, index: int, fields: dict[str, Any], deltas: list[Delta]) -> dict[str, Any]:
        body, shown = self._body, deltas if self._body.generates else []
        choice = {"index": index, **fields, "stop_reason": shown[-1].stop_reason if shown else None}
        if body.return_token_ids and deltas:
            choice["token_ids"] = [delta.token for delta in shown]
        if deltas and deltas[0].index == 0:
            if body.return_token_ids:
                choice["prompt_token_ids"] = self._answer.jobs[index].prompt_ids
            if body.prompt_logprobs is not None:
                scored = (by_token_id(scoring, body.prompt_logprobs) for scoring in deltas[0].prompt_scorings)
                choice["prompt_logprobs"] = [None, *scored]
        return choice

    def _document(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        lifted = {name: choice[name] for choice in choices[:1] for name in self._body.lifted if name in choice}
        return {**self._head, "choices": choices, **lifted}

    def _total_usage(self) -> dict[str, Any]:
        firsts = range(0, self._answer.choices, self._body.n)  # The choices of one prompt count it once.
        return self._usage(firsts, self._answer.output_tokens)

    def _usage(self, choices: Sequence[int], output_tokens: int) -> dict[str, Any]:
        prompt_tokens = sum(len(self._answer.jobs[index].prompt_ids) for index in choices)
        output_tokens *= self._body.generates
        cached = [(self._answer.jobs[index], self._answer.cached_tokens[index]) for index in choices]
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(tokens for _, tokens in cached),
                "cache_write_tokens": sum(job.written_tokens(tokens) for job, tokens in cached),
            },
        }
