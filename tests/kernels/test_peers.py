"""Messages between ranks, and what comes of losing one."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from greenroom.kernels.device import DeviceError
from greenroom.kernels.peers import PeerLost, Peers
from greenroom.messages.layout import Layout
from tests.ranks import on_ranks

PAIR = Layout(2)
FIRST, SECOND = PAIR.ranks_of()


def test_messages_of_any_size_keep_their_order_on_each_channel_and_none_waits_to_be_taken():
    layout, sent = Layout(1, 2, 2), threading.Event()
    first, *_, last = layout.all_ranks
    messages = {channel: [os.urandom(size) for size in (0, 1, 4088, 4089, 3_000_000, 7)] for channel in range(3)}

    def work(peers):
        def send(channel):
            for message in messages[channel]:
                peers.send(last, message, channel)

        if peers.rank == first:
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(send, messages))
            sent.set()
        if peers.rank == last and sent.wait(100):
            return {channel: [peers.receive(first, channel) for _ in range(6)] for channel in reversed(messages)}
        return None

    assert on_ranks(layout, work)[-1] == messages


def test_each_rank_agrees_with_those_that_have_its_place_in_other_replicas():
    def work(peers):
        return peers.most_of_replicas([peers.rank.replica, 10 * peers.rank.slice - peers.rank.replica])

    assert on_ranks(Layout(2, 1, 3), work) == [[2, 0], [2, 10]] * 3


@pytest.mark.parametrize(
    "wait",
    [
        lambda peers: peers.receive(SECOND),
        lambda peers: peers.slices.gather(torch.zeros(3), torch.zeros(2, 3)),
        lambda peers: peers.slices.merge(torch.zeros(3)),
    ],
    ids=["message", "gather", "merge"],
)
def test_a_rank_that_waits_for_one_that_goes_is_told_then_and_ever_after(wait):
    def work(peers):
        if peers.rank == SECOND:
            peers.receive(FIRST)
            return peers.close()
        peers.send(SECOND, b"go")
        peers.send(SECOND, b"never taken", channel=1)
        for attempt in (wait, wait, lambda peers: peers.receive(SECOND), lambda peers: peers.send(SECOND, b"")):
            with pytest.raises(PeerLost, match="lost touch with another rank"):
                attempt(peers)
        return "told"

    assert on_ranks(PAIR, work) == ["told", None]


def test_a_rank_that_never_connected_says_so():
    with pytest.raises(DeviceError, match="not connected"):
        Peers(FIRST).receive(SECOND)


def test_ranks_listen_only_on_the_loopback_interface_with_one_thread_that_preempts_nobody():
    def listeners():
        tables = (Path("/proc/self/net") / name for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
        own = {os.path.realpath(fd).rpartition("/")[2] for fd in Path("/proc/self/fd").iterdir()}
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}

    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    old_listeners, old_threads, usual, met = listeners(), threads(), os.sched_getscheduler(0), threading.Barrier(2)

    def work(peers):
        met.wait()
        assert os.sched_getscheduler(0) == usual
        meek = [thread for thread in threads() - old_threads if os.sched_getscheduler(thread) == os.SCHED_BATCH]
        return [address.partition(":")[0] for address in listeners() - old_listeners], len(meek)

    assert on_ranks(PAIR, work) == [(["0100007F"] * 2, 2)] * 2


@pytest.mark.parametrize(
    ("built", "reason"), [(False, "need NCCL"), (True, "NCCL failed: system error Last error: shm")]
)
def test_a_fault_of_nccl_is_not_taken_for_a_lost_rank(tmp_path, monkeypatch, built, reason):
    nccl = Mock()
    nccl.return_value._allgather_base.side_effect = dist.DistBackendError("system error\nLast error:\nshm")
    monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: built)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    pair = [Peers(rank) for rank in (FIRST, SECOND)]

    def work(peers):
        peers.connect(tmp_path / "meeting", torch.device("cuda"))
        peers.slices.gather(torch.zeros(1), torch.zeros(2))

    with ThreadPoolExecutor(2) as threads:
        errors = [future.exception() for future in [threads.submit(work, peers) for peers in pair]]
    assert all(type(error) is DeviceError and reason in str(error) for error in errors)
