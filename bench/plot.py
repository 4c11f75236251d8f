"""Latency and throughput against load. Importing this needs matplotlib, from the extra `plot`."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from baton.bench.report import Report

UNITS = {"request rate": " (requests/s)", "trace speed": " (times as recorded)"}


def save_plot(report: Report, path: Path) -> None:
    draw(report).savefig(path, dpi=130)


def draw(report: Report) -> Figure:
    rows, targets = sorted(report.measurements, key=lambda row: row.level), report.targets
    levels = [row.level for row in rows]
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(report.title, parse_math=False)
    first, between, throughput = (figure.add_subplot(1, 3, index) for index in (1, 2, 3))
    _latency(first, levels, [row.first_token_s for row in rows], targets.first_token_s if targets else None)
    _latency(between, levels, [row.between_tokens_s for row in rows], targets.between_tokens_s if targets else None)
    throughput.plot(levels, [row.output_tokens_per_s for row in rows], "o-", label="all")
    if targets:
        goodput = [row.goodput.output_tokens_per_s for row in rows if row.goodput]
        throughput.plot(levels, goodput, "s--", color="tab:green", label="goodput")
    if failed := [row for row in rows if row.failures]:
        points = [row.level for row in failed], [row.output_tokens_per_s for row in failed]
        throughput.plot(*points, "x", color="tab:red", markersize=12, label="requests failed")
    names = "Time to first token (ms)", "Time between tokens (ms)", "Output tokens/s"
    for axes, name in zip((first, between, throughput), names, strict=True):
        if report.search and report.search.highest_met:
            axes.axvline(report.search.highest_met, color="gray", linestyle=":", label="highest that met")
        axes.set(title=name, xlabel=report.level_name + UNITS.get(report.level_name, ""))
        axes.set_xlim(0, levels[-1] * 1.05)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def _latency(axes: Axes, levels: list[float], summaries: list[dict[str, float]], target_s: float | None) -> None:
    for rank in ("p50", "p99"):
        axes.plot(levels, [summary.get(rank, math.nan) * 1000 for summary in summaries], "o-", label=rank)
    if target_s:
        axes.axhline(target_s * 1000, color="tab:red", linestyle="--", label="target")
