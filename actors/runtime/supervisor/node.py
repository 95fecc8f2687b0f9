"""How the house of one replica differs from a server's. Its gateway speaks to fronts, and it has no HTTP."""

from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.names import file_name
from greenroom.actors.runtime.supervisor.commands import obey_in
from greenroom.actors.runtime.supervisor.control import Refusal
from greenroom.actors.runtime.supervisor.house import Announcer, House
from greenroom.messages.base import Message
from greenroom.messages.config import Options
from greenroom.messages.control import Bill, Loaded, Loading, Roll, Scale

NODE_GATEWAY = "greenroom.gateway.fleet.node:NodeGateway"

_DEFAULT_EVENTS = "tcp://*:5557"  # The star stands for --host, which is loopback on a node.


class NodeAnnouncer:
    def __init__(self, announcer: Announcer) -> None:
        self._announcer = announcer

    def loading(self, model: str, news: Loading | Loaded) -> None:
        self._announcer.loading(model, news)

    def ready(self, url: str, bill: Bill) -> None:
        self._announcer.ready("tcp://" + url.partition("://")[2], bill)


def as_replica(options: Options, replica: int) -> Options:
    """Its house counts from 0, and may share a machine or a disk with other replicas."""
    if events := options.kv_events_config:
        first = replica * options.data_parallel_size
        live = _shifted(events.endpoint or _DEFAULT_EVENTS, first)
        replay = events.replay_endpoint and _shifted(events.replay_endpoint, first)
        options = replace(options, kv_events_config=replace(events, endpoint=live, replay_endpoint=replay))
    if options.record:
        options = replace(options, record=str(Path(options.record, file_name(options.name), f"replica-{replica}")))
    return options


async def obey_on_node(house: House, command: Message, link: Link) -> None:
    if isinstance(command, Scale | Roll):
        raise Refusal("this is one replica of a model on Ray: give the --port of a gateway, on its machine")
    await obey_in(house, command, link)


def _shifted(endpoint: str, ports: int) -> str:
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + ports}"
