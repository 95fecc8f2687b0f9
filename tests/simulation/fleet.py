"""Several simulated casts behind the real router, of which whole ones die, come back, join and leave.

In some seeds they have roles, and pages pass between them.
"""

import random
from collections import Counter

from msgspec.structs import replace

from greenroom.gateway.replicas.policies import POLICIES
from greenroom.gateway.replicas.replica import Fitness, Replica
from greenroom.gateway.replicas.router import Router
from greenroom.messages.cast import STARTING, Actor, Roster
from greenroom.messages.handoff import Moored
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Handover, Request
from greenroom.messages.tiers import Tiering
from tests import toy_media, toys
from tests.simulation.clients import Clients
from tests.simulation.storm import KINDS, check_nothing_is_left
from tests.simulation.wharf import STAGES, Sea, Wharf
from tests.simulation.world import World

FIVE = [actor for actor in Actor if actor is not Actor.GATEWAY]
SEEDS_IN_A_ROW = 48  # So many have no roles, and then as many do.


def run_seed(seed):
    try:
        return Fleet(seed).run()
    except Exception as error:
        raise AssertionError(f"seed {seed} failed; run it with `scripts/simulate --fleet --seed {seed}`") from error


class Cast(World):
    def __init__(self, fleet, number):
        self.without_understudy = set()
        self.bombed = False
        self._fleet = fleet
        super().__init__(fleet.rng, fleet.plan_of(number), self._hear_ledger)
        self.cellar = self.player(Actor.EXECUTOR).core.mover = Wharf(self, fleet.sea)
        self.blamed_alone, self.use_wire = fleet.blamed_alone, fleet.use_wire
        self.replica = Replica(number, self.plan, self._submit)

    def start(self, actor):
        if actor not in self.without_understudy:
            super().start(actor)
            return
        if not self.casting.stalled:
            self.casting.stalled = True
            self.announce()
        if self.rng.random() < 0.3:
            self.without_understudy.remove(actor)
        self.later(lambda: self.start(actor))

    def turn(self, process, *messages):
        super().turn(process, *messages)
        lends = process.actor is Actor.KV_MANAGER and self.replica.prefills
        if lends and isinstance(messages[0], Roster) and not process.core.state.moored:
            self.tell_later(process, Moored(str(self.replica.number)))

    def wipe_out(self):
        self.without_understudy = set(FIVE)
        for process in filter(None, map(self.player, FIVE)):
            self.kill(process, mid_turn=self.rng.random() < 0.3)

    def _halt(self, process):
        super()._halt(process)
        self._fleet.sea.cut(process)

    def _crash_on_poison(self, process):
        super()._crash_on_poison(process)
        if self._fleet.has_bomb and not self.executor_is_broken:
            self.bombed = True
            self.wipe_out()

    def _submit(self, *messages):
        for message in messages:
            self._fleet.places[message.id] += not isinstance(message, Cancel)
            if isinstance(message, Handover) and message.output_ids:
                self.events["handed over" if message.lender else "moved in mid-stream"] += 1
        self.turn(self.player(Actor.GATEWAY), *messages)

    def _hear_ledger(self, gateway, message):
        """As a booth does."""
        router = self._fleet.router
        if self.replica in router.replicas and isinstance(message, Roster | Encoded | Delta | Failed):
            router.hear(self.replica, message)
        elif isinstance(message, Roster) and message.problem != STARTING:
            self.replica.roster = message
            router.join(self.replica)


class FleetClients(Clients):
    def _check_failure(self, client, failed, gateway):
        if failed.kind != "unavailable":
            super()._check_failure(client, failed, gateway)
        elif any(replica.fitness is not Fitness.BROKEN for replica in self.world.router.replicas):
            assert self.world.places[failed.id] >= 2, "a request was refused with no second replica tried"


