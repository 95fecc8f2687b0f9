"""Who is let in: bounds on the queue and on its bytes, and each tenant's rate."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

from greenroom.gateway.errors import ApiError
from greenroom.gateway.quota import Quota
from greenroom.messages.config import Options


class Allowance:
    """So much a minute for each tenant, refilled evenly. A whole minute's may be spent at once."""

    def __init__(self, unit: str, per_minute: int | None, clock: Callable[[], float]) -> None:
        self._unit = unit
        self._per_minute = per_minute
        self._clock = clock
        self._full_at_s: defaultdict[str, float] = defaultdict(lambda: -math.inf)

    def check(self, tenant: str) -> None:
        if self._per_minute and (wait_s := self._full_at_s[tenant] + 60 / self._per_minute - 60 - self._clock()) > 1e-6:
            raise ApiError(
                f"This key is over its limit of {self._per_minute} {self._unit} a minute.",
                status=HTTPStatus.TOO_MANY_REQUESTS,
                code="rate_limit_exceeded",
                retry_after_s=math.ceil(wait_s),
            )

    def spend(self, tenant: str, count: int) -> None:
        """This may run into debt, since tokens are counted only as they are used."""
        if self._per_minute:
            self._full_at_s[tenant] = max(self._full_at_s[tenant], self._clock()) + count * 60 / self._per_minute


class Admission:
    def __init__(self, options: Options, tenants: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.requests = Allowance("requests", options.rate_limit_requests, clock)
        self.tokens = Allowance("tokens", options.rate_limit_tokens, clock)
        self.most = options.max_num_queued_reqs
        self.bodies = Quota(options.max_buffered_bytes, "bytes of requests", tenants)
        self.replies = Quota(options.max_buffered_bytes, "bytes of replies that clients have yet to read", tenants)
        self._sequences = Quota(self.most, "sequences", tenants)

    def enter(self, tenant: str, sequences: int, *, counted: bool = True) -> None:
        """Unless this raises, `leave` must follow."""
        if sequences > self.most:
            raise ApiError(f"This server holds at most {self.most} sequences, and the request has {sequences}.", "n")
        if counted:
            self.requests.check(tenant)
        self.tokens.check(tenant)
        self._sequences.check(tenant, sequences)
        self.requests.spend(tenant, counted)
        self._sequences.add(tenant, sequences)

    def leave(self, tenant: str, sequences: int) -> None:
        self._sequences.add(tenant, -sequences)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A request that waits for its model to load counts as one sequence. Together they have a tenant's share."""
        self._sequences.check(None, 1)
        self._sequences.add(None, 1)
        try:
            yield
        finally:
            self._sequences.add(None, -1)
