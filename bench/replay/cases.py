"""From records to the requests that callers made, each once, however many routers and files have it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from baton.cluster.dump_format import UNFINISHED, Answer, Record, request_from_json
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb

# After these a client takes the same request to a router again.
RETRIED = (UNFINISHED, "cancelled", "draining", "unavailable", "session_not_found", "duplicate_request")
# Longer than a client waits for a router, with room for the routers' clocks to differ.
RETRY_WINDOW_S = 90.0
# These say something about the request. The other failures say something about the cluster, and are sent again.
REFUSALS = ("invalid_request", "model_not_found", "context_length_exceeded", "duplicate_request", "session_not_found")
WHOLE = ("stop", "length")


@dataclass(eq=False)
class Case:
    record: Record
    # Why it is not sent, if it is not.
    skipped: str = ""
    # For a session's request: the session, and the request that it continues.
    session: str = ""
    parent: "Case | None" = None

    def request(self) -> pb.GenerateRequest:
        """With what the router chose then. A reply that its caller cut short stops where it was cut."""
        record, request = self.record, request_from_json(self.record.request)
        request.model = ""
        if request.HasField("task"):
            return request
        params = request.sampling_params
        if record.seed is not None:
            params.seed = record.seed % 2**64
        if record.answers and record.outcome in ("abort", "cancelled") and record.max_new_tokens:
            longest = max(len(answer.output_ids) for answer in record.answers)
            params.max_new_tokens = max(longest, params.min_new_tokens, 1)
        elif record.max_new_tokens is not None and any(answer.finish_reason == "length" for answer in record.answers):
            params.max_new_tokens = record.max_new_tokens
        return request


def plan_cases(records: Iterable[Record]) -> list[Case]:
    """In the order of arrival."""
    by_rid: dict[str, dict[tuple[str, float], Record]] = defaultdict(dict)
    for record in records:
        copies, key = by_rid[record.rid], (record.router, record.arrived_at)
        if key not in copies or copies[key].outcome == UNFINISHED:
            copies[key] = record
    joined = (record for copies in by_rid.values() for record in _join_tries(copies.values()))
    cases = [Case(record) for record in sorted(joined, key=lambda record: record.arrived_at)]
    turns: dict[tuple[str, str], Case] = {}
    for case in cases:
        _examine(case, turns)
    return cases


def _join_tries(records: Iterable[Record]) -> list[Record]:
    """The records have one rid, which a caller may also have used for several requests."""
    requests: list[Record] = []
    by_seed: dict[int | None, Record] = {}
    for record in sorted(records, key=lambda record: (record.resumed, record.arrived_at)):
        earlier = by_seed.get(record.seed) if record.resumed else requests[-1] if requests else None
        if earlier and earlier.request == record.request and (record.resumed or _is_retry(earlier, record)):
            _continue(earlier, record)
        else:
            requests.append(earlier := record)
        by_seed[earlier.seed] = earlier
    return requests


def _is_retry(earlier: Record, later: Record) -> bool:
    waited_s = later.arrived_at - earlier.arrived_at - (earlier.duration_s or 0)
    return earlier.outcome in RETRIED and earlier.router != later.router and waited_s < RETRY_WINDOW_S


def _continue(first: Record, later: Record) -> None:
    answers: dict[int, Answer] = {answer.index: answer for answer in first.answers} if later.resumed else {}
    answers |= {answer.index: answer for answer in later.answers}
    first.answers = [answers[index] for index in sorted(answers)]
    if not (later.resumed and later.outcome in REFUSALS):
        first.outcome, first.error = later.outcome, later.error
    first.seed, first.max_new_tokens = later.seed, later.max_new_tokens


def _examine(case: Case, turns: dict[tuple[str, str], Case]) -> None:
    record = case.record
    if record.outcome in REFUSALS:
        case.skipped = f"it was refused at the time ({record.outcome})"
        return
    try:
        request = request_from_json(record.request)
    except RequestError as error:
        case.skipped = error.message
        return
    case.session, parent_rid = request.session_params.id, request.session_params.rid
    if case.session and parent_rid:
        case.parent = turns.get((case.session, parent_rid))
        if case.parent is None:
            case.skipped = "it continues a session's request that is not in the dump"
    if case.session and not case.skipped:
        turns[case.session, record.rid] = case
