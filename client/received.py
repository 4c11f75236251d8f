"""What a caller has received, which is what a resume must tell the next router."""

import copy
from array import array
from collections.abc import Iterable

from baton.proto import inference_pb2 as pb


class _Choice:
    __slots__ = ("output_ids", "text_length")

    def __init__(self, output_ids: Iterable[int] = (), text_length: int = 0) -> None:
        self.output_ids = array("I", output_ids)
        self.text_length = text_length


class Received:
    """Reasoning and tool calls need no count of their own: a router finds them again from the tokens."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        earlier = request.resume
        self.accepted = earlier.accepted if earlier.HasField("accepted") else None
        self._several = request.sampling_params.n > 1
        self._cached_tokens = earlier.cached_tokens
        self._count = request.sampling_params.n or 1
        # Filled only once a router has accepted `n`, which may be any number until then.
        self._open: dict[int, _Choice] = {}
        if self.accepted is not None and self._several:
            self._open = {each.index: _Choice(each.output_ids, each.text_length) for each in earlier.choices}
        elif self.accepted is not None:
            self._open = {0: _Choice(earlier.output_ids, earlier.text_length)}
        self._finished_tokens = 0

    def open_choices(self) -> int:
        return self._count if self.accepted is None else len(self._open)

    def progress(self) -> int:
        """Grows with each token and each finish."""
        return self._finished_tokens + sum(len(choice.output_ids) for choice in self._open.values())

    def add(self, event: pb.GenerateEvent) -> bool:
        """False if `event` holds nothing new for the caller."""
        if event.HasField("accepted"):
            if self.accepted is None:
                self.accepted = copy.deepcopy(event.accepted)  # or it would keep the whole batch of events alive
                self._open = {index: _Choice() for index in range(self._count)}
            else:
                event.ClearField("accepted")
                if not (event.token_ids or event.text or event.HasField("finish")):
                    return False
        choice = self._open[event.choice]
        choice.output_ids.fromlist(event.token_ids[:])
        event.text_offset = choice.text_length
        choice.text_length += len(event.text)
        self._cached_tokens = event.cached_tokens or self._cached_tokens
        return True

    def finish(self, index: int) -> None:
        self._finished_tokens += len(self._open.pop(index).output_ids) + 1

    def to_resume(self) -> pb.Resume:
        resume = pb.Resume(accepted=self.accepted, cached_tokens=self._cached_tokens)
        for index, choice in self._open.items():
            record = resume.choices.add(index=index) if self._several else resume
            record.output_ids.extend(choice.output_ids)
            record.text_length = choice.text_length
        return resume
