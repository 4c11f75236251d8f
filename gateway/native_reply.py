"""The reply of POST /generate, in SGLang's shape."""

import time
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from msgspec import Raw

from baton.gateway.reply import FINISH_REASONS, Json, Reply, choice_ranges, encoded
from baton.gateway.token_steps import TokenSteps
from baton.proto import inference_pb2 as pb

Row = tuple[float | None, int, str | None]


class GenerateReply(Reply):
    """One object, or for a batch a list. Each chunk is the whole of one choice so far."""

    def __init__(self, requests: Sequence[pb.GenerateRequest], is_batch: bool, text_in_logprobs: bool) -> None:
        self._is_batch = is_batch
        self._text_in_logprobs = text_in_logprobs
        self._requests = requests
        self._started_at = time.monotonic()
        self._choices: dict[int, _Choice] = {}
        self._steps = TokenSteps()
        self._first_choices = [choices.start for choices in choice_ranges(requests)]

    def whole(self, *events: pb.GenerateEvent) -> Raw | list[Raw]:
        replies = [encoded(self._add(event)) for event in events]
        return replies if self._is_batch else replies[0]

    def before_merge(self, event: pb.GenerateEvent) -> None:
        self._steps.add(event)

    def chunks(self, event: pb.GenerateEvent) -> list[Json]:
        self._steps.add(event)
        reply = self._add(event)
        if self._is_batch:
            reply["index"] = event.choice
        return [reply] if event.token_ids or event.text or event.HasField("finish") else []

    def _add(self, event: pb.GenerateEvent) -> Json:
        if event.HasField("accepted"):
            request = self._requests[bisect_right(self._first_choices, event.choice) - 1]
            self._choices[event.choice] = _Choice(request, event.accepted, self._text_in_logprobs)
        reply = self._choices[event.choice].add(event)
        reply["meta_info"]["token_steps"] = self._steps.so_far(event.choice)
        if event.HasField("finish"):
            reply["meta_info"]["e2e_latency"] = time.monotonic() - self._started_at
            del self._choices[event.choice]
        return reply


class _Choice:
    def __init__(self, request: pb.GenerateRequest, accepted: pb.Accepted, text_in_logprobs: bool) -> None:
        self._text_in_logprobs = text_in_logprobs
        self._text = ""
        self._output_ids: list[int] = []
        self._prompt_states: list[Raw] = []
        self._output_states: list[Raw] = []
        self._meta: Json = {"id": accepted.rid, "finish_reason": None, "prompt_tokens": accepted.prompt_tokens}
        asked = {
            "token_logprobs": request.return_logprob,
            "top_logprobs": request.top_logprobs_num,
            "token_ids_logprobs": request.token_ids_logprob,
        }
        self._meta.update({f"{side}_{kind}": [] for kind in asked if asked[kind] for side in ("input", "output")})
        if request.return_entropy:
            self._meta["output_token_entropy"] = []
        self._with_states = request.return_hidden_states
        self._plain = not (request.return_logprob or request.return_entropy or request.return_hidden_states)

    def add(self, event: pb.GenerateEvent) -> Json:
        meta = self._meta
        self._text += event.text
        self._output_ids += event.token_ids
        meta["completion_tokens"] = len(self._output_ids)
        meta["cached_tokens"] = event.cached_tokens or meta.get("cached_tokens", 0)
        meta["weight_version"] = event.weight_version or meta.get("weight_version")
        if not self._plain:
            self._add_readouts(event)
        if event.HasField("finish"):
            meta.update(finish_reason=_finish_reason(event.finish), total_retractions=event.finish.retractions)
            if verified := event.finish.draft_tokens:
                kept = event.finish.draft_tokens_accepted
                meta.update(spec_draft_token_num=verified, spec_accept_token_num=kept, spec_accept_rate=kept / verified)
            if self._with_states:
                # The first token was sampled from the prompt's last state.
                meta["hidden_states"] = [self._prompt_states, *self._output_states[1:]]
        return {"text": self._text, "output_ids": self._output_ids, "meta_info": meta}

    def _add_readouts(self, event: pb.GenerateEvent) -> None:
        self._add_logprobs("input", event.prompt.logprobs, event.prompt.first_is_unscored)
        self._add_logprobs("output", event.logprobs, False)
        if event.entropies:
            self._meta["output_token_entropy"] += event.entropies
        self._prompt_states += _rows(event.prompt.hidden_states)
        self._output_states += _rows(event.hidden_states)

    def _add_logprobs(self, side: str, positions: Iterable[pb.TokenLogprob], first_is_unscored: bool) -> None:
        tops, listed = self._meta.get(f"{side}_top_logprobs"), self._meta.get(f"{side}_token_ids_logprobs")
        for index, position in enumerate(positions):
            scored = index > 0 or not first_is_unscored
            self._meta[f"{side}_token_logprobs"].append(self._row(position, scored))
            for column, rows in ((tops, position.top), (listed, position.listed)):
                if column is not None:
                    column.append([self._row(row) for row in rows] if scored else None)

    def _row(self, row: pb.TokenLogprob, scored: bool = True) -> Row:
        return row.logprob if scored else None, row.token_id, row.text if self._text_in_logprobs else None


def _rows(matrix: pb.Matrix) -> list[Raw]:
    values, columns = array("f", matrix.data), matrix.columns
    return [encoded(values[start : start + columns].tolist()) for start in range(0, len(values), columns or 1)]


def _finish_reason(finish: pb.Finish) -> Json:
    reason: Json = {"type": FINISH_REASONS[finish.reason]}
    if matched := finish.WhichOneof("matched"):
        reason["matched"] = getattr(finish, matched)
    if finish.reason == pb.FINISH_REASON_LENGTH:
        reason["length"] = finish.completion_tokens
    return reason
