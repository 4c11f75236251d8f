import json

import pytest
from click.testing import CliRunner

from baton.bench.chaos.model import write_model
from baton.cli.handoff import handoff


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_transport_is_timed_between_real_engines(device, tmp_path):
    write_model(tmp_path)
    flags = ["--load-format=dummy", f"--device={device}", "--input-len=200", "--rounds=1"]
    result = CliRunner().invoke(handoff, [str(tmp_path), *flags, f"--json={tmp_path / 'rows'}"], catch_exceptions=False)
    rows = json.loads((tmp_path / "rows").read_text())
    assert [row["transport"] for row in rows] == ["ipc", "tcp"] and "transfer hidden" in result.output
    for row in rows:
        assert row["size_bytes"] == 3 * 208 * 2 * 2 * 64 * (4 if device == "cpu" else 2)
        assert min(row["transfer_s"], row["limit_s"], row["overlap"]["prefill_s"]) > 0
