"""Makes the ledgers of replicas that have one fingerprint look like one ledger. It has no socket or clock."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import structlog

from greenroom.gateway.replicas.policies import Policy
from greenroom.gateway.replicas.replica import Fitness, Replica
from greenroom.gateway.replicas.wing import Wing
from greenroom.messages.cast import Roster
from greenroom.messages.handoff import Source
from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Handover, Job, Request
from greenroom.messages.speech import Speech
from greenroom.messages.wire import CoreMessage

log = structlog.get_logger()

SHORT_TOKENS = 128  # A replica that decodes computes so many of a prompt's tokens itself.
_MOST_LOSSES = 2  # A request that outlives more replicas than this, with no token between, may be their end.
_TOKENIZERS_COMPARED = 8


@dataclass(eq=False, slots=True)
class Trip:
    """An open request, and what its client has been given. Only the one ledger that holds it is listened to."""

    request: Request
    kin: Hashable  # The same for requests that should share a cache.
    replica: Replica
    job: Job | None = None
    output_ids: list[int] = field(default_factory=list)
    text_length: int = 0
    rescued: bool = False  # From a replica that failed, and it has got no further since.
    losses: int = 0  # Its replicas that have gone for good since its last token.
    lender: Replica | None = None  # It has handed the request over, which has got no further since.

    def handover(self, lender: Source | None = None) -> Handover:
        return Handover(self.request.id, self.request, self.job, tuple(self.output_ids), self.text_length, lender)


class Router:
    def __init__(self, policy: Policy, deliver: Callable[[Encoded | Delta | Failed], None]) -> None:
        self.replicas: list[Replica] = []
        self.trips: dict[str, Trip] = {}
        self.short_tokens = SHORT_TOKENS
        self._deliver = deliver
        self._fittest: list[Replica] = []
        self._decoders = Wing(policy)  # With no roles, all are these.
        self._prefillers = Wing(type(policy)())
        self._next_tokenizer = 0

    @property
    def strain(self) -> tuple[Fitness, float]:
        """Of two routers of one model, the one with less should get the next request."""
        fittest = self._fittest
        return (fittest[0].fitness, len(self.trips) / len(fittest)) if fittest else (Fitness.BROKEN, float("inf"))

    def join(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self._rank()
        self._rescue()

    def drain(self, replica: Replica) -> None:
        replica.draining = True
        self._rank()

    def remove(self, replica: Replica) -> None:
        """Its ledger has gone."""
        self.replicas.remove(replica)
        self._rank()
        (self._prefillers if replica.prefills else self._decoders).forget(replica)
        if not self.replicas:
            return
        for trip in (trips := self._trips_at(replica)):
            trip.losses += 1
            if trip.losses > _MOST_LOSSES:
                self._end(trip)
                self._deliver(Failed(trip.request.id, "unavailable", "Each replica that had this request was lost."))
        self._move([trip for trip in trips if trip.request.id in self.trips], replica)

    def submit(self, *messages: CoreMessage) -> None:
        """Takes Requests, with the choices of a prompt in a row, and Cancels."""
        turns: defaultdict[Replica, list[CoreMessage]] = defaultdict(list)
        tokenizer, first_choice = self._least_busy_tokenizer(), ""
        for message in messages:
            if isinstance(message, Request):
                first_choice = first_choice if message.choice else message.id
                kin = _recording(message) or first_choice
                replica = self._decoders.home_of(kin) or tokenizer  # Another node would be sent all the audio.
                self.trips[message.id] = Trip(message, kin, replica)
                if len(self._fittest) == 1:
                    replica.running.add(message.id)
                    turns[replica].append(message)
                else:  # The policy needs its tokens.
                    replica.encoding.add(message.id)
                    turns[replica].append(Handover(message.id, message))
            elif isinstance(message, Cancel) and (trip := self.trips.get(message.id)):
                self._end(trip)
                turns[trip.replica].append(message)
        for replica, turn in turns.items():
            replica.submit(*turn)

    def hear(self, replica: Replica, message: Roster | Encoded | Delta | Failed) -> None:
        if isinstance(message, Roster):
            replica.roster = message
            self._rank()
            self._rescue()
            return
        trip = self.trips.get(message.id)
        if not (trip and trip.replica is replica):
            return
        if isinstance(message, Delta):
            trip.output_ids.append(message.token)
            trip.text_length += len(message.text)
            trip.rescued, trip.losses = False, 0
            if trip.lender and trip.job and not trip.request.choice:
                self._decoders.policy.borrowed(trip.job, replica)
            self._end_loan(trip)
            if message.finish_reason:
                self._end(trip)
        elif isinstance(message, Encoded) and message.job:
            trip.job, trip.rescued = message.job, False
            if message.id in replica.encoding:
                self._place(trip)
        else:
            self._end(trip)
        self._deliver(message)
        if replica.prefills and isinstance(message, Delta) and message.id in replica.running:
            self._pass_on(trip, message.lender)

    def _rank(self) -> None:
        """After any change of fitness, so that no request has to look through all the replicas."""
        best = min((replica.fitness for replica in self.replicas), default=None)
        self._fittest = [replica for replica in self.replicas if replica.fitness is best]
        self._decoders.fit = [replica for replica in self._fittest if not replica.prefills]
        self._prefillers.fit = [replica for replica in self._fittest if replica.prefills]

    def _is_fittest(self, replica: Replica) -> bool:
        return replica.fitness is self._fittest[0].fitness

    def _least_busy_tokenizer(self) -> Replica:
        """Of a few, which take turns."""
        few, count = self._fittest, len(self._fittest)
        if count > _TOKENIZERS_COMPARED:
            few = [few[(self._next_tokenizer + step) % count] for step in range(_TOKENIZERS_COMPARED)]
            self._next_tokenizer += _TOKENIZERS_COMPARED
        return min(few, key=lambda replica: (len(replica.encoding), replica.load))

    def _rescue(self) -> None:
        """One that has seen two replicas fail, with no token between, may be the cause. It stays where it is."""
        for replica in self.replicas:
            if not replica.idle and replica.fitness >= Fitness.STALLED and not self._is_fittest(replica):
                trips = [trip for trip in self._trips_at(replica) if not trip.rescued]
                for trip in trips:
                    trip.rescued = True
                if trips:
                    replica.submit(*(Cancel(trip.request.id) for trip in trips))
                self._move(trips, replica)

    def _trips_at(self, replica: Replica) -> list[Trip]:
        """Oldest first. A front may lose a thousand replicas at once, so this doesn't look through all the trips."""
        trips = (self.trips[request_id] for request_id in replica.encoding | replica.running)
        return sorted(trips, key=lambda trip: (trip.request.arrived_ns, trip.request.choice, trip.request.id))

    def _move(self, trips: list[Trip], replica: Replica) -> None:
        if trips:
            log.warning("moving requests to other replicas", replica=replica.number, requests=len(trips))
        for trip in trips:
            self._place(trip)

    def _place(self, trip: Trip) -> None:
        """The one recovery rule, from ledger to ledger."""
        self._let_go(trip)
        request = trip.request
        if trip.job:
            trip.replica = self._wing_for(trip, trip.job).house(trip.kin, trip.job)
            trip.replica.running.add(request.id)
        else:
            trip.replica = self._least_busy_tokenizer()
            trip.replica.encoding.add(request.id)
        trip.replica.submit(trip.handover())

    def _pass_on(self, trip: Trip, source: Source | None) -> None:
        """From a replica that prefills, after any token, once one that decodes is fit."""
        if self._decoders.fit and trip.job:
            self._let_go(trip)
            lender, request_id = trip.replica, trip.request.id
            trip.lender, trip.replica = lender, self._decoders.house(trip.kin, trip.job, borrows=True)
            lender.lending.add(request_id)
            trip.replica.running.add(request_id)
            lender.submit(Cancel(request_id))
            trip.replica.submit(trip.handover(source))

    def _wing_for(self, trip: Trip, job: Job) -> Wing:
        """That of the role that should compute its next token, or else of the other."""
        decoders, prefillers = self._decoders, self._prefillers
        if not (decoders.fit and prefillers.fit):
            return decoders if decoders.fit else prefillers
        if trip.request.choice and prefillers.home_of(trip.kin):  # Its pages may be at no decoder yet.
            return prefillers
        lacking_tokens = decoders.policy.lacks(job, decoders.fit) + len(trip.output_ids)
        return prefillers if lacking_tokens > self.short_tokens else decoders

    def _end(self, trip: Trip) -> None:
        self._let_go(trip)
        del self.trips[trip.request.id]

    def _let_go(self, trip: Trip) -> None:
        trip.replica.encoding.discard(trip.request.id)
        trip.replica.running.discard(trip.request.id)
        self._end_loan(trip)

    def _end_loan(self, trip: Trip) -> None:
        if trip.lender:
            trip.lender.lending.discard(trip.request.id)
            trip.lender = None


def _recording(request: Request) -> Hashable:
    """The windows of one client's recording have its seed and its time. Another's may go elsewhere."""
    prompt = request.prompt
    return (prompt.audio.digest, request.seed, request.created_s) if isinstance(prompt, Speech) else None
