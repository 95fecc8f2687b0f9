"""The options of a server that one program starts for itself."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import msgspec

from greenroom.actors.runtime.adapters import Module
from greenroom.gateway.cli.flags import InvalidOption, read_options
from greenroom.gateway.engine.errors import EngineError
from greenroom.messages.config import Options

_FOR_A_PUBLIC_SERVER = (
    "host",
    "port",
    "served_model_name",
    "api_key",
    "rate_limit_",
    "ssl_",
    "allowed_origins",
    "allow_chaos",
    "lora_folder",
    "kv_events_config",
    "data_parallel_size",
    "routing_policy",
    "prefill_replicas",
    "kv_transport",
    "ray_address",
    "cluster_key_file",
    "replica_port",
    "orphan_timeout",
    "lazy_load",
    "idle_timeout",
    "load_timeout",
    "max_buffered_bytes",
    "request_timeout",
    "client_timeout",
    "shutdown_timeout",
    "otlp_traces_endpoint",
)
PRIVATE_OPTIONS = tuple(
    name for name in Options.__struct_fields__ if name != "model" and not name.startswith(_FOR_A_PUBLIC_SERVER)
)


def private_options(model: str | os.PathLike[str], given: Mapping[str, Any]) -> Options:
    values: dict[str, Any] = {"model": os.fspath(model), "log_level": "warning"}
    for name, value in given.items():
        if name not in PRIVATE_OPTIONS:
            hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, PRIVATE_OPTIONS, 1))
            raise TypeError(f"Engine has no option {name!r}.{hint}")
        if name == "lora_modules" and isinstance(value, Mapping):
            value = [msgspec.json.encode(Module(key, os.fspath(path))).decode() for key, path in value.items()]
        values[name] = _without_paths(value)
    try:
        return read_options(values)
    except InvalidOption as error:
        raise EngineError(f"Invalid option {error.field}: {error.problem}") from None


def _without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_paths(inner) for name, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
