"""How an agent connects to a Ray cluster that is running. It never starts one, and uploads nothing to it."""

import os
import socket

import ray
from ray._private import ray_constants, services

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.placing.charters import host_and_port
from greenroom.actors.runtime.placing.records import NAMESPACE

_KNOCKING_S = 10.0


def connect(given: str) -> None:
    """Raises StartError."""
    address = find_head(given)
    os.chdir("/")  # Ray would put the working folder on its workers' import path.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False  # Under `uv run`, it would upload that folder to the nodes.
    ray_constants.NUM_REDIS_GET_RETRIES = 1  # Or it tries a port that isn't a head's for minutes.
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False)
    except Exception as error:
        if "No node info found" in str(cause := error.__cause__ or error):
            advice = f"run `ray start --address {address} --num-cpus 0` on it"
            raise StartError(f"this machine isn't a node of the Ray cluster at {address}: {advice}") from error
        if "Failed to connect to GCS" in str(cause):
            raise StartError(f"what listens at {address} doesn't answer as Ray's head: check the port") from error
        raise StartError(f"can't join the Ray cluster at {address}: {one_line(cause)}") from error


def find_head(given: str) -> str:
    """Returns a HOST:PORT at which something listens. Raises StartError."""
    try:
        address = services.get_ray_address_from_environment(given, None) if given == "auto" else given
    except ConnectionError as error:
        raise StartError("--ray-address auto found no Ray node on this machine: run `ray start` on it") from error
    if not (head := host_and_port(str(address))):
        raise StartError(f"--ray-address auto found {address!r}, as in RAY_ADDRESS, which isn't a head's HOST:PORT")
    try:
        socket.create_connection(head, _KNOCKING_S).close()
    except (socket.gaierror, UnicodeError) as error:
        raise StartError(f"can't reach Ray's head at {address}: there is no such host") from error
    except OSError as error:
        reason = (error.strerror or "it doesn't answer").lower()
        raise StartError(f"can't reach Ray's head at {address}: {reason}") from error
    return str(address)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
