import pytest
import torch

from baton.engine.lending import LendingError, move_in_place, tensors_in
from tests.models.drive import generate, load, random_prompts
from tests.models.tiny import tiny_model

WIDE = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 16384}
MIB = 2**20


def answers(loaded):
    return [reply.samples for reply in generate(loaded, random_prompts(70, 3, 150), new_tokens=6)]


def test_moved_tensors_keep_their_holders_values_and_views():
    joined = torch.arange(24.0).view(6, 4).clone()
    with torch.inference_mode():
        frozen = torch.ones(3, dtype=torch.bfloat16)
    holder = {"parts": [joined[2:].t(), (joined.view(torch.int32), frozen)], "other": "text"}
    old_storage, expected = joined.untyped_storage(), joined.clone()
    move_in_place(list(tensors_in(holder)), torch.device("cpu"))
    old_storage.fill_(0)
    assert torch.equal(joined, expected) and frozen.tolist() == [1, 1, 1]
    holder["parts"][0].zero_()
    assert holder["parts"][1][0].count_nonzero() == 7 and not joined[2:].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_answers_the_same_without_the_memory_that_it_was_moved_from(dtype, tmp_path):
    tiny_model("qwen3", tmp_path, tie_word_embeddings=True)
    loaded = load(tmp_path, dtype=dtype)
    expected, tensors = answers(loaded), list(tensors_in(loaded.stepper.model))
    old_storages = [tensor.untyped_storage() for tensor in tensors]
    assert sum(storage.nbytes() for storage in old_storages) > (loaded.weight_bytes if dtype == "bfloat16" else 0)
    move_in_place(tensors, torch.device("cpu"))
    for storage in old_storages:
        storage.fill_(255)
    assert answers(loaded) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}, {"enable_lora": True}])
def test_a_gpu_is_lent_again_and_again_and_the_answers_stay(settings, tmp_path):
    tiny_model("llama", tmp_path, **WIDE)
    loaded = load(tmp_path, device="cuda", kv_tokens=65536, **settings)
    expected, held_bytes = answers(loaded), []
    for _ in range(3):
        before_bytes = torch.cuda.memory_allocated()
        loaded.loan.release(kv_cache=True, weights=True)
        assert before_bytes - torch.cuda.memory_allocated() >= loaded.pool.nbytes + loaded.weight_bytes
        loaded.loan.resume(kv_cache=False, weights=True)
        loaded.loan.resume(kv_cache=True, weights=False)
        assert answers(loaded) == expected
        held_bytes.append(torch.cuda.memory_allocated())
    assert held_bytes[2] <= held_bytes[0] + MIB

    pages = loaded.pool.view(torch.uint8).clone()
    loaded.loan.release(kv_cache=False, weights=True)
    loaded.loan.resume(kv_cache=False, weights=True)
    assert torch.equal(loaded.pool.view(torch.uint8), pages)


@pytest.mark.gpu
def test_a_resume_that_runs_out_of_memory_at_any_point_can_be_tried_again(tmp_path):
    tiny_model("llama", tmp_path, **WIDE)
    loaded = load(tmp_path, device="cuda", kv_tokens=65536)
    expected, total_bytes = answers(loaded), torch.cuda.mem_get_info()[1]
    loaded.loan.release(kv_cache=True, weights=True)
    released_bytes, failures = torch.cuda.memory_reserved(), 0
    try:
        for room_bytes in range(loaded.pool.nbytes - 8 * MIB, 2048 * MIB, 8 * MIB):
            # A limit that the driver's count of free memory does not show, as if another process were quicker.
            torch.cuda.set_per_process_memory_fraction((released_bytes + room_bytes) / total_bytes)
            try:
                loaded.loan.resume(kv_cache=True, weights=True)
                break
            except LendingError as error:
                assert "cannot take back" in str(error) and torch.cuda.memory_reserved() <= released_bytes + 24 * MIB
                failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures > 5 and answers(loaded) == expected
