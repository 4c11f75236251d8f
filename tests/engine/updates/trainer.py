"""A trainer's process. It holds a checkpoint, and runs each line of its input as a command."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from baton.client.trainer import TrainerGroup, cuda_tensors


class Trainer:
    def __init__(self, path, device):
        self.tensors = dict(sorted(load_file(path, device).items()))
        self.backend = "gloo" if device == "cpu" else "nccl"

    def join(self, kind, port, size):
        url, size = f"tcp://127.0.0.1:{port}", int(size)
        if kind == "ours":
            ours = TrainerGroup("127.0.0.1", int(port), size, "updates", self.backend)
            self.send = lambda tensor: ours.broadcast({"": tensor})
            return
        group = None
        if kind == "default":
            dist.init_process_group(self.backend, init_method=url, rank=0, world_size=size)
        else:  # a second world beside the default one, as SGLang's users make it
            store, _, _ = next(dist.rendezvous(url, 0, size))
            store, timeout = dist.PrefixStore("updates", store), timedelta(seconds=60)
            group, _ = _new_process_group_helper(size, 0, [], self.backend, store, "updates", timeout=timeout)
            _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        self.send = lambda tensor: dist.broadcast(tensor, 0, group)

    def broadcast(self, count=None):
        for tensor in list(self.tensors.values())[: count and int(count)]:
            self.send(tensor)

    def share(self):
        # Neither is at the start of its allocation, and the second's address is no multiple of four.
        norm = self.tensors["model.norm.weight"].bfloat16()
        self.tensors["model.norm.weight"] = torch.cat([norm[:1], norm])[1:]
        return cuda_tensors(self.tensors).SerializeToString().hex()


if __name__ == "__main__":
    trainer = Trainer(*sys.argv[1:])
    for line in sys.stdin:
        command, *arguments = line.split()
        print("done", getattr(trainer, command)(*arguments), flush=True)
