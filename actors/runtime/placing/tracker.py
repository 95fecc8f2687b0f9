"""An agent's view of one replica. Nothing here waits for the replica's host."""

import time
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import ActorDiedError, RayError
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from greenroom.actors.runtime.placing.host import Host
from greenroom.actors.runtime.placing.records import HOST_PREFIX, Berth, node_address
from greenroom.actors.runtime.placing.room import Share
from greenroom.messages.placements import Placement
from greenroom.messages.wire import encode

_SILENCE_S = 5.0
_RemoteHost: Any = ray.remote(Host)


class Tracker:
    def __init__(self, model: str, berth: Berth, share: Share, gateway: str) -> None:
        self.berth = berth
        self._blank = self._reported = Placement(model, berth.replica, berth.role, "starting")
        self._share = share
        self._gateway = gateway
        self._host: Any = None
        self._question: Any = None
        self._heard_s = time.monotonic()

    @property
    def placement(self) -> Placement:
        """It keeps its last address. Whether that still answers is for the front to find out, which Ray can't tell."""
        if not self.berth.node_id:
            return replace(self._reported, state="unplaced")
        silent = self._reported is not self._blank and self._reported.state != "failed" and self._overdue()
        return replace(self._reported, state="silent") if silent else self._reported

    def look(self) -> None:
        if self._question and ray.wait([self._question], timeout=0)[0]:
            self._hear(self._question)
            self._question = None
        # It is asked for before its berth is placed, since only a host ends a berth whose gateways are killed.
        if not self._host and (self._reported is self._blank or self._overdue()):
            self._host = self._find_or_start_host()
        if self._host and not self._question:
            self._question = self._host.report.remote(self._gateway)

    def dismiss(self, *, drain: bool) -> None:
        if self._host and self.placement.state not in ("unplaced", "silent"):
            self._host.dismiss.remote(drain)
        else:
            self.evict()

    def evict(self) -> None:
        remove_placement_group(self.berth.group)

    def _hear(self, answer: Any) -> None:
        try:
            self._reported = msgspec.msgpack.decode(ray.get(answer), type=Placement)
            self._heard_s = time.monotonic()
        except ActorDiedError as error:
            self._host = None
            if error.actor_init_failed:  # As when the node lacks Greenroom. Ray doesn't try that again.
                problem = f"its Ray actor can't start: {str(error).strip().splitlines()[-1][:300]}"
                node = node_address(self.berth.node_id)
                self._reported = replace(self._blank, state="failed", node=node, problem=problem)
                self._heard_s = time.monotonic()
        except RayError:  # Ray is starting it again.
            pass

    def _overdue(self) -> bool:
        return time.monotonic() - self._heard_s > _SILENCE_S

    def _find_or_start_host(self) -> Any:
        return _RemoteHost.options(
            name=HOST_PREFIX + self.berth.id,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=self._share.cpus,
            num_gpus=self._share.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.berth.group),
        ).remote(encode(self._blank))
