"""The routes."""

from aiohttp import web

from greenroom.gateway.http.reception import Reception


class SpeechRoutes:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception

    def routes(self) -> list[web.RouteDef]:
        return []
