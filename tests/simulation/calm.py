"""A cast with no random faults, in which the work that the engine does can be counted."""

import random

from greenroom.messages.cast import Actor
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from tests import toys
from tests.simulation.clients import Clients
from tests.simulation.storm import check_nothing_is_left
from tests.simulation.world import World


class Calm:
    def __init__(self, seed=0, drafter=None, **sizes):
        self.world = World(random.Random(seed), toys.toy_plan(**sizes), drafter=drafter)
        self.clients = Clients(self.world)
        self.world.run_until_quiet()
        self.scheduler.forecast.least_tokens = 256  # As in a real server.
        self.world.model.computed_tokens = 0

    @property
    def scheduler(self):
        return self.world.player(Actor.SCHEDULER).core.state

    def prompt(self, tokens):
        return tuple(self.world.rng.randrange(1, len(toys.PIECES)) for _ in range(tokens))

    def ask(self, ids, tenant="", **settings):
        return self.clients.ask(Request("", TokenIds(ids), Settings(**{"ignore_eos": True} | settings), tenant=tenant))

    def run_until(self, condition):
        while not condition():
            assert self.world.advance() or self.world.tick()

    def finish(self):
        """Returns how many tokens went through the model."""
        self.world.run_until_quiet(most_events=1_000_000)
        assert not self.clients.open
        check_nothing_is_left(self.world)
        return self.world.model.computed_tokens
