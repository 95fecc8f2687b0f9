"""What the gateway makes up for an answer: its seed, and the ids of its parts."""

import secrets
from hashlib import blake2b


def seed_or_drawn(seed: int | None) -> int:
    return secrets.randbits(53) if seed is None else seed  # As many bits as JavaScript reads exactly.


def derived_id(prefix: str, *place: object) -> str:
    """The same whenever the answer is made again, if `place` is."""
    return f"{prefix}_{blake2b(repr(place).encode(), digest_size=12).hexdigest()}"
