"""The gateway's core: each open request and the tokens delivered. All else is rebuilt from this."""

from typing import Self

import msgspec
import structlog
from msgspec.structs import replace

from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Outside
from greenroom.gateway.poison import Standing, Strike, judge
from greenroom.messages.cast import Actor, Drain, Progress, Roster, Verdict
from greenroom.messages.control import Setup
from greenroom.messages.handoff import Moored, Source
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Canary, Settings, media_of
from greenroom.messages.requests import Cancel, Census, Delta, Encoded, Failed, Handover, Job, Load, Request, Sequence
from greenroom.messages.tiers import Tallies
from greenroom.messages.wire import CoreMessage

log = structlog.get_logger()


class Entry(msgspec.Struct):
    request: Request
    canary_roster: int | None = None  # Set on a request of our own, which tests the cast of that roster.
    job: Job | None = None
    attempt: int = 0
    output_ids: list[int] = []
    text_length: int = 0
    strike: Strike | None = None
    encode_only: bool = False  # The router will choose where it runs, once it has the job.
    lender: Source | None = None

    @property
    def standing(self) -> Standing | None:
        return self.strike.standing if self.strike else None


class LedgerState(msgspec.Struct):
    entries: dict[str, Entry] = {}
    canary_out: bool = False
    untested_roster: int = 0  # The last one that called for a canary.
    progress_told: bool = False
    spent_attempts: int = 0  # The highest of any closed entry. A request that is handed over starts above it.
    address: str = ""  # Where this cast lends its pages, if it prefills for others.


