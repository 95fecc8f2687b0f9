"""Content parts that hold a Pillow image or a file's bytes, as the parts that a request's body would have."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from greenroom.gateway.errors import ApiError

# transformers' types of part, and vLLM's. Each has its value in the field of the same name.
_LINKS = {"image": "image_url", "image_pil": "image_url", "video": "video_url"}
_PNG_MODES = ("1", "L", "LA", "I", "I;16", "P", "RGB", "RGBA")


def inlined(messages: Any) -> Any:
    """What isn't well formed is left as it is, for the schema to refuse."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        {**message, "content": list(map(_part, message["content"]))}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in messages
    ]


def _part(part: Any) -> Any:
    match part:
        case {"type": str(kind)} if kind in _LINKS:
            return {**part, kind: None, "type": _LINKS[kind], _LINKS[kind]: _url(kind, part.get(kind))}
    return part


def _url(kind: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if kind != "video" and hasattr(value, "getexif"):
        value = _png(value)
    if not isinstance(value, bytes | bytearray | memoryview):
        forms = "a file's bytes" if kind == "video" else "a Pillow image, a file's bytes"
        raise ApiError(f"A part of type `{kind}` needs {forms} or a URL in `{kind}`.", "messages")
    return "data:;base64," + base64.b64encode(value).decode()


def _png(image: Any) -> bytes:
    """No pixel is lost, and a photograph is still turned upright."""
    file = io.BytesIO()
    try:
        plain = image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
        plain.save(file, "PNG", compress_level=1, exif=image.getexif())
    except (OSError, ValueError) as error:
        raise ApiError(f"The image can't be read: {error}", "messages") from error
    return file.getvalue()
