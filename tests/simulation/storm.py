"""One seed's story: requests and faults at random, then calm, in which everything must end and be given back."""

import random
from collections import Counter

from msgspec.structs import replace

from greenroom.actors.kv_manager.eviction import POLICIES
from greenroom.messages.cast import Actor
from greenroom.messages.model import Pool
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from tests import toys
from tests.simulation.clients import Clients
from tests.simulation.world import World
from tests.toy_drafters import Bad, Erratic, Follower, Good

CONTEXT_TOKENS = 96
ADAPTER_SLOTS = (0, 0, 1, 0, 0, 2, 0)
DRAFTERS = (None, Good, Erratic, None, Follower, Bad, None, Erratic, Good, None, Erratic, None, Follower)
TIERS = ("", "host disk", "", "disk", "", "", "host", "", "host disk", "", "", "disk", "", "", "host", "", "")
SPANS = ("", "", "whole", "", "", "media", "", "whole", "", "", "", "whole", "", "", "media", "", "", "whole", "")
STAGES = (1, 1, 2, 1, 1, 1, 4, 1, 1, 1, 1, 3, 1, 1, 2, 1, 1, 1, 1, 3, 1, 1, 1)
WHOLE_TOKENS = 35
# Windows are shorter than a page, as long as one, and longer but no multiple of it.
KINDS = (
    "full",
    "full",
    "latent latent",
    "sliding:18",
    "sliding:5 chunked:16",
    "full sliding:17 sliding:17",
    "full chunked:40",
    "full cross:30",
    "recurrent",
    "full recurrent",
    "latent sliding:32 chunked:24 recurrent",
)


def run_seed(seed):
    """Returns a count of what happened. Any failure names its seed."""
    try:
        return Storm(seed).run()
    except Exception as error:
        raise AssertionError(f"seed {seed} failed; run it alone with `scripts/simulate --seed {seed}`") from error


