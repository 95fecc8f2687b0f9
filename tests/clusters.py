"""Real Ray clusters, which talk to nothing outside themselves."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from greenroom.actors.runtime.prctl import signal_when_parent_dies
from greenroom.gateway.cli.connection import connect
from greenroom.messages.control import ListProcesses, Processes
from tests.servers import ROOT, wait_until

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray asks for a route to 8.8.8.8, even if it was given its address.
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_health_check_period_ms": "300",  # A killed node refuses each at once. A busy one has the whole timeout.
    "RAY_raylet_start_wait_time_s": "60",
}


class Machine:
    """A Ray node, and all that it has started."""

    def __init__(self, process):
        self.process = process

    def wait(self):
        """Returns the head's address."""
        address = self.process.stdout.readline().strip()
        assert address, "a Ray node did not start"
        return address

    def processes(self):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def command_lines(self):
        lines = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    def holds(self, replica):
        return replica.pid in {process.pid for process in self.processes()}

    def kill(self):
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait()
        self.process.stdout.close()


class Cluster:
    def __init__(self, folder, settings):
        self.env = {**_SETTINGS, "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": folder, **settings}
        self.address = None
        self.machines = []
        self.folder = Path(folder)

    def add(self, cpus, *, host="127.0.0.1", within=(), **parameters):
        """The first is the head, and is waited for. `within` is a command that runs another, like `ip netns exec`."""
        node = {"num_cpus": cpus, "num_gpus": 0, "node_ip_address": host, "gcs_address": self.address}
        process = subprocess.Popen(
            [*within, sys.executable, "-P", "-m", "tests.ray_node", json.dumps(node | parameters)],
            env=os.environ | self.env | {"PYTHONPATH": str(ROOT), "TMPDIR": str(self.folder)},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
        )
        self.machines.append(machine := Machine(process))
        self.address = self.address or machine.wait()
        return machine


def placed(server):
    """What `greenroom ps` shows of a gateway's replicas."""
    with connect(server.port) as connection:
        return connection.ask(ListProcesses(), Processes, None).placed


def serving(server, count):
    """Waits until the gateway has just so many replicas, and reaches them all. Returns them."""

    def all_serve():
        replicas = placed(server)
        reached = re.findall(r"^greenroom_replica_healthy\{.*\} 1", server.request("/metrics")[1], re.MULTILINE)
        return [one.state for one in replicas] == ["serving"] * count and len(reached) == count and replicas

    return wait_until(all_serve, lambda: f"{count} replicas to serve: {placed(server)}")


@contextmanager
def cluster(**settings):
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:  # Its sockets' paths are long enough.
        made = Cluster(folder, settings)
        try:
            yield made
        finally:
            for machine in reversed(made.machines):
                machine.kill()
