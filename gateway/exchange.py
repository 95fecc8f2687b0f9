"""Where a protocol hands in requests for one model, and awaits their answers."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import structlog
from msgspec.structs import replace

from greenroom.actors.runtime.core import Submit
from greenroom.actors.runtime.logs import about_model
from greenroom.gateway.admission import Admission
from greenroom.gateway.answer import Answer
from greenroom.gateway.errors import ApiError
from greenroom.gateway.metrics import Meter
from greenroom.gateway.replicas.policies import Policy
from greenroom.gateway.replicas.router import Router
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Job, Request

log = structlog.get_logger()


@dataclass
class _Slot:
    answer: Answer
    choice: int
    request: Request
    requests: Sequence[Request]  # Of the same answer.
    unsent: deque[Request]
    opened_s: float
    last_token_s: float = 0.0


class Exchange:
    def __init__(self, plan: Plan, policy: Policy, admission: Admission, meter: Meter, label: str) -> None:
        self.router = Router(policy, self.deliver)
        self._meter = meter
        self._log = log.bind(**about_model(label))
        self._submit: Submit = self.router.submit
        self._admission = admission
        self._source_tokens = plan.model.source_tokens
        # Thousands of inputs to pool go a few steps' worth at a time, so that they leave the queue to others too.
        self._at_once = max(1, min(4 * plan.step_sequences, admission.most // 8)) if plan.model.pooler else None
        self._slots: dict[str, _Slot] = {}
        self._refusal: str | None = None

    @contextmanager
    def admit(self, tenant: str, sequences: int, *, counted: bool) -> Iterator[None]:
        """What isn't `counted` is part of a larger request, as far as the limit on requests a minute goes."""
        self._check_open()
        sequences = min(sequences, self._at_once or sequences)
        self._admission.enter(tenant, sequences, counted=counted)
        try:
            yield
        finally:
            self._admission.leave(tenant, sequences)

    @contextmanager
    def ask(
        self, requests: Sequence[Request], opened_s: float, timeout_s: float | None, spent_s: float
    ) -> Iterator[Answer]:
        """For what was admitted at `opened_s`. Leaving the block cancels whatever is unfinished, as on a hang-up."""
        self._check_open()
        answer, loop = Answer(len(requests)), asyncio.get_running_loop()
        sent = requests[: self._at_once]
        unsent = deque(requests[len(sent) :])
        self._slots |= {x.id: _Slot(answer, choice, x, requests, unsent, opened_s) for choice, x in enumerate(requests)}
        spent_s += time.monotonic() - opened_s
        timer = loop.call_later(timeout_s - spent_s, self._time_out, requests, timeout_s) if timeout_s else None
        try:
            self._submit(*sent)
            yield answer
        finally:
            if timer:
                timer.cancel()
            for request in requests:
                del self._slots[request.id]
            if answer.unfinished:
                self._cancel(requests)
            self._account_for(requests[0].id, answer, time.monotonic() - opened_s)

    def deliver(self, message: Encoded | Delta | Failed) -> None:
        if (slot := self._slots.get(message.id)) and not slot.answer.failure:
            slot.answer.take(slot.choice, message)
            if slot.answer.failure:  # Its handler may be waiting for a stalled reader.
                asyncio.get_running_loop().call_soon(self._cancel, slot.requests)
            elif isinstance(message, Delta):
                self._count(slot, message)
                self._top_up(slot)
            elif isinstance(message, Encoded) and message.job and not slot.request.choice:
                self._admission.tokens.spend(slot.request.tenant, self._prompt_tokens(message.job))

    def close(self, reason: str) -> None:
        """The last ledger has gone. If the server has too, open streams are to be cut, and can be resumed."""
        self._refusal, self._submit = reason, lambda *_: None

    def cut_short(self, reason: str) -> None:
        self._refusal = reason
        for request_id in self._slots:
            self.deliver(Failed(request_id, "unavailable", reason))

    def _check_open(self) -> None:
        if self._refusal:
            raise ApiError(self._refusal, status=HTTPStatus.SERVICE_UNAVAILABLE)

    def _cancel(self, requests: Sequence[Request]) -> None:
        self._submit(*(Cancel(request.id) for request in requests))

    def _top_up(self, slot: _Slot) -> None:
        """More join the back of the queue once half of those before them are answered."""
        if slot.unsent and self._at_once and (out := slot.answer.unfinished - len(slot.unsent)) <= self._at_once // 2:
            due = [slot.unsent.popleft() for _ in range(min(self._at_once - out, len(slot.unsent)))]
            self._submit(*(replace(request, arrived_ns=time.time_ns()) for request in due))

    def _prompt_tokens(self, job: Job) -> int:
        return len(job.prompt_ids) - self._source_tokens

    def _count(self, slot: _Slot, delta: Delta) -> None:
        now_s = time.monotonic()
        if delta.index:
            self._meter.next_token(now_s - slot.last_token_s)
        else:
            prompt_tokens = self._prompt_tokens(slot.answer.jobs[slot.choice])
            cached_tokens = max(0, delta.cached_tokens - self._source_tokens)
            self._meter.first_token(now_s - slot.opened_s, prompt_tokens, cached_tokens)
            if not slot.request.choice:
                self._admission.tokens.spend(slot.request.tenant, -cached_tokens)
        slot.last_token_s = now_s
        self._admission.tokens.spend(slot.request.tenant, 1)

    def _time_out(self, requests: Sequence[Request], timeout_s: float) -> None:
        if self._slots[requests[0].id].answer.unfinished:
            self.deliver(Failed(requests[0].id, "timeout", f"The request timed out after {timeout_s:g} s."))

    def _account_for(self, request_id: str, answer: Answer, seconds: float) -> None:
        self._meter.ended(answer.outcome, seconds if answer.output_tokens else None)
        self._log.info(
            answer.outcome,
            request_id=request_id,
            prompt_tokens=self._prompt_tokens(answer.jobs[0]) if 0 in answer.jobs else None,
            output_tokens=answer.output_tokens,
            seconds=round(seconds, 3),
        )
