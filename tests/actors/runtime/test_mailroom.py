import random

import pytest

from greenroom.actors.runtime.core import Send
from greenroom.actors.runtime.mailroom import Mailroom
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.requests import Cancel
from greenroom.messages.steps import Leave, Step

GATEWAY, SCHEDULER = Member(Actor.GATEWAY, 1, "gateway"), Member(Actor.SCHEDULER, 1, "scheduler")
NEW_GATEWAY = Member(Actor.GATEWAY, 2, "new gateway")


class End:
    def __init__(self, member, roster=None):
        self.outgoing = []
        self.mailroom = Mailroom(member.actor, lambda peer, envelope: self.outgoing.append((peer, envelope)))
        self.mailroom.epoch = member.epoch
        self.mailroom.recast(roster or Roster(1, (GATEWAY, SCHEDULER)))

    def post(self, to, *ids, epoch=0):
        self.mailroom.post(Send(to, Cancel(id_), epoch) for id_ in ids)

    def take(self):
        taken, self.outgoing[:] = [envelope for _, envelope in self.outgoing], []
        return taken

    def open(self, envelopes):
        return [message.id for envelope in envelopes for message in self.mailroom.open(envelope)]


def test_all_that_a_turn_has_for_one_peer_goes_in_one_envelope():
    gateway, scheduler = End(GATEWAY), End(SCHEDULER)
    gateway.post(Actor.SCHEDULER, "a", "b")
    (envelope,) = gateway.take()
    assert scheduler.open([envelope, envelope]) == ["a", "b"]


def test_a_step_ends_its_envelope_so_that_its_tokens_do_not_wait_for_the_next():
    scheduler = End(SCHEDULER, Roster(1, (SCHEDULER, Member(Actor.EXECUTOR, 1, "executor"))))
    first, second = (Leave("a"), Step(1, ())), (Step(2, ()),)
    scheduler.mailroom.post(Send(Actor.EXECUTOR, message) for message in first + second)
    assert [envelope.messages for envelope in scheduler.take()] == [first, second]


def test_a_lost_last_post_is_noticed_by_a_probe_and_then_the_edge_falls_silent():
    gateway, scheduler = End(GATEWAY), End(SCHEDULER)
    gateway.post(Actor.SCHEDULER, "a")
    gateway.take()
    arrived = []
    for _ in range(2):
        assert gateway.mailroom.probe()
        arrived += scheduler.open(gateway.take())
        gateway.open(scheduler.take())
    assert arrived == ["a"]
    assert not gateway.mailroom.probe()


@pytest.mark.parametrize("seed", range(20))
def test_posts_arrive_once_and_in_order_over_a_wire_that_loses_repeats_and_shuffles(seed):
    rng, gateway, scheduler = random.Random(seed), End(GATEWAY), End(SCHEDULER)

    def wire(envelopes):
        copies = [envelope for envelope in envelopes for _ in range(rng.choice((0, 1, 1, 2)))]
        return rng.sample(copies, len(copies))

    ids, arrived = [str(number) for number in range(30)], []
    for turn in range(1000):
        for id_ in ids[3 * turn : 3 * turn + 3]:
            gateway.post(Actor.SCHEDULER, id_)
        gateway.mailroom.probe()
        arrived += scheduler.open(wire(gateway.take()))
        gateway.open(wire(scheduler.take()))
    assert arrived == ids


def test_nothing_arrives_from_an_incarnation_that_has_left():
    gateway, scheduler = End(GATEWAY), End(SCHEDULER)
    gateway.post(Actor.SCHEDULER, "stale")
    scheduler.mailroom.recast(Roster(2, (SCHEDULER, NEW_GATEWAY)))
    assert scheduler.open(gateway.take()) == []


def test_a_post_waits_for_the_roster_that_its_sender_had():
    roster = Roster(2, (SCHEDULER, NEW_GATEWAY))
    gateway, scheduler = End(NEW_GATEWAY, roster), End(SCHEDULER)
    gateway.post(Actor.SCHEDULER, "early")
    assert scheduler.open(gateway.take()) == []
    assert scheduler.open(scheduler.mailroom.recast(roster)) == ["early"]


def test_a_post_goes_to_the_epoch_it_names_or_else_the_newest_and_never_to_the_absent():
    scheduler = End(SCHEDULER, Roster(2, (GATEWAY, SCHEDULER, NEW_GATEWAY)))
    for epoch in 1, 0, 7:
        scheduler.post(Actor.GATEWAY, "a", epoch=epoch)
    scheduler.post(Actor.EXECUTOR, "a")
    assert [peer for peer, _ in scheduler.outgoing] == [GATEWAY, NEW_GATEWAY]
