"""A trainer on the nodes' GPU updates a cluster through CUDA IPC."""

import pytest
import torch

from baton.client.sync import Admin
from baton.client.trainer import cuda_tensors
from baton.cluster.errors import RequestError
from tests.e2e.calls import ADMIN_KEY, body, exact, generate, logprobs
from tests.models.tiny import tiny_model
from tests.running import running_cluster

pytestmark = pytest.mark.gpu

PROMPT = list(range(3, 70))


def test_a_state_dict_on_the_gpu_is_served_like_its_checkpoint(tmp_path):
    model = tiny_model("qwen2", tmp_path, tie_word_embeddings=True).cuda()
    flags = ["--load-format=dummy", "--deterministic", "--kv-tokens=2048", "--max-running-requests=4"]
    with (
        running_cluster(tmp_path, *flags, f"--admin-key={ADMIN_KEY}") as cluster,
        Admin(cluster.grpc_address, admin_key=ADMIN_KEY) as admin,
    ):
        before = generate(cluster, body(PROMPT, 16))
        with pytest.raises(RequestError, match="holds NaN"):
            admin.update_weights_from_tensor(cuda_tensors({"model.norm.weight": model.model.norm.weight / 0}))
        admin.update_weights_from_tensor(cuda_tensors(model.state_dict()), weight_version="shared")
        after = generate(cluster, body(PROMPT, 16))
        admin.update_weights_from_disk(tmp_path)
        assert exact(generate(cluster, body(PROMPT, 16))) == exact(after) != exact(before)
    assert after["meta_info"]["weight_version"] == "shared"
    ids = torch.tensor([PROMPT + after["output_ids"]], device="cuda")
    expected = model(ids).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1).gather(1, ids[0, len(PROMPT) :, None])
    assert logprobs(after) == pytest.approx(expected.flatten().tolist(), abs=0.3)
