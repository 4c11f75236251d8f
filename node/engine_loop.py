"""The engine process's work: load the model, then feed a `Worker` with events and the clock."""

import gc
import json
import math
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from baton.bootstrap.choice import choose_transports, shares_pool
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.service import Bootstrap
from baton.bootstrap.shared_memory import NodeMemory
from baton.bootstrap.transport import warm_up_copies
from baton.cluster.machine import usable_cores
from baton.cluster.model_files import model_digest
from baton.cluster.ranks import ranks_of
from baton.cluster.secret import cluster_secret
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.engine.adapters import starting_adapters
from baton.engine.core.pacing import Pacer
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.engine.grammar import Guides
from baton.engine.loading import LoadedModel, load_runner
from baton.engine.parallel.leader import Spread, load_leader
from baton.engine.parallel.peers import meet_as_first, on_own_device
from baton.engine.planning import Progress
from baton.engine.processors import load_processors
from baton.engine.speculation.choice import speculator_of
from baton.engine.tiers.opening import open_tiers
from baton.node.calibration import calibrate
from baton.node.engine_admin import EngineAdmin, new_admin
from baton.node.follower import Follower, Origin
from baton.node.grammar_tokenizer import grammar_tokenizer
from baton.node.inbox import Inbox
from baton.node.launch import Launch
from baton.node.lending import Lending
from baton.node.live_model import LiveModel
from baton.node.worker import Worker
from baton.proto.cluster_pb2 import Capacity, Fingerprint
from baton.proto.node_pb2 import EngineCommand, EngineReport, Peer

IDLE_WAKE_S = 1.0
LOAD_INTERVAL_S = 0.05
MOST_MASK_THREADS = 8


def run_engine(launch: Launch, receive: Callable[[], bytes], report: Callable[[EngineReport], None]) -> NoReturn:
    settings = launch.settings
    processors = load_processors(settings.logit_processors)
    make_transports = choose_transports(settings)
    memory = NodeMemory(shared=shares_pool(settings))
    with grammar_tokenizer(settings) as load_tokenizer:
        model, spread = _load(launch, memory, lambda progress: report(EngineReport(progress=progress)))
    warm_up_copies(model.pool)
    if model.pool.is_cpu:
        from baton.kernels.threads_cpu import release_threads

        release_threads()  # this thread's idle team would make the step's threads sleep between kernels
    if model.stepper:
        model.stepper.sampler.processors = processors
    capacity = _capacity(settings, model, launch.bootstrap_address)
    capacity.logit_processors.extend(processors)

    inbox = Inbox()
    wake = partial(inbox.put, EngineCommand())
    greeter = Greeter(launch.node_id, capacity.fingerprint, cluster_secret(settings), mutual_tls(settings))
    transports = make_transports(spread.pages if spread else model.pool, memory.leases)
    bootstrap = Bootstrap(greeter, transports, memory.describe(model.pool), inbox.put)
    engine = Engine(_scheduler(settings, model), model.runner)
    guides = Guides(load_tokenizer, model.vocab_size, min(usable_cores(), MOST_MASK_THREADS), wake)
    generates = model.causal and not settings.is_embedding
    meter = calibrate(model.runner, capacity) if generates else StepMeter()
    engine.scheduler.speculator = speculator_of(settings, model, meter.cost.predict_s)
    tiers = open_tiers(
        settings, model, capacity.fingerprint, engine.scheduler, meter, wake, spread.pages if spread else None
    )
    worker = Worker(
        engine,
        model.context_length,
        memory.leases,
        bootstrap.landings,
        bootstrap.dial,
        model.page_shape[0],
        guides.new,
        meter,
        always_fetch=settings.kv_prefetch == "always",
        clock=time.monotonic,
        tiers=tiers,
    )
    worker.sender.by_layer = spread is None  # only a step's end shows that the other ranks have written their KV
    worker.encoders = model.open_encoders(wake)
    lending = Lending(model, memory, bootstrap, make_transports, engine.scheduler, tiers, spread)
    live = LiveModel(
        model, lending, greeter, settings.max_loaded_loras, lambda what: report(EngineReport(progress=what))
    )
    capacity.max_adapters, capacity.adapter_slots = live.max_adapters, live.adapter_slots
    follower = _follower(launch, worker, live, model.weights_digest, wake)
    admin = new_admin(launch, model, worker, capacity, greeter, report, wake)

    def read_commands() -> None:
        while True:
            inbox.put(admin.take_calls(EngineCommand.FromString(receive())))

    bootstrap.serve(socket.socket(fileno=launch.listener_fd), live.export)
    threading.Thread(target=read_commands, name="commands", daemon=True).start()
    gc.freeze()  # or each full collection would walk torch's modules in the middle of a step
    report(EngineReport(capacity=capacity, load=worker.load(), holdings=follower.holdings))
    _step_forever(worker, follower, admin, inbox, report)


