"""The real cores, mailrooms and casting, with the processes and sockets between them played by a seeded RNG."""

from collections import Counter, deque
from dataclasses import dataclass, field

from greenroom.actors.detokenizer import Detokenizer
from greenroom.actors.executor import Executor
from greenroom.actors.executor.tables import with_scratch
from greenroom.actors.kv_manager import KvManager
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Outside
from greenroom.actors.runtime.mailroom import Mailroom
from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.actors.scheduler import Scheduler
from greenroom.actors.tokenizer import Tokenizer
from greenroom.gateway.ledger import Ledger
from greenroom.messages.adapters import Placed
from greenroom.messages.backstage import Prepared, Slow
from greenroom.messages.cast import Actor, Cue, Roster
from greenroom.messages.steps import Sampled, Step
from greenroom.messages.wire import Envelope, decode_envelope, encode
from greenroom.models.generation import GenerationDefaults
from tests.simulation.cellar import Cellar
from tests.toy_gpu import ToyGpu
from tests.toy_media import ToyJobMaker
from tests.toy_pipeline import ToyPipeline
from tests.toys import (
    VOCABULARY,
    Segfault,
    ToyEncoder,
    ToyGuide,
    ToyModel,
    check_toy_grammar,
    fetch_toy_adapter,
)

SUPERVISOR = "supervisor"


@dataclass(eq=False)
class Process:
    name: str
    core: object = None
    backstage: Backstage = None
    mailroom: Mailroom = None
    member: object = None
    running: bool = True  # A killed process runs on for a moment, as a real one may.
    dies_in_next_turn: bool = False
    own_fault: bool = False
    dismissed: bool = False
    inboxes: dict = field(default_factory=dict)  # One queue for each sender.

    @property
    def actor(self):
        return self.core.actor


class SimulatedBackstage(Backstage):
    def __init__(self, world, process):
        super().__init__()
        self._world, self._process = world, process

    def start(self, request_id, ticket, work):
        self._world.tell_later(self._process, Prepared(request_id, ticket, slow=self._world.rng.random() < 0.1))

    def watch(self, wait, news):
        self._world.pipeline.when_landed(lambda: self._world.tell_later(self._process, news))
        return wait

    def do_now(self, request_id, work):
        if self._world.rng.random() < 0.02:
            self._world.tell_later(self._process, Slow(request_id))
        return work()


