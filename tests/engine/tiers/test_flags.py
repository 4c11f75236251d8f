from types import SimpleNamespace

import pytest
import torch

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.tiers.flags import parse_size
from baton.engine.tiers.opening import open_tiers


def test_sizes_are_read_as_people_write_them():
    sizes = {"500GB": 500e9, "10 GiB": 10 << 30, "1e9": 1e9, "512m": 512e6, "1.5Ti": 3 << 39, " 4096 ": 4096, "7b": 7}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("text", ["", "GB", "-1", "0", "0.1", "1e99", "nan", "10 G B", "5iB", "1,000", "9" * 5000])
def test_anything_else_is_refused(text):
    with pytest.raises(StartError, match="--kv-store-size must be"):
        parse_size(text)


@pytest.mark.parametrize(
    ("flags", "causal", "message"),
    [
        ({"kv_store_size": "1GB"}, True, "--kv-store-size needs --kv-store"),
        ({"kv_store": ""}, True, "--kv-store needs the name of a folder"),
        ({"kv_host_tokens": 15}, True, "less than one page of 16 tokens"),
        ({"kv_host_tokens": 10**15}, True, "GiB of host memory, but there is room for"),
        ({"kv_host_tokens": 16}, False, "an encoder keeps no KV"),
        ({"kv_store": "store"}, False, "an encoder keeps no KV"),
    ],
)
def test_a_tier_that_cannot_be_had_is_refused(flags, causal, message):
    model = SimpleNamespace(pool=torch.empty(1, 4, 2, 1, 16, 8), causal=causal, experts=None, weight_bytes=0)
    with pytest.raises(StartError, match=message):
        open_tiers(Settings(**flags), model, None, None, None, None)
