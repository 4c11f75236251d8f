"""A cluster whose pages cross NIXL's TCP path."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.e2e.calls import body, exact, generate, generate_all, idle_nodes, total
from tests.running import running_cluster, wait_until


def prompt(length, salt):
    return body(random.Random(length).choices(range(256), k=length), 20) | {"cache_salt": salt}


def test_answers_are_equal_across_the_hand_off_and_through_a_sender_killed_in_its_midst(tiny_text_model):
    flags = ["--transport=nixl", "--deterministic", "--device=cpu", "--chunked-prefill-size=16", "--no-restart"]
    lengths, long = [17, 100, 333], 1900
    with running_cluster(tiny_text_model, *flags, env={"UCX_TLS": "tcp"}) as cluster:
        handed_off = generate_all(cluster, [prompt(length, "first") for length in [*lengths, long]])
        assert "come over nixl" in cluster.log()
        assert total(cluster, "decode", "kv_tokens_received") == sum(lengths) + long
        assert total(cluster, "decode", "prompt_tokens_computed") == 0

        [sender], [receiver] = cluster.nodes("prefill"), cluster.nodes("decode")
        [engine] = psutil.Process(sender["pid"]).children()

        def is_under_way():
            """Lets the sender run only in short bursts, so that it cannot finish the prompt unseen."""
            engine.resume()
            psutil.wait_procs([engine], 0.005)
            engine.suspend()
            return cluster.nodes("prefill")[0]["prompt_tokens_computed"] > sender["prompt_tokens_computed"] + 32

        with ThreadPoolExecutor(1) as thread:
            interrupted = thread.submit(generate, cluster, prompt(long, "second"))
            try:
                wait_until(is_under_way)
            finally:
                engine.kill()

        # The decode node is alone now, and computes every prompt itself.
        computed = [*generate_all(cluster, [prompt(length, "second") for length in lengths]), interrupted.result()]
        assert list(map(exact, computed)) == list(map(exact, handed_off))
        [survivor] = [node for node in idle_nodes(cluster) if node["role"] == "decode"]
        assert survivor["pid"] == receiver["pid"] and survivor["prompt_tokens_computed"] == sum(lengths) + long
