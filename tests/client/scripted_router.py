"""A router on a real socket whose replies are known, and which a test can pause, fail and kill."""

import asyncio
from array import array
from contextlib import asynccontextmanager

import grpc

from baton.client.link import ERROR_KEY
from baton.cluster.channels import new_server
from baton.proto import inference_pb2 as pb
from baton.proto import inference_pb2_grpc
from baton.proto.model_pb2 import ChangeModelResponse, GetWeightsResponse

MODEL = "org/tiny"
PROMPT_TOKENS = 7
CACHED_TOKENS = 3
UNLIMITED = 10**9


def token_text(token_id):
    return f"é{token_id}🙂"


def reply_text(tokens):
    return "".join(map(token_text, range(tokens)))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class ScriptedRouter(inference_pb2_grpc.InferenceServicer):
    """Token n of every reply has the id n. Its text trails by one character, as held-back text does."""

    def __init__(self):
        self.address = ""
        self.starts = []
        self.open = {}  # rid -> task
        self.aborted = set()
        self.tokens_sent = 0
        self.pause_at = UNLIMITED  # replies wait before this position; -1 is before `accepted`
        self.error, self.error_at = None, -1
        self.has_text = True
        self.token_delay_s = 0
        self.cluster = pb.GetClusterResponse(ready=True)
        self.versions = {0: "v0"}  # by the position from which each holds
        self.changes, self.uploaded = [], b""  # those that were made
        self.change_error, self.holds_changes = None, False
        self.open_changes = 0

    @property
    def last_request(self):
        return self.starts[-1].request

    async def kill(self):
        await self.server.stop(None)

    async def Multiplex(self, requests, context):
        events, tasks = asyncio.Queue(), {}

        async def read():
            async for message in requests:
                for start in message.starts:
                    self.starts.append(start)
                    task = tasks[start.tag] = asyncio.create_task(self._reply(start, events))
                    self.open[start.request.rid] = task
                    task.add_done_callback(lambda _, rid=start.request.rid: self.open.pop(rid, None))
                for tag in message.cancels:
                    tasks[tag].cancel()

        reader = asyncio.create_task(read())
        try:
            while True:
                batch = [await events.get()]
                batch += [events.get_nowait() for _ in range(events.qsize())]
                yield pb.MultiplexResponse(events=batch)
                self.tokens_sent += sum(len(event.token_ids) for event in batch)
        finally:
            for task in (reader, *tasks.values()):
                task.cancel()

    async def _reply(self, start, events):
        request, params = start.request, start.request.sampling_params
        total = min(params.max_new_tokens, 100_000) if params.max_new_tokens > 0 else params.default_max_new_tokens or 5
        text_of = token_text if self.has_text else lambda _: ""
        done = len(request.resume.output_ids)
        held = "".join(map(text_of, request.resume.output_ids))[request.resume.text_length :]
        for position in (-1, *range(done, total)):
            await asyncio.sleep(self.token_delay_s)
            await until(lambda position=position: position < self.pause_at or request.rid in self.aborted)
            event = pb.GenerateEvent(tag=start.tag)
            if self.error and position >= self.error_at:
                event.error.CopyFrom(self.error)
            elif position < 0:
                event.accepted.CopyFrom(pb.Accepted(rid=request.rid, model=MODEL, seed=9, prompt_tokens=PROMPT_TOKENS))
            elif request.rid in self.aborted:
                event.finish.CopyFrom(pb.Finish(reason=pb.FINISH_REASON_ABORT, completion_tokens=position))
            else:
                held += text_of(position)
                event.text, held = (held, "") if position == total - 1 else (held[:-1], held[-1:])
                self._add_token(event, request, position, total)
            events.put_nowait(event)
            if event.HasField("error") or event.HasField("finish"):
                return

    def _add_token(self, event, request, position, total):
        def row(token_id, logprob):
            text = token_text(token_id) if self.has_text else ""
            return pb.TokenLogprob(token_id=token_id, logprob=logprob, text=text, raw=text.encode())

        event.token_ids.append(position)
        event.cached_tokens = CACHED_TOKENS
        event.weight_version = self.versions[max(start for start in self.versions if start <= position)]
        if request.return_logprob:
            event.logprobs.append(row(position, -0.5))
            event.logprobs[0].top.extend(row(position + n, -0.5 - n) for n in range(min(request.top_logprobs_num, 20)))
        if position == total - 1:
            event.finish.CopyFrom(pb.Finish(reason=pb.FINISH_REASON_LENGTH, completion_tokens=total))
            if stop := request.sampling_params.stop:
                event.finish.MergeFrom(pb.Finish(reason=pb.FINISH_REASON_STOP, matched_text=stop[0]))

    async def Abort(self, request, context):
        self.aborted.add(request.rid)
        return pb.AbortResponse(aborted=int(request.rid in self.open))

    async def ChangeModel(self, requests, context):
        self.open_changes += 1
        try:
            first, state = await anext(requests), self.cluster.model_state
            if (error := self.change_error) and first.WhichOneof("change") in ("update_weights", "unload_adapter"):
                await context.abort(grpc.StatusCode.NOT_FOUND, "", ((ERROR_KEY, error.SerializeToString()),))
            data = b"".join([message.data async for message in requests])
            await asyncio.sleep(0.02)  # a cancel ends the messages first, and then this task
            self.changes.append(first)
            self.uploaded = data
            await until(lambda: not self.holds_changes)
        finally:
            self.open_changes -= 1
        state.weights.version = first.update_weights.weight_version or state.weights.version
        if first.HasField("load_adapter"):
            state.adapters.add(name=first.load_adapter.name, path=first.load_adapter.path)
        return ChangeModelResponse(state=state, nodes=["decode-1"])

    async def GetWeights(self, request, context):
        rows = request.truncate_size
        return GetWeightsResponse(shape=[rows, 2], data=array("f", range(2 * rows)).tobytes())

    async def ListModels(self, request, context):
        return pb.ListModelsResponse(models=[{"id": MODEL, "created": 1, "context_length": 512, "vocab_size": 300}])

    async def GetModelInfo(self, request, context):
        return pb.ModelInfo(is_generation=True)

    async def GetCluster(self, request, context):
        return self.cluster


@asynccontextmanager
async def scripted_router(port=0):
    router = ScriptedRouter()
    router.server, router.port = new_server("127.0.0.1", port)
    router.address = f"127.0.0.1:{router.port}"
    inference_pb2_grpc.add_InferenceServicer_to_server(router, router.server)
    await router.server.start()
    try:
        yield router
    finally:
        await router.kill()
