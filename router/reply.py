"""The one output pipeline: sampled tokens in, the caller's events out."""

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Output
from baton.router.detokenizer import Detokenizer
from baton.router.intake import Prepared
from baton.router.stop_strings import StopStrings
from baton.router.tokenizer import Tokenizer

# JSON has no -inf.
MIN_LOGPROB = -9999.0


class Reply:
    """One request's reply. Its state depends on the tokens alone, so any router can rebuild it and go on."""

    def __init__(self, tokenizer: Tokenizer | None, request: pb.GenerateRequest, prepared: Prepared) -> None:
        params, job = request.sampling_params, prepared.job
        self._vocabulary = tokenizer.vocabulary if tokenizer else None
        self._detokenizer = None
        if self._vocabulary:
            skip_special_tokens = params.skip_special_tokens or not params.HasField("skip_special_tokens")
            # A completion continues its prompt's text, while a chat reply stands alone.
            prompt = job.tokens[: job.prompt_length] if request.resume.output_ids else job.tokens
            context = [] if request.HasField("chat") else prompt
            self._detokenizer = Detokenizer(self._vocabulary, skip_special_tokens, context)
        self._stops = StopStrings(params.stop, keep_match=params.no_stop_trim)
        self._has_stops = bool(params.stop)
        self._trim_stop_token = not params.no_stop_trim
        self._with_logprobs = request.return_logprob
        self._completion_tokens = len(request.resume.output_ids)
        self._sent_characters = request.resume.text_length
        # Text of the resumed tokens that the caller has not had. It opens the next event.
        self._owed = self._replay(request.resume)

    def add(self, output: Output, event: pb.GenerateEvent) -> bool:
        """Appends one token to `event`. True if the reply has ended, and `event.finish` then says why.

        Protobuf copies `event.text` whenever it grows, so start a new event after a few thousand tokens.
        """
        token, reason = output.token, output.finish
        self._completion_tokens += 1
        event.token_ids.append(token)
        if self._with_logprobs:
            entry = event.logprobs.add()
            self._describe(entry, token, output.logprob)
            for rival, logprob in zip(output.top_tokens, output.top_logprobs, strict=True):
                self._describe(entry.top.add(), rival, logprob)

        if not (reason or self._has_stops):
            self._send(event, self._detokenizer.add(token) if self._detokenizer else "")
            return False

        text = ""
        if self._detokenizer:
            if not (reason == pb.FINISH_REASON_STOP and self._trim_stop_token):
                text = self._detokenizer.add(token)
            if reason:
                text += self._detokenizer.flush()
        text = self._stops.add(text)

        if self._stops.matched is not None:
            reason = pb.FINISH_REASON_STOP
            event.finish.matched_text = self._stops.matched
        elif reason == pb.FINISH_REASON_STOP:
            event.finish.matched_token_id = token
        if reason:
            self._finish(event, text, reason)
        else:
            self._send(event, text)
        return bool(reason)

    def abort(self, event: pb.GenerateEvent) -> None:
        """Ends the reply in `event`, with the text that was held back."""
        text = self._stops.add(self._detokenizer.flush()) if self._detokenizer else ""
        self._finish(event, text, pb.FINISH_REASON_ABORT)

    def _replay(self, resume: pb.Resume) -> str:
        pieces = []
        if self._detokenizer:
            for count, token in enumerate(resume.output_ids, 1):
                pieces.append(self._stops.add(self._detokenizer.add(token)))
                if self._stops.matched is not None:
                    raise RequestError(f"the reply ended at a stop string after {count} output_ids", "output_ids")
        text = "".join(pieces)
        if resume.text_length > len(text):
            message = f"text_length is {resume.text_length}, but output_ids give only {len(text)} characters"
            raise RequestError(message, "text_length")
        return text[resume.text_length :]

    def _send(self, event: pb.GenerateEvent, text: str) -> None:
        if self._owed:
            text, self._owed = self._owed + text, ""
        earlier = event.text
        if not earlier:
            event.text_offset = self._sent_characters
        if text:
            event.text = earlier + text
            self._sent_characters += len(text)

    def _finish(self, event: pb.GenerateEvent, text: str, reason: pb.FinishReason) -> None:
        self._send(event, text + self._stops.flush())
        event.finish.reason = reason
        event.finish.completion_tokens = self._completion_tokens

    def _describe(self, entry: pb.TokenLogprob, token: int, logprob: float) -> None:
        entry.token_id = token
        entry.logprob = logprob if logprob > MIN_LOGPROB else MIN_LOGPROB  # NaN fails the comparison too
        if self._vocabulary:
            entry.raw = raw = self._vocabulary.token_bytes(token)
            entry.text = raw.decode(errors="replace")
