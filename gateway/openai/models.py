"""The list of models. It loads none of them."""

import time
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from greenroom.gateway.directory import Directory
from greenroom.gateway.http.bodies import json_response
from greenroom.messages.control import Listing


class ModelRoutes:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._started_s = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/models", self._list), web.get("/v1/models/{name:.+}", self._show)]

    async def _list(self, request: web.Request) -> web.Response:
        cards = [card for listing in self._directory.listings.values() for card in self._cards(listing).values()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    async def _show(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return json_response(self._cards(self._directory.find(name))[name])

    def _cards(self, listing: Listing) -> dict[str, dict[str, Any]]:
        adapters = {
            name: _card(listing, name, label.created_s) | {"parent": listing.name, "root": label.origin}
            for name, label in self._directory.adapters(listing.name).items()
        }
        return {listing.name: _card(listing, listing.name, self._started_s), **adapters}


def _card(listing: Listing, name: str, created_s: int) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": created_s,
        "owned_by": "greenroom",
        "parent": None,
        "max_model_len": listing.max_model_len,
        "task": listing.task,
        "status": listing.status,
        "problem": listing.problem,
        # Anthropic's clients ask at the same path, for these.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created_s, UTC),
        "lifecycle": "active",
        "max_input_tokens": listing.max_model_len,
    }
