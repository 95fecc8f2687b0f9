"""`greenroom scale` and `greenroom roll`: replicas that join and leave while their model serves."""

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.supervisor.house import House, Show
from greenroom.actors.runtime.supervisor.repertory import Phase


async def scale(house: House, name: str, count: int) -> None:
    """Those that are unwell leave first, and then the highest numbers. Raises StartError if one can't join."""
    present = sorted(house.replicas_of(name), key=lambda show: (not show.sound, show.setup.replica))
    vacant, surplus = house.listed[name].roles(count), []
    for show in present:
        if show.role in vacant:
            vacant.remove(show.role)
        else:
            surplus.append(show)
    await _join(house, [house.add_replica(present[0], count, role) for role in vacant])
    await _leave(house, surplus)


async def roll(house: House, name: str) -> None:
    """Each leaves only once its successor has passed a canary. Raises StartError if one doesn't."""
    present = sorted(house.replicas_of(name), key=lambda show: (show.sound, show.setup.replica))
    for done, old in enumerate(present):
        try:
            await _join(house, [house.add_replica(old, len(present), old.role)])
        except StartError as error:
            raise StartError(f"{error}; {done} of {len(present)} had been replaced") from error
        await _leave(house, [old])


async def _join(house: House, newcomers: list[Show]) -> None:
    house.stage.changed()
    while any(show.joining for show in newcomers):
        await house.stage.news.wait()
    for show in newcomers:
        if show.booking.phase is not Phase.SERVING:
            raise StartError(f"a new replica could not start: {str(show.booking.problem).rstrip('.')}")


async def _leave(house: House, shows: list[Show]) -> None:
    for show in shows:
        show.booking.retired = True
    house.stage.changed()
    while any(show in house.shows for show in shows):
        await house.stage.news.wait()
