import os
import re

import torch

torch.set_num_threads(1)  # tests run side by side

# Triton reads this when a kernel is defined, so it must be set before any kernel file is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_ignore_collect(collection_path, config):
    """A GPU run imports only the files that can hold a GPU test, so its machine can do without the others' clients."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not re.search(r"mark\.gpu|\bPATHS\b", collection_path.read_text()) or None
    return None
