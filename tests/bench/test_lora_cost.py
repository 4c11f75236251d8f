from click.testing import CliRunner

from baton.cli.engine_bench import lora
from baton.engine.adapters import Adapters
from tests.models.tiny import tiny_model


def test_the_timed_streams_take_every_adapter_in_turn(tmp_path, monkeypatch):
    tiny_model("llama", tmp_path)
    prepare, mixes = Adapters.prepare, set()

    def watched(self, spans, *args):
        mixes.add((len(spans), len({span.sequence.adapter for span in spans})))
        return prepare(self, spans, *args)

    monkeypatch.setattr(Adapters, "prepare", watched)
    monkeypatch.setattr("baton.bench.steps.DECODE_STEPS", 6)
    for limit in ("copy_bandwidth", "matmul_rate"):  # slow to measure, and not in this report
        monkeypatch.setattr(f"baton.bench.steps.{limit}", lambda *args: 1.0)
    flags = ["--device=cpu", "--threads=1", "--kv-tokens=1024", "--adapters=3", "--rank=2", "--cases=4x8,900x900"]
    header, timed, refused = CliRunner().invoke(lora, [str(tmp_path), *flags]).stdout.splitlines()
    assert header.startswith("3 adapters of rank 2") and timed.endswith("of the base's throughput")
    assert "does not fit" in refused and (4, 3) in mixes
