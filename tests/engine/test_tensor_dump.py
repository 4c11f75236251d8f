import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from baton.engine.tensor_dump import TensorDump
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.tiny import tiny_model


def assert_equal_to_transformers(steps, reference, tokens):
    """`steps` are the files that hold one sequence's positions, in order."""
    dumped = {name: torch.cat([load_file(path)[name] for path in steps]) for name in load_file(steps[0])}
    assert dumped["input_ids"].tolist() == tokens and dumped["positions"].tolist() == list(range(len(tokens)))
    with torch.inference_mode():
        embedded, first, final = reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        # Transformers gives the last layer's output only after the norm.
        dumped["normed"] = reference.model.norm(dumped["model.layers.1"])
    expected = {"model.embed_tokens": embedded, "model.layers.0": first, "model.norm": final, "normed": final}
    for name, states in expected.items():
        torch.testing.assert_close(dumped[name], states[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunks_and_decode_steps_are_dumped_as_transformers_computes_them_up_to_the_limit(device, tmp_path):
    reference = tiny_model("qwen3", tmp_path)
    loaded = load(tmp_path, device=device, dtype="float32")
    loaded.stepper.dump = TensorDump(tmp_path / "dump", most_steps=4)
    (prompt,) = random_prompts(30)
    (reply,) = generate(loaded, [prompt], new_tokens=6, chunk=20)
    assert_matches(reference, [reply], tolerance=1e-3)
    steps = sorted((tmp_path / "dump").iterdir())
    spans = [json.loads(safe_open(path, "pt").metadata()["spans"])[0] for path in steps]
    assert [(span["start"], span["end"]) for span in spans] == [(0, 20), (20, 30), (30, 31), (31, 32)]
    assert_equal_to_transformers(steps, reference, prompt + reply.tokens[:2])


@pytest.mark.parametrize(("most_bytes", "files", "reason"), [(30_000, 1, "limit of its size"), (1 << 30, 0, "write")])
def test_a_dump_that_is_too_large_or_cannot_be_written_ends_and_harms_no_reply(
    most_bytes, files, reason, tmp_path, caplog
):
    reference = tiny_model("llama", tmp_path)
    loaded = load(tmp_path)
    loaded.stepper.dump = TensorDump(tmp_path / "dump", most_steps=100, most_bytes=most_bytes)
    if not files:
        (tmp_path / "dump").rmdir()
    assert_matches(reference, generate(loaded, random_prompts(40), new_tokens=2, chunk=20))
    assert len(list(tmp_path.glob("dump/*"))) == files and reason in caplog.messages[-1]