class World:
    def __init__(self, rng, plan, on_client=lambda gateway, message: None, drafter=None):
        self.truths, self.complaints = {}, []  # For a drafter.
        self._make_drafter = lambda: drafter and drafter(rng, self.truths, self.complaints)
        self.rng = rng
        self.plan = plan
        self.on_client = on_client
        self.slices = [ToyModel(plan) for _ in range(plan.layout.pipeline)]  # Each stage's, of the arena.
        self.model, self.pipeline = self.slices[0], None
        self.cellar = Cellar(self)
        self.casting = Casting()
        self.casting.lasting_arena = plan.lasting_arena
        self.processes = {}
        self.loss = 0.0
        self.use_wire = False
        self.executor_is_broken = False
        self.stalled = set()  # Processes, and (sender, process) edges, that get nothing for now.
        self.blamed_alone = Counter()
        self.events = Counter()
        self._ready = {}  # The inboxes that hold something, in a repeatable order.
        self._chores = []  # What the supervisor and the actors' threads have yet to get round to.
        for actor in rng.sample(list(Actor), len(Actor)):
            self.start(actor)

    def player(self, actor):
        found = [process for process in self.processes.values() if process.actor is actor and process.member]
        return found[-1] if found else None

    def advance(self):
        """Let one thing happen. Returns False if nothing can."""
        inboxes = [key for key in self._ready if key not in self.stalled and key[1] not in self.stalled]
        if not inboxes and not self._chores:
            return False
        choice = self.rng.randrange(len(inboxes) + len(self._chores))
        if choice >= len(inboxes):
            self._chores.pop(choice - len(inboxes))()
            return True
        self._deliver(*inboxes[choice])
        return True

    def run_until_quiet(self, most_events=20_000):
        for _ in range(most_events):
            if not self.advance() and not self.tick():
                return
        raise AssertionError("the cast never falls quiet")

    def tick(self):
        waiting = [process.mailroom.probe() for process in list(self.processes.values()) if process.running]
        return any(waiting)

    def start(self, actor):
        if actor is Actor.EXECUTOR:
            for model in self.slices:
                model.restart()
        process = Process(f"{actor}-{self.casting.version}")
        process.backstage = SimulatedBackstage(self, process)
        process.core = self._build(actor, process.backstage)
        process.mailroom = Mailroom(actor, lambda peer, envelope: self._transmit(process, peer, envelope))
        process.member = self.casting.seat(actor, process.name)
        self.processes[process.name] = process
        self._enqueue(SUPERVISOR, process, Cue(process.member.epoch))
        self.announce()

    def later(self, chore):
        self._chores.append(chore)

    def tell_later(self, process, message):
        """From a process's own thread, which takes any time."""

        def chore():
            if self.rng.random() < 0.7:
                self._chores.append(chore)
            elif process.running:
                self.events[type(message).__name__.lower()] += 1
                self.turn(process, message)

        self._chores.append(chore)

    def announce(self):
        roster = self.casting.next_roster()
        for process in self.processes.values():
            if process.member:
                self._enqueue(SUPERVISOR, process, roster)

    def kill(self, process, *, own_fault=False, dismissed=False, mid_turn=False):
        if process.dies_in_next_turn or not process.running:
            return
        process.own_fault |= own_fault
        process.dismissed = dismissed and not process.own_fault
        process.dies_in_next_turn = mid_turn
        self._chores.append(lambda: self._reap(process))
        if not mid_turn:
            self._halt(process)
            self._note_blame(process)

    def hand_over_a_step_and_kill(self, process):
        """Returns False if no step of a sequence under way is next in its inboxes."""
        for sender, receiver in self._ready:
            posted = getattr(process.inboxes[sender][0], "messages", ()) if receiver is process else ()
            if any(isinstance(message, Step) and message.runs[0].start for message in posted):
                self.kill(process, mid_turn=True)
                self._deliver(sender, process)
                return True
        return False

    def restore_from_snapshot(self, process):
        """As a replay does after the journal has rotated. Nothing may come of it."""
        try:
            snapshot = process.core.snapshot()
        except Segfault:  # In the step that the device had yet to finish.
            self._crash_on_poison(process)
            return
        core = self._build(process.actor, process.backstage)
        if process.actor is Actor.EXECUTOR:  # Its restore writes KV, which is harmless only in an arena of its own.
            core._model = ToyModel(with_scratch(self.plan))
        core.restore(snapshot)
        if process.actor is Actor.EXECUTOR:
            for lane in core.state.lanes.values():
                reading = core._tabler.for_chunk(lane.tables, lane.computed, lane.computed), lane.computed
                assert core._model.recall(*reading) == self.model.recall(*reading), "a replay would go astray"
            core._model = self._device()
            core._open_parts()
        process.core = core

    def turn(self, process, *messages):
        core = process.core
        try:
            if self.executor_is_broken and (step := next((m for m in messages if isinstance(m, Step)), None)):
                core.board.work_on(core.suspects(step))
                raise Segfault
            sends = core.handle(*messages)
        except Segfault:
            self._crash_on_poison(process)
            return
        if process.dies_in_next_turn:  # Its work is done, or some of it, and nobody hears.
            core.board.work_on(core.suspects(self.rng.choice(messages)))
            self._note_blame(process)
            self._halt(process)
            return
        if process.actor is Actor.KV_MANAGER:
            core.audit()
        if process.actor is Actor.SCHEDULER:
            served = {track.sequence.gateway for track in core.state.running}
            assert served <= set(core.roster.epochs(Actor.GATEWAY)), "work goes on for a gateway that has gone"
        process.mailroom.post(sends)
        for to, message, _ in sends:
            if isinstance(message, Step):
                self.events["overdrafts"] += sum(run.count for run in message.runs) > self.plan.step_tokens
            self.events["adapters placed"] += isinstance(message, Placed)
            for drafted, accepted in message.drafts if isinstance(message, Sampled) else ():
                self.events.update({"drafted tokens accepted": accepted, "drafts turned down": accepted < drafted})
            if to is Outside.CLIENT:
                self.on_client(process, message)
            elif to is Outside.PORTER:
                self.cellar.deliver(process, message)
            elif to is Outside.SUPERVISOR:
                self._chores.append(lambda news=message: self._hear(news))

    def _note_blame(self, process):
        suspects = process.core.board.suspects
        self.blamed_alone.update(suspect.id for suspect in suspects if len(suspects) == 1)

    def _crash_on_poison(self, process):
        self.events["poison crashes"] += 1
        self.kill(process, own_fault=self.rng.random() < 0.5, mid_turn=True)
        self._halt(process)

    def _crash_a_stage(self, model):
        """The first stage's executor goes on for a while, since only the supervisor hears of this."""
        process = self.player(Actor.EXECUTOR)
        self.events["crashes of one stage"] += 1
        process.own_fault = True
        self._scribble(model)

        def notice():
            if self.rng.random() < 0.9:
                self._chores.append(notice)
            else:
                self.kill(process, own_fault=True, mid_turn=True)
                self._halt(process)

        self._chores.append(notice)

    def _build(self, actor, backstage):
        board = Board()
        match actor:
            case Actor.GATEWAY:
                return Ledger(self.plan, board)
            case Actor.TOKENIZER:
                maker = ToyJobMaker(self.plan, ToyEncoder(), VOCABULARY, GenerationDefaults())
                core = Tokenizer(self.plan, board, maker, check_toy_grammar)
                core.backstage = backstage
                return core
            case Actor.SCHEDULER:
                scheduler = Scheduler(self.plan, board)
                scheduler.state.forecast.least_tokens = 1  # A forecast that is often too low, so that it preempts.
                return scheduler
            case Actor.KV_MANAGER:
                return KvManager(self.plan, board)
            case Actor.EXECUTOR:
                parts = self._device(), ToyGuide, fetch_toy_adapter, self._make_drafter()
                core = Executor(self.plan, board, *parts, backstage=backstage)
                core.mover = self.cellar
                return core
        return Detokenizer(self.plan, board, VOCABULARY)

    def _device(self):
        if len(self.slices) > 1:
            self.pipeline = ToyPipeline(self.slices, self.rng, self.later, self._crash_a_stage, self.events)
            return self.pipeline
        return ToyGpu(self.plan, self.model, self.events) if self.plan.overlaps else self.model

    def _deliver(self, sender, process):
        item = process.inboxes[sender].popleft()
        if not process.inboxes[sender]:
            del self._ready[sender, process]
        self._receive(process, item)

    def _receive(self, process, item):
        if isinstance(item, Envelope):
            if messages := process.mailroom.open(item):
                self.turn(process, *messages)
        elif isinstance(item, Roster):
            early = process.mailroom.recast(item)
            self.turn(process, item)
            for envelope in early:
                if process.running:
                    self._receive(process, envelope)
        else:
            process.mailroom.epoch = item.epoch
            self.turn(process, item)

    def _transmit(self, sender, peer, envelope):
        if self.loss and self.rng.random() < self.loss:
            self.events["lost messages"] += 1
        elif receiver := self.processes.get(peer.address):
            self._enqueue(sender.name, receiver, decode_envelope(encode(envelope)) if self.use_wire else envelope)

    def _enqueue(self, sender, process, item):
        if process.running:
            process.inboxes.setdefault(sender, deque()).append(item)
            self._ready[sender, process] = None

    def _halt(self, process):
        spoils_the_arena = process.own_fault or not self.plan.lasting_arena
        if process.running and spoils_the_arena and process.actor is Actor.EXECUTOR:
            self._scribble(self.rng.choice(self.slices) if self.pipeline else self.model)
        process.running = False
        self._ready = {key: None for key in self._ready if key[1] is not process}

    def _scribble(self, model):
        arena = [*model.pages.values(), *model.slots.values()]
        for page in self.rng.sample(arena, len(arena) // 2):
            page[self.rng.randrange(len(page))] = self.rng.getrandbits(60)

    def _reap(self, process):
        self._halt(process)  # The fence: its replacement starts only when it can write no more.
        if self.pipeline and process.actor is Actor.EXECUTOR:
            self.pipeline.stop()
        member, process.member = process.member, None
        replaced = any(p.actor is process.actor and p.member for p in self.processes.values())
        self.casting.unseat(member)
        if not process.dismissed:
            self.casting.died(process.actor, process.core.board.suspects, own_fault=process.own_fault)
        if process.actor is Actor.SCHEDULER:
            self.events["preemptions"] += process.core.state.preemptions
        if not process.running:
            del self.processes[process.name]
        if replaced or self.casting.backoff_s(process.actor):
            self.announce()
        if not replaced:
            self._chores.append(lambda: self.start(process.actor))

    def _hear(self, news):
        health = self.casting.problem, self.casting.stalled
        self.casting.hear(news)
        if (self.casting.problem, self.casting.stalled) != health:
            self.announce()
