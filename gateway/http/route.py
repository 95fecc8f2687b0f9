"""A route, with all that `/openapi.json` says about it."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, TypedDict

from aiohttp import web
from aiohttp.typedefs import Handler

JSON = "application/json"
MULTIPART = "multipart/form-data"


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorDocument(TypedDict):
    error: ErrorDetail


class Fields(NamedTuple):
    """A body that several types read. Of two fields with one name, the later type's is described."""

    types: Sequence[type]
    hidden: Collection[str] = ()  # Those that the server fills in, or refuses.
    optional: Collection[str] = ()
    untagged: Sequence[type] = ()  # Members of a tagged union that may come without their `type`.
    media_type: str = JSON


@dataclass(frozen=True)
class Route(web.AbstractRouteDef):
    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Handler
    summary: str
    _: KW_ONLY
    body: type | Fields | None = None
    query: type | None = None
    reply: type | None = None  # As JSON.
    media_types: Sequence[str] = ()  # Of its other replies.
    events: Sequence[type] = ()  # What the data of a server-sent event may be.
    error: type = ErrorDocument
    keyless: bool = False
    websocket: bool = False

    def register(self, router: web.UrlDispatcher) -> list[web.AbstractRoute]:
        options = {"allow_head": False} if self.websocket else {}
        return web.route(self.method, self.path, self.handler, **options).register(router)
