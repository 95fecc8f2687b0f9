"""Which options are the replicas' and which a gateway's own, and whether a gateway may join the replicas it finds."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.runtime.cluster import KEY_VARIABLE, require_strong
from greenroom.actors.runtime.core import StartError
from greenroom.messages.config import MAX_PLACED_REPLICAS, SERVER_WIDE, Options
from greenroom.messages.placements import Charter
from greenroom.messages.tiers import ReplicaRole

DRAINING_S = 600.0  # Streams that outlast this can move only to a replica with their fingerprint.

_DEFAULTS = Options()
_FOR_NODES_TOO = ("memory_budget_bytes", "hang_timeout", "orphan_timeout", "record")
_AS_THE_FIRST_GATEWAYS = ("log_level", "log_format", "otlp_traces_endpoint", "cluster_key_file")
_GATEWAYS_OWN = ({*SERVER_WIDE} - {*_FOR_NODES_TOO, *_AS_THE_FIRST_GATEWAYS}) | {"routing_policy"}
_MAY_DIFFER = {*_GATEWAYS_OWN, *_AS_THE_FIRST_GATEWAYS, "data_parallel_size", "lora_folder"}
_HOST_AND_PORT = re.compile(r"(?:([\w.-]+)|\[([0-9a-fA-F:]+)\]):(\d{1,5})", re.ASCII)
_LONGEST_KEY_CHARACTERS = 4096
_LIST_BYTES = 190_000  # The list of every model's replicas is one packet.
_ENTRY_BYTES = 130  # Without its model's name.


def for_replicas(options: Options) -> Options:
    """The API keys stay with the gateway."""
    return replace(options, **{name: getattr(_DEFAULTS, name) for name in _GATEWAYS_OWN})


def for_one_replica(charter: Charter, role: ReplicaRole | None, node_bytes: int | None) -> Options:
    """`node_bytes` is its part of the machine's memory, if it must leave some for others."""
    options = charter.options
    return replace(
        replace(options, kv_transport="tcp" if role else None).in_role(role),
        data_parallel_size=options.layout.replicas,
        shutdown_timeout=DRAINING_S,
        device="cuda" if charter.gpus else "cpu",
        threads=charter.cpus // (options.layout.cast_ranks * options.layout.replicas),
        memory_budget_bytes=options.memory_budget_bytes or node_bytes,
    )


def berths_of(options: Options) -> int:
    """Replicas that share their experts start and restart together, so they have one supervisor."""
    return options.data_parallel_size // options.layout.replicas


def most_replicas(models: Sequence[Options]) -> int:
    """For each of them."""
    return min(MAX_PLACED_REPLICAS, _LIST_BYTES // sum(_ENTRY_BYTES + len(os.fsencode(one.name)) for one in models))


def host_and_port(ray_address: str) -> tuple[str, int] | None:
    """Ray's addresses have other forms too, which would start a cluster or go through a proxy."""
    found = _HOST_AND_PORT.fullmatch(ray_address)
    return (found[1] or found[2], int(found[3])) if found and 0 < int(found[3]) < 1 << 16 else None


def operators_key(options: Options) -> str | None:
    """The one that this machine has been given, if any. Raises StartError."""
    key = os.environ.get(KEY_VARIABLE)
    if (name := options.cluster_key_file) is not None:
        try:
            with Path(name).expanduser().open(errors="replace") as file:
                key = file.read(_LONGEST_KEY_CHARACTERS)
        except OSError as error:
            raise StartError(f"can't read --cluster-key-file {name}: {error.strerror}") from error
    if key is not None:
        require_strong(key := key.strip())
    return key


def digest_of(key: str) -> str:
    return hashlib.sha256(b"greenroom charter " + key.encode()).hexdigest()


def key_for(charter: Charter, given: str | None) -> str:
    """Raises StartError unless it is the replicas' key."""
    if not (key := given or charter.generated_key):
        raise StartError("the replicas have an operator's key: set GREENROOM_CLUSTER_KEY or --cluster-key-file")
    if digest_of(key) != charter.key_digest:
        advice = ", which was generated: give none" * bool(charter.generated_key)
        raise StartError(f"the key in GREENROOM_CLUSTER_KEY or --cluster-key-file is not the replicas'{advice}")
    return key


def require_agreement(charter: Charter, options: Options, replicas: int) -> None:
    """A gateway may leave out --data-parallel-size, or give it as it is now or was at the start."""
    running = charter.options
    fields = [name for name in Options.__struct_fields__ if name not in _MAY_DIFFER]
    differing = [name for name in fields if getattr(options, name) != getattr(running, name)]
    if options.lora_folder and not running.lora_folder:
        differing.append("lora_folder")
    if options.data_parallel_size not in (1, replicas, running.data_parallel_size) or (
        options.layout.replicas != running.layout.replicas and "enable_expert_parallel" not in differing
    ):
        differing.append("data_parallel_size")
        running = replace(running, data_parallel_size=replicas)
    if differing:
        theirs = ", ".join(_flag(name, getattr(running, name)) for name in differing)
        raise StartError(f"{options.name} is on this cluster already, with {theirs}: give the same, or another name")


def _flag(name: str, value: object) -> str:
    flag = "MODEL" if name == "model" else "--" + name.replace("_", "-")
    if value == getattr(_DEFAULTS, name) and name not in ("model", "data_parallel_size"):
        return f"no {flag}"
    plain = isinstance(value, int | float | str) and "\n" not in str(value) and len(str(value)) < 200
    return flag if value is True else f"{flag} {value}" if plain else f"another {flag}"
