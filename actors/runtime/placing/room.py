"""What a replica reserves, and which node it should go to. These are the decisions alone, with no Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from greenroom.actors.runtime.core import StartError
from greenroom.messages.config import Options


class Share(NamedTuple):
    """What a replica needs, or what a node has free."""

    cpus: int
    gpus: int = 0

    def holds(self, need: "Share") -> int:
        return max(0, min(have // wanted for have, wanted in zip(self, need, strict=True) if wanted))

    def __str__(self) -> str:
        return " and ".join(f"{n} {unit}{'s' * (n > 1)}" for n, unit in zip(self, ("CPU", "GPU"), strict=True) if n)


def share_for(options: Options, free: Sequence[Share], sharers: int, *, has_gpus: bool) -> Share:
    """With no --threads, a replica on CPUs gets as many as each of `sharers` could have."""
    ranks = options.layout.cast_ranks * options.layout.replicas
    if options.device == "cuda" or (options.device == "auto" and has_gpus):
        return Share(ranks * (options.threads or 1), ranks)
    most = max((node.cpus for node in free), default=0) // ranks
    fitting = (threads for threads in range(most, 0, -1) if _room(free, Share(ranks * threads)) >= sharers)
    return Share(ranks * (options.threads or next(fitting, 1)))


def choose_nodes(need: Share, count: int, free: Mapping[str, Share], taken: Sequence[str]) -> list[str]:
    """For each of `count` more, the node with the fewest replicas of those that have room. `taken` has the others'."""
    room = Counter({node: share.holds(need) for node, share in free.items()})
    if room.total() < count:
        wanted = f"{count} {'more ' * bool(taken)}replica{'s' * (count > 1)}"
        raise StartError(
            f"the Ray cluster has no room for {wanted}, only for {room.total()}: each needs {need} on one node"
        )
    replicas, chosen = Counter(taken), []
    for _ in range(count):
        chosen.append(node := min(+room, key=lambda node: (replicas[node], -room[node])))
        replicas[node] += 1
        room[node] -= 1
    return chosen


def _room(free: Sequence[Share], need: Share) -> int:
    return sum(node.holds(need) for node in free)
