"""What a plan tried, and the latency of each run that ended. Importing this needs matplotlib, from the extra `plot`."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton.bench.planning.report import PlanReport
from baton.bench.planning.sizing import Trial


def save_plot(report: PlanReport, path: Path) -> None:
    draw(report).savefig(path, dpi=110)


def draw(report: PlanReport) -> Figure:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(report.title, parse_math=False)
    tried, first, between = (figure.add_subplot(1, 3, index) for index in (1, 2, 3))
    _tried(tried, report)
    ended = [trial for trial in report.ordered_trials() if trial.outcome.ended == trial.outcome.requests]
    labels, targets = (
        [f"{trial.split if trial.changes is None else 'auto'}\n{trial.offered_per_s:.3g}/s" for trial in ended],
        report.targets,
    )
    _latency(first, labels, [trial.outcome.first_token_s for trial in ended], targets.first_token_s)
    _latency(between, labels, [trial.outcome.between_tokens_s for trial in ended], targets.between_tokens_s)
    first.set_title("Time to first token (ms)")
    between.set_title("Time between tokens (ms)")
    return figure


def _tried(axes: Axes, report: PlanReport) -> None:
    one_load = len({trial.level for trial in report.trials}) == 1

    def mark(trials: list[Trial], form: str, label: str, **style: object) -> None:
        heights = [trial.split.decode if one_load else trial.offered_per_s for trial in trials]
        axes.plot([trial.split.prefill for trial in trials], heights, form, label=label, **style)  # type: ignore[arg-type]

    fixed = [trial for trial in report.trials if trial.changes is None]
    if report.auto_roles:
        axes.axhline(report.auto_roles.offered_per_s, color="tab:blue", linestyle="--", label="--auto-roles")
    mark([trial for trial in fixed if trial.outcome.meets_targets], "o", "met", color="tab:green")
    mark([trial for trial in fixed if not trial.outcome.meets_targets], "x", "missed", color="tab:red")
    if report.question and report.answer:
        mark(list(filter(None, report.answer)), "o", report.question, color="black", fillstyle="none", markersize=14)
    axes.set(title="Targets", xlabel="prefill nodes", ylabel="decode nodes" if one_load else "requests/s")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _latency(axes: Axes, labels: list[str], summaries: list[dict[str, float]], target_s: float | None) -> None:
    for rank in ("p50", "p90", "p99"):
        axes.plot([summary.get(rank, math.nan) * 1000 for summary in summaries], "o", label=rank)
    if target_s:
        axes.axhline(target_s * 1000, color="tab:red", linestyle="--", label="target")
    axes.set_xticks(range(len(labels)), labels, fontsize="small")
    axes.set(xlabel="prefill + decode nodes, and requests/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