class Fleet:
    def __init__(self, seed, kinds=None, pages=None):
        self.rng = rng = random.Random(seed)
        self.has_roles = seed // SEEDS_IN_A_ROW % 2 == 1
        self._seed = seed
        if self.has_roles:
            kinds = kinds or KINDS[seed % len(KINDS)]
            pages = pages or rng.choice((7, 20)) * len(kinds.split())
        self.plan = toys.toy_plan(
            pages=pages or rng.choice((14, 40)),
            context_tokens=96,
            step_tokens=rng.choice((16, 200)),
            seats=rng.choice((1, 8, 8)),
            kinds=kinds or rng.choice(("full", "full", "full sliding:17", "full recurrent")),
            adapter_slots=rng.choice((0, 2)),
            senses=rng.random() < 0.3,
        )
        self._heard = [toy_media.RED] * self.plan.model.source_tokens
        self.truths, self.blamed_alone, self.use_wire = {}, Counter(), seed % 4 == 0
        self.has_bomb = seed % 6 == 5  # A request that takes with it every process of the replica that runs it.
        self.poison_odds = 0 if self.has_bomb else rng.choice((0, 0, 0.2))
        self.places = Counter()  # How many ledgers each request has been given to since it last got any further.
        self.clients = FleetClients(self)
        self.router = Router(rng.choice(list(POLICIES.values()))(), self._deliver)
        self.router.short_tokens = (0, 16, 32)[seed % 3]
        self.sea = Sea(self)
        self.casts = [Cast(self, number) for number in range(4 if self.has_bomb else rng.choice((2, 2, 3)))]
        self.gone = []
        self.events = Counter()

    def plan_of(self, number):
        if not self.has_roles:
            return self.plan
        seed, prefills = self._seed, number % 2 == 0
        frames = (4, 8, 64)[seed % 3]
        sizes = frames, frames * bool(self.plan.state_slots)
        batches, role = tuple(size // 4 for size in sizes), "prefill" if prefills else "decode"
        tiering = Tiering(sizes, batches, host=prefills or seed % 5 == 0, disk_bytes=int(seed % 7 == 0), role=role)
        return replace(self.plan, tiering=tiering, **({"overlaps": True, "device": "cuda"} if seed % 4 == 1 else {}))

    def run(self):
        rng = self.rng
        self.calm_down()
        faults = (self.crash, self.wipe_out, self.wipe_out, self.hold_up, self.cancel, self.join, self.drain)
        faults += () if self.has_bomb else (self.crash_loop, self.take_away)
        deeds = [self.ask] * rng.randint(3, 7) + rng.choices(faults, k=rng.randint(2, 7)) + [self.bomb] * self.has_bomb
        if self.has_roles:
            self.sea.fault_odds = rng.choice((0, 0, 0.1))
            deeds += [self.strike_a_hand_off] * rng.randint(1, 3)
        for deed in rng.sample(deeds, len(deeds)):
            deed()
            self.advance(rng.choice((0, 3, 10, 30, 150)))
        self.calm_down()
        assert not self.clients.open, f"{[client.request.id for client in self.clients.open]} never ended"
        assert not self.router.trips and all(replica.idle for replica in self.router.replicas)
        assert sum(cast.bombed for cast in self.casts + self.gone) <= 2, "one request brought down three replicas"
        for cast in self.casts:
            assert cast.replica.fitness is Fitness.SERVING, "a replica never became healthy again"
            check_nothing_is_left(cast)
            assert not cast.player(Actor.KV_MANAGER).core.state.tiers.loans, "frames were never returned"
        outcomes = Counter(client.outcome for client in self.clients.all.values())
        return sum((cast.events for cast in self.casts + self.gone), self.events + outcomes)

    def advance(self, most_events):
        """Returns False if it has fallen quiet."""
        for _ in range(most_events):
            for cast in [cast for cast in self.casts if cast.replica.draining and cast.replica.idle]:
                self._remove(cast)
            casts = self.rng.sample(self.casts, len(self.casts))
            if not (any(cast.advance() for cast in casts) or any([cast.tick() for cast in casts])):  # noqa: C419
                return False
        return True

    def calm_down(self):
        for cast in self.casts:
            cast.executor_is_broken, cast.stalled = False, set()
        assert not self.advance(50_000), "the fleet never falls quiet"

    def ask(self):
        self.send(self.clients.random_request(self.poison_odds))

    def bomb(self):
        self.events["bombs"] += 1
        self.send(Request("", TokenIds((*self._heard, 1, 2, toys.CRASHES)), Settings(max_tokens=4)))

    def cancel(self):
        if self.clients.open:
            client = self.rng.choice(self.clients.open)
            client.outcome = "cancelled"
            self.router.submit(Cancel(client.request.id))

    def crash(self):
        cast = self._victim()
        if process := cast.player(self.rng.choice(FIVE)):
            cast.kill(process, own_fault=self.rng.random() < 0.3, mid_turn=self.rng.random() < 0.5)

    def strike_a_hand_off(self):
        """At one stage of it, either side loses an actor or all, or the client or the ferry gives up."""
        rng, stage = self.rng, self.rng.choice(STAGES)
        self.send(replace(self.clients.random_request(), prompt=self._fresh_prompt(), settings=Settings(max_tokens=20)))
        while not (crossing := next((one for one in self.sea.crossings.values() if one.stage == stage), None)):
            if not (self.clients.open and self.advance(1)):
                return
        self.events[f"struck with a {stage}"] += 1
        cast = rng.choice((crossing.lender, crossing.borrower)) or crossing.borrower
        blow = rng.choice(("crash", "crash", "crash", "wipe out", "cancel", "give up"))
        if blow == "crash" and (process := cast.player(rng.choice((*FIVE, Actor.KV_MANAGER, Actor.EXECUTOR)))):
            cast.kill(process, own_fault=rng.random() < 0.5, mid_turn=rng.random() < 0.5)
        elif blow == "wipe out":
            cast.wipe_out()
        elif blow == "cancel":
            self.cancel()
        else:
            self.sea.cut(crossing.process)

    def wipe_out(self):
        self.events["wipe-outs"] += 1
        self._victim().wipe_out()

    def crash_loop(self):
        cast = self._victim()
        cast.executor_is_broken = True
        for _ in range(2000):
            if cast.replica.roster.problem or not cast.advance():
                break
        self.events["crash loops"] += bool(cast.replica.roster.problem)
        cast.executor_is_broken = self.rng.random() < 0.5

    def hold_up(self):
        """A replica that is taken for dead, and whose old deltas come late, perhaps once its requests are back."""
        cast = self._victim()
        detokenizer, ledger = cast.player(Actor.DETOKENIZER), cast.player(Actor.GATEWAY)
        if detokenizer and (tokenizer := cast.player(Actor.TOKENIZER)):
            cast.stalled = {(detokenizer.name, ledger)}
            self.advance(40)
            cast.without_understudy.add(Actor.TOKENIZER)
            cast.kill(tokenizer)
            self.advance(100)
            cast.casting.stalled = False
            cast.announce()
            for other in self.casts:
                if other is not cast:
                    other.wipe_out()
            self.advance(100)
            cast.stalled = set()

    def join(self):
        self.casts.append(Cast(self, len(self.casts) + len(self.gone)))

    def drain(self):
        if len(staying := self._staying()) > 1:
            self.events["drained"] += 1
            self.router.drain(self.rng.choice(staying).replica)

    def take_away(self):
        if len(staying := self._staying()) > 1:
            self.events["taken away"] += 1
            self._remove(self.rng.choice(staying))

    def send(self, request):
        self.router.submit(self.clients.enrol(request).request)

    def _fresh_prompt(self):
        count = self.rng.choice((48, 49, 70)) - len(self._heard)
        return TokenIds((*self._heard, *self.rng.choices(range(1, 4), k=count)))

    def _staying(self):
        return [cast for cast in self.casts if cast.replica in self.router.replicas and not cast.replica.draining]

    def _victim(self):
        """Most often one with a stream under way."""
        for _ in range(self.rng.choice((0, 100, 100))):
            if any(trip.output_ids for trip in self.router.trips.values()) or not self.advance(1):
                break
        return self.rng.choice([cast for cast in self.casts if not cast.replica.idle] or self.casts)

    def _remove(self, cast):
        self.casts.remove(cast)
        self.gone.append(cast)
        self.sea.cut(cast)
        self.router.remove(cast.replica)

    def _deliver(self, message):
        if not isinstance(message, Failed):
            self.places[message.id] = 1
        self.on_client(None, message)
