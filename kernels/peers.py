"""The other ranks of a layout, through torch.distributed: gloo on the loopback interface, and NCCL between GPUs.

There is no default process group, so one process may hold several ranks. Nothing here times out, since a rank may
wait for days and it is the supervisor that notices a hang.
"""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

from greenroom.kernels.device import DeviceError
from greenroom.messages.layout import Rank

HOST = torch.device("cpu")

_FOR_EVER = timedelta(days=36_500)
_LENGTH = struct.Struct("<Q")
_OPENING_BYTES = 4096  # A receiver must know a frame's size. So a message opens with one of this size, and its length.


class PeerLost(DeviceError):
    """Another rank has gone, through no fault of this one."""


class Circle:
    """Ranks that call the same collectives in the same order, on contiguous tensors.

    On a GPU each call is queued on the current stream, and can be captured in a graph.
    """

    def __init__(self, members: Sequence[Rank], own: Rank) -> None:
        self.members = members
        self.size, self.index = len(members), members.index(own)
        self._group: Any = None
        self._sends: SimpleQueue[Any] = SimpleQueue()
        self._sender: threading.Thread | None = None
        self._failure: PeerLost | None = None

    def connect(self, store: dist.Store, name: str, place: torch.device) -> None:
        if self.size > 1:
            first = self.members[0]
            store = dist.PrefixStore(f"{name} {first.replica} {first.stage} {first.slice}", store)
            with _losing_peers():
                self._group = (_gloo if place == HOST else _nccl)(store, self.index, self.size)

    def close(self) -> None:
        """Waits until all that it has sent is taken, or lost."""
        if self._sender:
            self._sends.put(None)
            self._sender.join()
        self._group = self._sender = None

    def gather(self, own: Tensor, everyone: Tensor) -> None:
        """`everyone` gets each member's `own` in turn."""
        with self._using() as group:
            group._allgather_base(_bytes(everyone), _bytes(own)).wait()

    def merge(self, x: Tensor) -> None:
        """Each byte is zero for all members but one, and becomes that one's. A sum of bytes rounds nothing."""
        with self._using() as group:
            group.allreduce([_bytes(x)]).wait()

    def merge_apart(self, everyone: Tensor, own: Tensor) -> None:
        """The same for a part of `everyone` for each member, which alone gets it."""
        with self._using() as group:
            group._reduce_scatter_base(_bytes(own), _bytes(everyone)).wait()

    def trade(self, given: Tensor, given_rows: list[int], taken: Tensor, taken_rows: list[int]) -> None:
        """Gives so many rows to each member in turn, and takes so many from each."""
        with self._using() as group:
            group.alltoall_base(taken, given, taken_rows, given_rows, dist.AllToAllOptions()).wait()

    def send(self, x: Tensor, member: int, channel: int = 0) -> None:
        """The host doesn't wait for it to be taken, and may write to `x` at once."""
        with self._using() as group:
            if x.device != HOST:
                group.send([_bytes(x)], member, channel).wait()
                return
            self._sends.put(group.send([_bytes(x).clone()], member, channel))
        if self._sender is None:
            self._sender = threading.Thread(target=self._finish_sends, name="sender", daemon=True)
            self._sender.start()

    def receive(self, x: Tensor, member: int, channel: int = 0) -> None:
        with self._using() as group:
            group.recv([_bytes(x)], member, channel).wait()

    def _finish_sends(self) -> None:
        """gloo needs a send to be kept until it is done, and tells of that only to a thread that waits."""
        for work in iter(self._sends.get, None):
            try:
                with _losing_peers():
                    work.wait()
            except PeerLost as error:
                self._failure = PeerLost(*error.args)

    @contextmanager
    def _using(self) -> Iterator[Any]:
        if self._failure:
            raise PeerLost(*self._failure.args)
        if self._group is None:
            raise DeviceError("this rank is not connected to the others")
        with _losing_peers():
            yield self._group


class Peers:
    """One rank's view of the others. A program may be recorded on it before it is connected."""

    def __init__(self, rank: Rank = Rank()) -> None:  # noqa: B008
        layout, self.rank = rank.layout, rank
        self.slices = Circle([replace(rank, slice=n) for n in range(layout.tensor)], rank)
        self.stages = Circle([replace(rank, stage=n) for n in range(layout.pipeline)], rank)
        self.replicas = Circle([replace(rank, replica=n) for n in range(layout.replicas)], rank)
        self._replica_hosts = Circle(self.replicas.members, rank)
        self._hosts = Circle([each for replica in range(layout.replicas) for each in layout.ranks_of(replica)], rank)
        self._sending = threading.Lock()

    def connect(self, rendezvous: Path, place: torch.device = HOST) -> None:
        """Returns once every rank has called it. The file must be new, and in a folder that only we can write."""
        if self._hosts.size > 1:
            store = dist.FileStore(str(rendezvous), -1)  # With no count of users, it never removes the file.
            store.set_timeout(_FOR_EVER)
            for name, circle in self._circles().items():
                circle.connect(store, name, HOST if name.endswith("hosts") else place)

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


def _gloo(store: dist.Store, index: int, size: int) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    # By default it would listen at the address of the machine's name.
    options._devices, options._threads, options._timeout = [backend.create_device("127.0.0.1")], 1, _FOR_EVER
    return backend(store, index, size, options)


def _nccl(store: dist.Store, index: int, size: int) -> Any:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")  # All the ranks of a layout are on one machine.
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _FOR_EVER
    return dist.ProcessGroupNCCL(store, index, size, options)


def _bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)


@contextmanager
def _losing_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost("lost touch with another rank: " + str(error).strip().partition("\n")[0]) from error
