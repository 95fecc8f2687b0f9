"""The page, the scene that it polls, and its kill buttons. Nothing here runs unless it is asked."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from greenroom.actors.runtime.rendezvous import call_supervisor
from greenroom.gateway.directory import Directory
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import json_response, read_json, validate
from greenroom.gateway.http.booth import Booth
from greenroom.gateway.http.origins import CHAOS_PATH, SCENE_PATH
from greenroom.gateway.http.route import Route
from greenroom.gateway.metrics import Meter
from greenroom.gateway.page.files import MEDIA_TYPES, serve_file
from greenroom.gateway.page.view import View, view_of
from greenroom.messages.base import Message
from greenroom.messages.control import Refused, Setup
from greenroom.messages.scene import Glance, Kill, Scene

_PATIENCE_S = 5.0


class Victim(Struct):
    pid: Annotated[int, Meta(ge=1, le=1 << 31)]


class PageRoutes:
    def __init__(
        self, setup: Setup, directory: Directory, meters: Mapping[str, Meter], booths: Sequence[Booth]
    ) -> None:
        self._options = setup.options
        self._run_folder = Path(setup.run_folder)
        self._directory = directory
        self._meters = meters
        self._booths = booths
        self._looking: asyncio.Task[View] | None = None

    def routes(self) -> list[Route]:
        file = partial(Route, "GET", handler=serve_file, keyless=True)
        return [
            file("/", summary="The web page", media_types=[MEDIA_TYPES[".html"]]),
            file("/page/{name}", summary="One of the web page's files", media_types=list(MEDIA_TYPES.values())),
            Route("GET", SCENE_PATH, self._scene, "What the web page shows of the actors and the load", reply=View),
            Route("POST", CHAOS_PATH, self._chaos, "Kill an actor, with --allow-chaos", body=Victim, reply=Victim),
        ]

    async def _scene(self, request: web.Request) -> web.Response:
        """Those who ask together share one look, so that no crowd of them can swamp the supervisor."""
        if not self._looking or self._looking.done():
            self._looking = asyncio.create_task(self._look())
        response = json_response(await asyncio.shield(self._looking))
        response.headers["Cache-Control"] = "no-store"
        return response

    async def _look(self) -> View:
        await asyncio.gather(*(booth.take_census() for booth in self._booths))
        scene = await self._ask(Glance(os.getpid()))
        assert isinstance(scene, Scene)
        return view_of(scene, self._directory, self._meters, self._booths, allows_chaos=self._options.allow_chaos)

    async def _chaos(self, request: web.Request) -> web.Response:
        if not self._options.allow_chaos:
            why = "the replicas are on Ray" if self._options.ray_address else "it was started without --allow-chaos"
            raise ApiError(f"This server's actors can't be killed: {why}.", status=HTTPStatus.FORBIDDEN)
        victim = validate(await read_json(request), Victim)
        response = json_response(victim)
        if victim.pid == os.getpid():  # There will be nobody to answer afterwards.
            await response.prepare(request)
            await response.write_eof()
        await self._ask(Kill(victim.pid))
        return response

    async def _ask(self, command: Glance | Kill) -> Message:
        answer = None
        with suppress(OSError), closing(call_supervisor(self._run_folder, patient=False)) as link:
            link.send(command)
            answer = await asyncio.wait_for(link.receive(), _PATIENCE_S)
        if answer is None:
            raise ApiError("The supervisor doesn't answer.", status=HTTPStatus.SERVICE_UNAVAILABLE)
        if isinstance(answer, Refused):
            raise ApiError(f"The supervisor refused: {answer.reason}.", status=HTTPStatus.NOT_FOUND)
        return answer
