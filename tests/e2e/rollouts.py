"""What the tests of adapters and weight updates share: admin calls, replies that last, and Transformers' logprobs."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.e2e.calls import ADMIN_KEY, body, logprobs, stream
from tests.models.tiny import tiny_model
from tests.router.text_models import write_model
from tests.running import http, running_cluster, wait_until

TEMPERATURE = 0.8
# Sleeping makes a tiny model's replies last, and takes no processor time.
DAWDLING = """
import os, time

def dawdle(logits, prompt, output, params):
    if os.path.exists(params["while"]):
        time.sleep(params["seconds"])
    return logits
"""


def chat_model(folder):
    """A tiny Qwen2 whose vocabulary has room for its chat template's tokens."""
    tiny_model("qwen2", write_model("qwen2", folder), vocab_size=320)
    return folder


@contextlib.contextmanager
def rollout_cluster(model, folder, *flags, env=None):
    (folder / "dawdling.py").write_text(DAWDLING)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    own = ["--device=cpu", "--deterministic", "--logit-processors=dawdle=dawdling:dawdle", f"--admin-key={ADMIN_KEY}"]
    with running_cluster(model, *own, *flags, env={"PYTHONPATH": path} | (env or {})) as cluster:
        yield cluster


def admin(cluster, path, payload=None, **options):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"} | options.pop("headers", {})
    return http.post(cluster.url + path, json=payload, headers=headers, **options)


def change(cluster, path, **payload):
    response = admin(cluster, path, payload)
    assert response.status_code == 200, response.text
    return response.json()


def rollout(prompt, new_tokens, seed=0, **fields):
    return body(prompt, new_tokens, temperature=TEMPERATURE, seed=seed) | {"logprobs_after_temperature": True} | fields


def slowed(payload, while_exists, seconds=0.02):
    params = payload["sampling_params"] | {"custom_params": {"while": str(while_exists), "seconds": seconds}}
    return payload | {"sampling_params": params, "custom_logit_processor": "dawdle"}


class Underway:
    """Streams that crawl until `finish`. `latest` has each one's reply so far."""

    def __init__(self, cluster, payloads, folder, seconds=0.02):
        self._slow, self._seconds = folder / "slow", seconds
        self._slow.touch()
        self.latest = [{"output_ids": []} for _ in payloads]
        threads = ThreadPoolExecutor(len(payloads))
        self._reads = [threads.submit(self._read, cluster, *numbered) for numbered in enumerate(payloads)]
        threads.shutdown(wait=False)

    def lengths(self):
        for read in self._reads:
            if read.done():
                read.result()
        return [len(reply["output_ids"]) for reply in self.latest]

    def advance(self, tokens=3):
        """Waits until each has this many more."""
        before = self.lengths()
        wait_until(lambda: all(now >= then + tokens for now, then in zip(self.lengths(), before, strict=True)))
        return self

    def finish(self):
        self._slow.unlink()
        for read in self._reads:
            read.result()
        return self.latest

    def _read(self, cluster, index, payload):
        for event in stream(cluster, slowed(payload, self._slow, self._seconds)):
            self.latest[index] = event


def in_background(call, *args, **kwargs):
    threads = ThreadPoolExecutor(1)
    future = threads.submit(call, *args, **kwargs)
    threads.shutdown(wait=False)
    return future


def kill(*parts):
    for part in parts:
        os.kill(part["pid"], signal.SIGKILL)


def wait_until_replaced(cluster, view, *dead):
    """Until the cluster has as many routers and ready nodes as in `view`, and none of them is `dead`."""

    def whole():
        now = cluster.cluster()
        ids = {part["id"] for part in now["nodes"] + now["routers"]}
        all_ready = [node["state"] for node in now["nodes"]] == ["ready"] * len(view["nodes"])
        return all_ready and len(now["routers"]) == len(view["routers"]) and ids.isdisjoint(part["id"] for part in dead)

    cluster.wait_until(whole)


@torch.inference_mode()
def reference_logprobs(reference, prompt, output, temperature=TEMPERATURE):
    logits = reference(torch.tensor([[*prompt, *output[:-1]]]), logits_to_keep=len(output)).logits[0]
    return (logits / temperature).log_softmax(-1).gather(1, torch.tensor(output)[:, None])[:, 0]


def assert_made_by(reference, payload, reply):
    expected = reference_logprobs(reference, payload["input_ids"], reply["output_ids"])
    torch.testing.assert_close(torch.tensor(logprobs(reply)), expected, atol=1e-3, rtol=0)
