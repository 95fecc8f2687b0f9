"""All that is known of a model's replicas is kept by Ray's head, so no process of ours has anything to lose.

A replica is a placement group that outlives its maker, and its charter is in the head's key-value store. A gateway's
presence and a lock are groups too, of one byte of memory: their names are unique, and they go when their maker does.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import ray
from ray._private import state
from ray.exceptions import RaySystemError
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.placing.room import Share
from greenroom.messages.placements import Charter
from greenroom.messages.tiers import ReplicaRole
from greenroom.messages.wire import MESSAGE_VERSION, encode

NAMESPACE = "greenroom"
HOST_PREFIX = "host of "  # And the id of its berth.
POLL_S = 0.25


class Berth(NamedTuple):
    """The CPUs and GPUs that are reserved for one replica."""

    id: str
    replica: int
    role: ReplicaRole | None
    node_id: str | None  # None while no node has room.

    @property
    def group(self) -> PlacementGroup:
        return _group(self.id)


class Records:
    def __init__(self, model: str) -> None:
        self.model = model

    def charter(self) -> Charter | None:
        if not (data := internal_kv._internal_kv_get(self.model, namespace=NAMESPACE)):
            return None
        if (version := msgspec.msgpack.decode(data)["message_version"]) != MESSAGE_VERSION:
            raise StartError(f"{self.model} was started with message version {version}, and this is {MESSAGE_VERSION}")
        return msgspec.msgpack.decode(data, type=Charter)

    def write(self, charter: Charter) -> None:
        internal_kv._internal_kv_put(self.model, encode(charter), namespace=NAMESPACE)

    def berths(self) -> list[Berth]:
        found = []
        for detail, entry in self._entries("replica"):
            number, _, role = detail.partition("-")
            node_id = entry["bundles_to_node_id"][0] if entry["state"] == "CREATED" else None
            found.append(Berth(entry["placement_group_id"], int(number), role or None, node_id))
        return sorted(found, key=lambda berth: berth.replica)

    def reserve(self, replica: int, role: ReplicaRole | None, need: Share, node_id: str | None) -> Berth:
        """The node is a wish. Ray takes another if that one is full, or once it is lost."""
        name = self._name("replica", f"{replica}-{role}" if role else replica)
        bundle: dict[str, float] = {"CPU": need.cpus, **({"GPU": need.gpus} if need.gpus else {})}
        group = placement_group([bundle], "STRICT_PACK", name, "detached", _soft_target_node_id=node_id)
        return Berth(group.id.hex(), replica, role, None)

    def erase(self, last: str = "") -> None:
        """A host ends with its berth. So its own goes `last`, and first those that have no host to finish this."""
        internal_kv._internal_kv_del(self.model, namespace=NAMESPACE)
        for berth in sorted(self.berths(), key=lambda berth: berth.node_id is not None):
            if berth.id != last:
                remove_placement_group(berth.group)
        bury_hosts()
        if last:
            remove_placement_group(_group(last))

    def gateways(self) -> set[str]:
        return self._held("gateway")

    def add_gateway(self, name: str) -> PlacementGroup:
        return self._token("gateway", name)

    @contextmanager
    def locked(self, purpose: str, refusal: str | None = None) -> Iterator[None]:
        """Waits for the lock, or else raises StartError with the refusal."""
        while True:
            if purpose not in self._held("lock"):
                with suppress(RaySystemError):  # The name has just been taken.
                    token = self._token("lock", purpose)
                    break
            if refusal:
                raise StartError(refusal)
            time.sleep(POLL_S)
        try:
            yield
        finally:
            remove_placement_group(token)

    def _held(self, kind: str) -> set[str]:
        """Ray keeps a token that reached it after its maker was given up for lost, so those are removed here."""
        entries, held = [*self._entries(kind)], set()
        ended = {job["JobID"] for job in state.jobs() if job["IsDead"]} if entries else set()
        for detail, entry in entries:
            if entry["placement_group_id"][-2 * ray.JobID.size() :] in ended:
                remove_placement_group(_group(entry["placement_group_id"]))
            else:
                held.add(detail)
        return held

    def _token(self, kind: str, detail: str) -> PlacementGroup:
        group: PlacementGroup = placement_group([{"memory": 1}], name=self._name(kind, detail))
        return group

    def _name(self, kind: str, detail: object) -> str:
        return f"{NAMESPACE} {kind} {detail} {self.model}"

    def _entries(self, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
        for entry in placement_group_table().values():
            words = entry["name"].split(" ", 3)
            if entry["state"] != "REMOVED" and words[:2] + words[3:] == [NAMESPACE, kind, self.model]:
                yield words[2], entry


def bury_hosts() -> None:
    """Ray would try for ever to start a host whose berth has gone."""
    hosts = {name for name in ray.util.list_named_actors() if str(name).startswith(HOST_PREFIX)}
    housed = {HOST_PREFIX + hex_id for hex_id, entry in placement_group_table().items() if entry["state"] != "REMOVED"}
    for name in hosts - housed:
        with suppress(ValueError):  # Another has just done it.
            ray.kill(ray.get_actor(str(name)))


def node_resources() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def node_address(node_id: str | None) -> str:
    return next((node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id), "")


def unreserved() -> dict[str, Share]:
    """What no placement group holds, on each node. Ray's own count of what is free lags behind."""
    free = node_resources()
    for entry in placement_group_table().values():
        for index, bundle in entry["bundles"].items() if entry["state"] != "REMOVED" else ():
            if node := free.get(entry["bundles_to_node_id"][index]):
                node.update({name: node.get(name, 0) - amount for name, amount in bundle.items()})
    return {node_id: Share(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node_id, node in free.items()}


def _group(hex_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(hex_id))
