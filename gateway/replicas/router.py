"""Makes the ledgers of replicas that have one fingerprint look like one ledger. It has no socket or clock."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import structlog

from greenroom.gateway.replicas.policies import Policy
from greenroom.gateway.replicas.replica import Fitness, Replica
from greenroom.messages.cast import Roster
from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Handover, Job, Request
from greenroom.messages.speech import Speech
from greenroom.messages.wire import CoreMessage

log = structlog.get_logger()

_MOST_HOMES = 4096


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


class Router:
    def __init__(self, policy: Policy, deliver: Callable[[Encoded | Delta | Failed], None]) -> None:
        self.replicas: list[Replica] = []
        self.trips: dict[str, Trip] = {}
        self._policy = policy
        self._deliver = deliver
        self._homes: OrderedDict[Hashable, Replica] = OrderedDict()

    @property
    def strain(self) -> tuple[Fitness, float]:
        """Of two routers of one model, the one with less should get the next request."""
        fittest = self._fittest()
        return (fittest[0].fitness, len(self.trips) / len(fittest)) if fittest else (Fitness.BROKEN, float("inf"))

    def join(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self._rescue()

    def remove(self, replica: Replica) -> None:
        """Its ledger has gone."""
        self.replicas.remove(replica)
        self._policy.forget(replica)
        self._homes = OrderedDict((kin, home) for kin, home in self._homes.items() if home is not replica)
        if self.replicas:
            self._move([trip for trip in self.trips.values() if trip.replica is replica], replica)

    def submit(self, *messages: CoreMessage) -> None:
        """Takes Requests, with the choices of a prompt in a row, and Cancels."""
        turns: defaultdict[Replica, list[CoreMessage]] = defaultdict(list)
        fittest, first_choice = self._fittest(), ""
        replica = _least_busy_tokenizer(fittest)
        for message in messages:
            if isinstance(message, Request):
                first_choice = first_choice if message.choice else message.id
                self.trips[message.id] = Trip(message, _recording(message) or first_choice, replica)
                if len(fittest) == 1:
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
            self._rescue()
            return
        trip = self.trips.get(message.id)
        if not (trip and trip.replica is replica):
            return
        if isinstance(message, Delta):
            trip.output_ids.append(message.token)
            trip.text_length += len(message.text)
            trip.rescued = False
            if message.finish_reason:
                self._end(trip)
        elif isinstance(message, Encoded) and message.job:
            trip.job, trip.rescued = message.job, False
            if message.id in replica.encoding:
                self._place(trip)
        else:
            self._end(trip)
        self._deliver(message)

    def _fittest(self) -> list[Replica]:
        best = min((replica.fitness for replica in self.replicas), default=None)
        return [replica for replica in self.replicas if replica.fitness is best]

    def _rescue(self) -> None:
        """One that has seen two replicas fail, with no token between, may be the cause. It stays where it is."""
        for replica in self.replicas:
            if replica.fitness >= Fitness.STALLED and replica not in self._fittest():
                trips = [trip for trip in self.trips.values() if trip.replica is replica and not trip.rescued]
                for trip in trips:
                    trip.rescued = True
                if trips:
                    replica.submit(*(Cancel(trip.request.id) for trip in trips))
                self._move(trips, replica)

    def _move(self, trips: list[Trip], replica: Replica) -> None:
        if trips:
            log.warning("moving requests to other replicas", replica=replica.number, requests=len(trips))
        for trip in trips:
            self._place(trip)

    def _place(self, trip: Trip) -> None:
        """The one recovery rule, from ledger to ledger."""
        self._let_go(trip)
        request, fittest = trip.request, self._fittest()
        if trip.job:
            trip.replica = self._home(trip.kin, trip.job, fittest)
            trip.replica.running.add(request.id)
        else:
            trip.replica = _least_busy_tokenizer(fittest)
            trip.replica.encoding.add(request.id)
        trip.replica.submit(Handover(request.id, request, trip.job, tuple(trip.output_ids), trip.text_length))

    def _home(self, kin: Hashable, job: Job, fittest: list[Replica]) -> Replica:
        home = self._homes.pop(kin, None)
        self._homes[kin] = home = home if home and home in fittest else self._policy.choose(job, fittest)
        if len(self._homes) > _MOST_HOMES:
            self._homes.popitem(last=False)
        return home

    def _end(self, trip: Trip) -> None:
        self._let_go(trip)
        del self.trips[trip.request.id]

    def _let_go(self, trip: Trip) -> None:
        trip.replica.encoding.discard(trip.request.id)
        trip.replica.running.discard(trip.request.id)


def _least_busy_tokenizer(replicas: list[Replica]) -> Replica:
    return min(replicas, key=lambda replica: (len(replica.encoding), replica.load))


def _recording(request: Request) -> Hashable:
    """The windows of one client's recording have its seed and its time. Another's may go elsewhere."""
    prompt = request.prompt
    return (prompt.audio.digest, request.seed, request.created_s) if isinstance(prompt, Speech) else None
