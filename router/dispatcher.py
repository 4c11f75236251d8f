"""Sees every journal to its end: places it, follows its attempt, and places it again when the attempt is lost.

Failover, drain and a revoked reservation are all the same move. No I/O happens here, and time is passed in.
A request that moves off a live node names that node as the holder of its pages.

Of a prompt's several choices, one leads. The others wait until it has brought the prompt's pages to a node, and then
find them in that node's prefix cache. Choices that lose their node gather behind a leader again.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, STATE_STARTING, Member, ModelState, Role
from baton.proto.node_pb2 import Failure, NodeFrame, Output
from baton.router.changes.follower import Follower
from baton.router.journal import Affinity, Held, Journal, Siblings
from baton.router.next_nodes import NextNodes
from baton.router.node_view import NodeLink, NodeView
from baton.router.placement import Fleet, Placement

# With no progress in between, a request may lose this many different nodes: it may be what kills them.
MAX_NODES_LOST = 5
# One bad link can fail many attempts and harm no node, so those get more room.
MAX_FAILED_ATTEMPTS = 20
# A decode node computes this many new tokens after those that it holds. More would hold up its streams.
MAX_TOKENS_IN_PLACE = 512

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, router_id: str, fleet: Fleet, node_wait_s: float, new_attempt_id: Callable[[], int]) -> None:
        self.fleet = fleet
        # By the names in `metrics.COUNTERS`.
        self.counts: Counter[str] = Counter()
        # Those that went without a drain.
        self.lost_nodes: Counter[Role] = Counter()
        self.follower = Follower(fleet, self)
        self._next = NextNodes(fleet)
        self._router_id = router_id
        self._node_wait_s = node_wait_s
        self._new_attempt_id = new_attempt_id
        self._by_attempt: dict[int, Journal] = {}
        # Journals that wait for a node, and since when.
        self._unplaced: dict[Journal, float] = {}
        # When they last waited for a pause or an update, which is no wait for a node.
        self._held_at = -math.inf
        # Prefill nodes that may still have streams from when they were decode nodes.
        self._switched: dict[NodeView, None] = {}

    def submit(self, journal: Journal, now: float) -> None:
        self.submit_choices([journal], now)

    def submit_choices(self, journals: Sequence[Journal], now: float) -> None:
        """The journals share a prompt. No other has an output before the first has."""
        first = journals[0]
        self._check_replica(first)
        self._check_prompt_fits(first)
        if len(journals) > 1:
            siblings, affinity = Siblings(dict.fromkeys(journals), first, list(journals[1:])), Affinity()
            for journal in journals:
                journal.siblings, journal.affinity = siblings, affinity
        for journal in journals:
            journal.job.router_id = self._router_id
        if not self._place(first, now):
            self._unplaced[first] = first.arrived

    def cancel(self, journal: Journal) -> None:
        """Ends a request, with all its choices. Safe to call twice, and after it has ended."""
        for each in list(journal.siblings.open) if journal.siblings else (journal,):
            self._drop(each)

    def end_choice(self, journal: Journal, now: float) -> None:
        """Ends this journal alone. Safe to call twice."""
        self._drop(journal)
        if journal.siblings and journal.siblings.leader is journal:
            self._release_waiting(journal, None, now)

    def journals(self) -> list[Journal]:
        placed = [*self._by_attempt.values(), *self._unplaced]
        waiting = (each for one in placed if one.siblings and one.siblings.leader is one for each in one.siblings.open)
        return list(dict.fromkeys([*placed, *waiting]))

    def withdraw(self, journal: Journal, why: str, now: float) -> None:
        journal.borrow_from(None)
        if journal.attempt:
            journal.cause, journal.cause_details, journal.interrupted_at = "returned", why, now
            self._end_attempt(journal)
            self._unplaced[journal] = now

    def learn(self, state: ModelState, now: float) -> None:
        """Follows `state`, if it is later than the wanted one."""
        if self.follower.learn(state, now):
            self._reconsider(now)

    def close_session(self, name: str, affinity: Affinity) -> None:
        for node_id in affinity.visited:
            if node := self.fleet.nodes.get(node_id):
                node.link.close_session(name)

    def on_frame(self, node_id: str, link: NodeLink, frame: NodeFrame, now: float) -> None:
        """A stream's first frame holds the node's record."""
        for events in frame.cache:
            self.fleet.cache.on_events(node_id, events)
        for output in frame.outputs:
            if journal := self._by_attempt.get(output.attempt):
                self._on_output(journal, output, node_id, now)
        if frame.HasField("member"):
            self._on_member(frame.member, link, now)
        if frame.HasField("load") and (node := self.fleet.nodes.get(node_id)):
            node.update_load(frame.load)
        for failure in frame.failures:
            if journal := self._by_attempt.get(failure.attempt):
                self._on_failure(journal, failure, now)

    def on_node_lost(self, node_id: str, now: float) -> None:
        if (node := self.fleet.remove(node_id)) is None:
            return
        if not node.released and node.member.state != STATE_STARTING:
            self.lost_nodes[node.member.role] += 1
        self.follower.on_node_lost(node_id)
        for journal in self._journals_on(node):
            if journal.attempt:  # or it has just failed, with another choice
                self._fail_over(journal, node_id, f"{node_id} was lost", now)

    def tick(self, now: float) -> None:
        """Call a few times a second: bans expire, and so does the wait for a node."""
        self.fleet.cache.tick()
        self.follower.tick(now)
        self._reconsider(now)

    def no_node_error(self, needs_decode: bool = True) -> RequestError:
        message = f"{self.fleet.why_no_placement(needs_decode)}; gave up after {self._node_wait_s:g} s"
        return RequestError(message, code=pb.ERROR_CODE_UNAVAILABLE)

    def _check_replica(self, journal: Journal) -> None:
        """A resumed request was checked by its first router, which may have known a replica that is gone."""
        if journal.replica is not None and journal.replica not in self.fleet.replicas and not journal.is_resumed:
            ranks = ", ".join(map(str, sorted(self.fleet.replicas)))
            message = f"data_parallel_rank {journal.replica} names no replica; the ranks that exist are {ranks}"
            raise RequestError(message, "data_parallel_rank")

    def _check_prompt_fits(self, journal: Journal) -> None:
        if self.fleet.pool(ROLE_DECODE).computes_prompts:
            return
        length, prefills = journal.job.prompt_length, self.fleet.pool(ROLE_PREFILL).by_length
        if prefills and length > (limit := prefills[-1].max_length):
            message = f"the prompt has {length} tokens, but the prefill nodes' context or KV pool holds only {limit}"
            raise RequestError(message, code=pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED)

    def _reconsider(self, now: float) -> None:
        if self._unplaced and self.fleet.waits_on_purpose():
            self._held_at = now
        for journal, since in list(self._unplaced.items()) if not self.fleet.wanted.hold else ():
            if journal not in self._unplaced:  # it has just failed, with another choice
                continue
            if (self._next.choose(journal, now) or self.follower.move_on(journal)) and self._place(journal, now):
                del self._unplaced[journal]
            elif now - max(since, self._held_at) >= self._node_wait_s and now > self._held_at:
                self._fail(journal, self.no_node_error(journal.job.max_length > journal.job.prompt_length))
        for node in [node for node in self.fleet.nodes.values() if node.draining]:
            self._move_away(node, now)
        self._switched = {node: None for node in self._switched if self._move_streams(node, now)}

    def _on_member(self, member: Member, link: NodeLink, now: float) -> None:
        if self.fleet.update(member, link):
            node = self.fleet.nodes[member.id]
            self.follower.learn(member.wanted, now)
            self.follower.on_node(node, now)
            for mismatch in self.fleet.mismatches() if member.state == STATE_READY else ():
                log.warning("%s", mismatch)
            if member.role == ROLE_PREFILL and node.attempts:
                self._switched[node] = None
            elif member.state == STATE_READY:
                self._move_prompts(node, now)
            self._reconsider(now)

    def _on_output(self, journal: Journal, output: Output, node_id: str, now: float) -> None:
        attempt = journal.attempt
        assert attempt is not None
        home = None
        if output.position == attempt.start_length:
            placement = attempt.placement
            placement.computer.has_computed(attempt.id)
            self.fleet.cache.promises.end(attempt.id, is_kept=True)
            journal.borrow_from(None)
            # A decode node adopts no pages for a reply that ends with its first token.
            if node_id == placement.runner.id and not (placement.prefill and output.finish):
                home, journal.home_id = placement.runner, node_id
            if placement.prefill and node_id == placement.runner.id:
                # The hand-off is over, and the prefill node's fate no longer matters.
                placement.prefill.drop_attempt(attempt.id)
                placement.runner.bans.pop(placement.prefill.id, None)
        is_news = journal.accept(output)
        if home and journal.siblings and journal.siblings.leader is journal:
            self._release_waiting(journal, home, now)
        if is_news and output.finish:
            self._end_attempt(journal, ended_there=node_id == attempt.placement.runner.id)
            self.follower.on_end(journal)
            journal.listener.on_output(output)
            if journal.siblings:
                self.end_choice(journal, now)
        elif is_news:
            journal.listener.on_output(output)

    def _release_waiting(self, leader: Journal, home: NodeView | None, now: float) -> None:
        """`home` holds the prompt's pages. With none, the next choice leads."""
        siblings = leader.siblings
        assert siblings is not None
        waiting, siblings.waiting, siblings.leader = siblings.waiting, [], None
        for journal in filter(siblings.open.__contains__, waiting):
            job = journal.job
            fits = home and home.weights_id == job.weights and self.fleet.lets_run(job.weights)
            if home and fits and (home.member.role == ROLE_DECODE or job.max_length <= len(job.tokens) + 1):
                placement = self._next.with_own_pages(journal, Placement(home), now)
                self._begin(journal, placement, len(job.tokens) - max(job.prompt_length, placement.held_tokens), now)
            else:
                journal.last_placement = journal.last_placement or leader.last_placement
                self._place_again(journal, now)

    def _on_failure(self, journal: Journal, failure: Failure, now: float) -> None:
        assert journal.attempt is not None
        placement = journal.attempt.placement
        if failure.cause == Failure.CAUSE_EXPIRED:
            self._fail(journal, RequestError(failure.message, code=pb.ERROR_CODE_DEADLINE_EXCEEDED))
        elif failure.cause == Failure.CAUSE_INVALID:
            self._fail(journal, RequestError(failure.message))
        elif failure.cause == Failure.CAUSE_REFUSED:
            self._on_refusal(journal, placement, failure.message, now)
        elif failure.cause == Failure.CAUSE_RETURNED:
            journal.cause, journal.cause_details = "returned", failure.message
            self._place_again(journal, now)
        else:
            if placement.prefill and placement.prefill.id in self.fleet.nodes:
                placement.runner.ban(placement.prefill.id, now)
            self._fail_over(journal, placement.computer.id, failure.message, now)

    def _on_refusal(self, journal: Journal, placement: Placement, reason: str, now: float) -> None:
        if placement.prefill:
            if placement.prefill.id in self.fleet.nodes:
                placement.runner.refusals[placement.prefill.id] = reason
            journal.cause, journal.cause_details = "refused", reason
            self._end_attempt(journal)
            if self._place(journal, now):
                return
        self._fail(journal, RequestError(reason, code=pb.ERROR_CODE_UNAVAILABLE))

    def _fail_over(self, journal: Journal, culprit: str, reason: str, now: float) -> None:
        culprits = journal.culprits
        culprits.append(culprit)
        if len(set(culprits)) >= MAX_NODES_LOST or len(culprits) >= MAX_FAILED_ATTEMPTS:
            message = f"the request made no progress in {len(culprits)} attempts; the last ended because {reason}"
            self._fail(journal, RequestError(message, code=pb.ERROR_CODE_INTERNAL))
        else:
            self.counts["failovers"] += 1
            journal.cause, journal.cause_details = "failover", reason
            self._place_again(journal, now)

    def _move_away(self, node: NodeView, now: float) -> None:
        """Leaves a draining node only what no peer of its role could take, and lets it go once it has nothing."""
        for journal in self._journals_on(node):
            placement = self._next.take_over(journal, node, now) or self._next.choose(journal, now)
            if placement and any(
                peer.member.role == node.member.role and not peer.draining for peer in placement.nodes
            ):
                self._move(journal, node, now)
        if not (node.attempts or node.borrowers or node.released or self.follower.keeps(node, now)):
            node.released = True
            node.link.release()

    def _move_streams(self, node: NodeView, now: float) -> bool:
        """Off a former decode node, where that needs no recompute. False once it has none."""
        if self.fleet.nodes.get(node.id) is not node or node.member.role != ROLE_PREFILL:
            return False
        streams = [
            journal
            for journal in self._journals_on(node)
            if journal.attempt and journal.attempt.placement.runner is node
            if journal.job.max_length > len(journal.job.tokens) + 1
        ]
        for journal in streams:
            placement = self._next.take_over(journal, node, now)
            if placement and placement.runner.has_room(len(journal.job.tokens)):
                self._move(journal, node, now)
        return bool(streams)

    def _move_prompts(self, node: NodeView, now: float) -> None:
        """Off a former prefill node. Among its new streams they would crawl, and hold up all that came after them."""
        for journal in self._journals_on(node):
            attempt = journal.attempt
            is_due = attempt and attempt.placement.prefill is node and len(journal.job.tokens) == attempt.start_length
            if is_due and self._next.choose(journal, now):
                self._move(journal, node, now)

    def _move(self, journal: Journal, node: NodeView, now: float) -> None:
        assert journal.attempt is not None
        is_stream = node.id == journal.home_id
        # One that has yet to fetch its pages goes on looking for them where they are.
        if not self._next.leaving(journal) and (is_stream or node is journal.attempt.placement.computer):
            journal.borrow_from(node, is_moving=True)
        self.counts["moves"] += 1
        journal.cause, journal.cause_details = "move", f"it left {node.id}"
        self._place_again(journal, now)
        if is_stream and journal.attempt:
            journal.attempt.placement.runner.expect_to_hold(len(journal.job.tokens))

    def _journals_on(self, node: NodeView) -> list[Journal]:
        return sorted((self._by_attempt[attempt] for attempt in node.attempts), key=lambda journal: journal.arrived)

    def _place_again(self, journal: Journal, now: float) -> None:
        if journal.attempt:
            journal.interrupted_at = now
        self._end_attempt(journal)
        if not self._place(journal, now):
            self._unplaced[journal] = now

    def _place(self, journal: Journal, now: float) -> bool:
        """False if the journal must wait for a node."""
        if siblings := journal.siblings:
            if siblings.leader and siblings.leader is not journal:
                if siblings.leader.job.weights != journal.job.weights:
                    self.follower.move_on(journal)
                siblings.waiting.append(journal)
                return True
            siblings.leader = journal
        is_first = journal.last_placement is None
        if is_first and journal.held and self._continue_in_place(journal, journal.held, now):
            return True
        prefixes = self._next.find(journal)
        if (placement := self._next.choose(journal, now, prefixes)) is None:
            # Nodes with the wanted weights are worth waiting for. Those with earlier ones will not come back.
            return self.follower.move_on(journal) and self._place(journal, now)
        placement = self._next.with_own_pages(journal, placement, now)
        attempt_id = self._begin(journal, placement, self.fleet.commit(placement, prefixes), now)
        if prefixes.keys:
            self.fleet.cache.promises.make(attempt_id, placement.computer, prefixes.keys)
        if placement.is_local_by_choice:
            self.counts["chosen_local_prefills"] += 1
        elif placement.computer.member.role == ROLE_DECODE and not (journal.is_moving and placement.holder):
            self.counts["local_prefills"] += 1
        if is_first:
            journal.listener.on_placed()
        return True

    def _continue_in_place(self, journal: Journal, held: Held, now: float) -> bool:
        """A prefill node would first have to compute the earlier replies, which only the decode node has seen."""
        job = journal.job
        length, readout = len(job.tokens), job.readout
        # What is reported on is computed again.
        new_tokens = length - (0 if readout.hidden_states else min(held.tokens, readout.logprobs_from or length))
        if new_tokens > MAX_TOKENS_IN_PLACE or not (
            self.fleet.serves(job.weights) and self.fleet.lets_run(job.weights)
        ):
            return False
        if (node := self.fleet.nodes.get(held.node_id)) and journal.replica not in (None, node.replica):
            return False
        processor = job.sampling.processor
        if placement := self.fleet.place_on(held.node_id, length, job.max_length, processor, new_tokens, job.adapter):
            self._begin(journal, placement, new_tokens, now)
            journal.listener.on_placed()
        return placement is not None

    def _begin(self, journal: Journal, placement: Placement, uncached_tokens: int, now: float) -> int:
        job = journal.begin(self._new_attempt_id(), placement, now)
        self._by_attempt[job.attempt] = journal
        for node in placement.nodes:
            node.add_attempt(job.attempt)
        placement.computer.expect_to_compute(job.attempt, uncached_tokens, len(job.tokens))
        if placement.holder or journal.lender:
            journal.borrow_from(placement.holder, journal.is_moving and placement.holder is journal.lender)
            self.counts["holders_named"] += placement.holder is not None
        placement.runner.link.submit(job)
        return job.attempt

    def _drop(self, journal: Journal) -> None:
        self._unplaced.pop(journal, None)
        journal.borrow_from(None)
        self._end_attempt(journal)
        self.follower.on_end(journal)
        if journal.siblings:
            journal.siblings.open.pop(journal, None)

    def _end_attempt(self, journal: Journal, ended_there: bool = False) -> None:
        if (attempt := journal.attempt) is None:
            return
        journal.attempt = None
        del self._by_attempt[attempt.id]
        attempt.placement.computer.has_computed(attempt.id)
        self.fleet.cache.promises.end(attempt.id, is_kept=False)
        for node in attempt.placement.nodes:
            # The runner would close the room too, but it may be the one that is frozen.
            if attempt.id in node.attempts and not ended_there:
                node.link.cancel(attempt.id)
            node.drop_attempt(attempt.id)

    def _fail(self, journal: Journal, error: RequestError) -> None:
        self.cancel(journal)
        journal.listener.on_error(error)
