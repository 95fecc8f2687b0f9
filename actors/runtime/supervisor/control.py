"""The supervisor's end of the control socket, which `greenroom ps`, `swap`, `tap`, `inspect` and the store use."""

import os
import socket
from contextlib import closing, suppress

import anyio
import structlog

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.supervisor.casting import STARTING
from greenroom.actors.runtime.supervisor.children import Child, Script
from greenroom.actors.runtime.supervisor.company import Company
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor
from greenroom.messages.control import Done, Inspect, Keep, ListProcesses, Processes, ProcessRow, Refused, Swap, Tap

log = structlog.get_logger()


async def serve_control(control: socket.socket, company: Company, keeper: Keeper) -> None:
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(control)
            tasks.start_soon(_attend, Link(control.accept()[0], patient=False), company, keeper)


async def _attend(link: Link, company: Company, keeper: Keeper) -> None:
    with closing(link):
        command, fds = await link.receive_with_fds()
        if isinstance(command, Tap):
            await _tap(command, link, company)
        elif isinstance(command, Keep):
            await _keep(command, fds, link, keeper)
        elif command:
            link.send(await _answer(command, company))


async def _answer(command: Message, company: Company) -> Message:
    match command:
        case ListProcesses():
            rows = sorted((_row(child, company) for child in company.children.alive), key=_ring_order)
            return Processes(company.url, (*rows, ProcessRow("supervisor", os.getpid())))
        case Inspect() if player := company.roles[command.actor].player:
            player.tell(command)
            return Done()
        case Inspect():
            return Refused(f"the {command.actor} isn't running just now")
        case Swap():
            return await _swap(command, company)
        case Refused():  # How a link reports a message that it can't decode.
            return command
    return Refused(f"{type(command).__name__} is not a command")


async def _swap(command: Swap, company: Company) -> Message:
    if company.casting.problem == STARTING or company.roles[Actor.GATEWAY].closing:
        return Refused("the server is starting or shutting down")
    role = company.roles[command.actor]
    script = Script(command.implementation, command.search_path) if command.implementation else role.script
    try:
        newcomer = await role.swap(script)
    except StartError as error:
        log.warning("swap refused", child=command.actor, reason=str(error))
        return Refused(f"{error}; the {command.actor} goes on with the code that it had")
    log.info("swapped", child=command.actor, implementation=script.implementation)
    return Done(f"The {command.actor} is now {script.implementation}, pid {newcomer.pid}.")


async def _tap(command: Tap, link: Link, company: Company) -> None:
    company.taps.append(command.address)
    company.announce_taps()
    link.send(Done())
    await link.receive()
    company.taps.remove(command.address)
    company.announce_taps()


async def _keep(command: Keep, fds: list[int], link: Link, keeper: Keeper) -> None:
    with suppress(OSError):  # The link then closes with no answer.
        keeper.keep(command, fds)
        with keeper.store.hold(command.digest):
            link.send(Done())
            await link.receive()


def _row(child: Child, company: Company) -> ProcessRow:
    if child.board and not child.started:  # On a GPU it takes seconds to be fit to stand by.
        return ProcessRow(child.name.replace("_standby", "_starting"), child.pid)
    if not (child.member and child.board):
        return ProcessRow(child.name, child.pid)
    actor, epoch = child.member.actor, child.member.epoch
    implementation = company.roles[actor].script.implementation if child.name == actor else None
    restarts = company.casting.restarts[actor]
    return ProcessRow(child.name, child.pid, epoch, restarts, child.board.queue_depth, implementation)


def _ring_order(row: ProcessRow) -> tuple[bool, int]:
    return row.epoch is None, next(index for index, actor in enumerate(Actor) if row.actor.startswith(actor))
