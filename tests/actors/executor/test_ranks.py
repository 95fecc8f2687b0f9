"""What the ranks' processes do for each other, with threads in their place."""

import pytest
import structlog

from greenroom.actors.executor import ranks
from greenroom.actors.runtime.core import StartError
from greenroom.kernels.device import DeviceError
from greenroom.kernels.peers import PeerLost
from greenroom.messages.layout import Layout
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
