"""How a rank's process takes its device, meets the others, and outlives them."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import structlog
import torch
from msgspec.structs import replace

from greenroom.actors.runtime.core import StartError, first_error
from greenroom.kernels.device import Device
from greenroom.kernels.devices import Choice
from greenroom.kernels.peers import PeerLost, Peers
from greenroom.messages.control import Setup
from greenroom.messages.layout import Rank
from greenroom.messages.plan import Plan
from greenroom.models.registry import find_device

log = structlog.get_logger()

Shared = TypeVar("Shared")

_USUAL_WAIT_S = 2.0
_LONGEST_WAIT_S = 30.0  # By then it is the link that has failed, and not the peer.


def gpus_of(setup: Setup) -> tuple[int, ...]:
    """Those of its cast, among the visible ones. Each replica takes the next."""
    count = setup.rank.layout.cast_ranks
    return tuple(range(setup.replica * count, (setup.replica + 1) * count))


def take_device(setup: Setup, choice: Choice) -> Device:
    """Makes this rank's GPU the first, for every thread and library. The rest stay visible, for NCCL to reach."""
    gpus = gpus_of(setup)
    needed = max(gpus[-1] + 1, setup.options.data_parallel_size * len(gpus))
    if choice != "cpu" and needed > 1 and (found := _count_gpus()):
        if found < needed:
            raise StartError(
                f"each rank of each replica needs a GPU of its own, which makes {needed}, but only {found} can be "
                "seen: lower --tensor-parallel-size, --pipeline-parallel-size or the replicas, or use --device cpu"
            )
        on_rocm = torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ
        variable = "HIP_VISIBLE_DEVICES" if on_rocm else "CUDA_VISIBLE_DEVICES"
        names = os.environ[variable].split(",")[:found] if variable in os.environ else list(map(str, range(found)))
        os.environ[variable] = ",".join([names.pop(gpus[setup.rank.number]), *names])
    return find_device(choice)


def meet(setup: Setup, device: Device) -> Peers:
    """Returns once every rank of the layout has called it."""
    peers = Peers(setup.rank)
    if setup.rank.layout.ranks > 1:
        peers.connect(Path(setup.meeting), device.place)
    return peers


def gather(peers: Peers, value: Shared, kind: Any, among: Sequence[Rank] = ()) -> list[Shared]:
    """Every rank's value, in order. All of them call it: by default, those of the cast."""
    first, *others = among or peers.rank.layout.ranks_of(peers.rank.replica)
    if peers.rank != first:
        peers.send(first, msgspec.msgpack.encode(value))
        return msgspec.msgpack.decode(peers.receive(first), type=list[kind])
    values = [value, *(msgspec.msgpack.decode(peers.receive(other), type=kind) for other in others)]
    for other in others:
        peers.send(other, msgspec.msgpack.encode(values))
    return values


def with_common_steps(peers: Peers, plan: Plan) -> Plan:
    """Replicas that share experts may have unequal memory, but must try and capture the same sizes of step."""
    return replace(plan, step_sequences=min(gather(peers, plan.step_sequences, int, plan.layout.all_ranks)))


@contextmanager
def among_peers() -> Iterator[None]:
    """A rank that loses a peer waits for the supervisor to kill it, so that only the one at fault is seen to crash."""
    try:
        yield
    except* PeerLost as errors:
        reason = str(first_error(errors))
        time.sleep(_USUAL_WAIT_S)
        log.warning("lost a peer that may not have ended", reason=reason)
        time.sleep(_LONGEST_WAIT_S)
        raise StartError(reason) from None


def _count_gpus() -> int:
    """In a fork, since counting may start the driver, which reads the list of visible GPUs only once."""
    if counter := os.fork():
        return max(0, os.waitstatus_to_exitcode(os.waitpid(counter, 0)[1]))
    count = 0
    try:
        count = torch.cuda.device_count()
    finally:
        os._exit(min(count, 255))
