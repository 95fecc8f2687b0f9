"""What the ranks' processes do for each other, with threads in their place."""

import time
from types import SimpleNamespace

import pytest
import structlog

from greenroom.actors.executor import ranks
from greenroom.actors.executor.follower import Follower
from greenroom.actors.executor.leader import Leader
from greenroom.actors.executor.orders import decode_order
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.kernels.device import DeviceError
from greenroom.kernels.peers import PeerLost
from greenroom.kernels.step import Chunk, Pick
from greenroom.messages.layout import Layout
from greenroom.messages.sampling import Sampling
from tests.ranks import on_ranks


def test_a_cast_gathers_among_itself_unless_it_names_others():
    layout = Layout(2, 1, 2, whole_experts=True)

    def gather(peers):
        own = 10 * peers.rank.replica + peers.rank.number
        return ranks.gather(peers, own, int), ranks.gather(peers, own, int, layout.all_ranks)

    assert on_ranks(layout, gather) == [(cast, [0, 1, 10, 11]) for cast in ([0, 1], [0, 1], [10, 11], [10, 11])]


def test_a_rank_that_has_lost_a_peer_waits_to_be_killed_and_says_why_if_it_is_not(monkeypatch):
    monkeypatch.setattr(ranks.time, "sleep", (waits := []).append)
    with pytest.raises(DeviceError, match="its own"), ranks.among_peers():
        raise DeviceError("its own")
    assert not waits
    with structlog.testing.capture_logs() as logs, pytest.raises(StartError, match="reset"), ranks.among_peers():
        raise ExceptionGroup("", [ExceptionGroup("", [PeerLost("reset")])])
    assert waits
    assert [line["reason"] for line in logs] == ["reset"]


@pytest.mark.parametrize("layout", [Layout(3), Layout(2, 2)])
def test_a_pass_that_samples_nothing_lands_only_once_the_slowest_slice_has_written_its_kv(layout):
    passes = [[Chunk([1], start, [[0]], None if start % 2 else Sampling())] for start in range(4)]
    written = []

    def work(peers):
        def run(chunks):
            if peers.rank == layout.all_ranks[-1] and not chunks[0].sampling:
                time.sleep(0.05)
                written.append(chunks[0].start)
            return [Pick(chunk.start, None) if chunk.sampling else None for chunk in chunks]

        runner = SimpleNamespace(check=len, launch=lambda chunks: lambda: run(chunks), run=run)
        if peers.rank.number:
            follower = Follower(runner, None, peers, Board(), overlaps=False)
            return [follower.obey(decode_order(peers.receive(layout.all_ranks[0]))) for _ in passes]
        leader = Leader(runner, None, peers, overlaps=False)
        return [(wait(), chunks[0].start in written) for chunks, wait in [(x, leader.launch(x)) for x in passes]]

    landings = on_ranks(layout, work)[0]
    assert landings == [([Pick(0, None)], False), ([None], True), ([Pick(2, None)], False), ([None], True)]
