"""One model's replicas, as one gateway's agent starts, follows, changes and ends them."""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray.util.placement_group import remove_placement_group

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.placing.charters import DRAINING_S, digest_of, for_replicas
from greenroom.actors.runtime.placing.records import POLL_S, Berth, Records, node_resources, unreserved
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
    def __init__(self, model: str) -> None:
        self.records = Records(model)
        self._gateway = os.urandom(8).hex()
        self._presence = self.records.add_gateway(self._gateway)
        self._share = Share(0)
        self.options = Options()
        self._trackers: dict[str, Tracker] = {}
        self._looking = threading.Lock()
        self._adopted = False

    def adopt(self, charter: Charter) -> None:
        self.options, self._share = charter.options, Share(charter.cpus, charter.gpus)
        self._adopted = True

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
        """The last gateway to go ends the replicas, unless it was turned away."""
        remove_placement_group(self._presence)
        with self.records.locked("charter"):
            if self._adopted and not self.records.gateways():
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
        deadline_s = time.monotonic() + _PLACING_S
        while (waiting := self._unplaced(berths)) and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
        if waiting:
            for berth in berths:
                remove_placement_group(berth.group)
            raise StartError(f"Ray found no node with {self._share} free in {_PLACING_S:.0f} s: other work holds them")
        return berths

    def _unplaced(self, berths: Sequence[Berth]) -> set[str]:
        return {berth.id for berth in berths} - {berth.id for berth in self.records.berths() if berth.node_id}

    def _join(self, newcomers: Sequence[Berth]) -> None:
        """Returns once they serve, and every gateway has had time to hear so. Those that can't start are removed."""
        problem = None
        while waiting := self._among(newcomers, lambda one: not one.address):
            for tracker in waiting:
                if (placement := tracker.placement).state in ("failed", "unplaced"):
                    reason = placement.problem or "its node was lost"
                    problem = f"a new replica could not start{f' on {placement.node}' * bool(placement.node)}: {reason}"
                    remove_placement_group(tracker.berth.group)
            time.sleep(POLL_S)
        if problem:
            raise StartError(problem.rstrip("."))
        deadline_s, gateways = time.monotonic() + _SPREADING_S, self.records.gateways()
        while self._among(newcomers, lambda one: not gateways <= {*one.known_to}) and time.monotonic() < deadline_s:
            time.sleep(POLL_S)

    def _leave(self, berths: Sequence[Berth]) -> None:
        deadline_s = time.monotonic() + DRAINING_S + _STOPPING_S
        while self._dismiss(self._among(berths), drain=True) and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
        for tracker in self._among(berths):
            remove_placement_group(tracker.berth.group)

    def _dismiss(self, trackers: Sequence[Tracker], *, drain: bool) -> bool:
        for tracker in trackers:
            if not tracker.dismiss(drain=drain):
                remove_placement_group(tracker.berth.group)
        return bool(trackers)

    def _among(self, berths: Sequence[Berth], wanted: Callable[[Placement], bool] = lambda _: True) -> list[Tracker]:
        ids = {berth.id for berth in berths}
        return [tracker for tracker in self.look() if tracker.berth.id in ids and wanted(tracker.placement)]


def berths_of(options: Options) -> int:
    """Replicas that share their experts start and restart together, so they have one supervisor."""
    return options.data_parallel_size // options.layout.replicas
