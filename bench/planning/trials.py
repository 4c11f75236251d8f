"""Runs simulations for a search, with progress, and keeps their results."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tqdm import tqdm

from baton.bench.measure import Targets
from baton.bench.planning.node import NodeFlags
from baton.bench.planning.one_cache import one_cache_hits
from baton.bench.planning.profile import Profile
from baton.bench.planning.roles import follow_the_load
from baton.bench.planning.simulation import Layout, RoutingPolicy, Simulation
from baton.bench.planning.sizing import Split, Trial
from baton.bench.workload import Request

PROGRESS_INTERVAL_S = 1.0


@dataclass
class Trials:
    profile: Profile
    flags: NodeFlags
    routing_policy: RoutingPolicy
    targets: Targets
    requests_at: Callable[[float], list[Request]]
    level_name: str
    stop_once_missed: bool
    progress: Callable[[str], None]
    done: list[Trial] = field(default_factory=list)

    def attempt(self, split: Split, level: float, auto_roles: bool = False) -> Trial:
        requests, label = self.requests_at(level), f"{split} nodes at {self.level_name} {level:g}"
        label += " with --auto-roles" * auto_roles
        layout = Layout(*split, self.flags, self.routing_policy)
        gc.collect()  # the last run's nodes
        simulation = Simulation(self.profile, layout, self.targets, requests)
        changes = follow_the_load(simulation, self.targets) if auto_roles else None
        with tqdm(total=len(requests), desc=label, unit=" requests", leave=False, disable=None) as bar:
            simulation.every(PROGRESS_INTERVAL_S, lambda _: bar.update(len(simulation.tally.served) - bar.n))
            outcome = simulation.run(self.stop_once_missed)
        verdict = "met the targets" if outcome.meets_targets else "missed the targets"
        self.progress(f"{label}: {verdict if self.targets.first_token_s or self.targets.between_tokens_s else 'done'}")

        takers = list(simulation.nodes.values())[: split.prefill or split.decode]
        hits: Counter[str] = Counter()
        for node in takers:
            hits.update({name: tier.hit_tokens for name, tier in node.worker.load().tiers.items()})
        one_cache = None
        if outcome.ended == outcome.requests:
            one_cache = one_cache_hits(requests, len(takers) * self.profile.kv_tokens, self.flags.page_size)
        offered_per_s = (len(requests) - 1) / requests[-1].at_s if requests[-1].at_s else 0.0
        counts = dict(simulation.dispatcher.counts)
        self.done.append(Trial(split, level, offered_per_s, outcome, one_cache, dict(hits), counts, changes))
        return self.done[-1]
