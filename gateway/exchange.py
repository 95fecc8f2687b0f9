"""Where a protocol hands in requests for one cast, and awaits their answers."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

import structlog

from greenroom.actors.runtime.core import Submit
from greenroom.actors.runtime.logs import about_model
from greenroom.gateway.admission import Admission
from greenroom.gateway.answer import Answer
from greenroom.gateway.errors import ApiError
from greenroom.gateway.metrics import Meter, Readings
from greenroom.messages.cast import Roster
from greenroom.messages.config import Plan
from greenroom.messages.requests import Cancel, Census, Delta, Encoded, Failed, Load, Request
from greenroom.messages.tiers import Tallies
from greenroom.messages.wire import CoreMessage

log = structlog.get_logger()

_CENSUS_PATIENCE_S = 0.5


@dataclass
class _Slot:
    answer: Answer
    choice: int
    request: Request
    opened_s: float
    last_token_s: float = 0.0


class Exchange:
    def __init__(self, plan: Plan, submit: Submit, admission: Admission, meter: Meter, label: str) -> None:
        self._meter = meter
        self._readings = Readings(plan)
        self._log = log.bind(**about_model(label))
        self._submit = submit
        self._admission = admission
        self._slots: dict[str, _Slot] = {}
        self._refusal: str | None = None
        self._counted = asyncio.Event()
        self._tallied = asyncio.Event()

    @contextmanager
    def admit(self, tenant: str, sequences: int, *, counted: bool) -> Iterator[None]:
        """What isn't `counted` is part of a larger request, as far as the limit on requests a minute goes."""
        self._check_open()
        self._admission.enter(tenant, sequences, counted=counted)
        try:
            yield
        finally:
            self._admission.leave(tenant, sequences)

    @contextmanager
    def ask(self, requests: Sequence[Request], opened_s: float, timeout_s: float | None) -> Iterator[Answer]:
        """For what was admitted at `opened_s`. Leaving the block cancels whatever is unfinished, as on a hang-up."""
        self._check_open()
        answer, loop = Answer(len(requests)), asyncio.get_running_loop()
        self._slots |= {request.id: _Slot(answer, choice, request, opened_s) for choice, request in enumerate(requests)}
        spent_s = time.monotonic() - opened_s
        timer = loop.call_later(timeout_s - spent_s, self._time_out, requests, timeout_s) if timeout_s else None
        try:
            self._submit(*requests)
            yield answer
        finally:
            if timer:
                timer.cancel()
            for request in requests:
                del self._slots[request.id]
            if answer.unfinished:
                self._submit(*(Cancel(request.id) for request in requests))
            self._account_for(requests[0].id, answer, time.monotonic() - opened_s)

    def deliver(self, message: CoreMessage) -> None:
        match message:
            case Delta() | Encoded() | Failed() if (slot := self._slots.get(message.id)) and not slot.answer.failure:
                slot.answer.take(slot.choice, message)
                if isinstance(message, Delta):
                    self._count(slot, message)
                elif isinstance(message, Encoded) and message.job and not slot.request.choice:
                    self._admission.tokens.spend(slot.request.tenant, len(message.job.prompt_ids))
            case Roster():
                self._readings.roster = message
            case Load():
                self._readings.load = message
                self._counted.set()
            case Tallies():
                self._readings.tallies = message
                self._tallied.set()

    async def take_census(self) -> Readings:
        """While an actor is being replaced, its last answer stands."""
        self._counted.clear()
        self._tallied.clear()
        self._submit(Census())
        with suppress(TimeoutError):
            async with asyncio.timeout(_CENSUS_PATIENCE_S):
                await self._counted.wait()
                await self._tallied.wait()
        return self._readings

    def close(self, reason: str) -> None:
        """The ledger has gone. If that is because the server has, open streams are to be cut, and can be resumed."""
        self._refusal, self._submit = reason, lambda *_: None

    def cut_short(self, reason: str) -> None:
        self._refusal = reason
        for request_id in self._slots:
            self.deliver(Failed(request_id, "unavailable", reason))

    def _check_open(self) -> None:
        if self._refusal:
            raise ApiError(self._refusal, status=HTTPStatus.SERVICE_UNAVAILABLE)

    def _count(self, slot: _Slot, delta: Delta) -> None:
        now_s = time.monotonic()
        if delta.index:
            self._meter.next_token(now_s - slot.last_token_s)
        else:
            prompt_tokens = len(slot.answer.jobs[slot.choice].prompt_ids)
            self._meter.first_token(now_s - slot.opened_s, prompt_tokens, delta.cached_tokens)
            if not slot.request.choice:
                self._admission.tokens.spend(slot.request.tenant, -delta.cached_tokens)
        slot.last_token_s = now_s
        self._admission.tokens.spend(slot.request.tenant, 1)

    def _time_out(self, requests: Sequence[Request], timeout_s: float) -> None:
        if self._slots[requests[0].id].answer.unfinished:
            self.deliver(Failed(requests[0].id, "timeout", f"The request timed out after {timeout_s:g} s."))
            self._submit(*(Cancel(request.id) for request in requests))  # Its reader may be stalled.

    def _account_for(self, request_id: str, answer: Answer, seconds: float) -> None:
        outcome = answer.failure.kind if answer.failure else "cancelled" if answer.unfinished else "finished"
        self._meter.ended(outcome, seconds if answer.output_tokens else None)
        self._log.info(
            outcome,
            request_id=request_id,
            prompt_tokens=len(answer.jobs[0].prompt_ids) if 0 in answer.jobs else None,
            output_tokens=answer.output_tokens,
            seconds=round(seconds, 3),
        )
