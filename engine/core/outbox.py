"""What an engine has to tell its routers, gathered into one report for each step."""

from baton.engine.core.plan import Sampled
from baton.engine.core.sequence import Sequence
from baton.proto.node_pb2 import EngineReport, Failure, Job, Output


class Outbox:
    def __init__(self) -> None:
        self._report = EngineReport()

    def emit(self, sequence: Sequence, sampled: Sampled) -> Output:
        """Reports the token that was just appended to `sequence`."""
        output = self._report.frames[sequence.job.router_id].outputs.add(
            attempt=sequence.attempt,
            position=len(sequence.tokens) - 1,
            token=sampled.token,
            finish=sequence.finish_reason(),
            cached_tokens=sequence.cached_tokens,
        )
        if sequence.sampling.logprobs:
            output.logprob = sampled.logprob
            output.top_tokens.extend(sampled.top_tokens)
            output.top_logprobs.extend(sampled.top_logprobs)
        return output

    def relay(self, job: Job, output: Output) -> None:
        """Reports a token that a peer sampled."""
        self._report.frames[job.router_id].outputs.append(output)

    def fail(self, job: Job, cause: Failure.Cause, message: str) -> None:
        self._report.frames[job.router_id].failures.add(attempt=job.attempt, cause=cause, message=message)

    def take(self) -> EngineReport:
        report, self._report = self._report, EngineReport()
        return report
