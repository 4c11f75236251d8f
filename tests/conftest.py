import gc
import os
import re

import pytest
import torch

# The folders with long files. They run first, so that the short ones fill both workers to the end.
SLOW_FOLDERS = ("e2e", "deploy", "cli", "bench", "simulation", "kernels", "cluster")
SHARED_CLUSTERS = ("smol_cluster", "tiny_cluster")

torch.set_num_threads(1)  # tests run side by side

# Triton reads this when a kernel is defined, so it must be set before any kernel file is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_ignore_collect(collection_path, config):
    """A GPU run imports only the files that can hold a GPU test, so its machine can do without the others' clients."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not re.search(r"mark\.gpu|\bPATHS\b", collection_path.read_text()) or None
    return None


def pytest_collection_modifyitems(config, items):
    ranks = {folder: rank for rank, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
    if config.getoption("loadgroup", False):
        # One worker takes a file's tests, or all that use a shared cluster, so that each cluster starts once.
        for item in items:
            group = next((name for name in SHARED_CLUSTERS if name in item.fixturenames), item.nodeid.split("::")[0])
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps torch, Transformers and the tests themselves out of the garbage collector's searches."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
