"""Ranks that exchange tensors through torch.distributed: by gloo on the loopback interface, or by NCCL between GPUs.

There is no default process group, so one process may hold several ranks. Nothing here times out, since a rank may
wait for days and it is the supervisor that notices a hang.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from greenroom.kernels.device import DeviceError
from greenroom.messages.layout import Rank

FOR_EVER = timedelta(days=36_500)


class PeerLost(DeviceError):
    """Another rank has gone, through no fault of this one."""


class Gloo:
    """Its circles share a thread that serves their sockets."""

    def __init__(self) -> None:
        # That thread spins while a caller holds a socket's lock, so it must not take the caller's core when it wakes.
        with _starting_meek_threads():
            # By default it would listen at the address of the machine's name.
            self._device = dist.ProcessGroupGloo.create_device("127.0.0.1")

    def group(self, store: Store, index: int, size: int) -> Any:
        backend: Any = dist.ProcessGroupGloo
        options = backend._Options()
        options._devices, options._threads, options._timeout = [self._device], 1, FOR_EVER
        return backend(store, index, size, options)


class Nccl:
    """It connects at a circle's first exchange, which therefore can't be one that a graph captures."""

    def group(self, store: Store, index: int, size: int) -> Any:
        if not dist.is_nccl_available():
            raise DeviceError("ranks on GPUs need NCCL, and this build of torch has none")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")  # All the ranks of a layout are on one machine.
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = FOR_EVER
        return dist.ProcessGroupNCCL(store, index, size, options)


class Circle:
    """Ranks that call the same collectives in the same order, on contiguous tensors.

    On a GPU each call takes its turn in the current stream, and can be captured in a graph.
    """

    def __init__(self, members: Sequence[Rank], own: Rank) -> None:
        self.members = members
        self.size, self.index = len(members), members.index(own)
        self._others = [member for member in range(self.size) if member != self.index]
        self._on_host = True
        self._group: Any = None
        self._sends: SimpleQueue[Any] = SimpleQueue()
        self._sender: threading.Thread | None = None

    def connect(self, store: Store, name: str, backend: Gloo | Nccl) -> None:
        self._on_host = isinstance(backend, Gloo)
        if self.size > 1:
            first = self.members[0]
            store = PrefixStore(f"{name} {first.replica} {first.stage} {first.slice}", store)
            try:
                self._group = backend.group(store, self.index, self.size)
            except RuntimeError as error:
                raise self._failure(error) from error

    def close(self) -> None:
        """Waits until all that it has sent is taken, or lost."""
        if self._sender:
            self._sends.put(None)
            self._sender.join()
        self._group = self._sender = None

    def gather(self, own: Tensor, everyone: Tensor) -> None:
        """`everyone` gets each member's `own` in turn."""
        parts = everyone.view(self.size, *own.shape)
        parts[self.index] = own
        self.gathering(parts)()

    def gathering(self, parts: Tensor) -> Callable[[], None]:
        """What fills in the other members' parts, each time that it is called once this one's is written."""
        each = parts.unbind()
        if self._on_host:  # gloo's own gather goes round a ring, on another thread and through copies.
            return partial(self.trade, [each[self.index]] * self.size, each)

        def gather() -> None:
            with self._using() as group:
                group._allgather_base(_bytes(parts), _bytes(each[self.index])).wait()

        return gather

    def trade(self, given: Sequence[Tensor], taken: Sequence[Tensor]) -> None:
        """Gives a tensor to each other member and takes one from each, on the host. An empty one costs nothing."""
        with self._using() as group:
            works = [group.recv([taken[member]], member, 0) for member in self._others if taken[member].numel()]
            works += [group.send([given[member]], member, 0) for member in self._others if given[member].numel()]
            for work in works:
                work.wait()

    def merge(self, x: Tensor) -> None:
        """Each byte is zero for all members but one, and becomes that one's. A sum of bytes rounds nothing."""
        with self._using() as group:
            group.allreduce([_bytes(x)]).wait()

    def merge_apart(self, everyone: Tensor, own: Tensor) -> None:
        """The same for a part of `everyone` for each member, which alone gets it."""
        with self._using() as group:
            group._reduce_scatter_base(_bytes(own), _bytes(everyone)).wait()

    def send(self, x: Tensor, member: int, channel: int = 0) -> None:
        """The host doesn't wait for it to be taken, and may write to `x` at once."""
        with self._using() as group:
            if not self._on_host:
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
            with suppress(RuntimeError):  # The next exchange with that member raises it again.
                work.wait()

    @contextmanager
    def _using(self) -> Iterator[Any]:
        if self._group is None:
            raise DeviceError("this rank is not connected to the others")
        try:
            yield self._group
        except RuntimeError as error:
            raise self._failure(error) from error

    def _failure(self, error: RuntimeError) -> DeviceError:
        """A GPU just waits for a rank that has gone, so what NCCL raises is a fault that users must hear of."""
        if self._on_host:
            return PeerLost("lost touch with another rank: " + str(error).strip().partition("\n")[0])
        return DeviceError("NCCL failed: " + " ".join(str(error).split()))


def _bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)


@contextmanager
def _starting_meek_threads() -> Iterator[None]:
    """A new thread inherits its maker's policy, and Linux lets no batch thread preempt another as it wakes."""

    def change(policy: int, to: int) -> None:
        with suppress(OSError):
            if os.sched_getscheduler(0) == policy:
                os.sched_setscheduler(0, to, os.sched_param(0))

    usual = os.sched_getscheduler(0)
    change(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        change(os.SCHED_BATCH, usual)
