"""A plan as a table and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from baton.bench.measure import Targets
from baton.bench.planning.profile import Profile
from baton.bench.planning.sizing import Answer, Trial
from baton.bench.table import format_table

REPORT_VERSION = 1


@dataclass(frozen=True)
class PlanReport:
    profile: Profile
    targets: Targets
    level_name: str
    # The trace's requests that no node could hold.
    left_out: int
    trials: list[Trial]
    # What the answer is the best at, such as "fewest nodes". Neither is there if the split was given.
    question: str | None
    answer: Answer | None
    # The highest load with --auto-roles, if that was searched for and found.
    auto_roles: Trial | None = None

    @property
    def title(self) -> str:
        return f"A projection for {self.profile.model} on {self.profile.device}"

    def ordered_trials(self) -> list[Trial]:
        return sorted(
            self.trials, key=lambda trial: (sum(trial.split), trial.changes is not None, trial.split, trial.level)
        )

    def to_text(self) -> str:
        headings: list[object] = [
            *("prefill + decode", self.level_name, "offered/s", "good", "targets", "requests/s", "tokens/s"),
            *("first p50", "p90", "p99", "between p50", "p90", "p99", "cached", "one cache"),
        ]
        rows = [headings, *map(_row, self.ordered_trials())]
        if not (self.targets.first_token_s or self.targets.between_tokens_s):
            rows = [[*row[:3], *row[5:]] for row in rows]
        lines = [f"{self.title}. Times are in ms.", format_table(rows, text_columns=1)]
        if self.left_out:
            lines.append(f"Left out: {self.left_out} of the requests, which are beyond a node's context or pool.")
        lines += (_changes_text(trial, self.level_name) for trial in self.ordered_trials() if trial.changes)
        if self.answer:
            lines += ["", f"The {self.question} with {self._targets_text()}:"]
            for name, trial in zip(("disaggregated", "not disaggregated"), self.answer, strict=True):
                lines.append(f"  {name}: {self._choice_text(trial) if trial else 'none that was tried'}")
            if any(trial.changes is not None for trial in self.trials):
                lines.append(f"  --auto-roles: {self._auto_text(self.answer.disaggregated)}")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        answer = self.answer and {name: each and _trial_json(each) for name, each in self.answer._asdict().items()}
        return {
            "version": REPORT_VERSION,
            "costs": msgspec.to_builtins(self.profile),
            "targets": asdict(self.targets),
            "level_name": self.level_name,
            "left_out": self.left_out,
            "trials": [_trial_json(trial) for trial in self.trials],
            "question": self.question,
            "answer": answer,
            "auto_roles": self.auto_roles and _trial_json(self.auto_roles),
        }

    def _targets_text(self) -> str:
        targets = self.targets
        limits = (targets.first_token_s, "to the first token"), (targets.between_tokens_s, "between tokens")
        within = " and ".join(f"{limit_s * 1000:g} ms {name}" for limit_s, name in limits if limit_s)
        return f"{targets.percentile:g}% of requests within {within}"

    def _auto_text(self, fixed: Trial | None) -> str:
        if (auto := self.auto_roles) is None:
            return "none that was tried"
        gain = f", {auto.level / fixed.level:.2f} times the best fixed split's" if fixed else ""
        return f"at {self.level_name} {auto.level:g} ({auto.offered_per_s:.3g} requests/s){gain}"

    def _choice_text(self, trial: Trial) -> str:
        nodes = f"--prefill {trial.split.prefill} --decode {trial.split.decode}"
        return f"{nodes}, at {self.level_name} {trial.level:g} ({trial.offered_per_s:.3g} requests/s)"


def _changes_text(trial: Trial, level_name: str) -> str:
    changes = ", ".join(f"{prefill} at {at_s:.0f} s" for at_s, prefill in trial.changes or ())
    return f"Prefill nodes with --auto-roles at {level_name} {trial.level:g}: {changes}."


def _trial_json(trial: Trial) -> dict[str, Any]:
    fields = asdict(trial)
    return fields.pop("split")._asdict() | fields.pop("outcome") | fields


def _row(trial: Trial) -> list[object]:
    outcome = trial.outcome
    head = [trial.layout, f"{trial.level:g}", f"{trial.offered_per_s:.2f}"]
    if trial.one_cache_tokens is None:
        return [*head, "-", "missed", *"-" * 10]
    summaries = outcome.first_token_s, outcome.between_tokens_s
    return [
        *head,
        f"{outcome.good_share:.1%}",
        "met" if outcome.meets_targets else "missed",
        f"{outcome.requests_per_s:.2f}",
        f"{outcome.output_tokens_per_s:,.0f}",
        *(f"{each[rank] * 1000:,.1f}" if each else "-" for each in summaries for rank in ("p50", "p90", "p99")),
        *(f"{tokens / outcome.input_tokens:.1%}" for tokens in (outcome.cached_tokens, trial.one_cache_tokens)),
    ]
