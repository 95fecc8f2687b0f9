"""The supervisor's end of the control socket, which `greenroom ps`, `swap`, `tap`, `inspect` and the store use."""

import os
import socket
from contextlib import closing, suppress

import anyio
import structlog

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import about_model
from greenroom.actors.runtime.supervisor.children import LOOK_INTERVAL_S, Child, Script
from greenroom.actors.runtime.supervisor.company import Company
from greenroom.actors.runtime.supervisor.house import House, Show
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.actors.runtime.supervisor.repertory import Phase
from greenroom.actors.runtime.supervisor.role import Role
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor
from greenroom.messages.control import Done, Inspect, Keep, ListProcesses, Processes, ProcessRow, Refused, Swap, Tap

log = structlog.get_logger()

_NOT_LOADED = "the model isn't loaded just now"


class Refusal(Exception):
    """The message is one line that names the cause."""


async def serve_control(control: socket.socket, house: House, keeper: Keeper) -> None:
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(control)
            try:
                tasks.start_soon(_attend, Link(control.accept()[0], patient=False), house, keeper)
            except OSError:  # Descriptors have run out. The caller stays in the backlog until one is free.
                await anyio.sleep(LOOK_INTERVAL_S)


async def _attend(link: Link, house: House, keeper: Keeper) -> None:
    with closing(link):
        command, fds = await link.receive_with_fds()
        try:
            if isinstance(command, Tap):
                await _tap(command, link, house)
            elif isinstance(command, Keep):
                await _keep(command, fds, link, keeper)
            elif command:
                link.send(await _answer(command, house))
        except Refusal as refusal:
            link.send(Refused(str(refusal)))


async def _answer(command: Message, house: House) -> Message:
    match command:
        case ListProcesses():
            return Processes(house.url, (*_rows(house), ProcessRow("supervisor", os.getpid())), house.bill())
        case Inspect():
            company = _find(house, command.model).company
            if not (seats := company.seats_of(command.actor) if company else ()):
                raise Refusal(f"the {command.actor} isn't running just now" if company else _NOT_LOADED)
            seats[-1].tell(command)
            return Done()
        case Swap():
            return await _swap(command, house)
        case Refused():  # How a link reports a message that it can't decode.
            return command
    raise Refusal(f"{type(command).__name__} is not a command")


def _find(house: House, model: str | None) -> Show:
    found = [show for show in house.shows if model in (None, show.name)]
    if len(found) != 1:
        problem = "this server has several models" if found else f"this server has no model {model}"
        raise Refusal(f"{problem}: give --model with one of {', '.join(show.name for show in house.shows)}")
    return found[0]


async def _swap(command: Swap, house: House) -> Done:
    if not house.ready or house.doors.role.closing:
        raise Refusal("the server is starting or shutting down")
    if command.actor is Actor.GATEWAY:
        if command.model is not None:
            raise Refusal("there is one gateway for all the models: leave out --model")
        return await _swap_in(command, house.doors.role)
    show = _find(house, command.model)
    if not (show.company and show.booking.phase is Phase.SERVING):
        raise Refusal(_NOT_LOADED)
    with show.kept_loaded(), structlog.contextvars.bound_contextvars(**about_model(show.setup.label)):
        return await _swap_in(command, show.company.roles[command.actor])


async def _swap_in(command: Swap, role: Role) -> Done:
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

    if command.model is not None:
        _find(house, command.model)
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
    """Those that are on stage first, and within that by model."""
    rows = []
    for company in (None, *(show.company for show in house.shows if show.company)):
        children = [child for child in house.stage.children.alive if child.cast == (company and company.number)]
        rows += sorted((_row(child, house, company) for child in children), key=_ring_order)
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
