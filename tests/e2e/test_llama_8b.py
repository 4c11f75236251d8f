"""The Llama-3.1-8B shape on one GPU, as a prefill and a decode process joined by CUDA IPC."""

import os
import random
import signal

import pytest
import torch

from tests.e2e.calls import ADMIN_KEY, LLAMA_8B_SHAPE, body, exact, generate, generate_all, total
from tests.running import http, running_cluster

pytestmark = pytest.mark.gpu

VOCAB = range(128_256)
REQUEST = body(random.Random(0).choices(VOCAB, k=500), 24, seed=1, temperature=0.8, top_p=0.95, presence_penalty=0.2)


@pytest.fixture(scope="module")
def cluster():
    flags = ["--load-format=dummy", "--deterministic", "--transport=ipc", "--no-restart", "--kv-tokens=65536"]
    with running_cluster(LLAMA_8B_SHAPE, *flags, f"--admin-key={ADMIN_KEY}") as cluster:
        yield cluster


def test_1000_runs_under_changing_load_give_one_answer(cluster):
    rng, answers = random.Random(1), []
    while len(answers) < 1000:
        # A new salt misses the cache, and an old one hits it.
        runs = [REQUEST | {"cache_salt": str(rng.randrange(300))} for _ in range(rng.choice([1, 3, 20, 90]))]
        others = [
            body(rng.choices(VOCAB, k=rng.randint(1, 2000)), rng.randint(1, 40)) for _ in range(rng.randint(0, 9))
        ]
        answers += map(exact, generate_all(cluster, others + runs)[len(others) :])
    assert len(set(answers)) == 1 and len(set(answers[0][0])) > 10
    assert total(cluster, "decode", "prompt_tokens_computed") == 0


def test_a_trainer_gets_the_memory_and_a_resume_waits_for_it_to_give_it_back(cluster):
    def lend(verb):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        return http.post(f"{cluster.url}/{verb}_memory_occupation", json={}, headers=headers)

    answer, free_bytes = exact(generate(cluster, REQUEST)), torch.cuda.mem_get_info()[0]
    lend("release").raise_for_status()
    # Twice 16 GB of weights and 8.6 of pool.
    trainer = torch.ones(free_bytes + int(49e9), dtype=torch.uint8, device="cuda")
    refused = lend("resume")
    assert refused.is_error and "memory on cuda:0" in refused.json()["message"]
    del trainer
    torch.cuda.empty_cache()
    lend("resume").raise_for_status()
    assert exact(generate(cluster, REQUEST)) == answer
    assert total(cluster, "decode", "prompt_tokens_computed") == 0


def test_a_killed_nodes_memory_comes_back_and_the_answer_stays(cluster):
    answer = exact(generate(cluster, REQUEST))
    free_bytes = torch.cuda.mem_get_info()[0]
    os.kill(cluster.nodes("prefill")[0]["pid"], signal.SIGKILL)
    # The weights alone are 16 GB; the pool, which the decode node had mapped, is another 8.6.
    cluster.wait_until(lambda: torch.cuda.mem_get_info()[0] - free_bytes > 24.5e9, 20)
    assert exact(generate(cluster, REQUEST | {"cache_salt": "after"})) == answer
