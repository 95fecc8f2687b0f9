"""A multipart form with one file, read within limits."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.intake import MAX_FILE_BYTES

MAX_FIELD_BYTES = 32 << 10
MAX_PARTS = 256

_READ_BYTES = 1 << 18


class Upload(NamedTuple):
    file: bytes
    fields: dict[str, str | list[str]]  # One that was named `x[]` is the list `x`.


async def read_upload(request: web.Request) -> Upload:
    if request.content_type != "multipart/form-data":
        raise ApiError("The body must be multipart/form-data, with the audio as its `file`.")
    file, lists = None, dict[str, list[str]]()
    fields: dict[str, str | list[str]] = {}
    try:
        async for name, part in _parts(request):
            if name != "file":
                text = (await _read(part, name, MAX_FIELD_BYTES)).decode()
                if name.endswith("[]"):
                    lists.setdefault(name[:-2], []).append(text)
                elif text:
                    fields[name] = text
            elif file is None:
                file = await _read(part, name, MAX_FILE_BYTES)
            else:
                raise ApiError("A request may have only one `file`.", "file")
    except UnicodeDecodeError as error:
        raise ApiError("A field of the form is not UTF-8.") from error
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
        raise ApiError("The multipart body is broken or cut short.") from error
    if not file:
        raise ApiError("The form has no `file`." if file is None else "The audio file is empty.", "file")
    return Upload(file, fields | lists)


async def _parts(request: web.Request) -> AsyncIterator[tuple[str, BodyPartReader]]:
    reader = await request.multipart()
    for _ in range(MAX_PARTS + 1):
        if (part := await reader.next()) is None:
            return
        if not (isinstance(part, BodyPartReader) and part.name):
            raise ApiError("Each part of the form must be a field with a name.")
        yield part.name, part
    raise ApiError(f"The form has more than {MAX_PARTS} parts.")


async def _read(part: BodyPartReader, name: str, most_bytes: int) -> bytes:
    chunks, size_bytes = [], 0
    while not part.at_eof():
        chunks.append(await part.read_chunk(_READ_BYTES))
        if (size_bytes := size_bytes + len(chunks[-1])) > most_bytes:
            raise ApiError(f"`{name[:100]}` is over the limit of {most_bytes} bytes.", name[:100])
    return b"".join(chunks)
