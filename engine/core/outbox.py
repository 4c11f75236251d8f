"""What an engine has to tell its routers, gathered into one report for each step."""

from baton.engine.core.plan import Sampled
from baton.engine.core.sequence import Sequence
from baton.proto.node_pb2 import CacheEvents, EngineReport, Failure, Job, NodeAnswer, Output


class Outbox:
    def __init__(self) -> None:
        self._report = EngineReport()

    def emit(self, sequence: Sequence, sampled: Sampled) -> Output:
        """Reports the tokens that were just appended to `sequence`, and returns the last one's report."""
        position = len(sequence.tokens) - 1 - len(sampled.forced)
        for earlier_position, earlier in enumerate(sampled.accepted, position - len(sampled.accepted)):
            self._add(sequence, earlier, earlier_position)
        output = self._add(sequence, sampled, position)
        for token in sampled.forced:
            output = self._report.frames[sequence.job.router_id].outputs.add(
                attempt=sequence.attempt,
                position=output.position + 1,
                token=token,
                retractions=sequence.retractions,
                draft_tokens=sequence.draft_tokens,
                draft_tokens_accepted=sequence.draft_tokens_accepted,
            )
        if reason := sequence.finish_reason():
            output.finish, output.no_token = reason, sequence.wants_no_token
        return output

    def _add(self, sequence: Sequence, sampled: Sampled, position: int) -> Output:
        output = self._report.frames[sequence.job.router_id].outputs.add(
            attempt=sequence.attempt,
            position=position,
            token=sampled.token,
            cached_tokens=sequence.cached_tokens,
            retractions=sequence.retractions,
        )
        if sequence.draft_tokens:
            output.draft_tokens, output.draft_tokens_accepted = sequence.draft_tokens, sequence.draft_tokens_accepted
        if sequence.sampling.logprobs:
            output.logprob = sampled.logprob
            output.top_tokens.extend(sampled.top_tokens)
            output.top_logprobs.extend(sampled.top_logprobs)
            output.listed_logprobs.extend(sampled.listed_logprobs)
        if sampled.entropy or sampled.hidden_state:
            output.entropy, output.hidden_state = sampled.entropy, sampled.hidden_state
        if sampled.prompt is not None:
            output.prompt.CopyFrom(sampled.prompt)
        return output

    def relay(self, job: Job, output: Output) -> None:
        """Reports a token that a peer sampled."""
        self._report.frames[job.router_id].outputs.append(output)

    def fail(self, job: Job, cause: Failure.Cause, message: str) -> None:
        self._report.frames[job.router_id].failures.add(attempt=job.attempt, cause=cause, message=message)

    def confirm_flush(self, router_id: str, flush_id: int, pages: int, error: str = "") -> None:
        self._report.frames[router_id].flushed.add(id=flush_id, pages=pages, error=error)

    def answer(self, router_id: str, answer: NodeAnswer) -> None:
        self._report.frames[router_id].answers.append(answer)

    def record(self, sequence: Sequence, now: float) -> None:
        """Reports how a sequence that has ended spent its time."""
        job, times = sequence.job, sequence.times
        new_tokens = len(sequence.tokens) - len(job.tokens)
        self._report.records.add(
            rid=job.rid,
            traceparent=job.traceparent,
            remote=job.HasField("prefill") and not sequence.for_peer,
            for_peer=sequence.for_peer,
            arrived=times.arrived,
            admitted=times.admitted,
            started=times.started,
            first_token=times.first_token,
            ended=now,
            transfer_s=times.transfer_s,
            finished=sequence.finished,
            given_tokens=len(job.tokens),
            cached_tokens=sequence.cached_tokens,
            new_tokens=new_tokens,
            retractions=sequence.retractions,
        )

    def tell_cache(self, router_id: str, events: CacheEvents) -> None:
        self._report.frames[router_id].cache.append(events)

    def take(self) -> EngineReport:
        report, self._report = self._report, EngineReport()
        return report
