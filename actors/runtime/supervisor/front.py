"""The supervisor of a server that has no cast. Its gateway routes to replicas that a placer keeps on other machines."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import anyio
import structlog
from anyio.abc import TaskGroup

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.supervisor.child import LOOK_INTERVAL_S
from greenroom.actors.runtime.supervisor.children import Children
from greenroom.actors.runtime.supervisor.control import Refusal, choose_model, swap_in
from greenroom.actors.runtime.supervisor.doors import Doors
from greenroom.actors.runtime.supervisor.house import Announcer
from greenroom.actors.runtime.supervisor.listener import Listener, url_of
from greenroom.actors.runtime.supervisor.rows import rows_at_front
from greenroom.actors.runtime.supervisor.scenes import lineups_on_ray, scene
from greenroom.actors.runtime.supervisor.stage import Stage
from greenroom.messages.base import Message
from greenroom.messages.cast import STARTING, Actor
from greenroom.messages.config import Options
from greenroom.messages.control import (
    Bill,
    Done,
    Inspect,
    Listing,
    ListProcesses,
    Loaded,
    Processes,
    Refused,
    Roll,
    Scale,
    Setup,
    Swap,
    Tap,
)
from greenroom.messages.placements import Placement, Placements
from greenroom.messages.scene import Glance
from greenroom.messages.sessions import Node, Nodes

log = structlog.get_logger()

_GATEWAY = "greenroom.gateway.fleet.front:FrontGateway"
_REACHING_S = 60.0
_ON_THE_NODE = "run it on a replica's machine, with the --port of the address that `greenroom ps` shows here"


class Placer(Protocol):
    """Whatever starts the replicas, and knows where they are."""

    async def enlist(self) -> None:
        """Starts or finds them, and joins their cluster, before any gateway starts. Raises StartError."""

    async def follow(self, show: Callable[[Placements], None]) -> None:
        """Shows all of them now, and on each change."""

    async def obey(self, command: Scale | Roll) -> Done:
        """The command names one of the models. Raises Refusal."""

    async def close(self) -> None:
        """The gateway has gone, or never came."""


class Front:
    def __init__(
        self,
        tasks: TaskGroup,
        models: Sequence[Options],
        listener: Listener,
        run_folder: Path,
        announcer: Announcer,
        placer: Placer,
    ) -> None:
        server = models[0]
        self._tasks = tasks
        self._models = {options.name: options for options in models}
        self._listener = listener
        self._announcer = announcer
        self._placer = placer
        self._url = url_of(listener, "https" if server.ssl_certfile else "http")
        self._placed: tuple[Placement, ...] | None = None  # Until the placer has spoken.
        self._ready = False
        self._stage = Stage(Children(tasks, run_folder, server.hang_timeout, {}), run_folder, lambda: None)
        setup = Setup(
            Actor.GATEWAY,
            _GATEWAY,
            server,
            "",
            listener_fd=listener.fileno(),
            run_folder=str(run_folder),
            models=tuple(models),
            bill=self._bill(),
        )
        self._doors = Doors(self._stage, tasks, setup)

    async def open(self) -> None:
        """Returns once each replica serves or has failed. Raises StartError if none can be reached."""
        self._tasks.start_soon(self._keep_watch)
        await self._placer.enlist()
        self._tasks.start_soon(self._placer.follow, self._show)
        await self._doors.role.prepare()
        while self._placed is None or any(one.state == "starting" for one in self._placed):
            await self._stage.news.wait()
        self._require_a_replica()
        self._listener.hand_over()
        await self._doors.role.open()
        self._tasks.start_soon(self._doors.role.run)
        await self._reach()
        for plan in self._doors.reach.plans:
            self._announcer.loading(plan.served_name, Loaded(plan))
        for one in self._placed:
            _tell_of(one)
        self._ready = True
        self._announcer.ready(self._url, self._doors.reach.bill)

    async def close(self, grace_s: float) -> None:
        await self._doors.close(grace_s)

    async def obey(self, command: Message, link: Link) -> None:
        link.send(await self._answer(command))

    async def _answer(self, command: Message) -> Message:
        match command:
            case ListProcesses():
                return Processes(self._url, rows_at_front(self._doors), self._doors.reach.bill, self._placed or ())
            case Glance():
                return scene(command, self._stage.children, partial(lineups_on_ray, self._placed or (), self._models))
            case Inspect() | Tap():
                raise Refusal(f"{type(command).__name__.lower()} can't reach a cast on Ray: {_ON_THE_NODE}")
            case Swap() if command.actor is not Actor.GATEWAY:
                raise Refusal(f"swap can't reach the {command.actor} on Ray: use `greenroom roll`, or {_ON_THE_NODE}")
            case Swap() if (command.model, command.replica) != (None, None):
                raise Refusal("there is one gateway for all the replicas: leave out --model and --replica")
            case Swap() | Scale() | Roll() if not self._ready or self._doors.role.closing:
                raise Refusal("the server is starting or shutting down")
            case Swap():
                return await swap_in(command, self._doors.role)
            case Scale():
                return await self._placer.obey(Scale(command.replicas, choose_model(self._models, command.model)))
            case Roll():
                return await self._placer.obey(Roll(choose_model(self._models, command.model)))
            case Refused():  # How a link reports a message that it can't decode.
                return command
        raise Refusal(f"{type(command).__name__} is not a command")

    def _show(self, news: Placements) -> None:
        """The gateway gets every address. Only its own heartbeats can tell whether one answers."""
        before = {(one.model, one.replica, one.state, one.node) for one in self._placed or ()}
        self._placed = news.replicas
        for one in news.replicas if self._ready else ():
            if (one.model, one.replica, one.state, one.node) not in before:
                _tell_of(one)
        nodes = (
            Node(one.model, one.replica * self._models[one.model].layout.replicas, one.address)
            for one in news.replicas
            if one.address
        )
        self._doors.direct(Nodes(tuple(nodes)))
        self._doors.show(self._bill())
        self._stage.changed()

    def _bill(self) -> Bill:
        return Bill(tuple(_listing(options, self._replicas_of(name)) for name, options in self._models.items()))

    def _replicas_of(self, name: str) -> list[Placement]:
        return [one for one in self._placed or () if one.model == name]

    def _require_a_replica(self) -> None:
        if not any(one.address for one in self._placed or ()):
            name = next(iter(self._models))
            problems = (f"on {one.node}: {one.problem}" for one in self._replicas_of(name) if one.problem)
            problem = next(problems, "no node of the cluster holds a replica")
            raise StartError(f"{name}: " * (len(self._models) > 1) + problem)

    async def _reach(self) -> None:
        def unreached() -> list[Placement]:
            reached = {plan.served_name for plan in self._doors.reach.plans}
            return [one for one in self._placed or () if one.address and one.model not in reached]

        with anyio.move_on_after(_REACHING_S):
            while unreached() or not self._doors.open:
                await self._stage.news.wait()
        for one in unreached():
            problem = self._doors.reach.problem or f"{one.address} doesn't answer"
            raise StartError(f"no replica of {one.model} can be reached from this machine: {problem}")

    async def _keep_watch(self) -> None:
        while True:
            await anyio.sleep(LOOK_INTERVAL_S)
            self._stage.children.look()
            self._doors.role.look()


def _listing(options: Options, replicas: Sequence[Placement]) -> Listing:
    """As far as the placer knows. The gateway says better of a model that it has reached."""
    name, takes_adapters = options.name, options.lora_folder is not None
    if replicas and all(one.state == "failed" for one in replicas):
        problem = f"Loading failed: {str(replicas[0].problem).rstrip('.')}."
        return Listing(name, "failed", problem, takes_adapters=takes_adapters)
    degraded = any(one.state in ("unplaced", "failed") or (one.restarts and not one.address) for one in replicas)
    return Listing(name, "loading", STARTING, takes_adapters=takes_adapters, degraded=degraded)


def _tell_of(one: Placement) -> None:
    tell = log.warning if one.state in ("unplaced", "failed", "silent") else log.info
    details = {"node": one.node, "reason": one.problem}
    tell(f"replica {one.state}", model=one.model, replica=one.replica, **{k: v for k, v in details.items() if v})
