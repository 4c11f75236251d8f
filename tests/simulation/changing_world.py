"""A world in which operators change the model. `python -m tests.simulation.changing_world FIRST COUNT` runs many."""

import asyncio
import itertools
import json
import logging
import sys
from collections import Counter
from multiprocessing import Pool

from baton.cluster.errors import RequestError
from baton.proto import cluster_pb2 as cluster
from baton.proto.inference_pb2 import ERROR_CODE_UNAVAILABLE
from baton.proto.model_pb2 import ChangeModelRequest
from tests.node.fakes import Outside
from tests.simulation.changing_parts import START_TENSORS, START_VERSION, ChangingClient, ChangingNode, ChangingRouter
from tests.simulation.loop import WorldLoop
from tests.simulation.world import World

RUNNING = [cluster.RUNNING_FINISH] * 3 + [cluster.RUNNING_CONTINUE] * 3 + [cluster.RUNNING_ABORT]
ADAPTERS = ["x", "y"]


class ChangingWorld(World):
    node_type, router_type = ChangingNode, ChangingRouter

    def __init__(self, seed, calm=False):
        self.outside, self.loop = Outside(), WorldLoop(self)
        # By name, as routers have heard of them, and the tensors that each call sent.
        self.versions, self._sent = {START_VERSION: cluster.WeightVersion()}, {}
        # How many updates there had been when the latest was answered.
        self.answered_number = 0
        self.has_aborted = False
        # Whether anything has happened that may take a running request to other weights.
        self.may_mix = False
        self._numbers = itertools.count(1)
        self._operators = []
        super().__init__(seed, calm)

    @property
    def is_over(self):
        return all(task.done() for task in self._operators) and all(client.ended for client in self.clients)

    def tensors_of(self, version):
        if version == START_VERSION:
            return START_TENSORS
        tensors = json.loads(self.versions[version].digest)
        assert self._sent[version].items() <= tensors.items()
        return tensors

    def operate(self, coroutine):
        self._operators.append(task := self.loop.create_task(coroutine))
        return task

    def run(self):
        with self.loop.running():
            if not self.calm:
                self.operate(self._work())
            try:
                return super().run()
            finally:
                self.loop.close()
                for task in self._operators:
                    if task.done():
                        task.result()

    async def call(self, *messages, router=None, patience_s=None):
        """None if the router died, the caller hung up or no node was left."""
        router = router or self.rng.choice([router for router in self.routers if router.alive])

        async def stream():
            for message in messages:
                yield ChangeModelRequest(**message)

        router.tasks.append(task := self.loop.create_task(router.maker.change(stream(), router.tell_peers)))
        await asyncio.wait([task], timeout=patience_s)
        if task.cancel() or task.cancelled():
            self.tally["calls_cut_short"] += 1
            return None
        if isinstance(error := task.exception(), RequestError) and error.code == ERROR_CODE_UNAVAILABLE:
            return None
        self.tally[next(iter(messages[0]))] += error is None
        return task.result()

    async def update(self, source, running, **options):
        number = next(self._numbers)
        tensors = self._sent[f"v{number}"] = {"a": number} if source == "part" else {"a": number, "b": number}
        update, data = {"weight_version": f"v{number}", "running": running}, json.dumps(tensors).encode()
        self.has_aborted |= running == cluster.RUNNING_ABORT
        self.may_mix |= running == cluster.RUNNING_CONTINUE
        if source == "disk":
            self.outside.folders[f"v{number}"] = tensors
            messages = [{"update_weights": update | {"model_path": f"v{number}"}}]
        else:
            pieces = [data[:3], data[3 : -1 if source == "truncated" else None]]
            messages = [{"update_weights": update | {"safetensors": {}}}, *({"data": piece} for piece in pieces)]
        try:
            response = await self.call(*messages, **options)
        except RequestError as error:
            is_held = running == cluster.RUNNING_FINISH and "cannot finish" in error.message
            assert source == "truncated" or is_held or (source == "part" and "only some" in error.message), error
            assert f"v{number}" not in self.versions, "a refused update was made"
            self.tally["refusals"] += 1
            return
        if response:
            assert source != "truncated" and response.state.weights.version == f"v{number}"
            self.answered_number = max(self.answered_number, self.versions[f"v{number}"].number)

    async def load(self, name, **options):
        number = next(self._numbers)
        self.outside.folders[f"adapter{number}"] = str(number)
        await self.call({"load_adapter": {"name": name, "path": f"adapter{number}"}}, **options)

    async def _work(self):
        await asyncio.sleep(0.05)
        await asyncio.gather(*(self._change_at_random() for _ in range(self.rng.randint(1, 2))))
        # The last operator leaves the cluster running, and gives it weights again if they were lost.
        while not (self._runs() and all(client.ended for client in self.clients) and self.now > 1):
            await asyncio.sleep(1)
            for router in [router for router in self.routers if router.alive]:
                fleet = router.dispatcher.fleet
                if fleet.started() and not (fleet.holders() or fleet.awaits_weights()):
                    self.tally["weights_lost"] += 1
                    await self.update("disk", cluster.RUNNING_CONTINUE, router=router)
                elif router.wanted.hold:
                    await self.call({"resume_memory": {}})
                    await self.call({"continue_generation": {}})

    def _runs(self):
        routers = [router for router in self.routers if router.alive]
        return all(router.dispatcher.fleet.holders() and not router.wanted.hold for router in routers)

    async def _change_at_random(self):
        rng = self.rng
        for _ in range(rng.randint(1, 4)):
            options = {"patience_s": rng.uniform(0, 0.2) if rng.random() < 0.1 else 20}
            kind = rng.choice(["disk", "disk", "whole", "part", "truncated", "load", "load", "unload", "pause", "lend"])
            if kind == "load":
                await self.load(rng.choice(ADAPTERS), **options)
            elif kind == "unload":
                if adapters := self.routers[-1].wanted.state.adapters:
                    await self._unload(adapters[0].name, options)
            elif kind in ("pause", "lend"):
                await self._hold(kind, options)
            else:
                await self.update(kind, rng.choice(RUNNING), **options)
            await asyncio.sleep(rng.uniform(0, 0.1))

    async def _unload(self, name, options):
        try:
            await self.call({"unload_adapter": {"name": name}}, **options)
        except RequestError as error:
            assert "is not loaded" in error.message

    async def _hold(self, kind, options):
        mode = self.rng.choice(cluster.Pause.Mode.values())
        self.may_mix = True
        self.has_aborted |= kind == "pause" and mode == cluster.Pause.MODE_ABORT
        await self.call({"pause_generation": {"mode": mode}} if kind == "pause" else {"release_memory": {}}, **options)
        if self.rng.random() < 0.5:
            await self.update("disk", cluster.RUNNING_UNSPECIFIED, **options)
        await asyncio.sleep(self.rng.uniform(0, 0.2))
        await self.call({"continue_generation": {}} if kind == "pause" else {"resume_memory": {}}, **options)

    def _new_client(self, job, n, stop_token):
        return ChangingClient(self, job, n, stop_token, "")

    def _plan_clients_and_faults(self):
        super()._plan_clients_and_faults()
        # The same prompts again, whose pages from earlier weights and other adapters may be in some cache.
        for earlier in list(self.clients):
            self.clients.append(client := ChangingClient(self, earlier.job, len(earlier.choices), None, ""))
            self.later(self.rng.uniform(0.1, 1), lambda client=client: self._start_with_adapter(client))

    def _start_with_adapter(self, client):
        client.adapter = self.rng.choice(["", *self.routers[-1].wanted.adapters])
        client.start()

    def _check(self):
        assert not self.loop.errors and all(task.done() for task in self._operators), "a change never ended"
        super()._check()
        choices = [choice for client in self.clients for choice in client.choices]
        mixed = sum(len(set(choice.versions)) > 1 for choice in choices)
        self.tally.update(mixed=mixed, with_adapter=sum(bool(each.client.adapter and each.tokens) for each in choices))
        faults = ("kills", "drains", "freezes", "cuts", "router_kills", "switches", "mishaps")
        assert not mixed or self.may_mix or any(map(self.tally.get, faults)), "a reply did not finish on its weights"
        states = [router.wanted.state for router in self.routers if router.alive]
        nodes = [node for node in self.nodes.values() if node.alive]
        assert all(state == states[0] for state in states), "the routers disagree"
        for node in nodes:
            assert node.model.tensors == self.tensors_of(states[0].weights.version), "a node stayed behind"


def simulate(seed):
    try:
        return ChangingWorld(seed).run()
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


if __name__ == "__main__":
    logging.disable()
    first, count = map(int, sys.argv[1:])
    with Pool() as pool:
        print(dict(sum(pool.imap_unordered(simulate, range(first, first + count), 100), Counter())))
