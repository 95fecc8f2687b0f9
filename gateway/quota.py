"""How much of something the open requests may hold together, and each one's part of it."""

from collections import Counter
from http import HTTPStatus
from typing import Self

from greenroom.gateway.errors import ApiError

SMALL_BYTES = 64 << 10  # So much is never refused, or a few large uploads would lock out every chat.


class Quota:
    def __init__(self, most: int, unit: str, tenants: int) -> None:
        self.most = most
        self._unit = unit
        self._share = most // max(1, tenants)
        self._held: Counter[str | None] = Counter()

    def check(self, tenant: str | None, amount: int) -> None:
        """A tenant within its share gets in regardless, or one that took it all would lock the others out."""
        is_within_share = self._share < self.most and self._held[tenant] + amount <= self._share
        if self._held.total() + amount > self.most and not is_within_share:
            reason = f"The server is overloaded: it holds at most {self.most} {self._unit}."
            raise ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE, code="overloaded")

    def add(self, tenant: str | None, amount: int) -> None:
        self._held[tenant] += amount


class Hold:
    """Some bytes of a quota, until the block ends. Those that it starts with exist already, and may overdraw it."""

    def __init__(self, quota: Quota, tenant: str | None, size_bytes: int = 0) -> None:
        self._quota = quota
        self._tenant = tenant
        self.size_bytes = size_bytes

    def __enter__(self) -> Self:
        self._quota.add(self._tenant, self.size_bytes)
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def another(self) -> "Hold":
        return Hold(self._quota, self._tenant)

    def check(self, size_bytes: int) -> None:
        if size_bytes > self._quota.most:
            reason = f"The request is over the {self._quota.most} bytes that this server holds of all requests."
            raise ApiError(reason, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if size_bytes > SMALL_BYTES:
            self._quota.check(self._tenant, size_bytes - self.size_bytes)

    def resize(self, size_bytes: int) -> None:
        if size_bytes > self.size_bytes:
            self.check(size_bytes)
        self._quota.add(self._tenant, size_bytes - self.size_bytes)
        self.size_bytes = size_bytes
