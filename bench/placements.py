"""What a placement takes, and how much memory a router needs, in a large fleet whose caches are full.

The real dispatcher runs in this process. Each cached prompt is on one prefill node and one decode node.
"""

import itertools
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil

from baton.bench.calm_link import CalmLink
from baton.bench.table import format_table
from baton.cluster.errors import RequestError
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Capacity, Costs, Fingerprint, Member, Role
from baton.proto.inference_pb2 import FINISH_REASON_LENGTH
from baton.proto.node_pb2 import CacheEvents, Job, NodeFrame, Output
from baton.router.dispatcher import Dispatcher
from baton.router.journal import Journal
from baton.router.placement import Fleet
from baton.router.prompt_keys import PromptKeys

PAGE_SIZE, PROMPT_TOKENS, NEW_TOKENS = 16, 8192, 256
PROMPT_PAGES = PROMPT_TOKENS // PAGE_SIZE
PROMPTS_PER_NODE = 48
TRIALS = 300
# Of the order of an 8B model's on a GPU. They decide which terms are worked out, and not how long that takes.
COSTS = Costs(decode_step_s=6e-3, mixed_step_s=6e-3, row_s=4e-6, dense_row_s=2e-5, chunk_pair_s=1e-9)


@dataclass(frozen=True)
class Timing:
    prompt: str
    hash_s: float
    place_s: float
    # Of the two together.
    p99_s: float


@dataclass(frozen=True)
class Report:
    nodes: int
    announced_pages: int
    indexed_pages: int
    stride: int
    # The most that the process grew by, for the fleet and its index.
    memory_bytes: int
    # The longest call, from a node's loss until its entries are gone.
    loss_pause_s: float
    timings: list[Timing]

    def to_text(self) -> str:
        cells = [[f"a prompt of {PROMPT_TOKENS:,} tokens", "hashing, us", "placing, us", "both at p99, us"]]
        for row in self.timings:
            cells.append([row.prompt, *(f"{time_s * 1e6:.0f}" for time_s in (row.hash_s, row.place_s, row.p99_s))])
        return (
            f"{format_table(cells, text_columns=1)}\n"
            f"{self.nodes:,} nodes hold {self.announced_pages:,} pages. The index keeps {self.indexed_pages:,} keys, "
            f"one in {self.stride}, in at most {self.memory_bytes / 1e6:.0f} MB.\n"
            f"After a node's loss, the longest pause is {self.loss_pause_s * 1e3:.1f} ms."
        )


class _Node(CalmLink):
    def __init__(self, role: Role, number: int) -> None:
        tokens = PROMPTS_PER_NODE * PROMPT_TOKENS
        capacity = Capacity(fingerprint=Fingerprint(model="m", page_size=PAGE_SIZE), max_running_requests=256)
        capacity.context_length = capacity.kv_tokens = tokens
        capacity.computes_prompts = capacity.computes_when_faster = capacity.shares_prefixes = True
        capacity.chunk_tokens = PROMPT_TOKENS
        self.member = Member(id=f"{role}-{number}", role=role, state=STATE_READY, capacity=capacity)
        self.member.load.kv_pages.cached = tokens // PAGE_SIZE
        self.member.load.costs.CopyFrom(COSTS)
        self.numbers = itertools.count(1)

    def submit(self, job: Job) -> None:
        """The journal has the attempt."""


class _Unheard:
    def on_placed(self) -> None: ...

    def on_output(self, output: Output) -> None: ...

    def on_error(self, error: RequestError) -> None:
        raise error


