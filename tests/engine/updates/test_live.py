"""An updated engine against one that started from the same checkpoint, and against Transformers."""

import json
import random
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save, save_file

from baton.client.trainer import safetensors_bytes
from baton.cluster.machine import free_host_bytes
from baton.engine.updates.cuda import OutOfReach
from baton.kernels.linear_cpu import PackedWeight
from baton.models.config import ModelError
from baton.proto.model_pb2 import CudaTensors
from baton.proto.node_pb2 import POOLING_CLASSIFIER
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.test_embedding_models import job, run, tiny_encoder
from tests.models.test_fp8 import CONFIGS, save_as_fp8
from tests.models.tiny import tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = random_prompts(3, 20)
Q, K, NORM = *(f"model.layers.1.self_attn.{name}_proj.weight" for name in "qk"), "model.norm.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def answers(loaded):
    return [reply.samples for reply in generate(loaded, PROMPTS, 3)]


def upload(loaded, pieces):
    staging = loaded.weights.begin_upload()
    for piece in pieces:
        staging.write(piece)
    return staging.finish()


def apply(loaded, staged):
    loaded.on_step_thread(lambda: loaded.weights.apply(staged))
    staged.close()
    assert loaded.weights.digest() == staged.digest


def assert_same(updated, started):
    assert answers(updated) == answers(started)
    assert updated.weights.digest() == started.weights.digest()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model("llama", path := tmp_path_factory.mktemp("model"), tie_word_embeddings=True)
    return path


