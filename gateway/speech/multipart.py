"""A multipart form with one file, read within limits."""

import re
from collections.abc import AsyncIterator
from email.message import Message
from typing import NamedTuple

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.upload import UPLOAD, Upload
from greenroom.gateway.media.intake import MAX_FILE_BYTES

MAX_FIELD_BYTES = 32 << 10
MAX_PARTS = 256

_READ_BYTES = 1 << 18
_ITEM = re.compile(r"(\w+)\[\d*\]")


class Parts(NamedTuple):
    file: bytes
    fields: dict[str, str | list[str]]  # One that was named `x[]` or `x[0]` is in the list `x`.


async def read_upload(request: web.Request) -> Parts:
    if request.content_type != "multipart/form-data":
        raise ApiError("The body must be multipart/form-data, with the audio as its `file`.")
    with request[UPLOAD].arriving():
        return await _read_form(request, request[UPLOAD])


async def _read_form(request: web.Request, upload: Upload) -> Parts:
    file, lists = None, dict[str, list[str]]()
    fields: dict[str, str | list[str]] = {}
    try:
        async for name, part in _parts(request):
            if name != "file":
                text = (await _read(part, name, MAX_FIELD_BYTES, upload)).decode()
                if item := _ITEM.fullmatch(name):
                    lists.setdefault(item[1], []).append(text)
                elif text:
                    fields[name] = text
            elif file is None:
                file = await _read(part, name, MAX_FILE_BYTES, upload)
            else:
                raise ApiError("A request may have only one `file`.", "file")
    except UnicodeDecodeError as error:
        raise ApiError("A field of the form is not UTF-8.") from error
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
        raise ApiError("The multipart body is broken or cut short.") from error
    if not file:
        raise ApiError("The form has no `file`." if file is None else "The audio file is empty.", "file")
    return Parts(file, fields | lists)


async def _parts(request: web.Request) -> AsyncIterator[tuple[str, BodyPartReader]]:
    reader = await request.multipart()
    for _ in range(MAX_PARTS + 1):
        if (part := await reader.next()) is None:
            return
        if not (isinstance(part, BodyPartReader) and (name := _name_of(part))):
            raise ApiError("Each part of the form must be a field with a name.")
        yield name, part
    raise ApiError(f"The form has more than {MAX_PARTS} parts.")


def _name_of(part: BodyPartReader) -> str | None:
    """aiohttp gives up on the whole header if the file's name has two semicolons, or a space and no quotes."""
    headers = Message()
    headers["Content-Disposition"] = part.headers.get("Content-Disposition", "")
    name = headers.get_param("name", header="Content-Disposition")
    return name if isinstance(name, str) else None


async def _read(part: BodyPartReader, name: str, most_bytes: int, upload: Upload) -> bytes:
    chunks, size_bytes = [], 0
    while not part.at_eof():
        chunks.append(await part.read_chunk(_READ_BYTES))
        upload.add(len(chunks[-1]))
        if (size_bytes := size_bytes + len(chunks[-1])) > most_bytes:
            hint = " The audio's field must be named `file`." if name not in ("file", "prompt") else ""
            raise ApiError(f"`{name[:100]}` is over the limit of {most_bytes} bytes.{hint}", name[:100])
    return b"".join(chunks)
