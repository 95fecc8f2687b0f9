"""The supervisor's answers to the web page."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import structlog

from greenroom.actors.runtime.supervisor.child import Child
from greenroom.actors.runtime.supervisor.children import Children
from greenroom.actors.runtime.supervisor.company import Seat
from greenroom.actors.runtime.supervisor.house import House
from greenroom.messages.config import Options
from greenroom.messages.control import Done, Refused
from greenroom.messages.placements import Placement
from greenroom.messages.scene import REPLICA, Figure, Glance, Kill, Lineup, Scene

log = structlog.get_logger()


def scene(glance: Glance, children: Children, lineups: Callable[[Child], Iterable[Lineup]]) -> Scene | Refused:
    """As the gateway that asks has it, since one that drains has ledgers of its own."""
    if gateway := _on_stage(children, glance.gateway_pid):
        return Scene(_figure(gateway), tuple(lineups(gateway)))
    return Refused("this gateway has left the stage")


def lineups_in(house: House, gateway: Child) -> Iterator[Lineup]:
    for show in house.shows:
        company, figures = show.company, []
        if company:
            members = (one for one in house.stage.children.alive if one.cast == company.number and one.member)
            figures = [_figure(one, company.seat_of(one)) for one in (gateway, *members)]
        listing = show.listing()
        state = "serving" if show.sound else "recovering" if listing.status == "loaded" else listing.status
        yield Lineup(show.name, show.setup.replica, state, tuple(figures), show.role, problem=listing.problem)


def lineups_on_ray(placed: Sequence[Placement], models: Mapping[str, Options], gateway: Child) -> Iterator[Lineup]:
    """Only the gateway knows what passes between it and each of these."""
    for one in placed:
        casts = models[one.model].layout.replicas
        figures = _figure(gateway), Figure(REPLICA, one.pid, one.restarts)
        for number in range(one.replica * casts, (one.replica + 1) * casts):
            yield Lineup(one.model, number, one.state, figures, one.role, one.node, one.problem)


def kill(command: Kill, children: Children) -> Done | Refused:
    """By pid, so that a second click, or a request that a browser sends again, spares the replacement."""
    if not (child := _on_stage(children, command.pid)):
        return Refused(f"no actor on stage has the pid {command.pid}")
    log.warning("killed from the web page", child=child.name, pid=child.pid)
    child.kill()
    return Done()


def _on_stage(children: Children, pid: int) -> Child | None:
    return next((child for child in children.alive if child.pid == pid and child.member), None)


def _figure(child: Child, seat: Seat | None = None) -> Figure:
    """Of an executor's ranks only the first has a seat. The others are told of each step in shared memory."""
    assert child.member
    sent = seat.board.sent if seat else {}
    return Figure(child.member.actor.value, child.pid, child.member.restarts, child.rank_in_cast, sent)
