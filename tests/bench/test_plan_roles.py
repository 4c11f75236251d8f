import json
from pathlib import Path

from click.testing import CliRunner

from baton.cli.main import baton

COSTS = Path(__file__).parents[2] / "bench/shapes/llama-3.1-8b.h100.json"


def test_auto_roles_carry_an_alternating_load_that_their_first_split_does_not(tmp_path):
    # At 8 requests a second, the first takes 1.2 prefill nodes, and the second 1.3 decode nodes of four slots.
    given = ["plan", f"--costs={COSTS}", "--ttft-target=1000", "--itl-target=20", "--max-running-requests=4", "--json"]
    for name, (prompt, reply) in {"prompts": (6000, 2), "replies": (100, 100)}.items():
        (tmp_path / name).write_text(json.dumps({"timestamp": 0, "input_length": prompt, "output_length": reply}))
        given.append(f"--trace-file={tmp_path / name}")
    given += ["--request-rate=8", "--alternate-every=20", "--local-prefill=never"]

    def run(*flags):
        return CliRunner().invoke(baton, [*given, *flags])

    def trial(*flags):
        return json.loads(run("--prefill=1", "--decode=2", *flags).stdout)["trials"][0]

    fixed, auto = trial(), trial("--auto-roles")
    assert fixed["changes"] is None and [prefill for _, prefill in auto["changes"]] == [2, 1]
    assert auto["good_share"] > fixed["good_share"] + 0.15
    assert "--auto-roles needs --nodes or --decode" in run("--auto-roles").output
