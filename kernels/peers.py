"""The other ranks of a layout: the circles that a pass uses, and messages between their hosts."""

import struct
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torch._C._distributed_c10d import FileStore

from greenroom.kernels.circle import FOR_EVER, Circle, Gloo, Nccl, PeerLost
from greenroom.messages.layout import Rank

__all__ = ["HOST", "PeerLost", "Peers"]

HOST = torch.device("cpu")

_LENGTH = struct.Struct("<Q")
_OPENING_BYTES = 4096  # A receiver must know a frame's size. So a message opens with one of this size, and its length.


class Peers:
    """One rank's view of the others. A program may be recorded on it before it is connected."""

    def __init__(self, rank: Rank = Rank()) -> None:  # noqa: B008
        layout, self.rank = rank.layout, rank
        self.slices = Circle([replace(rank, slice=n) for n in range(layout.tensor)], rank)
        self.stages = Circle([replace(rank, stage=n) for n in range(layout.pipeline)], rank)
        self.replicas = Circle([replace(rank, replica=n) for n in range(layout.replicas)], rank)
        self._replica_hosts = Circle(self.replicas.members, rank)
        self._hosts = Circle(layout.all_ranks, rank)
        self._sending = threading.Lock()

    def connect(self, rendezvous: Path, place: torch.device = HOST) -> None:
        """Returns once every rank has called it. The file must be new, and in a folder that only we can write."""
        if self._hosts.size > 1:
            store = FileStore(str(rendezvous), -1)  # With no count of users, it never removes the file.
            store.set_timeout(FOR_EVER)
            gloo = Gloo()
            for name, circle in self._circles().items():
                circle.connect(store, name, gloo if place == HOST or name.endswith("hosts") else Nccl())

    def close(self) -> None:
        for circle in self._circles().values():
            circle.close()

    def send(self, to: Rank, data: bytes, channel: int = 0) -> None:
        """Never waits. Messages arrive in order on each channel between two ranks."""
        message = bytearray((_LENGTH.pack(len(data)) + data).ljust(_OPENING_BYTES, b"\0"))
        frames, member = torch.frombuffer(message, dtype=torch.uint8), self._hosts.members.index(to)
        with self._sending:
            self._hosts.send(frames[:_OPENING_BYTES], member, channel)
            if len(frames) > _OPENING_BYTES:
                self._hosts.send(frames[_OPENING_BYTES:], member, channel)

    def receive(self, source: Rank, channel: int = 0) -> bytes:
        """Sleeps until a message comes. Only one thread at a time may ask for a source's channel."""
        member = self._hosts.members.index(source)

        def frame(size_bytes: int) -> bytearray:
            self._hosts.receive(torch.frombuffer(room := bytearray(size_bytes), dtype=torch.uint8), member, channel)
            return room

        message = frame(_OPENING_BYTES)
        end = _LENGTH.size + _LENGTH.unpack_from(message)[0]
        if end > _OPENING_BYTES:
            message += frame(end - _OPENING_BYTES)
        return bytes(message[_LENGTH.size : end])

    def most_of_replicas(self, numbers: Sequence[int]) -> list[int]:
        """The greatest of each number among the ranks that have this one's place in their casts."""
        everyone = torch.empty((self.replicas.size, len(numbers)), dtype=torch.int64)
        self._replica_hosts.gather(torch.tensor(numbers, dtype=torch.int64), everyone)
        return everyone.amax(0).tolist()

    def _circles(self) -> dict[str, Circle]:
        on_hosts = {"hosts": self._hosts, "replica hosts": self._replica_hosts}
        return on_hosts | {"slices": self.slices, "stages": self.stages, "replicas": self.replicas}
