import os
from unittest.mock import patch

import pytest


@pytest.fixture(autouse=True)
def nixl_over_tcp():
    """Also undoes what setting NIXL up does to the environment."""
    with patch.dict(os.environ, UCX_TLS="tcp"):
        os.environ.pop("UCX_NET_DEVICES", None)
        yield