def _load(launch: Launch, memory: NodeMemory, progress: Progress) -> tuple[LoadedModel, Spread | None]:
    if launch.meeting_fd is None:
        return load_runner(launch.settings, memory.allocate_pool, progress), None
    settings = on_own_device(launch.settings, rank=0)
    progress("waiting for its other ranks")
    peers = meet_as_first(settings, launch.node_id, socket.socket(fileno=launch.meeting_fd))
    return load_leader(settings, peers, memory.allocate_pool, memory.discard_pool, progress)


def _scheduler(settings: Settings, model: LoadedModel) -> Scheduler:
    pool = PagePool(model.pool.shape[1], settings.page_size)
    pacer = Pacer(settings.itl_target / 1000, model.row_multiple) if settings.itl_target else None
    slots = model.adapters.slots if model.adapters else None
    return Scheduler(pool, model.chunk_tokens, settings.max_running_requests, pacer, model.causal, slots)


def _follower(launch: Launch, worker: Worker, live: LiveModel, digest: str, wake: Callable[[], None]) -> Follower:
    def start(work: Callable[[], None]) -> None:
        def work_and_wake() -> None:
            work()
            wake()

        threading.Thread(target=work_and_wake, name="baton-model", daemon=True).start()

    settings = launch.settings
    path = "" if settings.load_format == "dummy" else settings.model
    origin = Origin(settings.weight_version, digest, path, live.load_adapters(starting_adapters(settings)))
    return Follower(Peer(id=launch.node_id, bootstrap_address=launch.bootstrap_address), worker, live, origin, start)


def _step_forever(
    worker: Worker, follower: Follower, admin: EngineAdmin, inbox: Inbox, report: Callable[[EngineReport], None]
) -> NoReturn:
    next_load_at, last_load = 0.0, worker.load()
    while True:
        wait_s = min(max(0, min(worker.tiers.deadline, follower.deadline) - time.monotonic()), IDLE_WAKE_S)
        has_work = worker.engine.busy or worker.engine.scheduler.pool.log.has_pieces_left
        for event, arrived in inbox.take(0 if has_work else wait_s):
            follower.handle(event, arrived)
        now = time.monotonic()
        admin.step(now)
        follower.advance(now)

        message = follower.take_report()
        if now >= next_load_at or not worker.engine.busy:
            load = worker.load()
            # An idle node wakes for every block that lands, and has no news then.
            if now >= next_load_at or load != last_load:
                message.load.CopyFrom(load)
                next_load_at, last_load = now + LOAD_INTERVAL_S, load
        if message.ListFields():
            report(message)


def _capacity(settings: Settings, model: LoadedModel, bootstrap_address: str) -> Capacity:
    pool = model.pool
    device_kind = torch.cuda.get_device_name(pool.device) if pool.is_cuda else torch.backends.cpu.get_cpu_capability()
    fingerprint = Fingerprint(
        model=model_digest(Path(settings.model)),
        overrides=json.dumps(json.loads(settings.json_model_override_args), sort_keys=True),
        weights=model.weights_digest,
        dtype=model.number_format,
        page_size=settings.page_size,
        drafter=model.stepper.shadow.name if model.stepper and model.stepper.shadow else "",
        kv_layout="x".join(map(str, model.page_shape)),
        deterministic=device_kind if settings.deterministic else "",
    )
    return Capacity(
        fingerprint=fingerprint,
        bootstrap_address=bootstrap_address,
        vocab_size=model.vocab_size,
        context_length=model.context_length,
        kv_tokens=pool.shape[1] * settings.page_size,
        max_running_requests=settings.max_running_requests,
        data_parallel_rank=settings.dp_rank,
        ranks=ranks_of(settings),
        computes_prompts=settings.local_prefill != "never",
        computes_when_faster=settings.local_prefill == "auto",
        chunk_tokens=model.chunk_tokens,
        itl_target_s=(settings.itl_target or 0) / 1000,
        kv_host_tokens=settings.kv_host_tokens,
        shares_prefixes=model.causal,
        device=f"{pool.device} ({device_kind})" if pool.is_cuda else "cpu",
        hidden_size=model.hidden_size,
        speculative_algorithm=settings.speculative_algorithm,
        weight_bytes=model.weight_bytes,
        kv_bytes_per_token=math.prod(model.page_shape) * pool.element_size() // settings.page_size,
    )
