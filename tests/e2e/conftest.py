import os

import pytest

from tests.e2e.calls import ADMIN_KEY, SMOLLM
from tests.models.tiny import tiny_model
from tests.router.text_models import write_model
from tests.running import running_cluster

COUNTING = """
def count_up(logits, prompt, output, params):
    if len(output) == params.get("fail_at"):
        raise ValueError("as asked")
    logits[output[-1] + 1 if output else prompt[-1]] += 1000
    return logits
"""


@pytest.fixture(scope="session")
def tiny_text_model(tmp_path_factory):
    """The folder of a tiny random Qwen2 with a tokenizer, which starts quickly and can meet stop strings."""
    folder = write_model("qwen2", tmp_path_factory.mktemp("tiny-text"))
    tiny_model("qwen2", folder, vocab_size=256)
    return folder


@pytest.fixture(scope="session")
def tiny_cluster(tiny_text_model, tmp_path_factory):
    """An exact prefill and decode pair that many tests share, so none may harm it."""
    (folder := tmp_path_factory.mktemp("processors")).joinpath("counting.py").write_text(COUNTING)
    flags = ["--deterministic", "--chunked-prefill-size=48", "--logit-processors=count=counting:count_up"]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
    with running_cluster(tiny_text_model, *flags, f"--admin-key={ADMIN_KEY}", env=env) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def smol_cluster():
    """The same with a real model."""
    with running_cluster(SMOLLM, "--deterministic", "--kv-tokens=8192", f"--admin-key={ADMIN_KEY}") as cluster:
        yield cluster
