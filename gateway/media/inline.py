"""A file that is written out in a `data:` URL."""

import binascii
import io
import re

from greenroom.gateway.errors import ApiError

_HEAD = re.compile(r"data:[^,]{0,500};base64,", re.IGNORECASE)
_BLOCK_CHARACTERS = 1 << 20  # Decoding holds the interpreter's lock, which the event loop gets between blocks.
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_inline(url: str) -> io.BytesIO:
    """The media type is ignored, since clients often guess it. Padding and line breaks may be there or not."""
    if not (head := _HEAD.match(url)):
        raise ApiError("A data URL must have the form `data:MEDIA_TYPE;base64,DATA`.")
    file, rest = io.BytesIO(), b""
    try:
        for start in range(head.end(), len(url), _BLOCK_CHARACTERS):
            block = rest + url[start : start + _BLOCK_CHARACTERS].encode().translate(_FROM_URL_SAFE, b" \t\r\n=")
            whole = len(block) - len(block) % 4
            file.write(binascii.a2b_base64(block[:whole], strict_mode=True))
            rest = block[whole:]
        file.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise ApiError("The file's data is not valid base64.") from None
    return file
