"""The Ray actor in a replica's berth. It keeps a supervisor running, and says how that is doing."""

import os
import signal
import threading
import time
from contextlib import closing, suppress

import msgspec
import ray
from msgspec.structs import replace
from ray.util.placement_group import get_current_placement_group, remove_placement_group

from greenroom.actors.runtime.fates import ended_early
from greenroom.actors.runtime.placing.charters import for_one_replica
from greenroom.actors.runtime.placing.records import Records, node_resources
from greenroom.actors.runtime.placing.spawning import spawn
from greenroom.messages.control import Ready, Refused
from greenroom.messages.placements import Appoint, Placement
from greenroom.messages.wire import encode

_LONGEST_PAUSE_S = 30.0
_PROBLEM_CHARACTERS = 400
_GATEWAYS_KEPT = 256


class Host:
    def __init__(self, placement: bytes) -> None:
        given = msgspec.msgpack.decode(placement, type=Placement)
        self._records = Records(given.model)
        berth = get_current_placement_group()
        assert berth
        self._berth = berth
        context = ray.get_runtime_context()
        self._placement = replace(given, state="starting", node=ray.util.get_node_ip_address())
        self._lock = threading.Lock()  # Over the placement, and over its pid's being ours to signal.
        self._dismissed = threading.Event()
        self._asked_s = time.monotonic()
        with suppress(PermissionError):  # Ray's workers are nice, and children would inherit that.
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()))
        if not (charter := self._records.charter()):
            self._give_up_berth()
            return
        node = node_resources()[context.get_node_id()]
        alone = charter.gpus or charter.cpus >= node["CPU"]
        part_bytes = None if alone else int(node["memory"] * charter.cpus / node["CPU"])
        options = for_one_replica(charter, given.role, part_bytes)
        self._appoint = Appoint(charter, options, given.replica, self._placement.node)
        threading.Thread(target=self._keep_supervised, daemon=True).start()
        threading.Thread(target=self._end_if_forsaken, args=(charter.options.orphan_timeout,), daemon=True).start()

    def report(self, gateway: str) -> bytes:
        with self._lock:
            self._asked_s = time.monotonic()
            told = self._placement
            if told.address and gateway not in told.known_to:
                self._placement = replace(told, known_to=(*told.known_to[-_GATEWAYS_KEPT:], gateway))
            return encode(told)

    def dismiss(self, drain: bool) -> None:
        """The berth is given up once the supervisor has ended, whatever becomes of the caller."""
        with self._lock:
            if self._placement.pid and not (drain and self._dismissed.is_set()):  # A second signal cuts a drain short.
                os.kill(self._placement.pid, signal.SIGTERM if drain else signal.SIGINT)
            self._dismissed.set()
            self._placement = replace(self._placement, state="draining")

    def _keep_supervised(self) -> None:
        pause_s = 0.0
        while not self._dismissed.wait(pause_s):
            try:
                problem = self._supervise()
            except OSError as error:
                problem = f"the supervisor could not be started: {error.strerror}"
            pause_s = min(2 * pause_s + 1, _LONGEST_PAUSE_S) if problem else 0.0
            self._note(
                state="failed" if problem else "starting",
                problem=problem and problem[:_PROBLEM_CHARACTERS],
                restarts=self._placement.restarts + 1,
            )
        self._give_up_berth()

    def _supervise(self) -> str | None:
        """One supervisor's life. Returns why it couldn't start, if it couldn't."""
        with self._lock:
            if self._dismissed.is_set():
                return None
            pid, link = spawn("node")
            self._placement = replace(self._placement, pid=pid)
        with closing(link):
            link.send(self._appoint)
            news, _ = link.wait()
        if isinstance(news, Ready):
            self._note(state="serving", address=news.address, problem=None)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._note(pid=None, address="", known_to=())
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if isinstance(news, Ready):
            return None
        return news.reason if isinstance(news, Refused) else ended_early("supervisor", exit_code)

    def _note(self, **changes: object) -> None:
        with self._lock:
            if self._dismissed.is_set():
                changes["state"] = "draining"
            self._placement = replace(self._placement, **changes)

    def _end_if_forsaken(self, patience_s: float) -> None:
        """A gateway that is there but can't reach us keeps us, and so does a head that doesn't answer.

        A host takes no lock: one that is cut off could get it after Ray has given up on it, and so keep it for good.
        """
        while True:
            time.sleep(min(patience_s, 1.0))
            if time.monotonic() - self._asked_s > patience_s:
                with suppress(ray.exceptions.RayError, TimeoutError):
                    if not self._records.gateways():
                        self._records.erase(last=self._berth.id.hex())
                self._asked_s = time.monotonic()

    def _give_up_berth(self) -> None:
        remove_placement_group(self._berth)
