"""A report as a picture. This needs the `bench` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from greenroom.gateway.bench.report import Report, Result, Spread

_PERCENTILES = {"p50": ("o", "#08519c"), "p90": ("s", "#4292c6"), "p99": ("^", "#e6550d")}


def plot(report: Report, path: Path) -> None:
    results = report.results
    figure = Figure(figsize=(12, 1.9 + 0.36 * len(results)), layout="constrained")
    figure.suptitle(f"{report.model} at {report.url}", parse_math=False)
    throughput, first, between = figure.subplots(1, 3, sharey=True)
    _draw_throughput(throughput, results)
    _draw_times(first, "Time to first token", [result.first_token_ms for result in results])
    _draw_times(between, "Time between tokens", [result.inter_token_ms for result in results])
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower right", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def _draw_throughput(axes: Axes, results: Sequence[Result]) -> None:
    colors = ["#cb181d" if result.failed else "#4292c6" for result in results]
    bars = axes.barh(range(len(results)), [result.tokens_per_s for result in results], color=colors)
    failures = [f" ({result.failed} of {result.requests} failed)" if result.failed else "" for result in results]
    labels = [f"{result.tokens_per_s:,.1f}{failed}" for result, failed in zip(results, failures, strict=True)]
    axes.bar_label(bars, labels, padding=3)
    axes.set_yticks(range(len(results)), [result.label for result in results])
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set(title="Throughput", xlabel="output tokens/s (prompt tokens/s for prefill)")


def _draw_times(axes: Axes, title: str, spreads: Sequence[Spread | None]) -> None:
    rows = {row: spread for row, spread in enumerate(spreads) if spread}
    for row, spread in rows.items():
        axes.plot([spread.p50, spread.p99], [row, row], color="#bdbdbd", zorder=1)
    for name, (marker, color) in _PERCENTILES.items():
        axes.scatter(
            [getattr(spread, name) for spread in rows.values()], list(rows), None, color, marker=marker, label=name
        )
    if rows and max(spread.p99 for spread in rows.values()) > 10 * min(spread.p50 for spread in rows.values()):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", alpha=0.3)
    axes.set(title=title, xlabel="ms")
