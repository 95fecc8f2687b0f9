"""Python values, read by the code that reads an HTTP body, so that both have the same checks and limits."""

import dataclasses
import json
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeVar

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import MAX_BODY_BYTES, parse_json, validate

Schema = TypeVar("Schema")


def read(document: Mapping[str, object], schema: type[Schema]) -> Schema:
    """Raises ApiError."""
    fields = {}
    for name, value in document.items():
        try:
            data = b"null" if value is None else json.dumps(value, default=_plain, allow_nan=False).encode()
            if len(data) > MAX_BODY_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BODY_BYTES} bytes")
            fields[name] = parse_json(b'{"value":%b}' % data)["value"]
        except (ApiError, TypeError, ValueError, RecursionError) as error:
            raise ApiError(f"`{name}` can't be used: {error}", name) from None
    return validate(fields, schema)


def check_keywords(subject: str, given: Mapping[str, object], known: type) -> None:
    """Only a type checker holds `**options` to their TypedDict."""
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(f"{subject} has no option {name!r}. It has {', '.join(known.__annotations__)}.")


def _plain(value: Any) -> object:
    """Arrays, tensors, pydantic models and dataclasses, none of whose libraries need be imported."""
    if isinstance(value, type):
        if hasattr(value, "model_json_schema"):
            return value.model_json_schema()
    elif hasattr(value, "tolist"):
        return value.tolist()
    elif hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    elif dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)  # type: ignore[arg-type]
    elif isinstance(value, Mapping):
        return dict(value)
    elif isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")
