"""The list of models. It loads none of them."""

import time
from datetime import UTC, datetime
from typing import Literal, NotRequired, TypedDict

from aiohttp import web

from greenroom.gateway.directory import Directory
from greenroom.gateway.http.bodies import json_response
from greenroom.gateway.http.route import Route
from greenroom.messages.control import Listing
from greenroom.messages.model import Task


class ModelCard(TypedDict):
    """A model, or an adapter of its `parent`."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    root: NotRequired[str]
    max_model_len: int | None
    task: Task | None
    status: str
    problem: str | None
    # Anthropic's clients ask at the same path, for these.
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    max_input_tokens: int | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool


class ModelRoutes:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._started_s = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/models", self._list, "List the models and their adapters", reply=ModelList),
            Route("GET", "/v1/models/{name:.+}", self._show, "Show a model or an adapter", reply=ModelCard),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        cards = [card for listing in self._directory.listings.values() for card in self._cards(listing).values()]
        return json_response(ModelList(object="list", data=cards, has_more=False))

    async def _show(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return json_response(self._cards(self._directory.find(name))[name])

    def _cards(self, listing: Listing) -> dict[str, ModelCard]:
        adapters: dict[str, ModelCard] = {
            name: {**_card(listing, name, label.created_s), "parent": listing.name, "root": label.origin}
            for name, label in self._directory.adapters(listing.name).items()
        }
        return {listing.name: _card(listing, listing.name, self._started_s), **adapters}


def _card(listing: Listing, name: str, created_s: int) -> ModelCard:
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
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created_s, UTC),
        "lifecycle": "active",
        "max_input_tokens": listing.max_model_len,
    }
