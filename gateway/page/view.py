"""What `/scene` answers. Counts only rise while their process lives, and the page works out the rates."""

import time
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from greenroom.gateway.directory import Directory
from greenroom.gateway.http.booth import Booth
from greenroom.gateway.metrics import Meter, Totals
from greenroom.messages.cast import Actor
from greenroom.messages.control import Listing
from greenroom.messages.model import Task
from greenroom.messages.scene import REPLICA, Figure, Lineup, Scene


class ModelView(Struct):
    name: str
    task: Task | None
    adapters: list[str]
    takes_images: bool | None  # Known while it is loaded.


class CastView(Struct):
    lineup: Lineup
    running: int = 0
    waiting: int = 0
    cache_usage_ratio: float = 0.0


class View(Struct):
    time_s: float  # From no fixed start.
    allows_chaos: bool
    gateway: Figure
    totals: Totals  # Of all the models.
    models: list[ModelView]
    casts: list[CastView]


def view_of(
    scene: Scene, directory: Directory, meters: Mapping[str, Meter], booths: Iterable[Booth], *, allows_chaos: bool
) -> View:
    by_cast = {(booth.replica.plan.served_name, booth.replica.number): booth for booth in booths}
    by_model = {name: booth for (name, _), booth in by_cast.items()}
    totals = Totals(*map(sum, zip(*(astuple(meter.totals) for meter in meters.values()), strict=True)))
    models = [_model(listing, directory, by_model.get(name)) for name, listing in directory.listings.items()]
    casts = [_cast(lineup, by_cast.get((lineup.model, lineup.replica))) for lineup in scene.casts]
    return View(time.monotonic(), allows_chaos, scene.gateway, totals, models, casts)


def _model(listing: Listing, directory: Directory, booth: Booth | None) -> ModelView:
    senses = booth.replica.plan.model.senses if booth else None
    takes_images = bool(senses and "image" in senses.kinds) if booth else None
    return ModelView(listing.name, listing.task, list(directory.adapters(listing.name)), takes_images)


def _cast(lineup: Lineup, booth: Booth | None) -> CastView:
    if not booth:
        return CastView(lineup)
    if lineup.node is not None:
        gateway, remote = lineup.figures
        gateway = replace(gateway, sent={REPLICA: booth.replica.letters_to})
        remote = replace(remote, sent={Actor.GATEWAY: booth.replica.letters_from})
        lineup = replace(lineup, figures=(gateway, remote))
    readings = booth.readings
    return CastView(lineup, readings.load.running, readings.load.waiting, readings.cache_usage_ratio)
