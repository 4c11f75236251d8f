"""Sees every journal to its end: places it, follows its attempt, and places it again when the attempt is lost.

Failover, drain and a revoked reservation are all the same move. No I/O happens here, and time is passed in.
"""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Member
from baton.proto.node_pb2 import Failure, NodeFrame, Output
from baton.router.journal import Journal
from baton.router.node_view import NodeLink, NodeView
from baton.router.placement import Fleet, Placement

# With no progress in between, a request may lose this many different nodes: it may be what kills them.
MAX_NODES_LOST = 5
# One bad link can fail many attempts and harm no node, so those get more room.
MAX_FAILED_ATTEMPTS = 20

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, router_id: str, fleet: Fleet, node_wait_s: float, new_attempt_id: Callable[[], int]) -> None:
        self.fleet = fleet
        # "failovers", "moves" and "local_prefills".
        self.counts: Counter[str] = Counter()
        self._router_id = router_id
        self._node_wait_s = node_wait_s
        self._new_attempt_id = new_attempt_id
        self._by_attempt: dict[int, Journal] = {}
        # Journals that wait for a node, and since when.
        self._unplaced: dict[Journal, float] = {}

    def submit(self, journal: Journal, now: float) -> None:
        self._check_prompt_fits(journal)
        journal.job.router_id = self._router_id
        if not self._place(journal, now):
            self._unplaced[journal] = journal.arrived

    def cancel(self, journal: Journal) -> None:
        """Safe to call twice, and after the journal has ended."""
        self._unplaced.pop(journal, None)
        self._end_attempt(journal)

    def on_frame(self, node_id: str, link: NodeLink, frame: NodeFrame, now: float) -> None:
        """A stream's first frame holds the node's record."""
        for output in frame.outputs:
            if journal := self._by_attempt.get(output.attempt):
                self._on_output(journal, output, node_id)
        if frame.HasField("member"):
            self._on_member(frame.member, link, now)
        for failure in frame.failures:
            if journal := self._by_attempt.get(failure.attempt):
                self._on_failure(journal, failure, now)

    def on_node_lost(self, node_id: str, now: float) -> None:
        if (node := self.fleet.remove(node_id)) is None:
            return
        for journal in self._journals_on(node):
            self._fail_over(journal, node_id, f"{node_id} was lost", now)

    def tick(self, now: float) -> None:
        """Call a few times a second: bans expire, and so does the wait for a node."""
        for journal, since in list(self._unplaced.items()):
            if self._place(journal, now):
                del self._unplaced[journal]
            elif now - since >= self._node_wait_s:
                self._fail(journal, self.no_node_error())
        for node in [node for node in self.fleet.nodes.values() if node.draining]:
            self._move_away(node, now)

    def no_node_error(self) -> RequestError:
        message = f"{self.fleet.why_no_placement()}; gave up after {self._node_wait_s:g} s"
        return RequestError(message, code=pb.ERROR_CODE_UNAVAILABLE)

    def _check_prompt_fits(self, journal: Journal) -> None:
        if self.fleet.pool(ROLE_DECODE).computes_prompts:
            return
        length, prefills = journal.job.prompt_length, self.fleet.pool(ROLE_PREFILL).by_length
        if prefills and length > (limit := prefills[-1].max_length):
            message = f"the prompt has {length} tokens, but the prefill nodes' context or KV pool holds only {limit}"
            raise RequestError(message, code=pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED)

    def _on_member(self, member: Member, link: NodeLink, now: float) -> None:
        if self.fleet.update(member, link):
            for mismatch in self.fleet.mismatches() if member.state == STATE_READY else ():
                log.warning("%s", mismatch)
            self.tick(now)

    def _on_output(self, journal: Journal, output: Output, node_id: str) -> None:
        attempt = journal.attempt
        assert attempt is not None
        if output.position == attempt.start_length:
            placement = attempt.placement
            placement.computer.has_computed(attempt.id)
            if placement.prefill and node_id == placement.runner.id:
                # The hand-off is over, and the prefill node's fate no longer matters.
                placement.prefill.drop_attempt(attempt.id)
                placement.runner.bans.pop(placement.prefill.id, None)
        if journal.accept(output):
            if output.finish:
                self._end_attempt(journal, ended_there=node_id == attempt.placement.runner.id)
            journal.listener.on_output(output)

    def _on_failure(self, journal: Journal, failure: Failure, now: float) -> None:
        assert journal.attempt is not None
        placement = journal.attempt.placement
        if failure.cause == Failure.CAUSE_EXPIRED:
            self._fail(journal, RequestError(failure.message, code=pb.ERROR_CODE_DEADLINE_EXCEEDED))
        elif failure.cause == Failure.CAUSE_REFUSED:
            self._on_refusal(journal, placement, failure.message, now)
        elif failure.cause == Failure.CAUSE_RETURNED:
            self._place_again(journal, now)
        else:
            if placement.prefill and placement.prefill.id in self.fleet.nodes:
                placement.runner.ban(placement.prefill.id, now)
            self._fail_over(journal, placement.computer.id, failure.message, now)

    def _on_refusal(self, journal: Journal, placement: Placement, reason: str, now: float) -> None:
        if placement.prefill:
            if placement.prefill.id in self.fleet.nodes:
                placement.runner.refusals[placement.prefill.id] = reason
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
            self._place_again(journal, now)

    def _move_away(self, node: NodeView, now: float) -> None:
        """Leaves a draining node only what no peer of its role could take, and lets it go once it has nothing."""
        for journal in self._journals_on(node):
            placement = self._choose(journal, now)
            if placement and any(
                peer.member.role == node.member.role and not peer.draining for peer in placement.nodes
            ):
                self.counts["moves"] += 1
                self._place_again(journal, now)
        if not node.attempts and not node.released:
            node.released = True
            node.link.release()

    def _journals_on(self, node: NodeView) -> list[Journal]:
        return sorted((self._by_attempt[attempt] for attempt in node.attempts), key=lambda journal: journal.arrived)

    def _place_again(self, journal: Journal, now: float) -> None:
        self._end_attempt(journal)
        if not self._place(journal, now):
            self._unplaced[journal] = now

    def _choose(self, journal: Journal, now: float) -> Placement | None:
        place = partial(self.fleet.place, len(journal.job.tokens), journal.job.max_length, now)
        if (last := journal.last_placement) is None:
            return place()
        if journal.culprits:
            # Either end of a failed hand-off may be the one that is cut off, and it now looks the idlest.
            place = partial(place, avoid=last.nodes)
        # A reply never changes weights in its middle, and an exact one stays on the same kind of device.
        like = last.runner.capacity.fingerprint
        # A draining node finishes what it has begun, if nobody else can.
        reachable = (node for node in last.nodes if self.fleet.nodes.get(node.id) is node)
        draining = [node for node in reachable if node.draining and not node.released]
        return place(like) or place(like, draining)

    def _place(self, journal: Journal, now: float) -> bool:
        if (placement := self._choose(journal, now)) is None:
            return False
        is_first = journal.last_placement is None
        job = journal.begin(self._new_attempt_id(), placement, now)
        self._by_attempt[job.attempt] = journal
        for node in placement.nodes:
            node.add_attempt(job.attempt)
        placement.computer.expect_to_compute(job.attempt, len(job.tokens))
        self.counts["local_prefills"] += placement.computer.member.role == ROLE_DECODE
        placement.runner.link.submit(job)
        if is_first:
            journal.listener.on_placed()
        return True

    def _end_attempt(self, journal: Journal, ended_there: bool = False) -> None:
        if (attempt := journal.attempt) is None:
            return
        journal.attempt = None
        del self._by_attempt[attempt.id]
        attempt.placement.computer.has_computed(attempt.id)
        for node in attempt.placement.nodes:
            # The runner would close the room too, but it may be the one that is frozen.
            if attempt.id in node.attempts and not ended_there:
                node.link.cancel(attempt.id)
            node.drop_attempt(attempt.id)

    def _fail(self, journal: Journal, error: RequestError) -> None:
        self.cancel(journal)
        journal.listener.on_error(error)
