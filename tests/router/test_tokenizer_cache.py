import json

from baton.router import tokenizer_export
from baton.router.tokenizer_export import cached_export
from tests.router.text_models import write_model


def test_an_export_is_reused_until_a_file_changes_or_the_cache_is_damaged(tmp_path, monkeypatch):
    folder, exports, export = write_model("qwen2", tmp_path), [], tokenizer_export.export_tokenizer
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenizer_export, "export_tokenizer", lambda folder: exports.append(folder) or export(folder))
    first = cached_export(folder)
    assert (cached_export(folder), len(exports)) == (first, 1)

    [cached] = (tmp_path / "cache").rglob("*.json")
    cached.write_text(first[:-9])
    assert (cached_export(folder), len(exports)) == (first, 2)

    (folder / "chat_template.jinja").write_text("another")
    assert json.loads(cached_export(folder))["chat_templates"] == {"default": "another"}


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    folder = write_model("qwen2", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert json.loads(cached_export(folder))["special_tokens"]["bos_token"] == "<s>"
