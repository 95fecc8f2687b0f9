"""What every HTTP protocol does between reading a body and writing a reply."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from itertools import product

import msgspec
from aiohttp import web

from greenroom.gateway.answer import Answer
from greenroom.gateway.catalog import Catalog
from greenroom.gateway.errors import ApiError
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http import resume
from greenroom.gateway.http.access import TENANT
from greenroom.gateway.media.intake import Intake
from greenroom.gateway.order import Order
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Prompt, Settings, media_of
from greenroom.messages.requests import Request, Spelling

MAX_COPIED_BYTES = 16 << 20


class Desk:
    def __init__(
        self, plan: Plan, catalog: Catalog, intake: Intake, exchange: Exchange, timeout_s: float | None
    ) -> None:
        self.plan = plan
        self.catalog = catalog
        self.intake = intake
        self.exchange = exchange
        self._timeout_s = timeout_s

    def ticket(self, http: web.Request, order: Order, lanes: int = 1) -> resume.Ticket:
        """Fix the adapter, the seed and the time. The last two may be those of a stream that the request resumes."""
        adapter = self.catalog.find(order.model)
        ticket = resume.Ticket.issue(msgspec.json.encode(order), order.seed, self.plan.fingerprint, adapter)
        last_event_id = http.headers.get(resume.HEADER)
        return ticket.resumed(last_event_id, lanes) if last_event_id else ticket

    @asynccontextmanager
    async def answer(
        self,
        http: web.Request,
        ticket: resume.Ticket,
        reply_id: str,
        prompts: Sequence[Prompt],
        settings: Settings | None,
        *,
        n: int = 1,
        timeout_s: float | None = None,
        counted: bool = True,
        spent_s: float = 0.0,  # Of the timeout, by earlier parts of a larger request.
    ) -> AsyncIterator[Answer]:
        """The block is entered once the model has accepted every prompt. Each request's id starts with the reply's."""
        settings = settings and msgspec.structs.replace(settings, adapter=ticket.adapter)
        stem = reply_id + (f"-r{secrets.token_hex(4)}" if ticket.seen else "")  # The first connection may be open.
        timeout_s = min(filter(None, (timeout_s, self._timeout_s)), default=None)
        async with AsyncExitStack() as stack:
            stack.enter_context(self.exchange.admit(http[TENANT], len(prompts) * n, counted=counted))
            opened_s = time.monotonic()
            try:
                async with asyncio.timeout(timeout_s):
                    prompts = await stack.enter_async_context(self.intake.prompts(prompts))
            except TimeoutError:
                reason = f"The request timed out after {timeout_s:g} s, while its media were being fetched."
                raise ApiError(reason, status=HTTPStatus.GATEWAY_TIMEOUT) from None
            ticket.witness([medium for prompt in prompts for medium in media_of(prompt)])
            _check_copies(prompts, settings, n)
            shared = Request(
                "", prompts[0], settings, ticket.seed, 0, ticket.created_s, time.time_ns(), 0, http[TENANT]
            )
            requests = [
                msgspec.structs.replace(shared, id=f"{stem}-{index}" if index else stem, prompt=prompt, choice=choice)
                for index, (prompt, choice) in enumerate(product(prompts, range(n)))
            ]
            with self.catalog.hold(ticket.adapter), self.exchange.ask(requests, opened_s, timeout_s, spent_s) as answer:
                await answer.accepted()
                yield answer

    async def spell(self, http: web.Request, prompt: Prompt) -> Spelling:
        ticket = resume.Ticket.issue(b"", 0, self.plan.fingerprint)
        async with self.answer(http, ticket, f"tokens-{ticket.nonce}", [prompt], None) as answer:
            return answer.spellings[0]


def _check_copies(prompts: Sequence[Prompt], settings: Settings | None, n: int) -> None:
    """Each choice takes its own copy of its prompt and the settings through every actor."""
    if (choices := len(prompts) * n) == 1:
        return
    size = len(msgspec.msgpack.encode(prompts)) * (n - 1) + len(msgspec.msgpack.encode(settings)) * (choices - 1)
    if size > MAX_COPIED_BYTES:
        reason = f"The request is too large for {choices} choices: their copies of it would take {size} bytes"
        raise ApiError(f"{reason}, and the most is {MAX_COPIED_BYTES}.", "n" if n > 1 else "prompt")
