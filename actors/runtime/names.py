"""A model's name as part of a path."""

import re
from hashlib import blake2b


def file_name(model: str) -> str:
    """Its last part, for people to read, and a digest that tells it from any other."""
    readable = re.sub(r"[^\w.-]", "_", model.rstrip("/").rpartition("/")[2], flags=re.ASCII)[:64].lstrip(".-")
    return f"{readable}-{blake2b(model.encode(errors='replace'), digest_size=4).hexdigest()}"
