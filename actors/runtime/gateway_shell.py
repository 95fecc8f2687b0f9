"""The gateway's process: one front for the clients, and behind it a ledger in a shell for each cast."""

import os
from functools import partial
from typing import Any

import anyio
import structlog
from anyio.abc import TaskGroup

from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import about_cast
from greenroom.actors.runtime.shell import Shell
from greenroom.messages.cast import Cue, Drain
from greenroom.messages.control import Bill, Demand, Engage, Setup
from greenroom.messages.sessions import Nodes


class GatewayShell:
    def __init__(self, ledger: type[Core[Any]], setup: Setup, link: Link, board: Board) -> None:
        self._ledger = ledger
        self._link = link
        self._board = board
        self._front = ledger.shared_front(setup, link.send)

    async def run(self) -> None:
        """The casts that are already there are engaged before the cue, so that the first client finds them."""
        async with anyio.create_task_group() as tasks:
            while True:
                message, fds = await self._link.receive_with_fds()
                self._board.advance()
                match message:
                    case Engage():
                        await self._engage(tasks, message.address, *fds)
                    case Cue():
                        tasks.start_soon(self._serve_clients, tasks.cancel_scope)
                    case Bill() | Drain() | Nodes():
                        self._front.hear(message)
                    case None:
                        break
            tasks.cancel_scope.cancel()

    async def _engage(self, tasks: TaskGroup, address: str, link_fd: int, board_fd: int) -> None:
        link, board = Link.inherit(link_fd), Board(board_fd)
        os.close(board_fd)
        setup = await link.receive()
        assert isinstance(setup, Setup) and setup.plan
        core = self._ledger.build(setup, setup.plan, board)
        shell = Shell(core, setup, link, address, partial(self._front.welcome, setup, setup.plan))
        with structlog.contextvars.bound_contextvars(**about_cast(setup)):
            tasks.start_soon(_keep_ledger, shell, board)
        await shell.on_stage.wait()

    async def _serve_clients(self, scope: anyio.CancelScope) -> None:
        self._link.send(Demand())
        await self._front.run()
        scope.cancel()


async def _keep_ledger(shell: Shell, board: Board) -> None:
    await shell.run()
    board.close()
