import pytest

from baton.cli.flag_checks import check_flags
from baton.cli.main import server_command
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.lora_flags import starting_adapters, target_modules


def settings(*args):
    return Settings(**server_command("decode").make_context("decode", ["base", *args]).params)


def test_adapters_are_named_by_words_commas_repeats_or_a_file(tmp_path):
    (tmp_path / "list.yaml").write_text("lora-paths: [a=x, team/y]")
    (tmp_path / "map.yaml").write_text("lora-paths: {a: x, team/y: team/y}")
    for args in (
        ["--lora-paths", "a=x", "team/y", "--threads", "1"],
        ["--lora-paths=a=x,team/y"],
        ["--lora-paths", "a=x", "--lora-paths", "team/y"],
        *(["--config", str(file)] for file in tmp_path.iterdir()),
    ):
        passed_on = f"--lora-paths={settings(*args).lora_paths}"  # as `baton up` does
        assert starting_adapters(settings(passed_on)) == [("a", "x"), ("team/y", "team/y")]
    (spaced := tmp_path / "my runs, 2").mkdir()
    assert starting_adapters(settings("--lora-paths", f"a={spaced}", "b=y")) == [("a", str(spaced)), ("b", "y")]
    assert target_modules(settings("--lora-target-modules", "o_proj", "gate_up_proj")) == {
        "o_proj",
        "gate_proj",
        "up_proj",
    }


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--max-lora-rank 8", "--max-lora-rank does nothing without"),
        ("--enable-lora --lora-target-modules lm_head", "not 'lm_head'"),
        ("--lora-paths a=x a=y", "'a' twice"),
        ("--lora-paths a=", "NAME=PATH"),
        ("--lora-paths", "is empty"),
        ("--lora-paths base=x", "model's own name"),
        ("--lora-paths a b --max-loaded-loras 1", "above --max-loaded-loras"),
    ],
)
def test_lora_flags_that_cannot_work_are_refused_by_name(args, cause):
    with pytest.raises(StartError, match=cause):
        check_flags("decode", settings(*args.split()))
