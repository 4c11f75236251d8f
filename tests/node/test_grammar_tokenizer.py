import pytest

from baton.cluster.settings import Settings
from baton.node.grammar_tokenizer import grammar_tokenizer
from tests.router.text_models import write_json


@pytest.mark.parametrize(
    ("architecture", "vocab_size", "at_start"),
    [("LlamaForCausalLM", 128_256, True), ("LlamaForCausalLM", 49_152, False), ("XLMRobertaModel", 250_002, False)],
)
def test_a_large_vocabulary_is_indexed_at_start_and_a_fault_waits_for_a_grammar(
    tmp_path, monkeypatch, architecture, vocab_size, at_start
):
    def load(folder):
        calls.append(folder)
        raise ValueError("no end token")

    calls = []
    monkeypatch.setattr("baton.node.grammar_tokenizer.load_grammar_tokenizer", load)
    write_json(tmp_path, "tokenizer")
    write_json(tmp_path, "config", architectures=[architecture], vocab_size=vocab_size)
    with grammar_tokenizer(Settings(model=str(tmp_path), device="cpu")) as load_tokenizer:
        pass
    assert len(calls) == at_start
    with pytest.raises(ValueError, match="no end token"):
        load_tokenizer()
    assert calls == [str(tmp_path)]
