"""The supervisor's end of the control socket, which `greenroom ps`, `swap` and the like use, and the store."""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import anyio
import structlog
from msgspec.structs import replace

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import about_cast
from greenroom.actors.runtime.supervisor.children import LOOK_INTERVAL_S, Child, Script
from greenroom.actors.runtime.supervisor.company import Company
from greenroom.actors.runtime.supervisor.house import House, Show
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.actors.runtime.supervisor.repertory import Phase
from greenroom.actors.runtime.supervisor.role import Role
from greenroom.actors.runtime.supervisor.scaling import roll, scale
from greenroom.actors.runtime.supervisor.scenes import kill, lineups_in, scene
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor
from greenroom.messages.config import MAX_REPLICAS
from greenroom.messages.control import (
    Done,
    Inspect,
    Keep,
    ListProcesses,
    Processes,
    ProcessRow,
    Refused,
    Roll,
    Scale,
    Swap,
    Tap,
)
from greenroom.messages.scene import Glance, Kill

log = structlog.get_logger()

Obey = Callable[[Message, Link], Awaitable[None]]  # It answers on the link, or raises Refusal.

_NOT_LOADED = "the model isn't loaded just now"


class Refusal(Exception):
    """The message is one line that names the cause."""


async def serve_control(control: socket.socket, keeper: Keeper, obey: Obey) -> None:
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(control)
            try:
                tasks.start_soon(_attend, Link(control.accept()[0], patient=False), keeper, obey)
            except OSError:  # Descriptors have run out. The caller stays in the backlog until one is free.
                await anyio.sleep(LOOK_INTERVAL_S)


async def _attend(link: Link, keeper: Keeper, obey: Obey) -> None:
    with closing(link):
        command, fds = await link.receive_with_fds()
        try:
            if isinstance(command, Keep):
                await _keep(command, fds, link, keeper)
            elif command:
                await obey(command, link)
        except Refusal as refusal:
            link.send(Refused(str(refusal)))


async def obey_in(house: House, command: Message, link: Link) -> None:
    if isinstance(command, Tap):
        await _tap(command, link, house)
    else:
        link.send(await _answer(command, house))


async def _answer(command: Message, house: House) -> Message:
    match command:
        case ListProcesses():
            return Processes(house.url, (*_rows(house), ProcessRow("supervisor", os.getpid())), house.bill())
        case Glance():
            return scene(command, house.stage.children, partial(lineups_in, house))
        case Kill():
            return kill(command, house.stage.children)
        case Inspect():
            first, *others = shows = _find(house, command.model, command.replica)
            if others:
                raise Refusal(f"this model has several replicas: give --replica with one of {_numbers(shows)}")
            company = first.company
            if not (seats := company.seats_of(command.actor) if company else ()):
                raise Refusal(f"the {command.actor} isn't running just now" if company else _NOT_LOADED)
            seats[-1].tell(command)
            return Done()
        case Swap():
            return await _swap(command, house)
        case Scale() | Roll():
            return await _rescale(command, house)
        case Refused():  # How a link reports a message that it can't decode.
            return command
    raise Refusal(f"{type(command).__name__} is not a command")


def _find(house: House, model: str | None, replica: int | None = None) -> list[Show]:
    """Replicas of one model: all, unless one is asked for."""
    names = [name for name in house.names if model in (None, name)]
    if len(names) != 1:
        problem = "this server has several models" if names else f"this server has no model {model}"
        raise Refusal(f"{problem}: give --model with one of {', '.join(house.names)}")
    shows = house.replicas_of(names[0])
    if found := [show for show in shows if replica in (None, show.setup.replica)]:
        return found
    raise Refusal(f"this model has no replica {replica}: give --replica with one of {_numbers(shows)}")


def _numbers(shows: list[Show]) -> str:
    return ", ".join(map(str, sorted(show.setup.replica for show in shows)))


def _require_open(house: House) -> None:
    if not house.ready or house.doors.role.closing:
        raise Refusal("the server is starting or shutting down")


async def _rescale(command: Scale | Roll, house: House) -> Done:
    _require_open(house)
    options = _find(house, command.model)[0].setup.options
    if house.private or options.unloads:
        raise Refusal("an Engine's model can't have replicas, nor can one with --lazy-load or --idle-timeout")
    if options.layout.replicas > 1:
        raise Refusal("with --enable-expert-parallel these replicas share their experts, so none can join or leave")
    if isinstance(command, Scale) and not 1 <= command.replicas <= MAX_REPLICAS:
        raise Refusal(f"a model has from 1 to {MAX_REPLICAS} replicas")
    if house.rescaling:
        raise Refusal("another scale or roll is under way")
    house.rescaling = True
    try:
        if isinstance(command, Scale):
            await scale(house, options.name, command.replicas)
        else:
            await roll(house, options.name)
    except StartError as error:
        raise Refusal(f"{error}; the replicas are now {_numbers(house.replicas_of(options.name))}") from error
    finally:
        house.rescaling = False
    return Done(f"The replicas are now {_numbers(house.replicas_of(options.name))}.")


