"""The probes and `/metrics`."""

import asyncio
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Literal, TypedDict

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from greenroom.actors.runtime.supervisor.usher import ALIVE, LIVENESS_PATH
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import json_response
from greenroom.gateway.http.booth import Booth
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Route
from greenroom.gateway.metrics import Meter, Page
from greenroom.messages.cast import STARTING


class Health(TypedDict):
    status: Literal["ok", "degraded"]


class Liveness(TypedDict):
    status: Literal["alive"]


class StatusRoutes:
    def __init__(self, reception: Reception, meters: Mapping[str, Meter], booths: Sequence[Booth]) -> None:
        self._reception = reception
        self._meters = meters
        self._booths = booths

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/health", self._health, "Whether requests can be served", reply=Health, keyless=True),
            Route("GET", "/readyz", self._health, "Readiness: the same as /health", reply=Health, keyless=True),
            Route("GET", LIVENESS_PATH, self._liveness, "Whether to leave it running", reply=Liveness, keyless=True),
            Route("GET", "/metrics", self._metrics, "Prometheus metrics", media_types=["text/plain"]),
        ]

    async def _liveness(self, request: web.Request) -> web.Response:
        """Whatever ails an actor, the supervisor is already replacing it. A restart would only cut the streams."""
        return json_response(ALIVE)

    async def _health(self, request: web.Request) -> web.Response:
        """It needs no key, so it names no model, and doesn't say why a load failed.

        A full queue doesn't count: a busy server that left its load balancer would overload the next.
        """
        listings = list(self._reception.directory.listings.values())
        unwell = [listing for listing in listings if listing.problem]
        problem = self._reception.refusal
        if not problem and any(listing.problem == STARTING for listing in unwell):
            problem = STARTING
        if not problem and unwell == listings:
            problem = unwell[0].problem if unwell[0].status == "loaded" else "Loading failed."
        if problem:
            raise ApiError(problem, status=HTTPStatus.SERVICE_UNAVAILABLE)
        degraded = unwell or any(listing.degraded for listing in listings)
        return json_response({"status": "degraded" if degraded else "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        readings = await asyncio.gather(*(booth.take_census() for booth in self._booths))
        latest = {(one.plan.served_name, one.replica): one for one in readings}  # One that was lost may have come back.
        page = Page(self._reception.directory.listings, self._meters, list(latest.values()))
        return web.Response(body=page.text(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
