import random
from array import array

import pytest
import torch

from baton.kernels.attention_work import HEADER_WORDS, SPLIT_WORDS
from baton.kernels.batch import BatchBuilder
from tests.kernels.attention_cases import InterpretedBuilder, Span

SETTINGS = {"heads": 4, "kv_heads": 2, "head_dim": 16, "page_size": 4, "dtype": torch.float32, "context_length": 20000}


def builder(kind=BatchBuilder, **changes):
    return kind(**{**SETTINGS, "device": torch.device("cpu"), "graph_rows": 8, **changes})


@pytest.mark.parametrize("kind", [BatchBuilder, InterpretedBuilder])
def test_rows_follow_the_spans_through_their_page_tables(kind):
    spans = [Span(5, 6, array("i", [9, 2, 7])), Span(2, 6, array("i", [4, 0])), Span(0, 1, array("i", [3]))]
    batch = builder(kind).build(spans, extra=array("i", [7, -1]))
    spans[0].pages.append(1)  # would raise if the batch still held the table's buffer
    assert batch.positions.tolist() == [5, 2, 3, 4, 5, 0]
    assert batch.slots.tolist() == [9, 18, 19, 0, 1, 12]
    assert batch.extra.tolist() == [7, -1]
    assert batch.positions.dtype == batch.slots.dtype == torch.int32


@pytest.mark.parametrize("exact", [False, True])
def test_padded_batches_share_addresses_and_grids(exact):
    graphs, rng, seen = builder(InterpretedBuilder, exact=exact), random.Random(0), set()
    table = array("i", range(5000))
    for ends in [[], [20000] * 8, *([rng.randint(1, 20000) for _ in range(rng.randint(1, 8))] for _ in range(50))]:
        batch = graphs.build([Span(end - 1, end, table) for end in ends], extra=[0] * 64, pad_to=8)
        assert batch.slots.tolist() == [end - 1 for end in ends] + [-1] * (8 - len(ends))
        plan = batch.work.plan
        assert batch.work.words[0] <= plan.partials
        tensors = (batch.positions, batch.slots, batch.extra, batch.work.arrivals, batch.work.words)
        seen.add((plan.split_programs, plan.partials, plan.blocks, *(tensor.data_ptr() for tensor in tensors)))
    assert len(seen) == 1


@pytest.mark.parametrize("exact", [False, True])
def test_splits_cover_each_row_once_and_come_longest_first(exact):
    rng, table = random.Random(0), array("i", range(5000))
    for _ in range(50):
        ends = [int(2 ** rng.uniform(0, 14)) for _ in range(rng.randint(1, 8))]
        plan, _, words = builder(InterpretedBuilder, exact=exact).build([Span(e - 1, e, table) for e in ends]).work
        splits = words[HEADER_WORDS:][: words[0] * SPLIT_WORDS].view(-1, SPLIT_WORDS)
        row, _, _, index, _, _, first, last, partial = splits.T
        assert ((last - first) / plan.split_tile.keys).ceil().diff().le(0).all()
        assert sorted((partial + index).tolist()) == list(range(len(splits)))
        for number, end in enumerate(ends):
            assert [*first[row == number].sort().values, end] == [0, *last[row == number].sort().values]


def test_a_refilled_batch_is_the_one_that_a_new_builder_gives_as_rows_grow():
    graphs, table = builder(InterpretedBuilder), array("i", range(5000))
    batch = graphs.build([], [0] * 8, pad_to=8)
    for end in range(120, 170):
        spans = [Span(end - 1, end, table), Span(3 * end - 1, 3 * end, table[::-1])]
        graphs.refill(spans, [end] * 8, 8, False)
        new = builder(InterpretedBuilder).build(spans, [end] * 8, pad_to=8)
        assert all(torch.equal(getattr(batch, name), getattr(new, name)) for name in ("positions", "slots", "extra"))
        assert torch.equal(batch.work.words.as_strided(new.work.words.shape, (1,)), new.work.words)


@pytest.mark.parametrize("exact", [False, True])
def test_padded_mixed_batches_share_addresses_and_grids(exact):
    graphs = builder(InterpretedBuilder, exact=exact, graph_rows=24, graph_tokens=512)
    rng, seen, table = random.Random(0), set(), array("i", range(5000))
    random_steps = ([rng.randint(1, 60) for _ in range(rng.randint(1, 8))] + [1] * 9 for _ in range(50))
    for sizes in [[], [512], [17] * 16 + [1] * 8, [1] * 24, *random_steps]:
        batch = graphs.build([Span(20000 - size, 20000, table) for size in sizes], [0] * 1024, pad_to=512, mixed=True)
        assert (batch.slots >= 0).tolist() == [True] * sum(sizes) + [False] * (512 - sum(sizes))
        plan = batch.work.plan
        assert batch.work.words[0] <= plan.partials and batch.work.words[1] <= plan.blocks
        tensors = (batch.positions, batch.slots, batch.extra, batch.work.arrivals, batch.work.words)
        seen.add((plan.split_programs, plan.partials, plan.blocks, *(tensor.data_ptr() for tensor in tensors)))
    assert len(seen) == 1
    for sizes in ([2] * 17, [1] * 25, [513]):
        with pytest.raises(ValueError, match="padded"):
            graphs.build([Span(0, size, table) for size in sizes], pad_to=512, mixed=True)


@pytest.mark.parametrize(
    ("start", "end", "pad_to", "cause"),
    [
        (3, 3, 0, "one position"),
        (0, 20001, 0, "20000"),
        (0, 9, 0, "page table"),
        (0, 2, 4, "padded"),
        (0, 1, 9, "padded"),
    ],
)
def test_a_bad_span_is_refused(start, end, pad_to, cause):
    with pytest.raises(ValueError, match=cause):
        builder().build([Span(start, end, array("i", [0, 1]))], pad_to=pad_to)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"heads": 5}, "heads"), ({"head_dim": 512}, "head_dim"), ({"dtype": torch.float64}, "float64")],
)
def test_an_unsupported_shape_is_refused_by_name(changes, cause):
    with pytest.raises(ValueError, match=cause):
        builder(**changes)