class Ledger(Core[LedgerState]):
    actor = Actor.GATEWAY
    # Each pass of the loop writes to every stream, so a gateway that has fallen behind catches up only in batches.
    envelopes_at_once = 32

    def __init__(self, plan: Plan, board: Board) -> None:
        super().__init__(plan, board, LedgerState())

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board)

    def receive(self, message: CoreMessage) -> None:
        if isinstance(message, Request):
            self._open(Entry(replace(message, gateway=self.epoch)))
        elif isinstance(message, Handover):
            self._take_over(message)
        elif isinstance(message, Drain | Load | Tallies):
            self.send(Outside.CLIENT, message)
        elif isinstance(message, Moored):
            self.state.address = message.address
        elif isinstance(message, Census):
            self.send(Actor.SCHEDULER, Census(self.epoch))
            self.send(Actor.KV_MANAGER, Census(self.epoch))
        elif entry := self.state.entries.get(getattr(message, "id", "")):
            match message:
                case Delta() if message.attempt == entry.attempt:
                    self._deliver(entry, message)
                case Encoded() if entry.encode_only:
                    self._tell_client(entry, message)
                    self._close(entry)
                case Encoded() if entry.job is None:
                    entry.job, entry.strike = message.job, None
                    self._tell_client(entry, message)
                    self._dispatch(entry) if entry.job else self._close(entry)
                case Failed() if message.attempt in (0, entry.attempt):
                    self._fail(entry, message)
                case Cancel():
                    self._close(entry, cancelled=True)

    def recast(self, before: Roster) -> None:
        state, roster = self.state, self.roster
        self.send(Outside.CLIENT, roster)
        if roster.problem:
            for entry in [entry for entry in state.entries.values() if entry.canary_roster is None]:
                self._fail(entry, Failed(entry.request.id, "unavailable", roster.problem))
        isolated = self._judge_suspects()
        requests_lost = roster.replaced(before, Actor.TOKENIZER)
        sequences_lost = roster.replaced(before, Actor.SCHEDULER, Actor.DETOKENIZER)
        sequences_lost |= roster.generation != before.generation
        # The canary goes first, so that it is served even if a request behind it crashes the actor again.
        for entry in sorted(state.entries.values(), key=lambda entry: entry.request.arrived_ns):
            if entry.request.id in isolated or (sequences_lost if entry.job else requests_lost):
                self._dispatch(entry)
        if roster.members != before.members or roster.crashes or roster.problem:
            state.untested_roster, state.progress_told = roster.version, False
            if not state.canary_out:
                self._send_canary()

    def queue_depth(self) -> int:
        return len(self.state.entries) - self.state.canary_out

    def _take_over(self, handover: Handover) -> None:
        entry = Entry(replace(handover.request, gateway=self.epoch), job=handover.job, encode_only=not handover.job)
        entry.output_ids, entry.text_length = list(handover.output_ids), handover.text_length
        entry.attempt, entry.lender = self.state.spent_attempts, handover.lender
        self._open(entry)

    def _open(self, entry: Entry) -> None:
        if self.roster.problem:
            self._tell_client(entry, Failed(entry.request.id, "unavailable", self.roster.problem))
        else:
            self.state.entries[entry.request.id] = entry
            self._dispatch(entry)

    def _dispatch(self, entry: Entry) -> None:
        """The one recovery rule: send the request's whole state, the first time and every time after."""
        request = entry.request
        if entry.standing is Standing.BENCHED:
            return
        if entry.job is None:
            self.send(Actor.TOKENIZER, request)
            return
        entry.attempt += 1
        solo = entry.canary_roster is not None or entry.standing in (Standing.ISOLATED, Standing.ON_TRIAL)
        job, output_ids = entry.job, tuple(entry.output_ids)
        sequence = Sequence(
            request.id,
            entry.attempt,
            self.epoch,
            request.arrived_ns,
            job,
            output_ids,
            solo,
            request.tenant,
            entry.lender,
        )
        self.send(Actor.SCHEDULER, sequence)

    def _deliver(self, entry: Entry, delta: Delta) -> None:
        if (delta.index, delta.text_offset) != (len(entry.output_ids), entry.text_length):
            self._fail(entry, Failed(delta.id, "internal", "A token arrived out of its place."))
            return
        entry.output_ids.append(delta.token)
        entry.text_length += len(delta.text)
        entry.strike, entry.lender = None, None
        if self.state.address:
            delta = replace(delta, lender=Source(self.state.address, delta.id))
        self._tell_client(entry, delta)
        if not self.state.progress_told:
            self.state.progress_told = True
            self.send(Outside.SUPERVISOR, Progress())
        if delta.finish_reason:
            self._close(entry)

    def _fail(self, entry: Entry, failed: Failed) -> None:
        self._tell_client(entry, failed)
        self._close(entry, failed.reason)

    def _close(self, entry: Entry, error: str | None = None, *, cancelled: bool = False) -> None:
        del self.state.entries[entry.request.id]
        self.state.spent_attempts = max(self.state.spent_attempts, entry.attempt)
        if entry.job:  # The scheduler knows nothing of stop strings or of clients.
            self.send(Actor.SCHEDULER, Cancel(entry.request.id))
        elif cancelled or media_of(entry.request.prompt):
            self.send(Actor.TOKENIZER, Cancel(entry.request.id))
        if entry.canary_roster is not None:
            self._hear_canary(Verdict(entry.canary_roster, error))

    def _tell_client(self, entry: Entry, message: Encoded | Delta | Failed) -> None:
        if entry.canary_roster is None:
            self.send(Outside.CLIENT, message)

    def _judge_suspects(self) -> set[str]:
        """Returns the ids of the requests that must now be sent again, to run solo."""
        isolated = set()
        for crash in self.roster.crashes:
            for place in crash.suspects:
                entry = self.state.entries.get(place.id)
                if entry is None or entry.canary_roster is not None:
                    continue
                was = entry.standing
                entry.strike = judge(entry.strike, crash, place, self.roster.version)
                if entry.standing is Standing.CONVICTED:
                    log.error("poison request", request_id=place.id, crashed=crash.actor.value)
                    self._fail(entry, Failed(place.id, "internal", f"This request keeps crashing the {crash.actor}."))
                elif entry.standing is Standing.BENCHED and entry.job:
                    entry.attempt += 1  # What is on its way from the last attempt no longer counts.
                    self.send(Actor.SCHEDULER, Cancel(place.id))
                elif entry.standing is Standing.ISOLATED and was is not Standing.ISOLATED:
                    isolated.add(place.id)
        return isolated

    def _send_canary(self) -> None:
        version = self.roster.version
        settings = Settings(max_tokens=1, temperature=0.0)
        request = Request(f"canary-{self.epoch}-{version}", Canary(), settings, gateway=self.epoch)
        self.state.entries[request.id] = canary = Entry(request, canary_roster=version)
        self.state.canary_out = True
        self._dispatch(canary)

    def _hear_canary(self, verdict: Verdict) -> None:
        self.state.canary_out = False
        self.send(Outside.SUPERVISOR, verdict)
        for entry in self.state.entries.values() if verdict.error is None else ():
            if entry.strike and entry.standing is Standing.BENCHED and entry.strike.roster <= verdict.roster:
                entry.strike.standing = Standing.ON_TRIAL
                self._dispatch(entry)
        if verdict.roster < self.state.untested_roster:
            self._send_canary()
