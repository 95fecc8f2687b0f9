"""Which models are loaded, within one memory budget. These are the decisions alone, with no process or clock."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from greenroom.actors.runtime.planning import describe_host_tier, size
from greenroom.messages.config import Options
from greenroom.messages.control import Claim

_MOST_UNPLACED = 4  # Casts that are started on demand and have no room yet. Their imports are outside the budget.
_FIRST_RETRY_S = 5.0
_LONGEST_RETRY_S = 300.0
_TURN_SHARE = 0.1  # Of the load timeout: how long a model waits for a busy one, and how long that one is let serve.


class Phase(Enum):
    UNLOADED = auto()
    MEASURING = auto()  # Its processes are starting, and the loader has yet to make its claim.
    WAITING = auto()  # For room.
    LOADING = auto()
    SERVING = auto()
    LEAVING = auto()
    FAILED = auto()  # Until it may be tried again.


_MOVES = {
    Phase.UNLOADED: {Phase.MEASURING},
    Phase.MEASURING: {Phase.WAITING, Phase.FAILED},
    Phase.WAITING: {Phase.LOADING, Phase.LEAVING, Phase.FAILED},
    Phase.LOADING: {Phase.SERVING, Phase.FAILED},
    Phase.SERVING: {Phase.LEAVING, Phase.FAILED},
    Phase.LEAVING: {Phase.UNLOADED, Phase.FAILED},
    Phase.FAILED: {Phase.UNLOADED},
}


@dataclass(eq=False)
class Booking:
    """One cast's place in the repertory. Requests go by its model's name, which its replicas share."""

    options: Options
    phase: Phase = Phase.UNLOADED
    claim: Claim = Claim(0, 0, 0)  # noqa: RUF009
    held_bytes: int = 0
    wanted: bool = False
    pins: int = 0  # Swaps under way, which it must outlast.
    retired: bool = False  # It is to leave for good, once it has finished loading.
    starts: int = 0
    started_s: float = 0.0
    opened_s: float = 0.0
    used_s: float = 0.0
    problem: str | None = None  # Why its last load failed.
    retry_s: float = 0.0
    failures: int = 0

    @property
    def opening(self) -> bool:
        """Whether this is a load that the server begins with."""
        return not self.options.lazy_load and self.starts <= 1

    @property
    def may_leave(self) -> bool:
        return self.phase is Phase.SERVING and self.options.unloads and not self.pins

    @property
    def idle(self) -> bool:
        return self.may_leave and not self.wanted

    @property
    def gone(self) -> bool:
        return self.retired and self.phase in (Phase.UNLOADED, Phase.FAILED)

    def move(self, phase: Phase) -> None:
        assert phase in _MOVES[self.phase], f"from {self.phase} to {phase}"
        self.phase = phase


class Start(NamedTuple):
    booking: Booking


class Allow(NamedTuple):
    booking: Booking
    total_bytes: int


class Stop(NamedTuple):
    booking: Booking
    problem: str | None = None  # Why its load can't go on.


Order = Start | Allow | Stop


class Repertory:
    def __init__(self, models: Sequence[Options]) -> None:
        self.bookings = [Booking(options) for options in models]
        self._given_bytes = models[0].memory_budget_bytes
        self._turn_s = models[0].load_timeout * _TURN_SHARE
        self._budgets: dict[bool, int] = {}  # The host's, and each GPU's.

    def book(self, options: Options) -> Booking:
        self.bookings.append(booking := Booking(options))
        return booking

    def claimed(self, booking: Booking, claim: Claim) -> None:
        booking.move(Phase.WAITING)
        booking.claim = claim
        most_seen_bytes = max(self._budgets.get(claim.on_gpu, 0), claim.available_bytes)
        self._budgets[claim.on_gpu] = self._given_bytes or most_seen_bytes

    def sized(self, booking: Booking, cache_bytes: int) -> None:
        """It gives back what it didn't take. On a GPU, only the loader has seen what the executors need."""
        if not booking.claim.on_gpu:
            booking.held_bytes = min(booking.held_bytes, booking.claim.fixed_bytes + cache_bytes)

    def opened(self, booking: Booking, now_s: float) -> None:
        booking.move(Phase.SERVING)
        booking.opened_s = booking.used_s = now_s
        booking.problem, booking.failures = None, 0

    def ended(self, booking: Booking, now_s: float, problem: str | None = None) -> None:
        """Its processes and its memory have gone."""
        booking.move(Phase.FAILED if problem else Phase.UNLOADED)
        booking.held_bytes, booking.problem = 0, problem
        if problem:
            booking.retry_s = now_s + min(_FIRST_RETRY_S * (1 << min(booking.failures, 16)), _LONGEST_RETRY_S)
            booking.failures += 1

    def review(self, wanted: Collection[str], now_s: float) -> list[Order]:
        """`wanted` has the names of the models with requests, running or waiting."""
        self.bookings = [booking for booking in self.bookings if not booking.gone]
        for booking in self.bookings:
            if booking.wanted or booking.options.name in wanted:
                booking.used_s = now_s
            booking.wanted = booking.options.name in wanted
            if booking.phase is Phase.FAILED and now_s >= booking.retry_s:
                booking.move(Phase.UNLOADED)
        return [*self._stops(now_s), *self._starts(now_s), *self._placings(now_s)]

    def _in(self, *phases: Phase) -> list[Booking]:
        return [booking for booking in self.bookings if booking.phase in phases]

    def _stops(self, now_s: float) -> Iterator[Stop]:
        for booking in self.bookings:
            timeout_s = math.inf if booking.options.idle_timeout is None else booking.options.idle_timeout
            given_up = booking.phase is Phase.WAITING and not (_is_due(booking) or booking.opening)
            retiring = booking.retired and booking.phase is Phase.SERVING and not booking.pins
            if given_up or retiring or (booking.idle and now_s - booking.used_s >= timeout_s):
                yield _stop(booking)

    def _starts(self, now_s: float) -> Iterator[Start]:
        for booking in sorted(self._in(Phase.UNLOADED), key=lambda booking: booking.started_s):
            first = booking.opening and not booking.starts
            awaited = booking.options.layout.replicas > 1  # None of those that share experts can load alone.
            has_turn = awaited or len(self._in(Phase.MEASURING, Phase.WAITING)) < _MOST_UNPLACED
            if first or (_is_due(booking) and has_turn):
                booking.move(Phase.MEASURING)
                booking.starts, booking.started_s = booking.starts + 1, now_s
                yield Start(booking)

    def _placings(self, now_s: float) -> Iterator[Allow | Stop]:
        if any(booking.opening for booking in self._in(Phase.MEASURING)):  # They share by all their sizes.
            return
        for booking in self._in(Phase.WAITING):  # First, so that they take nothing from the others' shares.
            if problem := self._why_it_never_fits(booking):
                yield _stop(booking, problem)
        for booking in sorted(self._in(Phase.WAITING), key=lambda one: (one.options.unloads, one.started_s)):
            least_bytes, others = booking.claim.least_bytes, self._beside(booking)
            free_bytes = self._budgets[booking.claim.on_gpu] - _held(others)
            if problem := self._why_it_never_fits(booking):
                yield _stop(booking, problem)
            elif least_bytes <= free_bytes or not others:
                booking.held_bytes = least_bytes + self._share_bytes(booking, free_bytes)
                booking.move(Phase.LOADING)
                yield Allow(booking, booking.held_bytes)
            elif not _is_due(booking):
                yield _stop(booking)
            elif (victims := self._victims(booking, least_bytes - free_bytes, now_s)) is not None:
                yield from map(_stop, victims)
                return  # The room that is on its way is spoken for.

    def _beside(self, booking: Booking) -> list[Booking]:
        return [one for one in self.bookings if one.held_bytes and _overlap(one.claim, booking.claim)]

    def _victims(self, booking: Booking, short_bytes: int, now_s: float) -> list[Booking] | None:
        """Idle models, least recently used first, and then busy ones that have had their turn. None if too few."""
        others = self._beside(booking)
        short_bytes -= _held([one for one in others if one.phase is Phase.LEAVING])
        victims: list[Booking] = []
        for one in sorted(others, key=lambda one: (one.wanted, one.used_s, one.opened_s)):
            had_its_turn = one.may_leave and now_s - max(one.opened_s, booking.started_s) >= self._turn_s
            if (one.idle or had_its_turn) and _held(victims) < short_bytes:
                victims.append(one)
        return victims if _held(victims) >= short_bytes else None

    def _why_it_never_fits(self, booking: Booking) -> str | None:
        least_bytes, budget_bytes = booking.claim.least_bytes, self._budgets[booking.claim.on_gpu]
        staying = [one for one in self._beside(booking) if not one.options.unloads]
        staying_bytes = sum(one.held_bytes if one.phase is Phase.SERVING else one.claim.least_bytes for one in staying)
        lone = len(self.bookings) == 1 and not self._given_bytes  # Then the loader's refusal has better advice.
        if lone or least_bytes <= budget_bytes - staying_bytes:
            return None
        reason = f"not enough memory: it needs at least {size(least_bytes)}, and the budget is {size(budget_bytes)}"
        advice = "raise --memory-budget-bytes" if self._given_bytes else "free some memory"
        if least_bytes <= budget_bytes and all(one.options.name == booking.options.name for one in staying):
            reason += f", of which its other replicas have {size(staying_bytes)}"
        elif least_bytes <= budget_bytes:
            reason += f", of which models that stay loaded have {size(staying_bytes)}"
            advice = f"give those --lazy-load, {advice}"
        advice += ", or lower --max-model-len or --kv-cache-memory-bytes"
        if host_tier_bytes := booking.claim.host_tier_bytes:
            advice += f". {describe_host_tier(booking.options, host_tier_bytes)}"
        return f"{reason}: {advice}"

    def _share_bytes(self, booking: Booking, free_bytes: int) -> int:
        """An equal part of what is spare, for each model that might come to be loaded beside this one."""
        claim, budget_bytes = booking.claim, self._budgets[booking.claim.on_gpu]
        present = [one for one in self._in(Phase.WAITING, Phase.LOADING, Phase.SERVING) if _overlap(one.claim, claim)]
        apart = sum(one.claim.on_gpu and claim.on_gpu and not _overlap(one.claim, claim) for one in self.bookings)
        sharers = max(len(present), min(len(self.bookings) - apart, budget_bytes // claim.least_bytes))
        spare_bytes = budget_bytes - sum(one.claim.least_bytes for one in present)
        unclaimed_bytes = free_bytes - sum(one.claim.least_bytes for one in present if one.phase is Phase.WAITING)
        return max(0, min(spare_bytes // sharers, unclaimed_bytes))


def _is_due(booking: Booking) -> bool:
    return booking.wanted or not booking.options.unloads


def _overlap(one: Claim, other: Claim) -> bool:
    """Whether they are on any of the same memory."""
    return one.gpus == other.gpus or not set(one.gpus).isdisjoint(other.gpus)


def _held(bookings: list[Booking]) -> int:
    return sum(booking.held_bytes for booking in bookings)


def _stop(booking: Booking, problem: str | None = None) -> Stop:
    booking.move(Phase.LEAVING)
    return Stop(booking, problem)
