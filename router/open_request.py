"""One caller's request, from its arrival to its last event."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

from baton.cluster.errors import RequestError
from baton.cluster.outgoing import BYTES_PER_WEIGHT, MESSAGE_WEIGHT, Outgoing
from baton.cluster.traceparent import checked
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.checks import MAX_CHOICES, wants_no_token
from baton.router.choice import Choice, Common
from baton.router.dispatcher import Dispatcher
from baton.router.intake import Intake, Prepared
from baton.router.job_sizes import report_bytes
from baton.router.observers import Observers
from baton.router.reply import Reply
from baton.router.sampling import choice_seed

# A report on the prompt that is larger takes over a millisecond to write.
INLINE_REPORT_BYTES = 16384
# Protobuf copies an event's hidden states whenever one is added.
STATES_PER_EVENT = 32


class OpenRequest:
    """Ends once each of its choices has finished, or at the first error."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        tag: int,
        stream: Outgoing[pb.MultiplexResponse],
        dispatcher: Dispatcher,
        on_end: Callable[["OpenRequest"], None],
        observers: Observers | None = None,
    ) -> None:
        self.rid = request.rid
        # What its jobs and log records continue: the caller's span, or this router's own.
        self.traceparent = checked(request.traceparent) if request.traceparent else ""
        self.tag = tag
        self.arrived = time.monotonic()
        self.ended = False
        # At the end: its last choice's finish reason or its error's code, in lower case, or else this.
        self.outcome = "cancelled"
        self.error: RequestError | None = None
        self.is_placed = False
        # Whether it ends because its stream was lost, so that its caller may go on elsewhere.
        self.may_resume = False
        self.accepted = pb.Accepted(rid=request.rid)
        self.generates = not wants_no_token(request)
        # Those that have not finished.
        self.choices: dict[Choice, None] = {}
        self._is_resumed = False
        self._keep: tuple[int, Callable[[list[int] | None], None]] | None = None
        self._dispatcher = dispatcher
        self._on_end = on_end
        self._observers = observers or Observers()
        self._common = Common(tag, stream)
        self._resumed: dict[int, pb.Resume.Choice] = {}
        if request.HasField("resume"):
            resume, choices = request.resume, request.resume.choices[:MAX_CHOICES]  # more will be refused
            # One with no token leads, since only such a job can report on the prompt.
            self._resumed = {each.index: each for each in sorted(choices, key=lambda each: bool(each.output_ids))}
            if resume.cached_tokens or resume.output_ids or any(each.output_ids for each in choices):
                self._common.cached_tokens = resume.cached_tokens
        self.indices = list(self._resumed) or range(request.sampling_params.n or 1)

    @property
    def first_token_at(self) -> float | None:
        return self._common.first_token_at

    @property
    def cached_tokens(self) -> int:
        return self._common.cached_tokens or 0

    def build_choices(
        self, request: pb.GenerateRequest, prepared: Prepared, intake: Intake, times: tuple[float, float]
    ) -> list[Choice]:
        """Changes nothing, so it may run in a thread. `times` are the arrival and the deadline."""
        choices: list[Choice] = []
        # A journal's tokens grow, while a report needs the prompt as it was.
        needs_copy = request.sampling_params.n > 1 or bool(report_bytes(request, prepared.job, 0))
        for index in self.indices:
            job, resumed = prepared.job, self._resumed.get(index)
            if needs_copy:
                job = Job()
                job.CopyFrom(prepared.job)
                job.sampling.seed = choice_seed(job.sampling.seed, index)
                job.tokens.extend(resumed.output_ids if resumed else ())
                if choices:
                    job.ClearField("readout")
            reply = Reply(intake.tokenizer, request, prepared, index, resumed)
            choices.append(Choice(index, job, reply, self._common, self, times))
        return choices

    def plan_events(
        self, request: pb.GenerateRequest, job: Job, intake: Intake, hidden_size: int, report_thread: Executor
    ) -> None:
        common = self._common
        common.token_weight = 1 + request.top_logprobs_num + len(request.token_ids_logprob)
        if request.return_hidden_states:
            common.token_weight += max(4 * hidden_size // BYTES_PER_WEIGHT, MESSAGE_WEIGHT // STATES_PER_EVENT)
        if request.HasField("task"):
            common.has_report, common.read_result = True, partial(intake.pooler.result, request)
        if sizes := report_bytes(request, job, hidden_size):
            common.has_report = True
            if len(self.indices) * sum(sizes.values()) > INLINE_REPORT_BYTES:
                common.report_thread = report_thread

    def keep_tokens(self, start: int, keep: Callable[[list[int] | None], None]) -> None:
        """At the end, `keep` gets the prompt and reply from `start` on, or None if the request did not finish."""
        self._keep = start, keep

    def run(self, accepted: pb.Accepted, choices: list[Choice], message: pb.GenerateRequest | None = None) -> None:
        self.accepted, self.choices = accepted, dict.fromkeys(choices)
        journals, message = [choice.journal for choice in choices], message or pb.GenerateRequest()
        self._is_resumed = message.HasField("resume")
        if accepted.adapter_digest:  # the name may have changed its meaning while the prompt was read
            accepted.adapter_digest = self._dispatcher.fleet.wanted.digest_for(message)
            for journal in journals:
                journal.job.adapter = accepted.adapter_digest
        goes_on = self._dispatcher.follower.bind(journals, accepted if self._is_resumed else None)
        for choice in choices:
            choice.journal.on_abort = self.abort
            choice.journal.replica = message.data_parallel_rank if message.HasField("data_parallel_rank") else None
            choice.use_version(choice.journal.version)
        self._observers.tell("on_run", self, message)
        for choice in choices if self._observers else ():
            choice.journal.on_begin = partial(self._observers.tell, "on_attempt", self, choice)
        if goes_on:
            self._dispatcher.submit_choices(journals, time.monotonic())
        else:
            self.abort()

    def on_placed(self) -> None:
        if not self.is_placed:
            self.is_placed = True
            event = self._common.stream.message().events.add()
            event.tag = self.tag
            if choice := next(iter(self.choices), None):
                event.weight_version = choice.version
                if not self._is_resumed:
                    self.accepted.weights_id = choice.journal.job.weights
            event.accepted.CopyFrom(self.accepted)

    def on_finish(self, choice: Choice) -> None:
        journal = choice.journal
        del self.choices[choice]
        self._dispatcher.end_choice(journal, time.monotonic())
        if self._keep:
            (start, keep), self._keep = self._keep, None
            keep(journal.job.tokens[start : journal.job.prompt_length + choice.completion_tokens])
        self._observers.tell("on_finish", self, choice)
        choice.close()
        if not self.choices:
            assert choice.finish is not None
            self.outcome = pb.FinishReason.Name(choice.finish.reason).removeprefix("FINISH_REASON_").lower()
            self.end()

    def on_error(self, error: RequestError) -> None:
        if not self.ended:
            self._common.stream.message().events.add(tag=self.tag, error=error.to_proto())
            self.error, self.outcome = error, pb.ErrorCode.Name(error.code).removeprefix("ERROR_CODE_").lower()
            self.end()

    def abort(self) -> None:
        if self.ended:
            return
        self.on_placed()
        if not self.choices:
            version = self._dispatcher.fleet.wanted.state.weights.version
            for index in self.indices:
                event = self._common.stream.message().events.add(tag=self.tag, choice=index, weight_version=version)
                event.finish.reason = pb.FINISH_REASON_ABORT
            self.outcome = "abort"
            self.end()
            return
        self._dispatcher.cancel(next(iter(self.choices)).journal)
        for choice in list(self.choices):
            choice.abort()

    def end(self) -> None:
        """No more events follow. Safe to call twice."""
        if self.ended:
            return
        self.ended = True
        self._observers.tell("on_end", self)
        if self.choices:
            self._dispatcher.cancel(next(iter(self.choices)).journal)
            while self.choices:
                self.choices.popitem()[0].close()
        if self._keep:
            self._keep[1](None)
            self._keep = None
        self._on_end(self)
