"""What the KV manager publishes for cache-aware routers, and `--kv-events-config`. Names and order are vLLM 0.36's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from greenroom.messages.base import UNREADABLE, Message, Value

_Count = Annotated[int, Meta(ge=0, le=1 << 24)]
_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-f:]+\]):(\d{1,5})", re.ASCII | re.IGNORECASE)


class BlockStored(Message, frozen=True):
    """Pages that follow one another, from a prompt's start or from a page that has been published."""

    block_hashes: tuple[int, ...]
    parent_block_hash: int | None
    token_ids: tuple[int, ...]
    block_size: int
    lora_id: None
    medium: str
    lora_name: str | None


class BlockRemoved(Message, frozen=True):
    """Children come before their parents."""

    block_hashes: tuple[int, ...]
    medium: str


class AllBlocksCleared(Message, frozen=True):
    """Nothing that was published before this holds."""


KvEvent = BlockStored | BlockRemoved | AllBlocksCleared


class KvEvents(Message, frozen=True):
    """KV manager to its publisher: one batch."""

    events: tuple[KvEvent, ...]


class Subscribed(Message, frozen=True):
    """The publisher to its KV manager: a router has begun to listen, so say everything again."""


class Endpoint(NamedTuple):
    host: str
    port: int
    binds: bool  # Otherwise the router does, and the publisher connects to it.


class KvEventsConfig(Value, frozen=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str | None = None
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    max_queue_size: _Count = 100_000  # Any is kept to, since nothing waits to be published.
    topic: Annotated[str, Meta(max_length=1024)] = ""

    def endpoints(self, replica: int) -> list[Endpoint]:
        """The publisher's, and then any for replays. There are none if events are off."""
        if not self.enable_kv_cache_events or self.publisher == "null":
            return []
        found = [Endpoint("127.0.0.1", 5557, True) if self.endpoint is None else _endpoint("endpoint", self.endpoint)]
        if self.replay_endpoint is not None:
            found.append(_endpoint("replay_endpoint", self.replay_endpoint)._replace(binds=True))
        return [endpoint._replace(port=endpoint.port + replica) for endpoint in found]

    def claims(self, replicas: int) -> list[str]:
        """What so many replicas must have to themselves."""
        return [
            f"port {port}" if binds else f"the topic {self.topic!r} at {host} port {port}"
            for replica in range(replicas)
            for host, port, binds in self.endpoints(replica)
        ]


def parse_kv_events(config: str | Mapping[str, Any]) -> KvEventsConfig:
    """Raises a `ValueError` that names the cause."""
    try:
        parsed = msgspec.convert(msgspec.json.decode(config) if isinstance(config, str) else config, KvEventsConfig)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("$.", "").replace("`", "")) from None
    except UNREADABLE as error:
        raise ValueError(f"it isn't JSON: {error}") from None
    parsed.endpoints(0)
    return parsed


def _endpoint(field: str, text: str) -> Endpoint:
    found = _ENDPOINT.fullmatch(text)
    if not (found and 0 < int(found[2]) < 1 << 16):
        raise ValueError(f"the {field} {text!r} isn't supported: write tcp://HOST:PORT, with a port from 1 to 65535")
    host = found[1].strip("[]")
    return Endpoint(host, int(found[2]), binds=host in ("*", "0.0.0.0") or "::" in host)
