"""The two benchmarks of speculation, on a tiny model."""

import re

from click.testing import CliRunner

from baton.bench.steps import DECODE_STEPS, Case, Steps
from baton.cli.engine_bench import _cases, speculation
from baton.cluster.settings import Settings
from tests.e2e.rollouts import chat_model

SMALL = ["--device=cpu", "--threads=1", "--kv-tokens=1024", "--max-running-requests=16"]


def test_every_step_of_a_case_with_drafts_verifies_them_all(tmp_path):
    bench = Steps(Settings(model=str(chat_model(tmp_path)), device="cpu", threads=1, kv_tokens=1024))
    rows, forward = [], bench.model.runner.forward
    bench.model.runner.forward = lambda plan: (rows.append(len(plan.token_ids)), forward(plan))
    timed = next(bench.rounds(Case(*_cases("2x40d4")[0])))
    rows.clear()
    timed()
    assert rows == [2 * 5] * DECODE_STEPS


def test_the_command_reports_both_sides(tmp_path):
    folder = str(chat_model(tmp_path))
    flags = ["--speculative-algorithm=draft", f"--speculative-draft-model-path={folder}", "--speculative-always"]
    shown = CliRunner().invoke(speculation, [folder, *SMALL, *flags, "--new-tokens=7"], catch_exceptions=False).output
    assert len(re.findall(r"tokens/s .* 4 of 4 drafts kept; the same 7 tokens", shown)) == 2, shown
