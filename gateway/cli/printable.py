"""Text from a model, a server or a file, made safe for a terminal."""

import re

# C0 and C1 controls but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Each character is dealt with alone, so the result doesn't depend on how a stream was cut."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r", ""))
