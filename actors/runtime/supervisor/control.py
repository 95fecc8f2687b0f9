"""The supervisor's end of the control socket, which `greenroom ps`, `swap` and the like use, and the store."""

import socket
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing, suppress
from typing import Any

import anyio
import structlog

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.supervisor.child import LOOK_INTERVAL_S
from greenroom.actors.runtime.supervisor.children import Script
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.actors.runtime.supervisor.role import Role
from greenroom.messages.base import Message
from greenroom.messages.control import Done, Keep, Refused, Swap

log = structlog.get_logger()

Obey = Callable[[Message, Link], Awaitable[None]]  # It answers on the link, or raises Refusal.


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


def choose_model(names: Collection[str], model: str | None) -> str:
    """The one that a command is for."""
    if len(found := [name for name in names if model in (None, name)]) != 1:
        problem = "this server has several models" if found else f"this server has no model {model}"
        raise Refusal(f"{problem}: give --model with one of {', '.join(names)}")
    return found[0]


async def swap_in(command: Swap, role: Role[Any]) -> Done:
    script = Script(command.implementation, command.search_path) if command.implementation else role.script
    try:
        newcomer = await role.swap(script)
    except StartError as error:
        log.warning("swap refused", child=command.actor, reason=str(error))
        raise Refusal(f"{error}; the {command.actor} goes on with the code that it had") from error
    log.info("swapped", child=command.actor, implementation=script.implementation)
    return Done(f"The {command.actor} is now {script.implementation}, pid {newcomer.pid}.")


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


async def _keep(command: Keep, fds: list[int], link: Link, keeper: Keeper) -> None:
    with suppress(OSError):  # The link then closes with no answer.
        keeper.keep(command, fds)
        with keeper.store.hold(command.digest):
            link.send(Done())
            await link.receive()
