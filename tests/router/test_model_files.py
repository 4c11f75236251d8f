import pytest

from baton.cluster.errors import StartError
from baton.cluster.model_files import has_tokenizer, model_digest


def test_the_digest_follows_the_content_and_not_the_layout(tmp_path):
    digests = []
    for text in ('{"a": 1, "b": {"c": 2}}', '{\n "b": {"c":2},\n "a":1}\n', '{"a": 1, "b": {"c": 3}}'):
        (tmp_path / "config.json").write_text(text)
        digests.append(model_digest(tmp_path))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("content", [None, b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000], ids=range(6))
def test_an_unreadable_config_stops_the_start(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartError, match=r"config\.json"):
        model_digest(tmp_path)


def test_a_tokenizer_needs_a_vocabulary(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert not has_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert has_tokenizer(tmp_path)
