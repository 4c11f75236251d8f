"""A run's figures, as JSON and as a table."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from baton.bench.measure import Measurement, Targets
from baton.bench.search import Bounds
from baton.bench.step_limit import StepLimit
from baton.bench.table import format_table
from baton.bench.workload import Workload

Shape = Literal["waves", "closed loop", "poisson", "trace"]
LEVEL_NAMES: dict[Shape, str] = {
    "waves": "concurrency",
    "closed loop": "concurrency",
    "poisson": "request rate",
    "trace": "trace speed",
}
STEP_NOTE = "Step: the time per token while every stream of a wave was decoding."
NOTABLE_SEND_DELAY_S = 0.05


@dataclass(frozen=True)
class Report:
    workload: Workload
    measurements: list[Measurement]
    limit: StepLimit | None
    why_no_limit: str | None
    load: Shape = "waves"
    targets: Targets | None = None
    search: Bounds | None = None

    @property
    def level_name(self) -> str:
        return LEVEL_NAMES[self.load]

    @property
    def title(self) -> str:
        work = self.workload
        if work.trace_file:
            parts = [Path(work.trace_file).name]
        else:
            parts = [f"{work.input_len} tokens in", f"{work.output_len} out"]
        if work.length_scale != 1:
            parts.append(f"lengths x {work.length_scale:g}")
        if work.shared_prefix_len:
            parts.append(f"{work.shared_prefixes} x {work.shared_prefix_len} shared")
        if self.load in ("closed loop", "poisson"):
            parts.append(self.load.replace("poisson", "Poisson"))
        return f"{work.model}: {', '.join(parts)}, seed {work.seed}"

    def to_json(self) -> dict[str, Any]:
        rows = []
        for measurement in self.measurements:
            limit_s, share = self._against_limit(measurement)
            row = asdict(measurement) | {"step_limit_s": limit_s, "share_of_limit": share}
            rows.append({self.level_name.replace(" ", "_"): row.pop("level")} | row)
        return asdict(self) | {"measurements": rows}

    def to_text(self) -> str:
        rows = [self._row(each) for each in self.measurements]
        table = format_table([*zip(*rows[0], strict=True), *(list(row.values()) for row in rows)])
        notes = [*self._limit_notes(), *self._row_notes(), *self._target_notes()]
        return "\n".join([self.title, "", table, "", *notes]).rstrip()

    def _against_limit(self, measurement: Measurement) -> tuple[float | None, float | None]:
        if self.limit is None or measurement.window is None:
            return None, None
        limit_s = self.limit.step_s(measurement.window.context_tokens)
        return limit_s, limit_s / measurement.window.step_s

    def _row(self, each: Measurement) -> dict[tuple[str, str], str]:
        """The cells, under their two lines of heading."""
        row = {
            ("", self.level_name): f"{each.level:g}",
            ("", "failed"): f"{sum(each.failures.values())}/{each.requests}",
        }
        latencies = {"first token": each.first_token_s}
        if self.load == "waves":
            latencies["per token"] = each.per_token_s
        if self.load != "waves" or self.targets:
            latencies["between"] = each.between_tokens_s
        for name, times_s in latencies.items():
            row |= {(name, f"{rank} ms"): _ms(times_s.get(rank)) for rank in ("p50", "p99")}
        row["output", "tokens/s"] = f"{each.output_tokens_per_s:.1f}"
        if self.load == "waves":
            limit_s, share = self._against_limit(each)
            row["step", "ms"] = _ms(each.window.step_s if each.window else None)
            row["limit", "ms"] = _ms(limit_s)
            row["share", "of limit"] = "-" if share is None else f"{share:.0%}"
        else:
            row["", "requests/s"] = f"{each.requests_per_s:.2f}"
        if each.goodput:
            row["goodput", "requests/s"] = f"{each.goodput.requests_per_s:.2f}"
            row["", "targets"] = "met" if each.meets_targets else "missed"
        return row

    def _limit_notes(self) -> list[str]:
        if self.load != "waves":
            return []
        if not (limit := self.limit):
            return [STEP_NOTE, f"The limit is unavailable: {self.why_no_limit}."]
        return [
            STEP_NOTE,
            f"Limit: ({limit.weight_bytes / 1e9:.3f} GB of weights + {limit.kv_bytes_per_token} B for each token of"
            f" context) / {limit.copy_bytes_per_s / 1e9:.1f} GB/s, the copy bandwidth of {limit.device} just now.",
        ]

    def _row_notes(self) -> list[str]:
        notes = []
        for each in self.measurements:
            at = f"At {self.level_name} {each.level:g},"
            notes += [f"{at} {count} failed: {error}" for error, count in list(each.failures.items())[:5]]
            if self.load == "waves" and each.window is None and not each.failures:
                notes.append(f"{at} the streams never all decoded together; try a larger --output-len or KV pool.")
            if each.cached_tokens:
                notes.append(f"{at} {each.cached_tokens} of {each.input_tokens} prompt tokens were cache hits.")
            if (delay_s := each.send_delay_s["max"]) > NOTABLE_SEND_DELAY_S:
                notes.append(f"{at} this client fell behind, and sent requests up to {delay_s * 1000:.0f} ms late.")
        return notes

    def _target_notes(self) -> list[str]:
        if not (targets := self.targets):
            return []
        limits = {"to the first token": targets.first_token_s, "between tokens": targets.between_tokens_s}
        stated = " and ".join(f"{limit_s * 1000:g} ms {name}" for name, limit_s in limits.items() if limit_s)
        notes = [f"Targets: no failure, and at p{targets.percentile:g} at most {stated}."]
        if bounds := self.search:
            name, met, missed = self.level_name, bounds.highest_met, bounds.lowest_missed
            if met is None:
                notes.append(f"No {name} met the targets, down to {missed:g}.")
            elif missed is None:
                notes.append(f"Every {name} met the targets, up to {met:g}; start higher, or send more requests.")
            else:
                notes.append(f"The highest {name} that met the targets is {met:g}; {missed:g} missed them.")
        return notes


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.2f}"
