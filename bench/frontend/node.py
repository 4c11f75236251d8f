"""A stand-in for a decode node: the real gRPC service, with no engine behind it.

A job's first token goes out at once. After that, each step gives every job one token, in one frame, as an engine's
step does. The newest job's seed says how many steps to take in a second.
"""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

from baton.bench.frontend.pace import IDLE_STEPS_PER_S, Pace
from baton.cluster.addresses import join_address
from baton.cluster.channels import new_server
from baton.cluster.membership import new_member, open_membership
from baton.cluster.model_files import model_digest, read_json_object
from baton.cluster.process import follow_parent, run_service
from baton.cluster.settings import Settings
from baton.node.service import NodeService
from baton.proto import node_pb2_grpc
from baton.proto.cluster_pb2 import ROLE_DECODE, STATE_READY, Capacity, Fingerprint, Member
from baton.proto.inference_pb2 import FINISH_REASON_LENGTH
from baton.proto.node_pb2 import EngineCommand, EngineReport, Job, NodeFrame

HOST = "127.0.0.1"
CONTEXT_LENGTH = 1 << 20
MAX_JOBS = 4096
# A prime, so that a reply walks through the whole vocabulary.
TOKEN_STRIDE = 7919


class Emitter:
    def __init__(self, member: Member, secret: str, vocab_size: int) -> None:
        self.service = NodeService(member, secret, self._obey)
        self._vocab_size = vocab_size
        self._router_id = ""
        self._steps_per_s = IDLE_STEPS_PER_S
        # The positions that each attempt has left.
        self._jobs: dict[int, range] = {}
        self._busy = asyncio.Event()

    async def step_forever(self) -> None:
        pace = Pace()
        while await self._busy.wait():
            await pace.wait(self._steps_per_s)
            self._emit(list(self._jobs))
            if not self._jobs:
                self._busy.clear()

    def _obey(self, command: EngineCommand) -> None:
        if jobs := command.frame.jobs:
            self._start(list(jobs))
        for attempt in command.frame.cancels:
            self._jobs.pop(attempt, None)

    def _start(self, jobs: list[Job]) -> None:
        self._router_id, self._steps_per_s = jobs[-1].router_id, jobs[-1].sampling.seed
        self._jobs |= {job.attempt: range(len(job.tokens), job.max_length) for job in jobs}
        self._emit([job.attempt for job in jobs])
        if self._jobs:
            self._busy.set()

    def _emit(self, attempts: list[int]) -> None:
        report = EngineReport()
        frame: NodeFrame = report.frames[self._router_id]
        for attempt in attempts:
            positions = self._jobs[attempt]
            token = (attempt + positions.start * TOKEN_STRIDE) % self._vocab_size
            output = frame.outputs.add(attempt=attempt, position=positions.start, token=token)
            if len(positions) > 1:
                self._jobs[attempt] = positions[1:]
            else:
                output.finish = FINISH_REASON_LENGTH
                del self._jobs[attempt]
        self.service.relay(report)


async def _serve(folder: Path, cluster: str, stop: asyncio.Event) -> None:
    server, port = new_server(HOST, 0)
    member = new_member(ROLE_DECODE, HOST, join_address(HOST, port), "")
    member.state = STATE_READY
    capacity = Capacity(
        fingerprint=Fingerprint(model=model_digest(folder), page_size=1),
        vocab_size=read_json_object(folder / "config.json")["vocab_size"],
        context_length=CONTEXT_LENGTH,
        kv_tokens=CONTEXT_LENGTH,
        max_running_requests=MAX_JOBS,
        computes_prompts=True,
    )
    member.capacity.CopyFrom(capacity)
    emitter = Emitter(member, os.environ["BATON_CLUSTER_SECRET"], capacity.vocab_size)
    node_pb2_grpc.add_NodeServicer_to_server(emitter.service, server)
    async with open_membership(Settings(cluster=cluster)) as membership, asyncio.TaskGroup() as tasks:
        await server.start()
        membership.announce(member)
        stepping = tasks.create_task(emitter.step_forever())
        await stop.wait()
        stepping.cancel()


if __name__ == "__main__":
    follow_parent()
    run_service(partial(_serve, Path(sys.argv[1]), sys.argv[2]))