class Storm:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        kinds, spare_pages = rng.choice(KINDS), rng.choice((0, 1, 3, 6, 40))
        paged = [group for group in toys.toy_groups(kinds) if group.pool is Pool.PAGES]
        drafter = None if {"recurrent", "cross:30"} & set(kinds.split()) else DRAFTERS[seed % len(DRAFTERS)]
        spans = SPANS[seed % len(SPANS)]
        whole_tokens = WHOLE_TOKENS * (spans == "whole" and "recurrent" not in kinds and "cross" not in kinds)
        plan = toys.toy_plan(
            pages=sum(group.most_pages(CONTEXT_TOKENS, whole_tokens) + spare_pages for group in paged),
            context_tokens=CONTEXT_TOKENS,
            step_tokens=rng.choice((3, 16, 40, 200)),
            seats=rng.choice((1, 3, 8, 8)),
            kinds=kinds,
            cached_slots=rng.choice((0, 2, 20)),
            short_rope=rng.choice((None, None, 50)),
            adapter_slots=ADAPTER_SLOTS[seed % len(ADAPTER_SLOTS)],
            draft_tokens=rng.choice((1, 4, 20)) if drafter else 0,
            tiers=TIERS[seed % len(TIERS)],
            frames=(4, 8, 12, 64)[seed % 4],
            senses=bool(spans),
            whole_tokens=whole_tokens,
            step_patches=(1, 100, 1000)[seed % 3],
            encoded_tokens=(0, 40, 1000)[seed // 3 % 3],
            stages=STAGES[seed % len(STAGES)],
        )
        plan = replace(plan, overlaps=plan.layout.pipeline == 1, device="cuda") if seed % 3 == 1 else plan
        plan = replace(plan, lasting_arena=seed % 11 != 4, eviction_policy=list(POLICIES)[seed // 3 % len(POLICIES)])
        self.world = World(rng, plan, drafter=drafter)
        self.clients = Clients(self.world)
        self.poison_odds = rng.choice((0, 0, 0.2))
        self.world.use_wire = seed % 8 == 0
        # Each seed has its own mix, since a rare bug often needs some kinds of fault to be absent.
        faults = (self.crash, self.crash, self.lose_a_step, self.swap, self.stall, self.cancel, self.snapshot)
        faults += (self.world.tick, *((self.hang_the_disk, self.crash_in_mid_copy) if plan.tiering else ()))
        self.faults = [fault for fault in faults if rng.random() < 0.7] or [self.crash]

    def run(self):
        world, rng = self.world, self.rng
        world.run_until_quiet()
        assert world.casting.problem is None, "the cast never became healthy"
        if world.plan.tiering:
            self.stock_the_cellar()
        world.loss = rng.choice((0, 0, 0.02, 0.15))
        deeds = [self.ask] * rng.randint(2, 8) + rng.choices(self.faults, k=rng.randint(1, 12))
        deeds += [self.ask_again] * 3 * bool(world.plan.tiering)
        for deed in rng.sample(deeds, len(deeds)):
            deed()
            for _ in range(rng.choice((0, 1, 3, 10, 30, 80))):
                if not world.advance():
                    break
            self.clients.resume_the_cut()
        world.stalled.clear()
        if rng.random() < 0.03:
            self.crash_loop()
        self.calm_down()
        check_nothing_is_left(world)
        world.events["preemptions"] += world.player(Actor.SCHEDULER).core.state.preemptions
        world.events["pieces encoded"] += sum(map(len, world.model.encoded))
        return world.events + Counter(client.outcome for client in self.clients.all.values())

    def ask(self):
        self.clients.ask(self.clients.random_request(self.poison_odds))

    def stock_the_cellar(self):
        """With the shared prefixes, which the device then loses."""
        world = self.world
        for prefix in self.clients.prefixes:
            self.clients.ask(Request("", TokenIds(tuple(prefix[:49])), Settings(max_tokens=1)))
        world.run_until_quiet()
        world.kill(world.player(Actor.EXECUTOR), own_fault=True)
        world.run_until_quiet()
        world.cellar.fault_odds = self.rng.choice((0, 0, 0.1))

    def ask_again(self):
        self.clients.ask(self.rng.choice(list(self.clients.all.values())).request)

    def hang_the_disk(self):
        if self.world.cellar.hung:
            self.world.cellar.recover()
        else:
            self.world.cellar.hung = True

    def crash_in_mid_copy(self):
        world = self.world
        for _ in range(100):
            manager = world.player(Actor.KV_MANAGER)
            if manager and (manager.core.state.tiers.saver.outgoing or manager.core.state.tiers.restorer.trips):
                world.events["crashes in mid-copy"] += 1
                self.crash()
                return
            if not world.advance():
                return

    def crash(self):
        rng = self.rng
        for actor in rng.sample(list(Actor), rng.choice((1, 1, 1, 2, 6))):
            if (process := self.world.player(actor)) and (actor is not Actor.GATEWAY or rng.random() < 0.4):
                self.world.events["crashes"] += 1
                self.world.kill(process, own_fault=rng.random() < 0.3, mid_turn=rng.random() < 0.6)

    def lose_a_step(self):
        """The executor does a step, if one comes soon, and is killed before it can say so."""
        world = self.world
        for _ in range(60):
            if (process := world.player(Actor.EXECUTOR)) and world.hand_over_a_step_and_kill(process):
                world.events["lost steps"] += 1
                return
            if not world.advance():
                return

    def swap(self):
        actor = self.rng.choice(list(Actor))
        if process := self.world.player(actor):
            self.world.events["swaps"] += 1
            if actor is Actor.GATEWAY:  # The old one stays, and drains.
                self.world.start(actor)
            else:
                self.world.kill(process, dismissed=True)

    def stall(self):
        """Hold up a process, or what one sender has for it, until the next stall."""
        processes = list(self.world.processes.values())
        if processes:
            process = self.rng.choice(processes)
            self.world.stalled = {self.rng.choice([process, *((sender, process) for sender in process.inboxes)])}

    def cancel(self):
        if self.clients.open:
            self.clients.hang_up(self.rng.choice(self.clients.open))

    def snapshot(self):
        for process in self.world.processes.values():
            if process.running and not process.dies_in_next_turn:
                self.world.restore_from_snapshot(process)

    def crash_loop(self):
        """An executor that can run nothing: health must fail and requests must end, with none of them blamed."""
        world = self.world
        self.calm_down()
        world.executor_is_broken = True
        client = self.clients.ask(self.clients.random_request())
        for _ in range(5000):
            if client.outcome:
                break
            if not world.advance():
                world.tick()
        assert client.outcome == "unavailable", f"in a crash loop, a request's outcome was {client.outcome}"
        world.executor_is_broken = False
        world.events["crash loops"] += 1

    def calm_down(self):
        self.world.run_until_quiet()
        self.world.loss = 0
        self.clients.resume_the_cut()
        self.world.run_until_quiet()
        assert not self.clients.open, f"{[client.request.id for client in self.clients.open]} never ended"
        assert self.world.casting.problem is None, "the cast never became healthy again"
        self.world.cellar.recover()  # Only now, since no request may have waited for it.
        self.world.run_until_quiet()


def check_nothing_is_left(world):
    assert not world.complaints
    assert world.model.largest_step_tokens <= world.plan.most_step_tokens, "a step went past its budget"
    for process in world.processes.values():
        assert process.core.queue_depth() == 0, f"{process.name} still holds a request"
    scheduler, kv = world.player(Actor.SCHEDULER).core.state, world.player(Actor.KV_MANAGER).core.state
    assert not scheduler.queue.lines, "a tenant is still in the queue"
    assert not scheduler.residency.lobby, "an adapter still waits for a slot"
    for account, stock in zip(scheduler.accounts, kv.stocks, strict=True):
        assert not account.users, "a request still owns a page or a slot"
        assert sorted(account.free) == sorted(stock.leased), "the scheduler and the KV manager disagree about a lease"
        assert len(stock.tree.idle) == len(stock.tree.nodes)
