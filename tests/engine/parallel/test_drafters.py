"""A drafter that is a model, on rank 0 of several."""

import pytest
import torch

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.core.drafter import Order
from baton.engine.planning import forecast
from baton.engine.speculation.choice import ShadowDrafter
from baton.engine.tiers.host_pages import host_pages_for
from tests.engine.parallel.threads import thread_node
from tests.engine.test_speculation import DRAFTERS, MOST_DRAFTS, Prompter, flags_for, jobs_of, run
from tests.models.drive import SMALL, generate, load, random_prompts
from tests.models.heads import edit_config
from tests.models.ranks import ThreadRanks

PAGES = 24


def assert_drafts_as(reference, said):
    for history, tokens in said:
        assert reference.draft_logits(history, tokens).argmax(-1).tolist() == tokens


def copy_through_host_tiers(source, target):
    every = list(range(PAGES))
    theirs, ours = host_pages_for(source, PAGES), host_pages_for(target, PAGES)
    theirs.copy_down(every, every, None)
    for slot in every:
        ours.page(slot)[:] = theirs.page(slot)
    ours.copy_up(every, every, None)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("eagle3", {"tp_size": 2}),
        ("eagle with half a page", {"tp_size": 4}),
        ("eagle with a tied embedding", {"pp_size": 2}),
        ("draft whose layers share pages", {"tp_size": 2, "pp_size": 2}),
    ],
)
def test_ranks_draft_as_transformers_does_and_trade_pages_with_one_rank(name, layout, tmp_path):
    reference = DRAFTERS[name][1](tmp_path / "target", tmp_path / "own")
    flags = flags_for(name, tmp_path) | {"deterministic": True, "kv_tokens": 16 * PAGES}
    alone = load(tmp_path / "target", **flags)
    with thread_node(tmp_path / "target", **flags, **layout) as (ranks, _, pages):
        assert (ranks.page_shape, ranks.stepper.shadow.name) == (alone.page_shape, alone.stepper.shadow.name)
        nodes = (ranks, pages), (alone, alone.pool)
        for seed, ((sender, source), (receiver, target)) in enumerate((nodes, nodes[::-1])):
            # A pipeline cuts the long prompt into parts.
            sequences = [reply.sequence for reply in generate(sender, random_prompts(100, 5, seed=seed), 1, seed=seed)]
            copy_through_host_tiers(source, target)
            drafts = ShadowDrafter(receiver).draft([Order(sequence, MOST_DRAFTS) for sequence in sequences])
            assert_drafts_as(reference, zip((list(each.tokens) for each in sequences), drafts, strict=True))

        jobs = jobs_of(random_prompts(17, 3, seed=2), 12, logprobs=True)
        plain, sequences = run(alone, jobs)
        prompter = Prompter(ShadowDrafter(ranks), [list(sequence.tokens) for sequence in sequences])
        drafted, sequences = run(ranks, jobs, prompter)
    assert drafted == plain and all(sequence.draft_tokens_accepted for sequence in sequences)
    assert_drafts_as(reference, prompter.said)


def test_a_pipeline_refuses_a_head_if_only_the_config_ties_the_embedding(tmp_path):
    DRAFTERS["eagle"][1](tmp_path / "target", tmp_path / "own")
    edit_config(tmp_path / "target", tie_word_embeddings=True)
    with pytest.raises(StartError, match="last stage of --pp-size 2, which lacks the model's embedding"):
        ThreadRanks(tmp_path / "target", **flags_for("eagle", tmp_path), pp_size=2)


def test_rank_0_alone_has_room_for_the_drafter_and_lends_it_with_its_pool(tmp_path, monkeypatch):
    DRAFTERS["eagle"][1](tmp_path / "target", tmp_path / "own")
    flags = flags_for("eagle", tmp_path) | {"tp_size": 2}
    first, other = ThreadRanks(tmp_path / "target", **flags).shares
    assert first.pool.shape == other.pool.shape == other.pool_memory.shape == (2, 128, 2, 1, 16, 16)
    assert first.shadow.pool.shape == (2, 128, 2, 2, 16, 16) and other.shadow is None
    planned = forecast(Settings(model=str(tmp_path / "target"), **(SMALL | flags)), 0)
    assert planned.pool_bytes == first.pool.nbytes + first.shadow.pool.nbytes

    # A loan frees the storage of the tensor that it is given, and later restores that tensor's size.
    monkeypatch.setattr("baton.engine.share.GpuLoan", lambda pool, *_: pool)
    lent = first.loan(None)
    assert lent.nbytes == planned.pool_bytes
    assert {pool.untyped_storage().data_ptr() for pool in (first.pool, first.shadow.pool)} == {lent.data_ptr()}


def test_warming_up_again_leaves_the_drafters_pages_as_they_were(tmp_path):
    DRAFTERS["eagle"][1](tmp_path / "target", tmp_path / "own")
    with thread_node(tmp_path / "target", **flags_for("eagle", tmp_path), tp_size=2) as (ranks, _, _):
        pools = ranks.pool.normal_(), ranks.stepper.shadow.pool.normal_()
        before = [pool.clone() for pool in pools]
        with ranks.stepper.borrowing_first_page():
            assert not any(pool[:, 0].any() for pool in pools)
        assert all(map(torch.equal, pools, before))
