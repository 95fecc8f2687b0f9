"""Messages as plain data. The debug commands use this and not the typed decoder, so that they read any version."""

import json
from collections.abc import Iterator
from typing import Any

import msgpack

_LONGEST_LIST = 8
_LONGEST_TEXT = 80


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False)


def request_ids(document: Any) -> Iterator[str]:
    if isinstance(document, dict):
        if isinstance(document.get("id"), str):
            yield document["id"]
        else:
            for value in document.values():
                yield from request_ids(value)
    elif isinstance(document, list) and document and isinstance(document[0], dict):
        for item in document:
            yield from request_ids(item)


def about(message: dict[str, Any], request_id: str) -> dict[str, Any] | None:
    """A message cut down to what concerns one request, or None if nothing does. A response's id covers its choices."""

    def concerns(document: Any) -> bool:
        return any(id_ == request_id or id_.startswith(f"{request_id}-") for id_ in request_ids(document))

    if not concerns(message):
        return None
    return {
        name: [item for item in value if concerns(item)]
        if isinstance(value, list) and any(request_ids(value))
        else value
        for name, value in message.items()
    }


def to_json(document: Any, indent: int | None = None) -> str:
    """ASCII only, so that no user's text can steer the terminal."""
    return json.dumps(_plain(document), indent=indent)


def one_line(message: dict[str, Any], *, full: bool = False) -> str:
    fields = (
        f"{name}={to_json(value if full else _brief(value))}" for name, value in message.items() if name != "type"
    )
    return " ".join((message["type"], *fields))


def _plain(document: Any) -> Any:
    if isinstance(document, dict):
        return {_plain(key): _plain(value) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [_plain(item) for item in document]
    return document.hex() if isinstance(document, bytes) else document


def _brief(document: Any) -> Any:
    if isinstance(document, dict):
        return {key: _brief(value) for key, value in document.items()}
    if isinstance(document, list):
        more = [f"... {len(document)} in all"] if len(document) > _LONGEST_LIST else []
        return [*map(_brief, document[:_LONGEST_LIST]), *more]
    if isinstance(document, str) and len(document) > _LONGEST_TEXT:
        return document[:_LONGEST_TEXT] + "..."
    return document
