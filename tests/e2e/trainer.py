"""A trainer that makes random versions of a tiny model, sends them in each way, and checks replies against them."""

import contextlib
import random
import re
import shutil
from collections import defaultdict

import safetensors.torch
import torch
import transformers

from baton.client.trainer import TrainerGroup
from tests.cluster.etcd_server import free_ports
from tests.e2e.calls import logprobs
from tests.e2e.rollouts import admin, in_background, reference_logprobs

WAYS = ("disk", "upload", "broadcast")


def announcement(tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype) for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


class Trainer:
    """`versions` has the tensors of each version that was sent, in order. `serving` is the last that was taken."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.model = transformers.AutoModelForCausalLM.from_pretrained(cluster.model).eval()
        self.first = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.versions, self.serving = {"default": self.first}, "default"
        self.group = None
        self._rng = random.Random(0)

    def tensors(self, whole=True):
        """Some always lie before the first layer's KV, so a stale page would show."""
        names = self.first if whole else {"model.embed_tokens.weight", *self._rng.sample(sorted(self.first), 5)}
        generator = torch.Generator().manual_seed(self._rng.getrandbits(32))
        return {
            name: tensor + 0.2 * tensor.std() * torch.randn(tensor.shape, generator=generator)
            for name, tensor in self.first.items()
            if name in names
        }

    def update(self, way="upload", weight_version=None, **options):
        """Returns the new version's name."""
        version, tensors = weight_version or f"v{len(self.versions)}", self.tensors(whole=way == "disk")
        self.versions[version] = self.versions[self.serving] | tensors
        response = getattr(self, f"send_by_{way}")(tensors, weight_version=version, **options)
        assert response.status_code == 200 and response.json()["weight_version"] == version, response.text
        self.serving = version
        return version

    def save(self, tensors):
        """Always into the same folder, as trainers do."""
        (folder := self.folder / "checkpoint").mkdir(exist_ok=True)
        shutil.copy(f"{self.cluster.model}/config.json", folder)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        return folder

    def send_by_disk(self, tensors, **options):
        return admin(self.cluster, "/update_weights_from_disk", {"model_path": str(self.save(tensors))} | options)

    def send_by_upload(self, tensors, **options):
        return admin(
            self.cluster, "/update_weights_from_tensor", params=options, content=safetensors.torch.save(tensors)
        )

    def send_by_broadcast(self, tensors, **options):
        """A group breaks when a node in it dies, and is then made again."""
        for _ in range(3):
            with contextlib.suppress(RuntimeError):  # gloo has lost the node
                if self.group is None:
                    self.join()
                call = self.announce(tensors, **options)
                with contextlib.suppress(RuntimeError):
                    self.group.broadcast(tensors)
                if not re.search("group|lost before they passed it on", call.result().json()["message"]):
                    return call.result()
            self.leave()
        raise AssertionError("three groups broke, one after the other")

    def announce(self, tensors, **options):
        return in_background(admin, self.cluster, "/update_weights_from_distributed", announcement(tensors) | options)

    def join(self, nodes=1):
        """So many nodes take part, and the others get each update from them."""
        [port] = free_ports(1)
        place = {"master_address": "127.0.0.1", "master_port": port, "world_size": 1 + nodes}
        joining = in_background(admin, self.cluster, "/init_weights_update_group", place | {"rank_offset": 1})
        try:
            self.group = TrainerGroup(**place, timeout_s=45)
        finally:
            joining.result()

    def leave(self):
        if self.group is not None:
            self.group.close()
        self.group = None

    def check(self, *exchanges):
        """Each is a /generate body and its reply. Every logprob must be Transformers' on its token's version."""
        by_version = defaultdict(list)
        for payload, reply in exchanges:
            steps = reply["meta_info"]["token_steps"]
            assert len(steps) == len(reply["output_ids"]) and steps == sorted(steps, key=list(self.versions).index)
            assert reply["meta_info"]["weight_version"] == steps[-1]
            for version in set(steps):
                first = steps.index(version)
                tokens = slice(first, first + steps.count(version))
                history = payload["input_ids"] + reply["output_ids"][:first]
                by_version[version].append((history, reply["output_ids"][tokens], logprobs(reply)[tokens]))
        for version, parts in by_version.items():
            self.model.load_state_dict(self.versions[version])
            for history, output, reported in parts:
                expected = reference_logprobs(self.model, history, output)
                torch.testing.assert_close(torch.tensor(reported), expected, atol=1e-3, rtol=0)
