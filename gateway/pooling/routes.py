"""Embeddings, scores and classes, in the shapes of OpenAI, of Cohere and Jina, and of vLLM."""

import asyncio
from functools import partial

from aiohttp import web

from greenroom.gateway.http.bodies import json_response, read_json, validate
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.http.route import Route
from greenroom.gateway.order import refuse_given
from greenroom.gateway.pooling.bodies import Body, Classify, Embeddings, Rerank, Score

BODIES: dict[str, type[Body]] = {
    "/v1/embeddings": Embeddings,
    "/classify": Classify,
    **dict.fromkeys(["/score", "/v1/score"], Score),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], Rerank),
}
_UNSUPPORTED = ("messages", "max_chunks_per_doc", "max_tokens_per_query", "instruction", "mm_processor_kwargs")
_QUICK_BYTES = 1 << 18


class PoolingRoutes:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception

    def routes(self) -> list[Route]:
        return [
            Route("POST", path, partial(self._pool, schema), schema.summary, body=schema, reply=schema.reply)
            for path, schema in BODIES.items()
        ]

    async def _pool(self, schema: type[Body], request: web.Request) -> web.Response:
        document = await read_json(request)
        refuse_given(document, _UNSUPPORTED)
        body = validate(document, schema)
        async with self._reception.desk(body.model, *body.tasks) as desk:
            plan = desk.plan
            assert plan.model.pooler
            passages, fields = body.work(plan.model.pooler)
            ticket = Ticket.issue(b"", 0, plan.fingerprint, desk.catalog.find(body.model))
            reply_id, settings = f"{body.id_prefix}-{ticket.nonce}", body.settings()
            async with desk.answer(request, ticket, reply_id, passages, settings, timeout_s=body.timeout) as answer:
                vectors = [delta.vector or b"" for [delta] in await answer.whole()]
        tokens, cached = sum(len(job.prompt_ids) for job in answer.jobs.values()), sum(answer.cached_tokens)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        about = {"id": reply_id, "created": ticket.created_s, "model": body.model or plan.served_name}
        # Millions of floats take a second to spell, and from a thread the streams get the interpreter in between.
        own = fields(vectors) if sum(map(len, vectors)) < _QUICK_BYTES else await asyncio.to_thread(fields, vectors)
        return json_response(about | own | {"usage": usage, "system_fingerprint": ticket.fingerprint})
