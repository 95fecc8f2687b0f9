"""A server's life, from its options to the last child reaped. It takes over the process that runs it."""

import os
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import anyio
import structlog
from anyio.abc import TaskGroup

from greenroom.actors.runtime import cluster
from greenroom.actors.runtime.adapters import Module
from greenroom.actors.runtime.core import StartError, first_error
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import configure_logs, switch_to_json
from greenroom.actors.runtime.machine import most_descriptors
from greenroom.actors.runtime.prctl import adopt_orphans
from greenroom.actors.runtime.rendezvous import run_folder
from greenroom.actors.runtime.store import Store
from greenroom.actors.runtime.supervisor.children import STOP_SIGNALS, end_all_children
from greenroom.actors.runtime.supervisor.commands import obey_in
from greenroom.actors.runtime.supervisor.control import Obey, serve_control
from greenroom.actors.runtime.supervisor.front import Front, Placer
from greenroom.actors.runtime.supervisor.house import Announcer, House
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.actors.runtime.supervisor.listener import Listener, bind
from greenroom.actors.runtime.supervisor.node import NODE_GATEWAY, NodeAnnouncer, as_replica, obey_on_node
from greenroom.actors.runtime.supervisor.preparing import find_checkpoints, with_own_folders
from greenroom.actors.runtime.supervisor.stocking import find_adapters, stock, with_real_lora_folder
from greenroom.actors.runtime.tls import tls_context
from greenroom.messages.base import Message
from greenroom.messages.config import Options

log = structlog.get_logger()


class Venue(Protocol):
    """A house or a front."""

    async def open(self) -> None: ...

    async def close(self, grace_s: float) -> None: ...


class Premises(NamedTuple):
    sockets: Path
    control: socket.socket
    keeper: Keeper


def supervise(models: Sequence[Options], announcer: Announcer, private_gateway: str | None = None) -> None:
    """Returns after a signal to stop. Raises StartError or ModelError if the server can't start.

    The models must agree on the options that are server-wide.
    `private_gateway` names a class to play the gateway on a socket in the run folder. No port is opened then.
    """
    server = models[0]
    _take_over(server)
    cluster.join(cluster.new_key())
    with Listener(socket.AF_UNIX) if private_gateway else _open_port(server) as listener:
        models = [with_real_lora_folder(with_own_folders(options, alone=len(models) == 1)) for options in models]
        _keep_house(models, listener, announcer, private_gateway, obey_in)


def supervise_node(options: Options, replica: int, announcer: Announcer) -> None:
    """Likewise, for a replica that fronts reach at the address that is announced. Join their cluster first."""
    _take_over(options)
    port = options.replica_port + replica if options.replica_port else 0
    with bind(cluster.own_host(), port, "--replica-port") as listener:
        options = with_own_folders(as_replica(options, replica), alone=True)
        _keep_house([options], listener, NodeAnnouncer(announcer), NODE_GATEWAY, obey_on_node)


def supervise_front(models: Sequence[Options], announcer: Announcer, placer: Placer) -> None:
    """Likewise, for a gateway whose replicas are the placer's."""
    server = models[0]
    _take_over(server)
    with _open_port(server) as listener:
        models = [with_real_lora_folder(options) for options in models]
        with _premises(models, [find_adapters(options) for options in models], listener) as premises:

            async def run() -> None:
                with anyio.open_signal_receiver(*_stop_signals()) as signals:
                    try:
                        async with anyio.create_task_group() as tasks:
                            front = Front(tasks, models, listener, premises.sockets, announcer, placer)
                            await _run(tasks, front, front.obey, premises, signals, server.shutdown_timeout)
                    finally:
                        await placer.close()

            anyio.run(run)


def _take_over(server: Options) -> None:
    if server.log_format == "json":
        switch_to_json(server.log_level)
    configure_logs(server.log_level, "supervisor")
    _raise_descriptor_limit()
    _on_stop_signals(lambda *_: os._exit(0))  # There is nothing to tidy yet, and an exception would await downloads.


def _open_port(server: Options) -> Listener:
    listener = bind(server.host, server.port)
    listener.post_usher(tls_context(server))
    return listener


def _keep_house(
    models: Sequence[Options],
    listener: Listener,
    announcer: Announcer,
    gateway: str | None,
    obey: Callable[[House, Message, Link], Awaitable[None]],
) -> None:
    adapters = [find_adapters(options) for options in models]
    found = [find_checkpoints(options) for options in models]
    with _premises(models, adapters, listener) as premises:

        async def run() -> None:
            with anyio.open_signal_receiver(*_stop_signals()) as signals:
                async with anyio.create_task_group() as tasks:
                    house = House(tasks, found, listener, premises.sockets, announcer, gateway)
                    await _run(tasks, house, partial(obey, house), premises, signals, models[0].shutdown_timeout)

        anyio.run(run)


@contextmanager
def _premises(
    models: Sequence[Options], adapters: Sequence[list[tuple[Module, Path]]], listener: socket.socket
) -> Iterator[Premises]:
    """No child outlives them."""
    adopt_orphans()
    _on_stop_signals(lambda *_: sys.exit())
    private = listener.family == socket.AF_UNIX
    with run_folder(0 if private else listener.getsockname()[1]) as (sockets, control):
        if private:
            listener.bind(str(sockets / "clients"))
        keeper = Keeper(Store(sockets))
        for options, own in zip(models, adapters, strict=True):
            stock(keeper, own, options, [one.name for one in models])
        try:
            yield Premises(sockets, control, keeper)
        except* StartError as errors:
            raise first_error(errors) from None
        finally:
            _on_stop_signals(signal.SIG_IGN)
            end_all_children()


async def _run(
    tasks: TaskGroup,
    venue: Venue,
    obey: Obey,
    premises: Premises,
    signals: AsyncIterator[signal.Signals],
    shutdown_timeout_s: float,
) -> None:
    async def close_down(grace_s: float) -> None:
        log.info("shutting down", grace_s=grace_s)
        await venue.close(grace_s)
        tasks.cancel_scope.cancel()

    tasks.start_soon(serve_control, premises.control, premises.keeper, obey)
    tasks.start_soon(premises.keeper.keep_sweeping)
    tasks.start_soon(venue.open)
    first = await anext(signals)
    tasks.start_soon(close_down, shutdown_timeout_s if first == signal.SIGTERM else 0.0)
    await anext(signals)  # A second signal ends the grace.
    await close_down(0.0)


def _stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number is signal.SIGHUP and under_nohup)]


def _on_stop_signals(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in _stop_signals():
        signal.signal(number, handler)


def _raise_descriptor_limit() -> None:
    """Each open stream is a descriptor, and the usual soft limit is 1,024."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
