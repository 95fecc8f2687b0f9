"""`/openapi.json`: an OpenAPI 3.1 description, made from the routes and the types that read their bodies."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from greenroom import __version__
from greenroom.gateway.http import resume
from greenroom.gateway.http.bodies import json_response
from greenroom.gateway.http.route import JSON, Fields, Route

Json = dict[str, Any]

_ABOUT = (
    "OpenAI's and Anthropic's APIs, with vLLM's extensions. An unknown field of a body is ignored. "
    "A key is needed only if the server was started with one."
)
_SCHEMAS = "#/components/schemas/"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
_ERRORS = {
    HTTPStatus.BAD_REQUEST: "Bad input, or a model that can't serve this route.",
    HTTPStatus.UNAUTHORIZED: "A missing or wrong key.",
    HTTPStatus.FORBIDDEN: "An origin that isn't allowed.",
    HTTPStatus.NOT_FOUND: "What the request names doesn't exist.",
    HTTPStatus.REQUEST_TIMEOUT: "A body that came too slowly.",
    HTTPStatus.CONFLICT: f"A {resume.HEADER} of another request or fingerprint.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "A body over the limit.",
    HTTPStatus.TOO_MANY_REQUESTS: "A key over its rate.",
    HTTPStatus.INTERNAL_SERVER_ERROR: "This request made the server fail. Others are unharmed.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The server is overloaded, starting or stopping.",
    HTTPStatus.GATEWAY_TIMEOUT: "A timeout.",
}
_ONLY_WITH_A_BODY = {HTTPStatus(status) for status in (408, 409, 413, 429, 504)}
_WORTH_RETRYING = {HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE}
_PLACEHOLDER = re.compile(r"\{(\w+)(:[^}]*)?\}")


class DescriptionRoutes:
    def __init__(self, routes: Sequence[Route]) -> None:
        """They are first read when a client asks."""
        self._routes = routes

    def routes(self) -> list[Route]:
        return [Route("GET", "/openapi.json", self._show, "This description", reply=dict)]

    async def _show(self, request: web.Request) -> web.Response:
        return json_response(self._description)

    @cached_property
    def _description(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(describe(self._routes)))


def describe(routes: Sequence[Route]) -> Json:
    schemas = _Schemas(kind for route in routes for kind in _types_of(route))
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(_PLACEHOLDER.sub(r"{\1}", route.path), {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Greenroom", "version": __version__, "description": _ABOUT},
        "security": [{name: []} for name in _KEYS],
        "paths": paths,
        "components": {"schemas": schemas.reached_from(paths), "securitySchemes": _KEYS},
    }


class _Schemas:
    """The JSON Schema of each type. They are made together, so that two classes of one name get two names."""

    def __init__(self, types: Iterable[type]) -> None:
        kinds = list(dict.fromkeys(types))
        made = msgspec.json.schema_components(kinds, ref_template=_SCHEMAS + "{name}")
        self._of: dict[type, Json] = dict(zip(kinds, made[0], strict=True))
        self._named: dict[str, Json] = made[1]

    def of(self, kind: type) -> Json:
        return self._of[kind]

    def merged(self, fields: Fields) -> Json:
        for member in map(self._definition, fields.untagged):
            member["required"] = [name for name in member["required"] if name != "type"]
        parts = list(map(self._definition, fields.types))
        shown = {name: x for part in parts for name, x in part["properties"].items() if name not in fields.hidden}
        needed = {name for part in parts for name in part["required"]}.difference(fields.optional)
        return {"type": "object", "properties": shown, "required": [name for name in shown if name in needed]}

    def reached_from(self, node: object) -> dict[str, Json]:
        reached: dict[str, Json] = {}
        todo = [node]
        while todo:
            for name in re.findall(rf'"{_SCHEMAS}([^"]+)"', msgspec.json.encode(todo.pop()).decode()):
                if name not in reached:
                    reached[name] = self._named[name]
                    todo.append(reached[name])
        return dict(sorted(reached.items()))

    def _definition(self, kind: type) -> Json:
        return self._named[self._of[kind]["$ref"].removeprefix(_SCHEMAS)]


def _types_of(route: Route) -> list[type]:
    body = _fields(route.body or Fields([]))
    kinds = (*body.types, *body.untagged, route.query, route.reply, *route.events, route.error)
    return [kind for kind in kinds if kind]


def _fields(body: type | Fields) -> Fields:
    return body if isinstance(body, Fields) else Fields([body])


def _operation(route: Route, schemas: _Schemas) -> Json:
    name = "_".join([route.method.lower(), *re.findall(r"[a-z0-9]+", _PLACEHOLDER.sub(r"\1", route.path))])
    operation: Json = {"operationId": name, "summary": route.summary}
    if route.keyless:
        operation["security"] = []
    if parameters := _parameters(route, schemas):
        operation["parameters"] = parameters
    if route.body:
        operation["requestBody"] = _request_body(_fields(route.body), schemas)
    return operation | {"responses": _success(route, schemas) | _errors(route, schemas)}


def _parameters(route: Route, schemas: _Schemas) -> list[Json]:
    text = {"type": "string"}
    names = [name for name, _ in _PLACEHOLDER.findall(route.path)]
    parameters: list[Json] = [{"name": name, "in": "path", "required": True, "schema": text} for name in names]
    if route.query:
        query = schemas.merged(Fields([route.query]))
        for name, schema in query["properties"].items():
            parameters.append({"name": name, "in": "query", "required": name in query["required"], "schema": schema})
    if route.events and route.body:
        about = "The id of the last event received. The same request then resumes its stream."
        parameters.append({"name": resume.HEADER, "in": "header", "description": about, "schema": text})
    return parameters


def _request_body(fields: Fields, schemas: _Schemas) -> Json:
    schema = schemas.merged(fields)
    if fields.media_type == JSON:  # Null stands for a field left out.
        properties = schema["properties"]
        properties |= {name: _or_null(x) for name, x in properties.items() if name not in schema["required"]}
    return {"required": True, "content": {fields.media_type: {"schema": schema}}}


def _or_null(schema: Json) -> Json:
    notes: Json = {name: schema[name] for name in ("default", "description", "examples") if name in schema}
    options = schema.get("anyOf") or [{name: x for name, x in schema.items() if name not in notes}]
    null = {"type": "null"}
    return schema if null in options else {"anyOf": [*options, null], **notes}


def _success(route: Route, schemas: _Schemas) -> Json:
    if route.websocket:
        return {"101": {"description": "The connection is now a WebSocket."}}
    content: Json = {JSON: {"schema": schemas.of(route.reply)}} if route.reply else {}
    content |= {media_type: {} for media_type in route.media_types}
    if route.events:
        content["text/event-stream"] = {"schema": _event(list(map(schemas.of, route.events)))}
    return {"200": {"description": "Success.", "content": content}}


def _event(payloads: list[Json]) -> Json:
    """One event of a stream, in the form that OpenAPI 3.2 gives to `itemSchema`."""
    data = {"anyOf": [{"const": "[DONE]"}, {"contentMediaType": JSON, "contentSchema": {"anyOf": payloads}}]}
    properties = {"id": {"type": "string"}, "event": {"type": "string"}, "data": {"type": "string", **data}}
    return {"type": "object", "properties": properties, "required": ["data"]}


def _errors(route: Route, schemas: _Schemas) -> Json:
    never = set() if route.body else set(_ONLY_WITH_A_BODY)
    never |= {HTTPStatus.UNAUTHORIZED} if route.keyless else set()
    content = {JSON: {"schema": schemas.of(route.error)}}
    retry = {"headers": {"Retry-After": {"description": "Seconds.", "required": True, "schema": {"type": "integer"}}}}
    return {
        str(status.value): {"description": cause, "content": content, **(retry if status in _WORTH_RETRYING else {})}
        for status, cause in _ERRORS.items()
        if status not in never
    }