async def _swap(command: Swap, house: House) -> Done:
    _require_open(house)
    if command.actor is Actor.GATEWAY:
        if command.model is not None:
            raise Refusal("there is one gateway for all the models: leave out --model")
        if command.replica is not None:
            raise Refusal("there is one gateway for all the replicas: leave out --replica")
        return await swap_in(command, house.doors.role)
    shows, notes = _find(house, command.model, command.replica), []
    if command.actor is Actor.EXECUTOR and shows[0].setup.options.layout.replicas > 1:
        if command.replica is not None:
            raise Refusal("with --enable-expert-parallel the replicas' executors run as one: leave out --replica")
        return await _swap_within(command, shows[0])
    for show in shows:
        where = f"replica {show.setup.replica}: " * (len(shows) > 1)
        try:
            notes.append(where + (await _swap_within(command, show)).note)
        except Refusal as refusal:
            raise Refusal(f"{where}{refusal}" + "; those before it were swapped" * bool(notes)) from refusal
    return Done("\n".join(notes))


async def _swap_within(command: Swap, show: Show) -> Done:
    if not (show.company and show.booking.phase is Phase.SERVING):
        raise Refusal(_NOT_LOADED)
    with show.kept_loaded(), structlog.contextvars.bound_contextvars(**about_cast(show.setup)):
        return await swap_in(command, show.company.roles[command.actor])


async def swap_in(command: Swap, role: Role[Any]) -> Done:
    script = Script(command.implementation, command.search_path) if command.implementation else role.script
    try:
        newcomer = await role.swap(script)
    except StartError as error:
        log.warning("swap refused", child=command.actor, reason=str(error))
        raise Refusal(f"{error}; the {command.actor} goes on with the code that it had") from error
    log.info("swapped", child=command.actor, implementation=script.implementation)
    return Done(f"The {command.actor} is now {script.implementation}, pid {newcomer.pid}.")


async def _tap(command: Tap, link: Link, house: House) -> None:
    def announce() -> None:
        for company in house.doors.companies:
            company.announce_taps()

    if (command.model, command.replica) != (None, None):
        _find(house, command.model, command.replica)
    house.stage.taps.append(command)
    announce()
    link.send(Done())
    await link.receive()
    house.stage.taps.remove(command)
    announce()


async def _keep(command: Keep, fds: list[int], link: Link, keeper: Keeper) -> None:
    with suppress(OSError):  # The link then closes with no answer.
        keeper.keep(command, fds)
        with keeper.store.hold(command.digest):
            link.send(Done())
            await link.receive()


def _rows(house: House) -> list[ProcessRow]:
    """Those that are on stage first, and within that by cast."""
    rows = []
    replicated = {show.name for show in house.shows if show.setup.replica_label is not None}
    for company in (None, *(show.company for show in house.shows if show.company)):
        replica = company.setup.replica if company and company.setup.options.name in replicated else None
        children = [child for child in house.stage.children.alive if child.cast == (company and company.number)]
        role = company.setup.options.role_of() if company else None
        own = (
            replace(_row(one, house, company), replica=replica, role=role, rank=one.rank_in_cast) for one in children
        )
        rows += sorted(own, key=_ring_order)
    return sorted(rows, key=lambda row: row.epoch is None)


def _row(child: Child, house: House, company: Company | None) -> ProcessRow:
    model = (company and company.setup.label) or None
    if child.board and not child.started:  # On a GPU it takes seconds to be fit to stand by.
        return ProcessRow(child.name.replace("_standby", "_starting"), child.pid, model=model)
    if not child.member:
        return ProcessRow(child.name, child.pid, model=model)
    actor = child.member.actor
    role, casting = (company.roles[actor], company.casting) if company else (house.doors.role, house.doors.casting)
    queue_depth = sum(seat.board.queue_depth for one in house.doors.companies if (seat := one.seat_of(child)))
    implementation = role.script.implementation if child.name == actor else None
    restarts = casting.restarts[actor]
    return ProcessRow(child.name, child.pid, child.member.epoch, restarts, queue_depth, implementation, model)


def _ring_order(row: ProcessRow) -> int:
    return next(index for index, actor in enumerate(Actor) if row.actor.startswith(actor))
