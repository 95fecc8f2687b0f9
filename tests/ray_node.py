"""One node of a test's Ray cluster. SIGTERM ends all that it runs at once, as a power cut would."""

import json
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from ray._private import accelerators, services
from ray._private.node import Node
from ray._private.parameter import RayParams

from greenroom.actors.runtime.prctl import adopt_orphans
from greenroom.actors.runtime.supervisor.children import end_all_children


def be_a_node(node):
    """Does what `ray start` does, but starts only the head's store and a raylet.

    With the dashboard and usage stats both off, `ray start` still runs a process that asks three clouds' metadata
    services where it is. A node's two agents cost seconds, and a raylet aborts if a busy machine makes them late.
    """

    def start_with_no_agents(command, *rest, start=services.start_ray_process, **options):
        idle = [re.sub(r"^(--\w+_agent_command=).*", r"\1sh -c 'exec sleep infinity'", word) for word in command]
        return start(idle + ["--dashboard_agent_listen_port=-1"] * (idle != command), *rest, **options)

    def pull_the_plug(*_):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # So that none has time to tell of another's death.
        end_all_children()
        os._exit(0)

    Node.start_api_server = lambda *_, **__: None
    services.start_ray_process = start_with_no_agents
    accelerators.get_all_accelerator_resource_names = set  # For a TPU, Ray would ask Google's metadata service.
    adopt_orphans()
    signal.signal(signal.SIGTERM, pull_the_plug)
    with socket.socket() as nobody:
        nobody.bind((node["node_ip_address"], 0))
        parameters = RayParams(
            **node,
            raylet_socket_name=f"{Path.cwd()}/raylet-{os.getpid()}",  # Nodes that start together would pick one name.
            plasma_store_socket_name=f"{Path.cwd()}/plasma-{os.getpid()}",
            memory=4 << 30,
            object_store_memory=80 << 20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            metrics_agent_port=-1,  # The raylet waits for no port below 0. No two may be the same.
            metrics_export_port=-2,
            runtime_env_agent_port=nobody.getsockname()[1],
        )
        started = Node(parameters, head=not node["gcs_address"], shutdown_at_exit=False, spawn_reaper=False)
        print(started.gcs_address, flush=True)
        while True:
            os.wait()  # A worker would take a raylet that nobody has reaped for a live one.


if __name__ == "__main__":
    try:
        with suppress(ChildProcessError):  # Ray has ended the node.
            be_a_node(json.loads(sys.argv[1]))
    finally:
        end_all_children()