@pytest.fixture(scope="module")
def unchanged(folder):
    """An engine that every test must leave as it was."""
    loaded = load(folder)
    before = answers(loaded), loaded.weights.digest()
    yield loaded
    assert (answers(loaded), loaded.weights.digest()) == before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "config", "flags", "stored_fp8"),
    [
        ("qwen2", {"tie_word_embeddings": True}, {}, None),
        ("qwen3", {}, {"dtype": "bfloat16"}, None),
        ("qwen2", {}, {"quantization": "fp8"}, None),
        ("llama", {}, {"quantization": "fp8"}, "fp8"),
    ],
)
def test_an_update_from_disk_or_from_a_peer_equals_a_start(device, family, config, flags, stored_fp8, tmp_path):
    tiny_model(family, tmp_path, **config)
    updated, peer = (load(tmp_path, device=device, load_format="dummy", **flags) for _ in range(2))
    if stored_fp8:
        save_as_fp8(tmp_path, CONFIGS[stored_fp8], by_row=False)
    started, before = load(tmp_path, device=device, **flags), answers(updated)
    staged = updated.weights.stage_folder(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert staged.whole
    assert answers(updated) == before != answers(started)
    apply(peer, upload(peer, updated.weights.export(staged)))
    apply(updated, staged)
    assert_same(updated, started)
    assert_same(peer, started)
    assert upload(peer, started.weights.export(None)).digest == staged.digest


def test_a_part_of_a_joined_projection_is_updated_alone_under_a_trainers_name(tmp_path):
    reference = tiny_model("qwen2", tmp_path, head_dim=12)  # k_proj ends inside a packed panel
    for parameter in reference.parameters():  # which starts narrow
        parameter.copy_(parameter.bfloat16())
    reference.save_pretrained(tmp_path)
    loaded, peer, state = load(tmp_path), load(tmp_path), reference.state_dict()
    changed = {K: state[K].mul_(-1.001), K.replace("weight", "bias"): state[K.replace("weight", "bias")].add_(1)}
    wrapped = {
        "module._orig_mod." + name.replace("self_attn", "_checkpoint_wrapped_module.self_attn"): tensor.double()
        for name, tensor in changed.items()
    }
    staged = upload(loaded, [save(wrapped | {"model.rotary_emb.inv_freq": torch.ones(4)})])
    assert not staged.whole
    assert upload(peer, loaded.weights.export(staged, whole=False)).digest == staged.digest
    apply(loaded, staged)
    assert_matches(reference, generate(loaded, PROMPTS, 3))
    reference.save_pretrained(tmp_path)
    assert_same(loaded, load(tmp_path))
    for name in (Q, K, NORM):
        read = loaded.weights.read(name, 19)
        assert np.frombuffer(read.data, "<f4").reshape(read.shape).tolist() == state[name][:19].tolist()


def test_a_tied_state_dict_is_taken_in_any_pieces_and_under_either_name(folder, unchanged, tmp_path):
    state = tiny_model("llama", tmp_path, tie_word_embeddings=True).state_dict()
    loaded, data, rng = load(folder, load_format="dummy"), safetensors_bytes(state), random.Random(0)
    cuts = sorted([0, 3, 8, 9, *rng.sample(range(len(data)), 200), len(data)])
    apply(loaded, upload(loaded, (data[a:b] for a, b in pairwise(cuts))))
    assert_same(loaded, unchanged)
    assert len({upload(loaded, [save({name: -state[name]})]).digest for name in (HEAD, EMBEDDING)}) == 1


def test_an_encoder_with_a_classifier_is_updated(tmp_path):
    state = tiny_encoder("BertForSequenceClassification", tmp_path, num_labels=3).state_dict()
    updated, started = load(tmp_path, load_format="dummy"), load(tmp_path)
    staged = upload(updated, [safetensors_bytes(state)])
    assert staged.digest == updated.weights.stage_folder(tmp_path).digest == started.weights.digest()
    apply(updated, staged)
    assert run(updated, [job(PROMPTS[1], POOLING_CLASSIFIER)]) == run(started, [job(PROMPTS[1], POOLING_CLASSIFIER)])


def test_the_digest_sees_where_each_number_is(folder, unchanged):
    q = load_file(folder / "model.safetensors")[Q]
    digests = [upload(unchanged, [safetensors_bytes({Q: each})]).digest for each in (q, q.flip(0), q.flip(1), -q)]
    assert digests[0] == unchanged.weights.digest()
    assert len(set(digests)) == 4


def test_a_packed_matrix_is_written_like_a_tensor_and_stays_as_small_as_it_can():
    generator, rng = torch.Generator().manual_seed(0), random.Random(0)
    plain = torch.randn(37, 5, generator=generator).bfloat16().float()
    packed, sizes = PackedWeight(plain, None), set()
    for _ in range(200):
        rows = slice(start := rng.choice([0, 16, rng.randrange(37)]), rng.choice([37, rng.randint(start + 1, 37)]))
        values = torch.randn(plain[rows].shape, generator=generator)
        plain[rows] = packed[rows] = values if rng.random() < 0.2 else values.bfloat16()
        assert torch.equal(packed[rows], plain[rows])
        assert torch.equal(packed.multiply(torch.eye(5)), plain.T)
        assert packed.nbytes == PackedWeight(plain, None).nbytes
        sizes.add(packed.nbytes)
    assert len(sizes) == 2


GOOD = save({NORM: torch.ones(64), Q: torch.ones(64, 64)})
BAD_UPLOADS = {
    "no tensor 'model.nrom.weight'; the nearest name is 'model.norm.weight'": {"model.nrom.weight": torch.ones(64)},
    r"has shape \[64, 32\], but the model's is \[64, 64\]": {Q: torch.ones(64, 32)},
    "is torch.int32": {Q: torch.ones(64, 64, dtype=torch.int32)},
    "did not start with it in FP8": {Q: torch.ones(64, 64).to(torch.float8_e4m3fn)},
    "holds NaN": {NORM: torch.ones(64), Q: torch.ones(64, 64).index_fill(0, torch.tensor(63), torch.nan)},
    "too large for the model's dtype": {NORM: torch.full((64,), -1e300, dtype=torch.float64)},
    "differ, but the model ties them": {HEAD: torch.ones(512, 64), EMBEDDING: torch.zeros(512, 64)},
    "given twice": {NORM: torch.ones(64), f"module.{NORM}": torch.ones(64)},
    "is an adapter's": {Q.replace("weight", "lora_A.weight"): torch.ones(8, 64)},
    "none of the model's tensors": {},
    "truncated: it ends in tensor": GOOD[:-1],
    "ends in its header": GOOD[:20],
    "goes on after its last tensor": GOOD + b"0",
    "not a safetensors file": b"PK\x03\x04 as torch.save begins",
}


@pytest.mark.parametrize("cause", BAD_UPLOADS)
def test_a_bad_upload_is_refused_with_its_cause(unchanged, cause):
    bad = BAD_UPLOADS[cause]
    with pytest.raises(ModelError, match=cause):
        upload(unchanged, [bad if isinstance(bad, bytes) else save(bad)])


def test_any_damage_to_a_header_is_refused_or_harmless(unchanged):
    rng, header_end = random.Random(0), 8 + int.from_bytes(GOOD[:8], "little")
    expected, refusals = upload(unchanged, [GOOD]).digest, 0
    for _ in range(300):
        data = bytearray(GOOD)
        data[rng.randrange(header_end)] = rng.choice(b'23456789-.e"[]{},: \xff\0')
        try:
            assert upload(unchanged, [bytes(data)]).digest == expected
        except ModelError:
            refusals += 1
    assert refusals > 200


def test_a_bad_folder_is_refused_with_its_cause(folder, unchanged, tmp_path):
    def refused(cause, path=tmp_path):
        with pytest.raises(ModelError, match=cause):
            unchanged.weights.stage_folder(path)
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)

    refused("has neither model.safetensors")
    refused("is not a folder", tmp_path / "absent")
    file, config = tmp_path / "model.safetensors", json.loads((folder / "config.json").read_text())
    file.write_bytes(file.read_bytes()[:-4])
    refused("model.safetensors is truncated")
    save_file({name: tensor for name, tensor in load_file(folder / file.name).items() if name != Q}, file)
    refused(f"lack tensor '{Q}'")
    for change, cause in [
        ({"num_hidden_layers": 3}, "num_hidden_layers = 3"),
        ({"rope_theta": 5.0, "rope_parameters": None}, "rope = "),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        refused(f"holds another model: its config gives {cause}")
    file.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {Q: "gone.safetensors"}}))
    refused("cannot read .*gone.safetensors")


def test_an_update_that_host_memory_cannot_hold_is_refused(folder, unchanged, monkeypatch, tmp_path):
    (tmp_path / "cgroup").write_text("0::/\n")
    for name, text in {"max": "9000", "current": "8000", "stat": "anon 7000\ninactive_file 500"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert free_host_bytes(tmp_path / "cgroup", tmp_path) == 1500
    monkeypatch.setattr("baton.engine.updates.staging.free_host_bytes", lambda: 1500)
    with pytest.raises(ModelError, match="more of host memory"):
        unchanged.weights.stage_folder(folder)


def test_an_export_ends_when_the_weights_change_under_it(folder):
    loaded = load(folder)
    staged = upload(loaded, [GOOD])
    exports = [loaded.weights.export(None), loaded.weights.export(staged)]
    for export in exports:
        next(export)
    apply(loaded, staged)
    for export in exports:
        with pytest.raises(ModelError, match="changed while"):
            next(export)


def test_cuda_tensors_are_out_of_a_cpus_reach(unchanged):
    with pytest.raises(OutOfReach, match="runs on a CPU"):
        unchanged.weights.stage_cuda(CudaTensors(tensors=[{"spec": {"name": NORM, "dtype": "float32", "shape": [64]}}]))
