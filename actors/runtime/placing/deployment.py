"""One model's replicas, as one gateway's agent starts, follows, changes and ends them."""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray.util.placement_group import PlacementGroup, remove_placement_group

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.placing.charters import DRAINING_S, berths_of, digest_of, for_replicas
from greenroom.actors.runtime.placing.records import POLL_S, Berth, Records, bury_hosts, node_resources, unreserved
from greenroom.actors.runtime.placing.room import Share, choose_nodes, share_for
from greenroom.actors.runtime.placing.tracker import Tracker
from greenroom.messages.config import Options
from greenroom.messages.placements import Charter, Placement
from greenroom.messages.tiers import ReplicaRole
from greenroom.messages.wire import MESSAGE_VERSION

_PLACING_S = 30.0
_SPREADING_S = 15.0
_STOPPING_S = 10.0


class Deployment:
    def __init__(self, model: str, stopping: threading.Event) -> None:
        """Once `stopping` is set, whatever is waiting for replicas to come or go raises StartError."""
        self.records = Records(model)
        self._stopping = stopping
        self._gateway = os.urandom(8).hex()
        self._presence: PlacementGroup | None = None
        self._share = Share(0)
        self.options = Options()
        self._trackers: dict[str, Tracker] = {}
        self._looking = threading.Lock()

    def adopt(self, charter: Charter) -> None:
        """Only now does this gateway count. One that is to be refused must not keep the last from ending them."""
        self.options, self._share = charter.options, Share(charter.cpus, charter.gpus)
        self._presence = self.records.add_gateway(self._gateway)

    def found(self, options: Options, sharers: int, working_folder: str, key: str, *, generated: bool) -> None:
        self.records.erase()  # An earlier gateway may have been killed as it did this.
        has_gpus = any(node.get("GPU") for node in node_resources().values())
        share = share_for(options, [*unreserved().values()], sharers, has_gpus=has_gpus)
        secrets = digest_of(key), key if generated else None
        self.adopt(charter := Charter(MESSAGE_VERSION, for_replicas(options), working_folder, *share, *secrets))
        self.records.write(charter)
        self._reserve(options.roles(berths_of(options)))

    def look(self) -> list[Tracker]:
        with self._looking:
            known, self._trackers = self._trackers, {}
            for berth in self.records.berths():
                tracker = known.get(berth.id) or Tracker(self.records.model, berth, self._share, self._gateway)
                self._trackers[berth.id], tracker.berth = tracker, berth
                with suppress(ValueError):  # Its berth has just been given up.
                    tracker.look()
            if known.keys() - self._trackers.keys():
                bury_hosts()
            return [*self._trackers.values()]

    def numbers(self) -> str:
        return ", ".join(str(berth.replica) for berth in self.records.berths())

    def scale(self, count: int) -> None:
        """Those that are unwell leave first, and then the highest numbers."""
        wanted, spare = Counter(self.options.roles(count)), []
        for tracker in sorted(self._staying(), key=lambda one: one.placement.state != "serving"):
            if wanted[tracker.berth.role]:
                wanted[tracker.berth.role] -= 1
            else:
                spare.append(tracker.berth)
        self._join(self._reserve([*wanted.elements()]))
        self._leave(spare)

    def roll(self) -> None:
        """Each leaves once its successor serves. On a full cluster it leaves first, if others can do its work."""
        present = sorted(self._staying(), key=lambda one: one.placement.state == "serving")
        for waiting in (one.berth for one in present if not one.berth.node_id):  # It would take a successor's room.
            raise StartError(f"replica {waiting.replica} is waiting for a node: add one, or scale down first")
        for done, old in enumerate(tracker.berth for tracker in present):
            full = not any(node.holds(self._share) for node in unreserved().values())
            serving = [one.berth for one in self.look() if one.placement.state == "serving"]
            try:
                if full and any(other.id != old.id and other.role != "prefill" for other in serving):
                    self._leave([old])
                self._join(self._reserve([old.role], leaving=old))
            except StartError as error:
                raise StartError(f"{error}; {done} of {len(present)} had been replaced") from error
            self._leave([old])

    def depart(self) -> None:
        """The last gateway to go ends the replicas."""
        if not self._presence:
            return
        remove_placement_group(self._presence)
        with self.records.locked("charter"):
            if not self.records.gateways():
                deadline_s = time.monotonic() + _STOPPING_S
                while self._dismiss(self.look(), drain=False) and time.monotonic() < deadline_s:
                    time.sleep(POLL_S)
                self.records.erase()

    def _staying(self) -> list[Tracker]:
        return [tracker for tracker in self.look() if tracker.placement.state != "draining"]

    def _reserve(self, roles: Sequence[ReplicaRole | None], leaving: Berth | None = None) -> list[Berth]:
        present = self.records.berths()
        taken = [berth.node_id or "" for berth in present if not (leaving and berth.id == leaving.id)]
        nodes = choose_nodes(self._share, len(roles), unreserved(), taken)
        numbers = (number for number in itertools.count() if all(number != berth.replica for berth in present))
        berths = [
            self.records.reserve(number, role, self._share, node)
            for role, node, number in zip(roles, nodes, numbers, strict=False)
        ]
        try:
            if not self._wait_until(lambda: not self._among(berths, lambda one: one.state == "unplaced"), _PLACING_S):
                raise StartError(
                    f"Ray found no node with {self._share} free in {_PLACING_S:.0f} s: other work has them"
                )
        except StartError:
            for tracker in self._among(berths):
                tracker.evict()
            raise
        return berths

    def _join(self, newcomers: Sequence[Berth]) -> None:
        """Returns once they serve, and every gateway has had time to hear so. Those that can't start are removed."""
        problem = None
        while waiting := self._among(newcomers, lambda one: not one.address):
            for tracker in waiting:
                if (placement := tracker.placement).state in ("failed", "unplaced"):
                    reason = placement.problem or "its node was lost"
                    problem = f"a new replica could not start{f' on {placement.node}' * bool(placement.node)}: {reason}"
                    tracker.evict()
            self._pause()
        if problem:
            raise StartError(problem.rstrip("."))
        gateways = self.records.gateways()
        self._wait_until(lambda: not self._among(newcomers, lambda one: not gateways <= {*one.known_to}), _SPREADING_S)

    def _leave(self, berths: Sequence[Berth]) -> None:
        self._wait_until(lambda: not self._dismiss(self._among(berths), drain=True), DRAINING_S + _STOPPING_S)
        for tracker in self._among(berths):
            tracker.evict()

    def _dismiss(self, trackers: Sequence[Tracker], *, drain: bool) -> bool:
        for tracker in trackers:
            tracker.dismiss(drain=drain)
        return bool(trackers)

    def _among(self, berths: Sequence[Berth], wanted: Callable[[Placement], bool] = lambda _: True) -> list[Tracker]:
        ids = {berth.id for berth in berths}
        return [tracker for tracker in self.look() if tracker.berth.id in ids and wanted(tracker.placement)]

    def _wait_until(self, condition: Callable[[], bool], patience_s: float) -> bool:
        deadline_s = time.monotonic() + patience_s
        while not (met := condition()) and time.monotonic() < deadline_s:
            self._pause()
        return met

    def _pause(self) -> None:
        if self._stopping.wait(POLL_S):
            raise StartError("this gateway is stopping")
