"""The figures. `Report` is the layout of the JSON file."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import msgspec

from greenroom.gateway.bench.client import Timing

FORMAT_VERSION = 1

HEADER = (
    f"{'':52}{'first token, ms':>24}{'between tokens, ms':>24}\n"
    f"{'workload':<20}{'requests':>8}{'failed':>7}{'req/s':>7}{'tokens/s':>10}" + f"{'p50':>8}{'p90':>8}{'p99':>8}" * 2
)


class Spread(msgspec.Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Result(msgspec.Struct):
    workload: str
    offered_per_s: float | None  # The rate of Poisson arrivals.
    requests: int
    failed: int
    errors: dict[str, int]
    short: int  # Answers with fewer tokens than were asked for.
    seconds: float
    prompt_tokens: int | None
    output_tokens: int
    requests_per_s: float
    tokens_per_s: float
    first_token_ms: Spread | None
    inter_token_ms: Spread | None

    @property
    def label(self) -> str:
        if self.offered_per_s is None:
            return "poisson, all at once" if self.workload == "poisson" else self.workload
        return f"{self.workload}, {self.offered_per_s:g}/s"

    def rows(self) -> list[str]:
        """Its row of the table, and what went wrong."""
        row = f"{self.label:<20}{self.requests:>8}{self.failed:>7}{self.requests_per_s:>7.2f}{self.tokens_per_s:>10.1f}"
        for spread in (self.first_token_ms, self.inter_token_ms):
            row += "".join(f" {ms:>7.1f}" for ms in (spread.p50, spread.p90, spread.p99)) if spread else f"{'-':>8}" * 3
        notes = [f"  {count} failed: {error}" for error, count in self.errors.items()]
        return [row, *notes, *([f"  {self.short} ended with fewer tokens than were asked for"] if self.short else [])]


class Report(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    greenroom_version: str
    url: str
    model: str
    seed: int
    scale: float
    prompts: Literal["token_ids", "text"]
    ignore_eos: bool
    results: list[Result]


def summarize(
    name: str, timings: Sequence[Timing], seconds: float, offered_per_s: float | None, prefill_tokens: int | None
) -> Result:
    """A failed request adds its time and no tokens. With `prefill_tokens`, it is the prompts' tokens that count."""
    good = [timing for timing in timings if timing.error is None]
    output_tokens = sum(timing.output_tokens for timing in good)
    counted = sum(timing.prompt_tokens or prefill_tokens for timing in good) if prefill_tokens else output_tokens
    return Result(
        workload=name,
        offered_per_s=offered_per_s,
        requests=len(timings),
        failed=len(timings) - len(good),
        errors=dict(Counter(timing.error for timing in timings if timing.error is not None).most_common()),
        short=sum(timing.short for timing in good),
        seconds=seconds,
        prompt_tokens=sum(timing.prompt_tokens or 0 for timing in good) or None,
        output_tokens=output_tokens,
        requests_per_s=len(good) / seconds,
        tokens_per_s=counted / seconds,
        first_token_ms=_spread([timing.arrivals_s[0] - timing.sent_s for timing in good]),
        inter_token_ms=_spread([later - earlier for timing in good for earlier, later in pairwise(timing.arrivals_s)]),
    )


def _spread(times_s: Sequence[float]) -> Spread | None:
    if not times_s:
        return None
    times_ms = [time_s * 1000 for time_s in times_s]
    cuts = statistics.quantiles(times_ms, n=100, method="inclusive") if len(times_ms) > 1 else times_ms * 99
    return Spread(*(round(ms, 3) for ms in (statistics.fmean(times_ms), cuts[49], cuts[89], cuts[98], max(times_ms))))
