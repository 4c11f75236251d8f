"""Updates from a trainer in another process."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from baton.client.trainer import tensor_specs
from baton.engine.updates.cuda import OutOfReach
from baton.engine.updates.groups import Groups
from baton.models.config import ModelError
from baton.proto.model_pb2 import CudaTensors, JoinGroup
from tests.engine.updates.test_live import DEVICES, apply, assert_same, upload
from tests.models.drive import load
from tests.models.tiny import tiny_model


class Trainer:
    def __init__(self, folder, device):
        file = folder / "model.safetensors"
        self.specs = tensor_specs(sorted(load_file(file).items()))
        command = [sys.executable, "-P", Path(__file__).with_name("trainer.py"), file, device]
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        env = os.environ | {"NCCL_HOSTID": "trainer"}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def tell(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def done(self):
        return next(line for line in self.process.stdout if line.startswith("done")).split()[1]

    def form_group(self, kind, *nodes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.tell("join", kind, port, size := len(nodes) + 1)
        fields = {"group_name": "updates", "master_address": "127.0.0.1", "master_port": port, "world_size": size}
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda rank: nodes[rank - 1].join(JoinGroup(rank_offset=rank, **fields)), range(1, size)))
        self.done()
        return [groups.get("updates") for groups in nodes]

    def close(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model("qwen2", path := tmp_path_factory.mktemp("model"))
    return path


@pytest.mark.parametrize("device", DEVICES)
def test_each_kind_of_group_carries_updates_and_outlives_a_refusal(folder, device, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    loaded, started = load(folder, device=device, load_format="dummy"), load(folder, device=device)
    live = loaded.weights
    with closing(Trainer(folder, device)) as trainer, closing(Groups(live.device)) as groups:
        for kind in ("default", "named", "ours"):
            (group,) = trainer.form_group(kind, groups)
            misnamed = tensor_specs(
                {f"x.{name}": t for name, t in sorted(load_file(folder / "model.safetensors").items())}
            )
            with pytest.raises(ModelError, match=r"has no tensor 'x\.lm_head"):
                live.stage_broadcast(group, misnamed)
            trainer.tell("broadcast")
            trainer.done()
            trainer.tell("broadcast")
            apply(loaded, live.stage_broadcast(group, trainer.specs))
            trainer.done()
            assert_same(loaded, started)
        assert not torch.distributed.is_initialized()

        trainer.tell("broadcast", 3)
        with ThreadPoolExecutor() as threads:
            staging = threads.submit(live.stage_broadcast, group, trainer.specs)
            trainer.done()
            trainer.process.kill()
            with pytest.raises(ModelError, match="lost the trainer"):
                staging.result()
        with pytest.raises(ModelError, match="make the group again"):
            live.stage_broadcast(group, trainer.specs)
        assert groups.leave("updates")
        with pytest.raises(OutOfReach):
            groups.get("updates")


def test_a_tensor_of_another_size_than_announced_is_refused_and_the_node_lives(folder):
    live = load(folder).weights
    with closing(Trainer(folder, "cpu")) as trainer, closing(Groups(live.device)) as groups:
        (group,) = trainer.form_group("ours", groups)
        for dtype, cause in [("float64", "holds NaN"), ("bfloat16", "more bytes than announced")]:
            trainer.specs[0].dtype = dtype
            trainer.tell("broadcast", 1)
            with pytest.raises(ModelError, match=cause):
                live.stage_broadcast(group, trainer.specs[:1])


def test_two_updates_never_share_one_broadcast(folder):
    live = load(folder).weights
    with closing(Trainer(folder, "cpu")) as trainer, closing(Groups(live.device)) as groups:
        (group,) = trainer.form_group("ours", groups)
        with ThreadPoolExecutor() as threads:
            both = [threads.submit(live.stage_broadcast, group, trainer.specs) for _ in range(2)]
            assert all("an update that was given up" in str(each.exception()) for each in both)


def test_a_group_that_cannot_form_is_refused_in_time():
    groups = Groups(torch.device("cpu"), timeout_s=0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        good = {
            "master_address": "127.0.0.1",
            "master_port": silent.getsockname()[1],
            "rank_offset": 1,
            "world_size": 2,
        }
        for change, cause in [
            ({}, "waited 0.2 s in vain for all 2 ranks"),
            ({"rank_offset": 0}, "cannot take rank 0"),
            ({"backend": "nccl"}, "backend must be gloo"),
            ({"master_port": 70000}, "master_port"),
        ]:
            with pytest.raises(ModelError, match=cause):
                groups.join(JoinGroup(**good | change))
    assert not groups.leave("")


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["auto", "fp8"])
def test_tensors_on_the_same_gpu_are_applied_with_no_copy_even_after_their_trainer_has_died(folder, quantization):
    with closing(Trainer(folder, "cuda")) as trainer:
        trainer.tell("share")
        flags = {"device": "cuda", "quantization": quantization}
        loaded, started = load(folder, load_format="dummy", **flags), load(folder, **flags)
        shared = CudaTensors.FromString(bytes.fromhex(trainer.done()))
        with pytest.raises(OutOfReach, match="on GPU 'another'"):
            loaded.weights.stage_cuda(CudaTensors(tensors=shared.tensors, gpu="another"))
        beyond = CudaTensors(tensors=shared.tensors, gpu=shared.gpu)
        beyond.tensors[0].memory.offset = 2**40
        with pytest.raises(ModelError, match="does not lie at offset"):
            loaded.weights.stage_cuda(beyond)
        before = torch.cuda.memory_allocated()
        staged = loaded.weights.stage_cuda(shared)
        assert torch.cuda.memory_allocated() <= before
    assert upload(started, loaded.weights.export(staged)).digest == staged.digest
    apply(loaded, staged)
    assert_same(loaded, started)
    with pytest.raises(OutOfReach, match="must be alive"):
        loaded.weights.stage_cuda(shared)
