"""JSON in and out. What `read_body` returns is safe to send to any actor."""

import asyncio
import io
import json
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.upload import UPLOAD

Body = TypeVar("Body")
ErrorShape = Callable[[ApiError], dict[str, Any]]

MAX_BODY_BYTES = 64 << 20
MAX_TEXT_BYTES = 16 << 20  # Of a body, without its files in base64. One long string is quick to read, and many are not.
MAX_JSON_DEPTH = 100
MAX_JSON_BRACKETS = 500_000  # Millions of arrays or objects take seconds to build, and every stream would wait.

_ERROR_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "service_unavailable_error",
}
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_FILE_START = re.compile(rb';base64,|"data"\s{0,9}:\s{0,9}"')
_MOST_FILES = 1024
_QUICK_BYTES = 1 << 20


async def read_json(request: web.Request) -> dict[str, Any]:
    return await parse_json_aside(await _read(request))


async def parse_json_aside(data: bytes) -> dict[str, Any]:
    """Each pass over a body holds the interpreter's lock, but from a thread the streams get it in between."""
    return parse_json(data) if len(data) < _QUICK_BYTES else await asyncio.to_thread(parse_json, data)


def parse_json(data: bytes) -> dict[str, Any]:
    text = data if len(data) < _QUICK_BYTES else _without_files(data)
    if text.count(b"[") + text.count(b"{") > MAX_JSON_BRACKETS:
        raise ApiError(f"The body has more than {MAX_JSON_BRACKETS} opening brackets and braces.")
    return parse_unbounded_json(data)


def parse_unbounded_json(data: bytes) -> dict[str, Any]:
    try:
        document = _decode(data.removeprefix(b"\xef\xbb\xbf"))
        _check_depth(document)
        msgspec.msgpack.encode(document)
    except RecursionError as error:
        raise ApiError(f"The body is nested more than {MAX_JSON_DEPTH} deep.") from error
    except OverflowError as error:
        raise ApiError("The body has an integer that doesn't fit in 64 bits.") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object.")
    return document


def validate(document: dict[str, Any], schema: type[Body]) -> Body:
    """A null field stands for one that is left out, as it does in OpenAI's API."""
    try:
        given = {name: value for name, value in document.items() if value is not None}
        return msgspec.convert(given, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise ApiError.invalid(error) from error


def json_response(document: object, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")


def error_document(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: ApiError, shape: ErrorShape) -> web.Response:
    response = json_response(shape(error), error.status)
    if error.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
        response.headers["Retry-After"] = str(error.retry_after_s)
    elif error.status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _read(request: web.Request) -> bytes:
    upload, body = request[UPLOAD], io.BytesIO()
    _check_size(request.content_length or 0)
    upload.hold.check(request.content_length or 0)
    try:
        with upload.arriving():
            async for piece in request.content.iter_any():
                _check_size(body.tell() + len(piece))
                upload.add(body.write(piece))
    except web.RequestPayloadError as error:
        raise ApiError("The body's transfer or content encoding is broken.") from error
    return body.getvalue()


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        reason = f"The body is over the limit of {MAX_BODY_BYTES} bytes."
        raise ApiError(reason, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _without_files(data: bytes) -> bytes:
    """Only the insides of strings are left out, wherever they are."""
    kept: list[bytes] = []
    at, room_bytes = 0, MAX_TEXT_BYTES
    while len(kept) < _MOST_FILES and (start := _FILE_START.search(data, at, at + room_bytes)):
        kept.append(data[at : start.end()])
        room_bytes -= len(kept[-1])
        at = end if (end := data.find(b'"', start.end())) >= 0 else len(data)
    if len(data) - at > room_bytes:
        reason = f"The body is over the limit of {MAX_TEXT_BYTES} bytes, not counting its images and videos."
        raise ApiError(reason, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return b"".join([*kept, data[at:]])


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        if not _SURROGATE_ESCAPE.search(data):
            raise
    # Clients that cut a string in the middle of an emoji send half of it, on every later turn too.
    text = json.dumps(json.loads(data), ensure_ascii=False)
    return msgspec.json.decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [node.values() if isinstance(node, dict) else node for node in level if type(node) in (dict, list)]
        if not containers:
            return
        level = [child for container in containers for child in container]
    raise RecursionError