class FullFleet:
    def __init__(self, node_count: int) -> None:
        self._random = random.Random(0)
        self._dispatcher = Dispatcher("router", Fleet("m", rng=self._random), 60.0, itertools.count(1).__next__)
        self._index = self._dispatcher.fleet.cache.index
        counts = {ROLE_PREFILL: node_count // 2, ROLE_DECODE: node_count - node_count // 2}
        self._roles = [[_Node(role, each) for each in range(count)] for role, count in counts.items()]
        self._nodes = {node.member.id: node for nodes in self._roles for node in nodes}

    def measure(self) -> Report:
        process = psutil.Process()
        before_bytes = process.memory_info().rss
        most_bytes = max(process.memory_info().rss for _ in self._fill())
        shared = self._new_tokens(PROMPT_TOKENS - NEW_TOKENS)
        for node in self._nodes.values():
            self._announce(node, self._keys(shared))
        timings = [
            self._time("that is new", (self._new_tokens(PROMPT_TOKENS) for _ in range(TRIALS))),
            self._time("whose prefix two nodes hold", (self._next_turn() for _ in range(TRIALS))),
            self._time("whose prefix all hold", (shared + self._new_tokens(NEW_TOKENS) for _ in range(TRIALS))),
        ]
        index, nodes = self._index, len(self._nodes)
        pages, growth_bytes = nodes * PROMPTS_PER_NODE * PROMPT_PAGES, most_bytes - before_bytes
        return Report(nodes, pages, len(index), index.stride, growth_bytes, self._lose_a_node(), timings)

    def _fill(self) -> Iterator[None]:
        for node in self._nodes.values():
            self._say(node, NodeFrame(member=node.member))
        for nodes in self._roles:
            seeds = list(range(len(nodes) * PROMPTS_PER_NODE))
            self._random.shuffle(seeds)
            for number, node in enumerate(nodes):
                for seed in seeds[number :: len(nodes)]:
                    self._announce(node, np.random.PCG64(seed).random_raw(PROMPT_PAGES).tolist())
                yield

    def _next_turn(self) -> list[int]:
        history = self._new_tokens(PROMPT_TOKENS - NEW_TOKENS)
        for nodes in self._roles:
            self._announce(self._random.choice(nodes), self._keys(history))
        return history + self._new_tokens(NEW_TOKENS)

    def _time(self, name: str, prompts: Iterator[list[int]]) -> Timing:
        hash_s, place_s = [], []
        for tokens in prompts:
            job = Job(tokens=tokens, prompt_length=len(tokens), max_length=len(tokens) + 2)
            journal = Journal(job, _Unheard(), 0.0)
            started_s = time.perf_counter()
            journal.keys.reusable(PAGE_SIZE)
            hashed_s = time.perf_counter()
            self._dispatcher.submit(journal, 0.0)
            place_s.append(time.perf_counter() - hashed_s)
            hash_s.append(hashed_s - started_s)
            self._finish(journal)
        both_s = sorted(map(sum, zip(hash_s, place_s, strict=True)))
        return Timing(name, statistics.median(hash_s), statistics.median(place_s), both_s[len(both_s) * 99 // 100])

    def _finish(self, journal: Journal) -> None:
        """Its nodes report too, so that the next placement must rank them again."""
        assert journal.attempt is not None
        attempt = journal.attempt
        output = Output(attempt=attempt.id, position=attempt.start_length, finish=FINISH_REASON_LENGTH)
        for view in attempt.placement.nodes:
            node = self._nodes[view.id]
            node.member.load.queued_tokens = self._random.randrange(NEW_TOKENS)
            self._say(node, NodeFrame(outputs=[output], member=node.member))

    def _lose_a_node(self) -> float:
        moments_s = [time.perf_counter()]
        self._dispatcher.on_node_lost(self._roles[0][0].member.id, 0.0)
        while self._index.is_sweeping:
            moments_s.append(time.perf_counter())
            self._dispatcher.tick(0.0)
        return max(later - earlier for earlier, later in itertools.pairwise([*moments_s, time.perf_counter()]))

    def _new_tokens(self, count: int) -> list[int]:
        return list(self._random.randbytes(count))

    def _keys(self, tokens: list[int]) -> list[int]:
        return PromptKeys(Job(tokens=[*tokens, 0])).reusable(PAGE_SIZE).tolist()

    def _announce(self, node: _Node, keys: list[int]) -> None:
        self._say(node, NodeFrame(cache=[CacheEvents(number=next(node.numbers), on_device=keys)]))

    def _say(self, node: _Node, frame: NodeFrame) -> None:
        self._dispatcher.on_frame(node.member.id, node, frame, 0.0)
