"""The supervisor at work: it carries out the repertory's orders, with a company for each replica that is loaded."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from greenroom.actors.runtime.core import StartError, first_error
from greenroom.actors.runtime.logs import about_cast, describe
from greenroom.actors.runtime.machine import usable_cores
from greenroom.actors.runtime.planning import size
from greenroom.actors.runtime.supervisor.child import LOOK_INTERVAL_S
from greenroom.actors.runtime.supervisor.children import Children, Script
from greenroom.actors.runtime.supervisor.company import IMPLEMENTATIONS, Company
from greenroom.actors.runtime.supervisor.crowding import Crowd
from greenroom.actors.runtime.supervisor.doors import Doors
from greenroom.actors.runtime.supervisor.ensemble import Ensemble
from greenroom.actors.runtime.supervisor.listener import Listener, url_of
from greenroom.actors.runtime.supervisor.repertory import Allow, Booking, Phase, Repertory, Start, Stop
from greenroom.actors.runtime.supervisor.role import TRY_OUT_S
from greenroom.actors.runtime.supervisor.stage import Stage
from greenroom.messages.cast import STARTING, Actor
from greenroom.messages.config import Options
from greenroom.messages.control import Allowance, Bill, Claim, Listing, Loaded, Loading, Setup
from greenroom.messages.plan import Plan
from greenroom.messages.tiers import ReplicaRole

log = structlog.get_logger()

_PROBLEM_CHARACTERS = 400  # A bill has to fit in one packet.


class Announcer(Protocol):
    """Shows the operator how start-up is going."""

    def loading(self, model: str, news: Loading | Loaded) -> None: ...

    def ready(self, url: str, bill: Bill) -> None: ...


@dataclass(eq=False)
class Show:
    """A replica of a listed model: what lasts from one load to the next, and the company of the present one."""

    booking: Booking
    setup: Setup
    scripts: dict[Actor, Script]  # A swap outlasts an unloading.
    plan: Plan | None = None
    company: Company | None = None
    order: Allow | Stop | None = None  # The latest.
    ordered: anyio.Event = field(default_factory=anyio.Event)
    joining: bool = False  # It was added by a command, and is retired unless its first load succeeds.

    @property
    def name(self) -> str:
        return self.booking.options.name

    @property
    def role(self) -> ReplicaRole | None:
        return self.booking.options.role_of()

    @property
    def sound(self) -> bool:
        casting = self.company.casting if self.company and self.booking.phase is Phase.SERVING else None
        return bool(casting and not (casting.problem or casting.stalled))

    @contextmanager
    def kept_loaded(self) -> Iterator[None]:
        self.booking.pins += 1
        try:
            yield
        finally:
            self.booking.pins -= 1

    def listing(self) -> Listing:
        options, phase, problem = self.booking.options, self.booking.phase, self.booking.problem
        listing = Listing(self.name, "loading", None, options.unloads, options.lora_folder is not None)
        if self.plan:
            listing = listing.described_by(self.plan)
        if options.unloads and phase is not Phase.FAILED:  # Only a request can show whether it still fails.
            problem = None
        if problem:
            listing = replace(listing, problem=f"Loading failed: {problem[:_PROBLEM_CHARACTERS].rstrip('.')}.")
        if phase is Phase.SERVING and self.company:
            return replace(listing, status="loaded", problem=self.company.casting.problem)
        if phase in (Phase.UNLOADED, Phase.LEAVING, Phase.FAILED):
            return replace(listing, status="failed" if phase is Phase.FAILED else "unloaded")
        return listing if problem or options.unloads else replace(listing, problem=STARTING)


class House:
    def __init__(
        self,
        tasks: TaskGroup,
        models: Sequence[tuple[Options, Path]],
        listener: Listener,
        run_folder: Path,
        announcer: Announcer,
        gateway: str | None = None,
    ) -> None:
        server = models[0][0]
        casts = [(one, folder, number) for one, folder in models for number in range(one.data_parallel_size)]
        all_options = [for_replica(options, number) for options, _, number in casts]
        self.names = [options.name for options, _ in models]
        self.private = gateway is not None
        self.rescaling = False
        self.listed = {options.name: options for options, _ in models}
        self.url = url_of(listener, "https" if server.ssl_certfile else "http")
        self._crowd = Crowd()
        children = Children(tasks, run_folder, server.hang_timeout, self._crowd.variables)
        self.stage = Stage(children, run_folder, self._review)
        self._repertory = Repertory(all_options)
        scripts = {actor: Script(path) for actor, path in IMPLEMENTATIONS.items()}
        del scripts[Actor.GATEWAY]
        common = Setup(Actor.GATEWAY, gateway or IMPLEMENTATIONS[Actor.GATEWAY], server, "", run_folder=str(run_folder))
        self.shows: list[Show] = []
        for booking, (options, folder, number) in zip(self._repertory.bookings, casts, strict=True):
            label = options.name if len(models) > 1 else ""
            setup = replace(common, options=booking.options, folder=str(folder), label=label, replica=number)
            self.shows.append(Show(booking, setup, scripts))
        self.doors = Doors(self.stage, tasks, replace(common, listener_fd=listener.fileno(), bill=self.bill()))
        self.ready = False
        self._tasks = tasks
        self._listener = listener
        self._announcer = announcer
        self._cast_numbers = itertools.count(1)

    async def open(self) -> None:
        """Returns once each model that isn't lazy serves or has failed. Raises StartError if all have failed."""
        self._review()
        self._tasks.start_soon(self._keep_watch)
        await anyio.lowlevel.checkpoint()  # The executors are the slowest to import, so they start first.
        await self.doors.role.prepare()
        while any(show.company not in self.doors.companies for show in self._opening(Phase.MEASURING, Phase.LOADING)):
            await self.stage.news.wait()
        await self._require_a_model()
        self._listener.hand_over()
        await self.doors.role.open()
        self._tasks.start_soon(self.doors.role.run)
        while self._opening(Phase.MEASURING, Phase.WAITING, Phase.LOADING) or not self.doors.open:
            await self.stage.news.wait()
        await self._require_a_model()
        self.ready = True
        self._announcer.ready(self.url, self.bill())

    async def close(self, grace_s: float) -> None:
        """Let open requests finish. The other actors are still replaced meanwhile, should they die."""
        await self.doors.close(grace_s)
        async with anyio.create_task_group() as writes:
            for company in self.doors.companies:
                writes.start_soon(company.finish_writing)

    def bill(self) -> Bill:
        replicas: dict[str, list[Show]] = {name: [] for name in self.names}
        for show in self.shows:
            replicas[show.name].append(show)
        return Bill(tuple(map(_listing, replicas.values())))

    def replicas_of(self, name: str) -> list[Show]:
        return [show for show in self.shows if show.name == name]

    def add_replica(self, like: Show, count: int, role: ReplicaRole | None) -> Show:
        """It starts at the next change, as one of `count`, with the classes that were swapped into the other."""
        taken = {show.setup.replica for show in self.replicas_of(like.name)}
        options = _with_its_cores(self.listed[like.name].in_role(role), count)
        setup = replace(like.setup, options=options, replica=min(set(range(len(taken) + 1)) - taken))
        scripts = like.company.scripts if like.company else like.scripts
        self.shows.append(show := Show(self._repertory.book(options), setup, scripts, joining=True))
        return show

    def _opening(self, *phases: Phase) -> list[Show]:
        return [show for show in self.shows if show.booking.opening and show.booking.phase in phases]

    async def _require_a_model(self) -> None:
        while self._opening(Phase.LEAVING):  # One that was refused has failed only once its processes have gone.
            await self.stage.news.wait()
        if all(show.booking.problem for show in self.shows):
            first = self.shows[0]
            raise StartError(f"{first.name}: " * (len(self.names) > 1) + str(first.booking.problem))

    def _review(self) -> None:
        self.shows = [show for show in self.shows if not show.booking.gone]
        for order in self._repertory.review(self.doors.wanted, time.monotonic()):
            show = self.shows[self._repertory.bookings.index(order.booking)]
            if isinstance(order, Start):
                self._tasks.start_soon(self._run, show)
            else:
                show.order = order
                show.ordered.set()
        self._crowd.count([show.booking.options for show in self.shows if show.company])
        self.doors.show(self.bill())

    async def _run(self, show: Show) -> None:
        """One cast's life."""
        problem, company = None, None
        structlog.contextvars.bind_contextvars(**about_cast(show.setup))
        try:
            async with anyio.create_task_group() as tasks:
                report = partial(self._hear_of_loading, show, tasks.cancel_scope)
                number, ensemble = next(self._cast_numbers), self._ensemble_for(show)
                company = Company(self.stage, tasks, number, show.setup, show.scripts, ensemble, report)
                show.company = company
                await self._perform(show, company)
                tasks.cancel_scope.cancel()
        except* (StartError, OSError) as errors:  # The latter, as when there are no more descriptors or processes.
            error = first_error(errors)
            problem = str(error) if isinstance(error, StartError) else f"{describe(error)}: {error}"
        if company:
            if company in self.doors.companies:
                self.doors.companies.remove(company)
            show.scripts = company.scripts
            await company.strike(problem)
        if problem and (self.ready or len(self.shows) > 1):
            log.error("could not load", reason=problem)
        elif self.ready:
            log.info("unloaded")
        show.company = None
        show.booking.retired |= show.joining
        show.joining = False
        self._repertory.ended(show.booking, time.monotonic(), problem)
        self.stage.changed()

    def _ensemble_for(self, show: Show) -> Ensemble:
        for other in self.replicas_of(show.name):
            if other.company and other.company.ensemble.has_room:
                return other.company.ensemble
        return Ensemble(self.stage, show.booking.options.layout, show.scripts[Actor.EXECUTOR])

    async def _perform(self, show: Show, company: Company) -> None:
        started_s = time.monotonic()
        await company.load()
        self.doors.add(company)
        self.stage.changed()
        await company.open(TRY_OUT_S if show.joining else math.inf)
        self._repertory.opened(show.booking, time.monotonic())
        show.joining = False
        if self.ready:
            log.info("loaded", seconds=round(time.monotonic() - started_s, 1))
        await self._next_order(show)
        await company.leave()

    async def _hear_of_loading(
        self, show: Show, scope: anyio.CancelScope, news: Claim | Loading | Loaded
    ) -> Allowance | None:
        if isinstance(news, Claim):
            self._repertory.claimed(show.booking, news)
            order = await self._next_order(show)
            if isinstance(order, Allow):
                return Allowance(order.total_bytes)
            if order.problem:
                raise StartError(order.problem)
            scope.cancel()
            return None
        if isinstance(news, Loaded):
            show.plan = news.plan
            self._repertory.sized(show.booking, news.plan.cache_bytes)
        if not (self.ready or show.setup.replica):
            self._announcer.loading(show.name, news)
        return None

    async def _next_order(self, show: Show) -> Allow | Stop:
        show.ordered = anyio.Event()
        self.stage.changed()
        if self.ready and show.booking.phase is Phase.WAITING:
            log.info("waiting for memory", needs=size(show.booking.claim.least_bytes))
        await show.ordered.wait()
        assert show.order
        return show.order

    async def _keep_watch(self) -> None:
        while True:
            await anyio.sleep(LOOK_INTERVAL_S)
            self.stage.children.look()
            self.doors.role.look()
            self.stage.changed()  # The time has.


def for_replica(options: Options, number: int) -> Options:
    """Those of one of the replicas that a server starts with."""
    return _with_its_cores(options.in_role(options.role_of(number)), options.data_parallel_size)


def _with_its_cores(options: Options, replicas: int) -> Options:
    pools = replicas * options.layout.cast_ranks
    return options if options.threads or pools == 1 else replace(options, threads=usable_cores() // pools or 1)


def _listing(replicas: list[Show]) -> Listing:
    """A model is as well as its best replica."""
    if len(replicas) == 1:
        return replicas[0].listing()
    listings = [show.listing() for show in replicas if not show.joining]
    best = min(listings, key=lambda one: (one.status != "loaded", one.problem is not None, one.status == "failed"))
    return replace(best, degraded=not all(show.sound or show.joining or show.booking.retired for show in replicas))
