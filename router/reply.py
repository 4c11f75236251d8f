"""The one output pipeline: sampled tokens in, the caller's events out.

Tokens become text, stop strings cut it, and a chat's parser takes reasoning and tool calls out of what is left.
"""

from collections.abc import Sequence

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Output
from baton.router.chat_parser import ChatParser
from baton.router.detokenizer import Detokenizer
from baton.router.intake import Prepared
from baton.router.readouts import Readouts, wants_readouts
from baton.router.stop_strings import StopStrings
from baton.router.tokenizer import Tokenizer


class Reply:
    """One choice's reply. Its state depends on the tokens alone, so any router can rebuild it and go on."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        request: pb.GenerateRequest,
        prepared: Prepared,
        choice: int = 0,
        resume: pb.Resume.Choice | None = None,
    ) -> None:
        params, job, chat = request.sampling_params, prepared.job, prepared.chat
        had = request.resume if resume is None else resume
        prompt = job.tokens if len(job.tokens) == job.prompt_length else job.tokens[: job.prompt_length]
        self._detokenizer = self._parser = None
        if tokenizer:
            skip = params.skip_special_tokens or not params.HasField("skip_special_tokens")
            if chat and (chat.calls or chat.reasoning_end):
                separate = request.chat.separate_reasoning or not request.chat.HasField("separate_reasoning")
                key = f"{prepared.accepted.rid} {job.prompt_length} {choice}"
                self._parser = ChatParser(chat, tokenizer, separate, skip, key)
            # A completion continues its prompt's text, while a chat reply stands alone.
            context = [] if request.HasField("chat") and not request.chat.continue_final_message else prompt
            kept = self._parser.marker_ids if self._parser else ()
            self._detokenizer = Detokenizer(tokenizer.vocabulary, skip, context, kept)
        stops = [*params.stop, *chat.stops] if chat and chat.stops and not params.ignore_eos else params.stop
        self._stops = StopStrings(stops, keep_match=params.no_stop_trim)
        self._is_plain = not (stops or self._parser)
        self._trim_stop_token = not params.no_stop_trim
        self._min_tokens = params.min_new_tokens
        # A copy, since the journal appends to the job's tokens.
        self._readouts = Readouts(tokenizer, request, prompt[:]) if wants_readouts(request) else None
        self._owes_prompt = not had.output_ids
        self._completion_tokens = 0
        self._sent_characters = had.text_length
        self._resumed_text = ""
        self._kept: list[str] | None = None
        # Text of the resumed tokens that the caller has not had. It opens the next event.
        self._owed = self._replay(had.output_ids, had.text_length)

    def add(self, output: Output, event: pb.GenerateEvent) -> bool:
        """Appends one output to `event`. True if the reply has ended, and `event.finish` then says why.

        Protobuf copies `event.text` whenever it grows, so start a new event after a few thousand tokens.
        """
        token, reason = output.token, output.finish
        if self._readouts:
            if self._owes_prompt:
                self._owes_prompt = False
                self._readouts.add_prompt(output.prompt, event)
            if not output.no_token:
                self._readouts.add_token(output, event)
        if reason and output.no_token:
            self._finish(event, "", reason)
            return True
        self._completion_tokens += 1
        event.token_ids.append(token)
        if self._is_plain and not reason:
            self._send(event, self._detokenizer.add(token) if self._detokenizer else "")
            return False

        text = self._read(token, reason, event)
        if self._stops.matched is not None:
            reason = pb.FINISH_REASON_STOP
            event.finish.matched_text = self._stops.matched
        elif reason == pb.FINISH_REASON_STOP:
            event.finish.matched_token_id = token
        elif self._parser and self._parser.done:
            reason = pb.FINISH_REASON_STOP
        if reason:
            self._finish(event, text, reason)
        else:
            self._send(event, text)
        return bool(reason)

    def abort(self, event: pb.GenerateEvent) -> None:
        """Ends the reply in `event`, with the text that was held back."""
        if self._readouts and self._owes_prompt:
            self._readouts.add_prompt(None, event)
        text = self._stops.add(self._detokenizer.flush()) if self._detokenizer else ""
        if self._parser:
            text = self._parser.add(text, event, last=False)
        self._finish(event, text, pb.FINISH_REASON_ABORT)

    def keep_text(self) -> None:
        """Call before the first output. `kept_text` then gives all that the caller has had, on any router."""
        self._kept = [self._resumed_text]

    def kept_text(self) -> str:
        return "".join(self._kept or ())

    def _read(self, token: int, reason: pb.FinishReason, event: pb.GenerateEvent) -> str:
        """The content that the latest token releases. Its reasoning and calls go straight into `event`."""
        if not self._detokenizer:
            return ""
        trimmed = reason == pb.FINISH_REASON_STOP and self._trim_stop_token
        text = "" if trimmed else self._detokenizer.add(token)
        if reason:
            text += self._detokenizer.flush()
        text = self._stops.add(text, may_stop=self._completion_tokens > self._min_tokens)
        if not self._parser:
            return text
        self._parser.count_token()
        return self._parser.add(text, event, last=False)

    def _replay(self, tokens: Sequence[int], text_length: int) -> str:
        """Reasoning and calls travel with the token that released them, so the caller has had them all."""
        pieces = []
        for token in tokens:
            self._completion_tokens += 1
            pieces.append(self._read(token, pb.FINISH_REASON_UNSPECIFIED, pb.GenerateEvent()))
            if self._stops.matched is not None or (self._parser and self._parser.done):
                end = "a stop string" if self._stops.matched else "its one tool call"
                raise RequestError(f"the reply ended at {end} after {len(pieces)} output_ids", "output_ids")
        text = "".join(pieces)
        if text_length > len(text):
            message = f"text_length is {text_length}, but output_ids give only {len(text)} characters"
            raise RequestError(message, "text_length")
        self._resumed_text = text[:text_length]
        return text[text_length:]

    def _send(self, event: pb.GenerateEvent, text: str) -> None:
        if self._owed:
            text, self._owed = self._owed + text, ""
        earlier = event.text
        if not earlier:
            event.text_offset = self._sent_characters
        if text:
            event.text = earlier + text
            self._sent_characters += len(text)
            if self._kept is not None:
                self._kept.append(text)

    def _finish(self, event: pb.GenerateEvent, text: str, reason: pb.FinishReason) -> None:
        held = self._stops.flush()
        if self._parser:
            held = self._parser.add(held, event, last=True)
            self._parser.describe(event.finish)
        self._send(event, text + held)
        event.finish.reason = reason
        event.finish.completion_tokens = self._completion_tokens
