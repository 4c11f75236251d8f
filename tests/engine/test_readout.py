"""What a real engine reports about a prompt, against Transformers."""

import numpy as np
import pytest
import torch

from baton.engine import readout
from baton.engine.core.outbox import Outbox
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.proto.node_pb2 import POOLING_LAST, POOLING_MEAN, Job, Readout, Sampling
from tests.models.drive import load, random_prompts
from tests.models.tiny import tiny_model

[PROMPT] = random_prompts(90)
ASKED = Sampling(logprobs=True, top_logprobs=3, listed_tokens=[7, 2], hidden_states=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def models(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference = tiny_model("llama", folder)
    loaded = load(folder, device=request.param, dtype="auto", deterministic=True)
    return loaded, reference(torch.tensor([PROMPT]), output_hidden_states=True), reference


class Node:
    def __init__(self, loaded, chunk_tokens=256, pages=64):
        self.scheduler = Scheduler(PagePool(pages, 16), chunk_tokens, 8)
        self.engine = Engine(self.scheduler, loaded.runner)
        self.outbox = Outbox()

    def submit(self, attempt, prompt=PROMPT, new_tokens=0, **fields):
        job = Job(
            attempt=attempt, tokens=prompt, prompt_length=len(prompt), max_length=len(prompt) + new_tokens, **fields
        )
        self.scheduler.submit(Sequence(job, 0))

    def step(self):
        for sequence, sampled in self.engine.collect(self.engine.launch(0)).tokens:
            self.outbox.emit(sequence, sampled)

    def finish(self, attempt):
        while self.scheduler.sequences or self.engine.busy:
            self.step()
        return [output for output in self.outbox.take().frames[""].outputs if output.attempt == attempt]

    def run(self, **fields):
        self.submit(1, **fields)
        return self.finish(1)


def assert_close(loaded, actual, expected):
    actual = np.frombuffer(actual, "<f4") if isinstance(actual, bytes) else np.array(actual)
    np.testing.assert_allclose(actual, expected.flatten().numpy(), atol=0.4 if loaded.pool.is_cuda else 2e-4, rtol=0)


@pytest.mark.parametrize("first", [1, 40, 89])
def test_prompt_logprobs_are_right_in_chunks_and_on_a_cache_hit(models, first, monkeypatch):
    loaded, expected, _ = models
    monkeypatch.setattr(readout, "BLOCK_ROWS", 16)
    ask = {"sampling": ASKED, "readout": Readout(logprobs_from=first)}
    [whole], node = Node(loaded).run(**ask), Node(loaded, chunk_tokens=21)
    [cold], [warm] = node.run(**ask), node.run(**ask)
    assert whole.no_token and whole.prompt == cold.prompt == warm.prompt
    assert (cold.cached_tokens, warm.cached_tokens) == (0, (first - 1) // 16 * 16)
    rows = expected.logits[0].log_softmax(-1)
    assert_close(loaded, whole.prompt.logprobs, rows[first - 1 : -1].gather(1, torch.tensor(PROMPT[first:])[:, None]))
    assert_close(loaded, whole.prompt.top_logprobs, rows[first - 1 : -1].topk(3).values)
    assert_close(loaded, [*whole.prompt.listed, *whole.listed_logprobs], rows[first - 1 :, [7, 2]])


def test_scoring_a_reply_gives_its_sampled_logprobs_and_states_bit_for_bit(models):
    node = Node(models[0])
    outputs = node.run(new_tokens=12, sampling=ASKED)
    history = PROMPT + [output.token for output in outputs]
    [scored] = node.run(prompt=history, sampling=ASKED, readout=Readout(logprobs_from=90, hidden_states=True))
    assert list(scored.prompt.logprobs) == [output.logprob for output in outputs]
    assert scored.prompt.hidden_states[89 * 256 : -256] == b"".join(output.hidden_state for output in outputs)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_scoring_needs_only_the_temperature_of_a_filtered_and_penalised_reply(models, temperature):
    loaded, _, reference = models
    asked = {"logprobs": True, "top_logprobs": 3, "listed_tokens": [7, 2], "logprob_temperature": temperature}
    drawn = {"temperature": 0.7, "top_p": 0.8, "top_k": 40, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    node = Node(loaded)
    node.submit(0, PROMPT[:50], new_tokens=20, sampling=ASKED)
    outputs = node.run(new_tokens=24, sampling=Sampling(**asked, **drawn, bias_tokens=[9], biases=[4], seed=3))
    history = PROMPT + [output.token for output in outputs]
    scoring = Node(loaded, chunk_tokens=37)
    [scored] = scoring.run(prompt=history, sampling=Sampling(**asked), readout=Readout(logprobs_from=90))
    assert list(scored.prompt.logprobs) == [output.logprob for output in outputs]
    assert list(scored.prompt.top_logprobs) == [value for output in outputs for value in output.top_logprobs]
    assert list(scored.prompt.listed) == [value for output in outputs for value in output.listed_logprobs]
    rows = (reference(torch.tensor([history])).logits[0, 89:-1] / (temperature or 1)).log_softmax(-1)
    assert_close(loaded, scored.prompt.logprobs, rows.gather(1, torch.tensor(history[90:])[:, None]))


@pytest.mark.parametrize("pooling", [POOLING_LAST, POOLING_MEAN])
def test_hidden_states_and_poolings_ignore_chunks_and_neighbours(models, pooling):
    loaded, expected, _ = models
    hidden = expected.hidden_states[-1][0]
    [whole], node = Node(loaded).run(readout=Readout(pooling=pooling, hidden_states=True)), Node(loaded, 7)
    assert_close(loaded, whole.prompt.hidden_states, hidden)
    assert_close(loaded, whole.prompt.pooled, hidden[-1] if pooling == POOLING_LAST else hidden.mean(0))
    node.submit(0, PROMPT[:50], new_tokens=20)
    assert node.run(readout=Readout(pooling=pooling))[0].prompt.pooled == whole.prompt.pooled


def test_a_prompt_that_is_retracted_halfway_is_reported_whole(models):
    ask = {"sampling": ASKED, "readout": Readout(logprobs_from=1, hidden_states=True, pooling=POOLING_MEAN)}
    node = Node(models[0], chunk_tokens=16, pages=8)
    node.submit(1, **ask)
    for _ in range(3):
        node.step()
    node.submit(2, PROMPT[::-1], new_tokens=2, priority=1)
    [output] = node.finish(1)
    assert output.retractions == 1 and output.prompt == Node(models[0]).run(**ask)[0].prompt


def test_given_embeddings_stand_for_their_tokens(models):
    loaded, _, reference = models
    embeds = reference.get_input_embeddings().weight[PROMPT].numpy().tobytes()
    node = Node(loaded, chunk_tokens=37)
    node.submit(0, PROMPT[:9], new_tokens=30)
    given = node.run(prompt=[0] * 90, new_tokens=6, input_embeds=embeds, cache_namespace="embeds", sampling=ASKED)
    assert given == Node(loaded).run(new_tokens=6, sampling=ASKED)
