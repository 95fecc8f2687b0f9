"""What a house does with each command that comes through the control socket."""

from functools import partial

import structlog

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import about_cast
from greenroom.actors.runtime.supervisor.control import Refusal, choose_model, swap_in
from greenroom.actors.runtime.supervisor.house import House, Show
from greenroom.actors.runtime.supervisor.repertory import Phase
from greenroom.actors.runtime.supervisor.rows import rows_in
from greenroom.actors.runtime.supervisor.scaling import roll, scale
from greenroom.actors.runtime.supervisor.scenes import kill, lineups_in, scene
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor
from greenroom.messages.config import MAX_REPLICAS
from greenroom.messages.control import Done, Inspect, ListProcesses, Processes, Refused, Roll, Scale, Swap, Tap
from greenroom.messages.scene import Glance, Kill

_NOT_LOADED = "the model isn't loaded just now"


async def obey_in(house: House, command: Message, link: Link) -> None:
    if isinstance(command, Tap):
        await _tap(command, link, house)
    else:
        link.send(await _answer(command, house))


async def _answer(command: Message, house: House) -> Message:
    match command:
        case ListProcesses():
            return Processes(house.url, rows_in(house), house.bill())
        case Glance():
            return scene(command, house.stage.children, partial(lineups_in, house))
        case Kill():
            return kill(command, house.stage.children)
        case Inspect():
            first, *others = shows = _find(house, command.model, command.replica)
            if others:
                raise Refusal(f"this model has several replicas: give --replica with one of {_numbers(shows)}")
            company = first.company
            if not (seats := company.seats_of(command.actor) if company else ()):
                raise Refusal(f"the {command.actor} isn't running just now" if company else _NOT_LOADED)
            seats[-1].tell(command)
            return Done()
        case Swap():
            return await _swap(command, house)
        case Scale() | Roll():
            return await _rescale(command, house)
        case Refused():  # How a link reports a message that it can't decode.
            return command
    raise Refusal(f"{type(command).__name__} is not a command")


def _find(house: House, model: str | None, replica: int | None = None) -> list[Show]:
    """Replicas of one model: all, unless one is asked for."""
    shows = house.replicas_of(choose_model(house.names, model))
    if found := [show for show in shows if replica in (None, show.setup.replica)]:
        return found
    raise Refusal(f"this model has no replica {replica}: give --replica with one of {_numbers(shows)}")


def _numbers(shows: list[Show]) -> str:
    return ", ".join(map(str, sorted(show.setup.replica for show in shows)))


def _require_open(house: House) -> None:
    if not house.ready or house.doors.role.closing:
        raise Refusal("the server is starting or shutting down")


async def _rescale(command: Scale | Roll, house: House) -> Done:
    _require_open(house)
    options = _find(house, command.model)[0].setup.options
    if house.private or options.unloads:
        raise Refusal("an Engine's model can't have replicas, nor can one with --lazy-load or --idle-timeout")
    if options.layout.replicas > 1:
        raise Refusal("with --enable-expert-parallel these replicas share their experts, so none can join or leave")
    if isinstance(command, Scale) and not 1 <= command.replicas <= MAX_REPLICAS:
        raise Refusal(f"a model has from 1 to {MAX_REPLICAS} replicas")
    if house.rescaling:
        raise Refusal("another scale or roll is under way")
    house.rescaling = True
    try:
        if isinstance(command, Scale):
            await scale(house, options.name, command.replicas)
        else:
            await roll(house, options.name)
    except StartError as error:
        raise Refusal(f"{error}; the replicas are now {_numbers(house.replicas_of(options.name))}") from error
    finally:
        house.rescaling = False
    return Done(f"The replicas are now {_numbers(house.replicas_of(options.name))}.")


async def _swap(command: Swap, house: House) -> Done:
    _require_open(house)
    if command.actor is Actor.GATEWAY:
        if command.model is not None:
            raise Refusal("there is one gateway for all the models: leave out --model")
        if command.replica is not None:
            raise Refusal("there is one gateway for all the replicas: leave out --replica")
        return await swap_in(command, house.doors.role)
    shows, notes = _find(house, command.model, command.replica), []
    if command.actor is Actor.EXECUTOR and shows[0].setup.options.layout.replicas > 1:
        if command.replica is not None:
            raise Refusal("with --enable-expert-parallel the replicas' executors run as one: leave out --replica")
        return await _swap_within(command, shows[0])
    for show in shows:
        where = f"replica {show.setup.replica}: " * (len(shows) > 1)
        try:
            notes.append(where + (await _swap_within(command, show)).note)
        except Refusal as refusal:
            raise Refusal(f"{where}{refusal}" + "; those before it were swapped" * bool(notes)) from refusal
    return Done("\n".join(notes))


async def _swap_within(command: Swap, show: Show) -> Done:
    if not (show.company and show.booking.phase is Phase.SERVING):
        raise Refusal(_NOT_LOADED)
    with show.kept_loaded(), structlog.contextvars.bound_contextvars(**about_cast(show.setup)):
        return await swap_in(command, show.company.roles[command.actor])


async def _tap(command: Tap, link: Link, house: House) -> None:
    def announce() -> None:
        for company in house.doors.companies:
            company.announce_taps()

    if (command.model, command.replica) != (None, None):
        _find(house, command.model, command.replica)
    house.stage.taps.append(command)
    announce()
    link.send(Done())
    await link.receive()
    house.stage.taps.remove(command)
    announce()
