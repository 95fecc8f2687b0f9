"""A front's process that talks to Ray. It is apart because Ray ends a program that has lost its head or its node."""

import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from msgspec.structs import replace

from greenroom.actors.runtime.cluster import new_key
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.placing.charters import berths_of, key_for, require_agreement
from greenroom.actors.runtime.placing.deployment import Deployment
from greenroom.actors.runtime.placing.joining import connect, one_line
from greenroom.actors.runtime.placing.records import POLL_S
from greenroom.actors.runtime.placing.spawning import link_to_parent
from greenroom.actors.runtime.prctl import set_name
from greenroom.messages.control import Done, Refused, Roll, Scale
from greenroom.messages.placements import Enlist, Enlisted, Placement, Placements

_REPORTS_A_SECOND = 200  # That one gateway asks of the hosts, however many they are.
_PROBLEMS_TOLD = 32  # All the placements have to fit in one packet.


class Agent:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._deployments: dict[str, Deployment] = {}
        self._at_work = threading.Lock()  # A departure waits for replicas that are being started, to end them too.
        self._stopping = threading.Event()
        self._telling = threading.Lock()
        self._told: Placements | None = None

    def run(self, enlist: Enlist) -> None:
        (obeying := threading.Thread(target=self._obey, daemon=True)).start()
        with self._explaining():
            connect(enlist.ray_address)
            with self._at_work:
                self._link.send(self._enlist(enlist))
            self._report()
        obeying.join()  # The front decides whether to depart.

    def _report(self) -> NoReturn:
        """Whatever goes wrong here, the front starts another agent."""
        with self._explaining():
            while True:
                time.sleep(max(POLL_S, len(self._tell().replicas) / _REPORTS_A_SECOND))
        os._exit(1)

    def _tell(self) -> Placements:
        with self._telling:
            found = [each.look() for each in self._deployments.values()]
            if not all(found):  # As when they were ending as this gateway came. The next agent starts others.
                self._at_work.acquire()
                os._exit(1)
            news = _in_brief([one.placement for trackers in found for one in trackers])
            if news != self._told:
                self._link.send(news)
            self._told = news
        return news

    def _enlist(self, enlist: Enlist) -> Enlisted:
        key, generated = enlist.key, enlist.generated or not enlist.key
        for options in enlist.models:
            self._deployments[options.name] = Deployment(options.name, self._stopping)
        unplaced = sum(map(berths_of, enlist.models))
        for options in sorted(enlist.models, key=lambda one: not self._deployments[one.name].records.berths()):
            deployment = self._deployments[options.name]  # Those that are there come first, and settle the key.
            with deployment.records.locked("charter"):
                if (berths := deployment.records.berths()) and (charter := deployment.records.charter()):
                    require_agreement(charter, options, len(berths) * charter.options.layout.replicas)
                    key = key_for(charter, key)
                    deployment.adopt(charter)
                else:
                    key = key or new_key()
                    deployment.found(options, unplaced, enlist.working_folder, key, generated=generated)
            unplaced -= berths_of(options)
        assert key
        return Enlisted(key, tuple(each.options.data_parallel_size for each in self._deployments.values()))

    def _obey(self) -> NoReturn:
        while isinstance(command := self._link.wait()[0], Scale | Roll):
            threading.Thread(target=self._change, args=(command,), daemon=True).start()
        if command:
            self._stopping.set()
            self._at_work.acquire()
            with self._explaining():
                for deployment in self._deployments.values():
                    deployment.depart()
        os._exit(0)

    def _change(self, command: Scale | Roll) -> None:
        deployment = self._deployments[str(command.model)]
        with self._explaining():
            with self._at_work, deployment.records.locked("change", "another scale or roll is under way"):
                try:
                    deployment.scale(command.replicas) if isinstance(command, Scale) else deployment.roll()
                except StartError as error:
                    raise StartError(f"{error}; the replicas are now {deployment.numbers()}") from error
            self._tell()
            self._link.send(Done(f"The replicas are now {deployment.numbers()}."))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except StartError as error:
            self._link.send(Refused(str(error)))
        except Exception as error:
            self._link.send(Refused(f"Ray failed: {one_line(error)}"))


def _in_brief(placements: Sequence[Placement]) -> Placements:
    troubles = itertools.count()
    problems = (
        one.problem and (one.problem if next(troubles) < _PROBLEMS_TOLD else "see its log") for one in placements
    )
    return Placements(tuple(replace(one, problem=next(problems), known_to=()) for one in placements))


if __name__ == "__main__":
    set_name("ray_agent")
    link = link_to_parent()
    if isinstance(first := link.wait()[0], Enlist):
        Agent(link).run(first)
