"""The rows of `greenroom ps`."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from greenroom.actors.runtime.supervisor.child import Child
from greenroom.actors.runtime.supervisor.company import Company
from greenroom.actors.runtime.supervisor.doors import Doors
from greenroom.actors.runtime.supervisor.house import House
from greenroom.messages.cast import Actor
from greenroom.messages.control import ProcessRow


def rows_in(house: House) -> tuple[ProcessRow, ...]:
    rows = []
    replicated = {show.name for show in house.shows if show.setup.replica_label is not None}
    for company in (None, *(show.company for show in house.shows if show.company)):
        replica = company.setup.replica if company and company.setup.options.name in replicated else None
        children = [child for child in house.stage.children.alive if child.cast == (company and company.number)]
        role = company.setup.options.role_of() if company else None
        own = (
            replace(_row_in(house, one, company), replica=replica, role=role, rank=one.rank_in_cast) for one in children
        )
        rows += sorted(own, key=_ring_order)
    return _table(rows)


def rows_at_front(doors: Doors) -> tuple[ProcessRow, ...]:
    return _table(_row(child, doors) for child in doors.stage.children.alive)


def _table(rows: Iterable[ProcessRow]) -> tuple[ProcessRow, ...]:
    """Those that are on stage go first."""
    return (*sorted(rows, key=lambda row: row.epoch is None), ProcessRow("supervisor", os.getpid()))


def _row_in(house: House, child: Child, company: Company | None) -> ProcessRow:
    model = (company and company.setup.label) or None
    if child.board and not child.started:  # On a GPU it takes seconds to be fit to stand by.
        return ProcessRow(child.name.replace("_standby", "_starting"), child.pid, model=model)
    queue_depth = sum(seat.board.queue_depth for one in house.doors.companies if (seat := one.seat_of(child)))
    return replace(_row(child, company or house.doors), queue_depth=queue_depth if child.member else None, model=model)


def _row(child: Child, keeper: Company | Doors) -> ProcessRow:
    if not child.member:
        return ProcessRow(child.name, child.pid)
    actor = child.member.actor
    role = keeper.role if isinstance(keeper, Doors) else keeper.roles[actor]
    implementation = role.script.implementation if child.name == actor else None
    restarts = keeper.casting.restarts[actor]
    return ProcessRow(child.name, child.pid, child.member.epoch, restarts, implementation=implementation)


def _ring_order(row: ProcessRow) -> int:
    return next(index for index, actor in enumerate(Actor) if row.actor.startswith(actor))
