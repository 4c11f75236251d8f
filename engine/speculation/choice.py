"""From a node's settings to its speculator."""

import time
from collections.abc import Callable

from baton.cluster.costs import Work
from baton.cluster.settings import Settings
from baton.engine.core.drafter import Drafter, Order
from baton.engine.core.sequence import Sequence
from baton.engine.core.speculator import Speculator
from baton.engine.loading import LoadedModel
from baton.engine.speculation.ngram import NgramDrafter


class ShadowDrafter:
    """Drafts on the thread that queues the steps, and so after those that have been launched."""

    def __init__(self, model: LoadedModel) -> None:
        assert model.stepper and model.stepper.shadow
        self._shadow, self._sampler = model.stepper.shadow, model.stepper.sampler
        self._on_step_thread = model.on_step_thread

    def grade(self, sequence: Sequence) -> int:
        return 1

    def draft(self, orders: list[Order]) -> list[list[int]]:
        drafts: list[list[int]] = []
        self._on_step_thread(lambda: drafts.extend(self._shadow.draft(orders, self._sampler)))
        return drafts


def drafter_of(settings: Settings, model: LoadedModel) -> Drafter:
    return NgramDrafter() if settings.speculative_algorithm == "ngram" else ShadowDrafter(model)


def speculator_of(settings: Settings, model: LoadedModel, step_s: Callable[[Work], float]) -> Speculator | None:
    if settings.speculative_algorithm == "none":
        return None
    limits = settings.speculative_num_draft_tokens, settings.max_running_requests
    return Speculator(drafter_of(settings, model), *limits, step_s, time.perf_counter, settings.speculative_always)
