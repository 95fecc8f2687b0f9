"""The fields with which chat and Responses ask to keep a prompt in the cache."""

from typing import Literal

import msgspec

Retention = Literal["in_memory", "24h"]

_RETENTIONS_S: dict[Retention | None, int] = {None: 0, "in_memory": 5 * 60, "24h": 24 * 3600}
_TTL_S = 30 * 60


class CacheOptions(msgspec.Struct, frozen=True):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: Literal["30m"] | None = None
    prewarm: bool | None = None

    def retention_s(self, retention: Retention | None) -> int:
        """How long to keep the whole prompt."""
        implicit = self.mode == "implicit" or (self.ttl and not self.mode)
        return max(_RETENTIONS_S[retention], _TTL_S if implicit else 0)


class CacheBreakpoint(msgspec.Struct, frozen=True):
    mode: Literal["explicit"]


def ttl_of(point: CacheBreakpoint | None) -> int:
    return _TTL_S if point else 0
