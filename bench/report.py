"""A run's figures, as JSON and as a table."""

from dataclasses import asdict, dataclass
from typing import Any

from baton.bench.load import Workload
from baton.bench.measure import Measurement
from baton.bench.step_limit import StepLimit
from baton.bench.table import format_table

HEADINGS = (
    ("", "", "first token", "first token", "per token", "per token", "output", "step", "limit", "share"),
    ("concurrency", "failed", "p50 ms", "p99 ms", "p50 ms", "p99 ms", "tokens/s", "ms", "ms", "of limit"),
)
STEP_NOTE = "Step: the time per token while every stream of a wave was decoding."


@dataclass(frozen=True)
class Report:
    workload: Workload
    measurements: list[Measurement]
    limit: StepLimit | None
    why_no_limit: str | None

    def to_json(self) -> dict[str, Any]:
        rows = []
        for measurement in self.measurements:
            limit_s, share = self._against_limit(measurement)
            rows.append(asdict(measurement) | {"step_limit_s": limit_s, "share_of_limit": share})
        return asdict(self) | {"measurements": rows}

    def to_text(self) -> str:
        load = self.workload
        title = f"{load.model}: {load.input_len} tokens in, {load.output_len} out, seed {load.seed}"
        table = format_table([*HEADINGS, *map(self._row, self.measurements)])
        return "\n".join([title, "", table, "", STEP_NOTE, *self._notes()])

    def _against_limit(self, measurement: Measurement) -> tuple[float | None, float | None]:
        if self.limit is None or measurement.window is None:
            return None, None
        limit_s = self.limit.step_s(measurement.window.context_tokens)
        return limit_s, limit_s / measurement.window.step_s

    def _row(self, each: Measurement) -> list[object]:
        limit_s, share = self._against_limit(each)
        return [
            each.concurrency,
            f"{sum(each.failures.values())}/{each.requests}",
            *(_ms(times_s.get(rank)) for times_s in (each.first_token_s, each.per_token_s) for rank in ("p50", "p99")),
            f"{each.output_tokens_per_s:.1f}",
            _ms(each.window.step_s if each.window else None),
            _ms(limit_s),
            "-" if share is None else f"{share:.0%}",
        ]

    def _notes(self) -> list[str]:
        if limit := self.limit:
            notes = [
                f"Limit: ({limit.weight_bytes / 1e9:.3f} GB of weights + {limit.kv_bytes_per_token} B for each token of"
                f" context) / {limit.copy_bytes_per_s / 1e9:.1f} GB/s, the copy bandwidth of {limit.device} just now."
            ]
        else:
            notes = [f"The limit is unavailable: {self.why_no_limit}."]
        for each in self.measurements:
            at = f"At concurrency {each.concurrency},"
            notes += [f"{at} {count} failed: {error}" for error, count in list(each.failures.items())[:5]]
            if each.window is None and not each.failures:
                notes.append(f"{at} the streams never all decoded together; try a larger --output-len or KV pool.")
            if each.cached_tokens:
                notes.append(f"{at} {each.cached_tokens} prompt tokens were cache hits.")
        return notes


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.2f}"
