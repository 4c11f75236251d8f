"""Writes the numbers that a request asked for into its events: logprobs, entropies and hidden states."""

from collections.abc import Sequence

from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Output, PromptOutput
from baton.router.detokenizer import Detokenizer, Vocabulary
from baton.router.tokenizer import Tokenizer

# JSON has no -inf.
MIN_LOGPROB = -9999.0
FLOAT_BYTES = 4


def wants_readouts(request: pb.GenerateRequest) -> bool:
    return request.return_logprob or request.return_entropy or request.return_hidden_states or request.echo


class Readouts:
    def __init__(self, tokenizer: Tokenizer | None, request: pb.GenerateRequest, prompt: Sequence[int]) -> None:
        self._tokenizer, self._request, self._prompt = tokenizer, request, prompt
        self._vocabulary = tokenizer.vocabulary if tokenizer else None
        self._listed = request.token_ids_logprob[:]

    def add_token(self, output: Output, event: pb.GenerateEvent) -> None:
        request = self._request
        if request.return_logprob:
            entry = event.logprobs.add()
            self._describe(entry, output.token, output.logprob)
            for rival, logprob in zip(output.top_tokens, output.top_logprobs, strict=True):
                self._describe(entry.top.add(), rival, logprob)
            if self._listed:
                for token, logprob in zip(self._listed, output.listed_logprobs, strict=True):
                    self._describe(entry.listed.add(), token, logprob)
        if request.return_entropy:
            event.entropies.append(output.entropy)
        if request.return_hidden_states:
            event.hidden_states.columns = len(output.hidden_state) // FLOAT_BYTES
            event.hidden_states.data += output.hidden_state

    def add_prompt(self, computed: PromptOutput | None, event: pb.GenerateEvent) -> None:
        """`computed` is None for a reply that ends before any node has answered."""
        request, report = self._request, event.prompt
        start = len(self._prompt)
        if computed is not None and request.return_logprob and request.HasField("logprob_start_len"):
            start = min(start, request.logprob_start_len)
            report.SetInParent()
            self._add_logprobs(computed, start, report)
        if computed is not None and computed.hidden_states:
            report.hidden_states.columns = len(computed.hidden_states) // FLOAT_BYTES // len(self._prompt)
            report.hidden_states.data = computed.hidden_states
        if request.echo:
            report.token_ids.extend(self._prompt)
            report.text = text = self._echo()
            if report.logprobs:
                offsets = _offsets(self._vocabulary, self._prompt, text) if self._vocabulary else None
                report.text_offsets.extend(offsets[start:] if offsets else [0] * len(report.logprobs))

    def _add_logprobs(self, computed: PromptOutput, start: int, report: pb.PromptReport) -> None:
        if start == 0:
            report.first_is_unscored = True
            self._describe(report.logprobs.add(), self._prompt[0], 0.0)
        tokens = self._prompt[max(start, 1) :]
        rivals, listed = zip(computed.top_tokens[:], computed.top_logprobs[:], strict=True), iter(computed.listed[:])
        each_position = range(len(computed.top_tokens) // len(tokens) if tokens else 0)
        for token, logprob in zip(tokens, computed.logprobs[:], strict=True):
            entry = report.logprobs.add()
            self._describe(entry, token, logprob)
            for _ in each_position:
                self._describe(entry.top.add(), *next(rivals))
            for other in self._listed:
                self._describe(entry.listed.add(), other, next(listed))

    def _echo(self) -> str:
        """The caller's own text where the prompt is just that. Tokens that they gave, or a template wrote, all show."""
        request = self._request
        if request.HasField("text") and not (request.suffix or request.session_params.rid):
            return request.text
        if self._tokenizer is None or request.HasField("input_embeds"):
            return ""
        return self._tokenizer.decode(self._prompt, skip_special_tokens=False)

    def _describe(self, entry: pb.TokenLogprob, token: int, logprob: float) -> None:
        entry.token_id = token
        entry.logprob = logprob if logprob > MIN_LOGPROB else MIN_LOGPROB  # NaN fails the comparison too
        if self._vocabulary:
            entry.raw = raw = self._vocabulary.token_bytes(token)
            entry.text = raw.decode(errors="replace")


def _offsets(vocabulary: Vocabulary, tokens: Sequence[int], text: str) -> list[int]:
    """Where each token starts in `text`. One that holds part of a character starts where that character does."""
    detokenizer, offsets, at = Detokenizer(vocabulary, skip_special_tokens=False), [], 0
    for token in tokens:
        offsets.append(at)
        piece = detokenizer.add(token)
        # The tokenizer may have added what the text lacks: a special token, or a space after one.
        if text.startswith(piece, at):
            at += len(piece)
        elif token not in vocabulary.special_ids:
            at = min(at + len(piece.removeprefix(" ")), len(text))
    return offsets
