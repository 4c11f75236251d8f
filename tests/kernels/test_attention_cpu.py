import random

import pytest
import torch

from baton.kernels.attention import attention
from tests.kernels.attention_cases import Sequences


def test_chunks_of_any_length_match_the_reference_under_any_window():
    sequences, rng = Sequences("cpu", [300, 300], heads=4, kv_heads=2, head_dim=32, page_size=4), random.Random(0)
    for length in range(1, 50):
        step = [(sequence, start, start + length) for sequence, start in enumerate(rng.sample(range(250), 2))]
        window = rng.choice([None, 1, 15, 16, 17, 63, 64, 65, 80, 130])
        sequences.assert_right(sequences.attend(step, window=window), step, window=window)


@pytest.mark.parametrize("step", [[(0, 99, 100)], [(0, 0, 100)]], ids=["decode", "chunk"])
def test_scores_far_apart_neither_overflow_nor_vanish(step):
    sequences = Sequences("cpu", [100])
    expected = sequences.reference(step, scale=30).float()
    torch.testing.assert_close(sequences.attend(step, scale=30), expected, rtol=0, atol=1e-3)


def test_a_page_outside_the_cache_is_refused():
    sequences, step = Sequences("cpu", [40]), [(0, 39, 40)]
    with pytest.raises(IndexError, match="outside"):
        attention(sequences.queries(step), sequences.cache[:-1], sequences.builder.build(sequences.spans(step)))
