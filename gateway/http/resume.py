"""Event ids, from which any server with the same fingerprint can take up a stream with nothing stored.

An id is `1.NONCE.SEED.CREATED.DIGEST.FINGERPRINT.COUNTS`. The answer is generated again from the seed and the time,
and the events that the counts cover are left out. There is a count for each choice, since choices interleave
differently from one run to the next, and one for the closing events. DIGEST is of the body, and then of the
prompt's files if it has any.
"""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Self

from xxhash import xxh3_64_hexdigest

from greenroom.gateway.draws import derived_id, seed_or_drawn
from greenroom.gateway.errors import ApiError
from greenroom.messages.adapters import Adapter
from greenroom.messages.media import Medium

HEADER = "Last-Event-ID"

_EVENT_ID = re.compile(
    r"1\.(?P<nonce>[0-9a-f]{24})\.(?P<seed>-?\d{1,19})\.(?P<created_s>\d{1,10})\.(?P<digest>[0-9a-f]{16})"
    r"(?P<media>([0-9a-f]{16})?)\.(?P<fingerprint>[\w-]+)\.(?P<counts>\d{1,9}(-\d{1,9})*)",
    re.ASCII,
)


@dataclass
class Ticket:
    """All that the gateway fixes about a request, and how much of its stream the client has."""

    nonce: str
    seed: int
    created_s: int
    digest: str
    fingerprint: str
    seen: tuple[int, ...] = ()
    adapter: Adapter | None = None
    media: str = ""

    @classmethod
    def issue(cls, body: bytes, seed: int | None, fingerprint: str, adapter: Adapter | None = None) -> Self:
        digest = xxh3_64_hexdigest(body)  # Quick, since a body with a video in it is long.
        fingerprint += f"-lora-{adapter.digest[:16]}" if adapter else ""
        return cls(secrets.token_hex(12), seed_or_drawn(seed), int(time.time()), digest, fingerprint, adapter=adapter)

    def resumed(self, last_event_id: str, lanes: int) -> "Ticket":
        """The ticket of the stream that this request, which must be the same again, goes on with."""
        found = _EVENT_ID.fullmatch(last_event_id)
        if not found or not -(1 << 63) <= int(found["seed"]) < 1 << 63:
            raise ApiError(f"{HEADER} is not the id of an event that Greenroom sent.", HEADER)
        seen = tuple(map(int, found["counts"].split("-")))
        if found["fingerprint"] != self.fingerprint:
            reason = f"The stream came from {found['fingerprint']}, and {self.fingerprint} would give other tokens."
            raise ApiError(reason, HEADER, status=HTTPStatus.CONFLICT, code="fingerprint_mismatch")
        if found["digest"] != self.digest or len(seen) != lanes:
            reason = f"{HEADER} belongs to a different request."
            raise ApiError(reason, HEADER, status=HTTPStatus.CONFLICT, code="request_mismatch")
        seed, created_s = int(found["seed"]), int(found["created_s"])
        return replace(self, nonce=found["nonce"], seed=seed, created_s=created_s, seen=seen, media=found["media"])

    def witness(self, media: Sequence[Medium]) -> None:
        """Once they are stored, and before any event. The same body may link to a file that has changed since."""
        digest = xxh3_64_hexdigest("".join(medium.digest for medium in media).encode()) if media else ""
        if self.seen and digest != self.media:
            reason = "A file that the request links to has changed since the stream began."
            raise ApiError(reason, HEADER, status=HTTPStatus.CONFLICT, code="request_mismatch")
        self.media = digest

    def derive_id(self, prefix: str, *place: int) -> str:
        """An id for a part of the answer, which is the same when the stream is resumed."""
        return derived_id(prefix, self.nonce, *place)

    @property
    def id_prefix(self) -> str:
        return f"1.{self.nonce}.{self.seed}.{self.created_s}.{self.digest}{self.media}.{self.fingerprint}."
