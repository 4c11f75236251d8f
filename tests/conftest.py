import os

import torch

# Triton reads this when a kernel is defined, so it must be set before any kernel file is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# These need the `openai` client and hold no GPU test, so a GPU machine can do without that package.
CLIENT_TESTS = ("test_replies.py", "test_real_model.py")


def pytest_ignore_collect(collection_path, config):
    return (config.option.markexpr == "gpu" and collection_path.name in CLIENT_TESTS) or None
