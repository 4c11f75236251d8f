"""What speculation gains on a task that copies text with small changes, and what verifying drafts costs."""

import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch

from baton.cluster.settings import Settings
from baton.engine.core.drafter import Drafter, Order
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Plan
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.core.speculator import Prospect, Speculator
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.engine.loading import LoadedModel, load_runner
from baton.engine.speculation.choice import speculator_of
from baton.engine.speculation.ngram import NgramDrafter
from baton.node.calibration import calibrate
from baton.proto.cluster_pb2 import Capacity, Fingerprint
from baton.proto.node_pb2 import Job

ROUNDS = 3
CODE = '''def summarise(orders):
    """Returns the count, the total and the largest amount for each customer."""
    result = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        entry = result.setdefault(order.customer, {"count": 0, "total": 0.0, "largest": 0.0})
        entry["count"] += 1
        entry["total"] += order.amount
        if order.amount > entry["largest"]:
            entry["largest"] = order.amount
    return result
'''
PARCELS = """- two crates of apples for the school on Mill Lane: pending
- a box of brass hinges for the boat builder: pending
- four rolls of blue canvas for the sail loft: pending
- six tins of white paint for the lighthouse: pending
- a bundle of letters for the harbour master: pending
- three barrels of lamp oil for the north pier: pending
- a case of glass jars for the chemist: pending
"""


class Task(NamedTuple):
    text: str
    old: str
    new: str
    # The reply is begun for the model, or a small one would copy the text and edit nothing.
    given_lines: int

    @property
    def request(self) -> str:
        return f"Copy this, but change `{self.old}` to `{self.new}` everywhere.\n\n{self.text}"

    @property
    def opening(self) -> str:
        return "\n".join(self.text.replace(self.old, self.new).splitlines()[: self.given_lines])


TASKS = {"code": Task(CODE, "order", "sale", 5), "list": Task(PARCELS, "pending", "shipped", 2)}


class Insistent(Speculator):
    """Drafts all that it may, whether or not that pays. It still does the work of deciding."""

    def __init__(self, drafter: Drafter, most_tokens: int, most_rows: int) -> None:
        super().__init__(drafter, most_tokens, most_rows, lambda work: 1.0, time.perf_counter)

    def choose(self, plan: Plan) -> list[tuple[Prospect, int]]:
        self._as_many_as_pay(plan)
        return self._as_many_as_fit(plan)


class Miscounter(NgramDrafter):
    """Does the search, and then drafts tokens that a model will not keep. So every step is like the one before."""

    def grade(self, sequence: Sequence) -> int:
        return super().grade(sequence) + 1

    def draft(self, orders: list[Order]) -> list[list[int]]:
        super().draft(orders)
        return [[len(sequence.tokens) % 97] * drafts for sequence, drafts in orders]


class Reply(NamedTuple):
    """The times leave the prompt out."""

    sequence: Sequence
    wall_s: float
    cpu_s: float


def report_speculation(settings: Settings, new_tokens: int, show: Callable[[str], None]) -> None:
    """One greedy stream on one engine, in turns without and with drafts. The quickest of each kind counts."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(Path(settings.model))
    model = load_runner(
        settings, lambda shape, dtype, device: torch.zeros(shape, dtype=dtype, device=device), lambda _: None
    )
    meter, attempts = calibrate(model.runner, _capacity(settings, model)), count(1)
    for name, task in TASKS.items():
        chat = [{"role": "user", "content": task.request}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(f"{text}{task.opening}", add_special_tokens=False)
        job = Job(tokens=prompt, prompt_length=len(prompt), max_length=len(prompt) + new_tokens)
        job.stop_token_ids.append(tokenizer.eos_token_id)
        replies: dict[bool, list[Reply]] = {False: [], True: []}
        for drafts in (False, True) * ROUNDS:
            job.attempt = next(attempts)
            replies[drafts].append(_reply(settings, model, meter, Sequence(job, 0), drafts))
        plain, drafted = (min(kind, key=lambda reply: reply.wall_s) for kind in replies.values())
        rates = [(len(reply.sequence.tokens) - len(prompt) - 1) / reply.wall_s for reply in (plain, drafted)]
        kept = f"{drafted.sequence.draft_tokens_accepted} of {drafted.sequence.draft_tokens} drafts kept"
        same = "the same" if plain.sequence.tokens == drafted.sequence.tokens else "OTHER"
        reply = drafted.sequence.tokens[len(prompt) :].tolist()
        show(
            f"{name:5} {rates[0]:7.1f} -> {rates[1]:7.1f} tokens/s   {rates[1] / rates[0]:.2f}x "
            f"({plain.cpu_s / drafted.cpu_s:.2f}x in CPU time)   {kept}; {same} "
            f"{len(reply)} tokens, with {tokenizer.decode(reply).count(task.new)} edits"
        )


def _reply(settings: Settings, model: LoadedModel, meter: StepMeter, sequence: Sequence, drafts: bool) -> Reply:
    assert model.stepper
    pool = PagePool(model.pool.shape[1], settings.page_size)
    engine = Engine(Scheduler(pool, model.chunk_tokens, settings.max_running_requests), model.runner)
    shadow = model.stepper.shadow
    if drafts:
        engine.scheduler.speculator = speculator_of(settings, model, meter.cost.predict_s)
    else:
        model.stepper.shadow = None  # or the plain steps would pay for it
    engine.scheduler.submit(sequence)
    started = 0.0, 0.0
    while engine.busy or not sequence.finished:
        finished = engine.collect(engine.launch(time.perf_counter(), meter.on_plan))
        if finished.tokens and not any(started):
            started = time.perf_counter(), time.process_time()
    meter.on_idle()
    model.stepper.shadow = shadow
    return Reply(sequence, time.perf_counter() - started[0], time.process_time() - started[1])


def _capacity(settings: Settings, model: LoadedModel) -> Capacity:
    return Capacity(
        fingerprint=Fingerprint(page_size=settings.page_size),
        context_length=model.context_length,
        kv_tokens=model.pool.shape[1] * settings.page_size,
        chunk_tokens=model.chunk_tokens,
        hidden_size=model.hidden_size,
        weight_bytes=model.weight_bytes,
        kv_bytes_per_token=model.pool[:, 0].nbytes // settings.page_size,
    )
