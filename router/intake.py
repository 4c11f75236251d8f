"""Checks a request and turns it into a job for the nodes. No request value gets past here unchecked."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.cluster.errors import RequestError, StartError
from baton.cluster.model_files import language_config, read_json_object
from baton.cluster.settings import Settings
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.changes.wanted import Wanted
from baton.router.chat import ChatPrompt
from baton.router.checks import MAX_PROMPT_BYTES, check_chat, check_request, prompt_field, wants_no_token
from baton.router.grammar import Grammars
from baton.router.job_sizes import MAX_REPORT_BYTES, check_sizes
from baton.router.limits import Limits, check_size, check_token_ids, too_long
from baton.router.media.inputs import media_field
from baton.router.media.placeholders import Placeholders, digest_of_all
from baton.router.media.preparer import MediaPreparer
from baton.router.media.worker import Encoded
from baton.router.pooling import Pooler
from baton.router.preferences import Preferences
from baton.router.prompts import Prompt, PromptReader, embeds_namespace
from baton.router.sampling import add_extras, read_defaults, resolve_sampling
from baton.router.sessions import History
from baton.router.tokenizer import DEFAULT_OPTIONS, TextOptions, Tokenizer, load_tokenizer
from baton.router.tool_grammar import tool_grammar

MAX_DETOKENIZED_TOKENS = 2**20


@dataclass(frozen=True)
class Prepared:
    accepted: pb.Accepted
    # Has all that is the same for every attempt.
    job: Job
    chat: ChatPrompt | None = None


class Intake:
    """Any number of threads may use it."""

    def __init__(
        self,
        folder: str | Path,
        served_model_name: str,
        text_options: TextOptions = DEFAULT_OPTIONS,
        preferred_sampling_params: str = "{}",
        pooler: Pooler | None = None,
        wanted: Wanted | None = None,
        media: MediaPreparer | None = None,
    ) -> None:
        self._model_name = served_model_name
        self._wanted = wanted or Wanted(served_model_name)
        self._preferences = Preferences(preferred_sampling_params)
        self._config = config = read_json_object(Path(folder, "config.json"))
        generation_path = Path(folder, "generation_config.json")
        generation_config = read_json_object(generation_path) if generation_path.exists() else {}
        self._defaults = read_defaults(generation_config)
        default_new_tokens = generation_config.get("max_new_tokens") or sys.maxsize
        if type(default_new_tokens) is not int or default_new_tokens < 1:
            raise StartError(f"{generation_path.name}: max_new_tokens must be a positive integer")
        self._default_new_tokens = default_new_tokens
        self._end_tokens = _end_tokens(config, "config.json") | _end_tokens(generation_config, generation_path.name)
        self._end_tokens = self._end_tokens or _end_tokens(language_config(config), "config.json")
        self.pooler = pooler or Pooler(folder)
        self.tokenizer = load_tokenizer(folder, text_options)
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            self._end_tokens.add(self.tokenizer.eos_token_id)
        self._prompts = PromptReader(self.tokenizer)
        self.media = media or MediaPreparer(Settings(model=str(folder)))
        processor, tokenizer = self.media.processor, self.tokenizer
        self._placeholders = Placeholders(processor, tokenizer) if processor and tokenizer else None
        # By the size of the vocabulary, which only a node can tell.
        self._grammars: dict[int, Grammars] = {}
        self._preferences.check_model(language_config(config).get("vocab_size"), has_tokenizer=tokenizer is not None)

    def check(self, request: pb.GenerateRequest) -> None:
        """Fills in the preferred values, and refuses whatever can be refused without tokenising and without a node."""
        self._wanted.check(request)
        self.pooler.check(request)
        self._preferences.apply(request)
        check_request(request)
        self.media.check(request)
        if self.tokenizer is None:
            params = request.sampling_params
            if (field := prompt_field(request)) not in ("input_ids", "input_embeds"):
                raise RequestError("this model has no tokenizer, so its prompt must be token ids", field)
            if params.stop:
                message = "this model has no tokenizer, so it takes stop_token_ids but no stop strings"
                raise RequestError(message, "stop")
            if kind := params.WhichOneof("grammar"):
                raise RequestError(f"this model has no tokenizer, so it cannot follow {kind}", kind)

    def prepare(self, request: pb.GenerateRequest, limits: Limits, encoded: Sequence[Encoded] = ()) -> Prepared:
        """Checks everything, and tokenises. A long prompt or a grammar takes a while, so call this in a thread."""
        self.check(request)
        return self.prepare_checked(request, limits, encoded=encoded)

    def prepare_checked(
        self,
        request: pb.GenerateRequest,
        limits: Limits,
        history: History | None = None,
        may_try_grammar: bool = True,
        encoded: Sequence[Encoded] = (),
    ) -> Prepared:
        """The same, for a request that has passed `check`. Unless `may_try_grammar`, it can raise UntriedGrammar."""
        prompt = self._prompts.read(request, limits, history.tokens if history else ())
        if encoded:
            prompt = self._with_media(prompt, encoded, prompt_field(request))
        length = len(prompt.tokens)
        session_room = history.room_tokens + len(history.tokens) - length if history else sys.maxsize
        accepted = self._accept(request, prompt, limits, session_room)
        job = Job(
            prompt_length=length,
            max_length=length + accepted.max_new_tokens,
            sampling=resolve_sampling(request, self._defaults, accepted.seed, limits.vocab_size),
            cache_namespace=request.cache_salt,
            priority=request.priority,
            second_segment=prompt.second_segment,
            weights=self._wanted.weights_id,
            adapter=accepted.adapter_digest,
        )
        prompt.copy_to(job)
        if embeds := request.input_embeds.data:
            job.input_embeds, job.cache_namespace = embeds, embeds_namespace(request.cache_salt, embeds)
        add_extras(job.sampling, request, limits, accepted.max_new_tokens)
        grammar = self._compile_grammar(request.sampling_params, prompt.chat, limits.vocab_size, may_try_grammar)
        self._add_ending(job, request.sampling_params, prompt.chat, grammar, limits.vocab_size)
        _add_readout(job, request)
        self.pooler.apply(request, job, limits.vocab_size)
        check_sizes(request, job, limits.hidden_size)
        if request.HasField("resume"):
            for output_ids in (request.resume.output_ids, *(choice.output_ids for choice in request.resume.choices)):
                check_token_ids("output_ids", output_ids, limits.vocab_size)
                if ended_by := set(job.stop_token_ids).intersection(output_ids):
                    message = f"the reply has ended: output_ids holds the stop token {min(ended_by)}"
                    raise RequestError(message, "output_ids")
            job.tokens.extend(request.resume.output_ids)
        return Prepared(accepted, job, prompt.chat)

    def tokenize(self, request: pb.TokenizeRequest, encoded: Sequence[Encoded] = ()) -> list[int]:
        """As a prompt would be, with its media as `encoded`. Call this in a thread."""
        self._wanted.check_model(request.model)
        tokenizer, is_told = self._need_tokenizer(), request.HasField("add_special_tokens")
        if request.HasField("chat"):
            if request.add_special_tokens:
                raise RequestError("add_special_tokens is for text; a chat template adds its own", "add_special_tokens")
            check_chat(request.chat)
            tokens = tokenizer.encode(tokenizer.render_chat(request.chat), add_special_tokens=False)
            return list(self._with_media(Prompt(tokens), encoded, "messages").tokens) if encoded else tokens
        if not request.HasField("text"):
            raise RequestError("there is nothing to tokenise: give text or chat", "prompt")
        check_size("text", len(request.text.encode()), MAX_PROMPT_BYTES, "bytes")
        return tokenizer.encode(request.text, add_special_tokens=request.add_special_tokens or not is_told)

    def detokenize(self, request: pb.DetokenizeRequest, limits: Limits | None) -> str:
        """Call this in a thread."""
        self._wanted.check_model(request.model)
        tokenizer, tokens = self._need_tokenizer(), request.token_ids
        check_size("token_ids", len(tokens), MAX_DETOKENIZED_TOKENS, "ids")
        check_token_ids("token_ids", tokens, self.describe(limits).vocab_size)
        skips = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        text = tokenizer.decode(tokens[:], skip_special_tokens=skips)
        check_size("token_ids", len(text.encode()), MAX_REPORT_BYTES, "bytes of text")
        return text

    def describe(self, limits: Limits | None) -> pb.ModelInfo:
        """Sizes are the nodes', or else those of config.json."""
        config, tokenizer, processor = self._config, self.tokenizer, self.media.processor
        return pb.ModelInfo(
            served_model_name=self._model_name,
            model_type=config.get("model_type"),
            architectures=config.get("architectures"),
            is_generation=self.pooler.generates,
            context_length=limits.max_length if limits else 0,
            vocab_size=limits.vocab_size if limits else language_config(config).get("vocab_size"),
            hidden_size=limits.hidden_size if limits else language_config(config).get("hidden_size"),
            preferred_sampling_params_json=self._preferences.json,
            tool_call_parser=tokenizer.tool_call_parser if tokenizer else "",
            reasoning_parser=tokenizer.reasoning_parser if tokenizer else "",
            logit_processors=sorted(limits.processors) if limits else (),
            weight_version=self._wanted.state.weights.version,
            media_kinds=[processor.kind] if processor and not self.media.obstacle else [],
        )

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("this model has no tokenizer", "model")
        return self.tokenizer

    def _with_media(self, prompt: Prompt, encoded: Sequence[Encoded], field: str) -> Prompt:
        assert self._placeholders is not None
        tokens, media = self._placeholders.expand(prompt.tokens, encoded, field)
        return Prompt(tokens, prompt.chat, media=media)

    def _accept(self, request: pb.GenerateRequest, prompt: Prompt, limits: Limits, session_room: int) -> pb.Accepted:
        """Makes the choices that the request left open, or takes those of the router that began it."""
        params, earlier = request.sampling_params, request.resume.accepted
        length, media_digest = len(prompt.tokens), digest_of_all(prompt.media)
        counted = " with its media" * bool(prompt.media)
        room, least = limits.max_length - length, 0 if wants_no_token(request) else 1
        if room < least:
            size = f"the prompt has {length} tokens{counted}" + " and the reply needs at least 1" * least
            raise too_long(size, length + least, limits, prompt_field(request))
        if request.HasField("resume"):
            if earlier.media_digest != media_digest:
                raise RequestError("the images or clips are not those that were accepted", media_field(request))
            if earlier.prompt_tokens != length:
                message = f"the prompt has {length} tokens, but had {earlier.prompt_tokens} when it was accepted"
                raise RequestError(message, "prompt_tokens")
            rid, seed, max_new_tokens = earlier.rid, earlier.seed, earlier.max_new_tokens * least
        else:
            rid = request.rid or secrets.token_hex(16)
            # 53 bits survive a JSON reader that has only doubles.
            seed = params.seed if params.HasField("seed") else secrets.randbits(53)
            default = limits.common_length - length if limits.common_length > length else room
            wanted = self._preferences.max_new_tokens or params.default_max_new_tokens or self._default_new_tokens
            default = min(default, max(wanted, params.min_new_tokens), max(session_room, 1))
            max_new_tokens = params.max_new_tokens if params.HasField("max_new_tokens") else default * least
        if (total := length + max_new_tokens) > limits.max_length:
            size = f"the prompt's {length} tokens{counted} and {max_new_tokens} new tokens make {total}"
            raise too_long(size, total, limits, "max_new_tokens")
        digest = self._wanted.digest_for(request)
        asked = request.model if request.model not in ("", self._model_name) else request.lora_path
        return pb.Accepted(
            rid=rid,
            model=asked if digest else self._model_name,
            seed=seed,
            prompt_tokens=length,
            max_new_tokens=max_new_tokens,
            adapter_digest=digest,
            weights_id=earlier.weights_id,
            media_digest=media_digest,
        )

    def _add_ending(
        self, job: Job, params: pb.SamplingParams, chat: ChatPrompt | None, source: str | None, vocab_size: int
    ) -> None:
        """The stop tokens, and the grammar's `source`, which ends with one of them."""
        check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        stop_tokens = set(params.stop_token_ids)
        end_tokens = self._end_tokens.union(chat.stop_token_ids) if chat else self._end_tokens
        end_tokens = {token for token in end_tokens if 0 <= token < vocab_size}
        if source:
            if not end_tokens:
                field = params.WhichOneof("grammar") or "tools"
                raise RequestError(f"this model has no end-of-sequence token, so it cannot follow {field}", field)
            job.sampling.grammar.source = source
            job.sampling.grammar.end_tokens.extend(sorted(end_tokens))
            # A finished grammar allows nothing else, so even `ignore_eos` can only put the end off.
            if params.ignore_eos and not stop_tokens:
                job.sampling.min_new_tokens = job.max_length - job.prompt_length
        if source or not params.ignore_eos:
            stop_tokens |= end_tokens
        if len(stop_tokens) == vocab_size and params.min_new_tokens:
            raise RequestError("min_new_tokens needs a token that is not among stop_token_ids", "min_new_tokens")
        job.stop_token_ids.extend(sorted(stop_tokens))

    def _compile_grammar(
        self, params: pb.SamplingParams, chat: ChatPrompt | None, vocab_size: int, may_try: bool
    ) -> str | None:
        lark = tool_grammar(chat, params) if chat else None
        if lark is None and not params.HasField("grammar"):
            return None
        if (grammars := self._grammars.get(vocab_size)) is None:
            grammars = self._grammars.setdefault(vocab_size, Grammars(self._need_tokenizer(), vocab_size))
        if chat is None:
            return grammars.compile(params, may_try=may_try)
        return grammars.compile(params, lark, chat.reasoning_end, chat.reasoning_start, may_try)


def _add_readout(job: Job, request: pb.GenerateRequest) -> None:
    if request.return_hidden_states:
        job.readout.hidden_states = True
    if request.HasField("logprob_start_len"):
        start, length = request.logprob_start_len, job.prompt_length
        if start > length:
            raise RequestError(f"logprob_start_len is {start}, but the prompt has {length} tokens", "logprob_start_len")
        if max(1, start) < length:
            job.readout.logprobs_from = max(1, start)


def _end_tokens(config: Mapping[str, Any], file_name: str) -> set[int]:
    value = config.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise StartError(f"{file_name}: eos_token_id must be a token id or a list of them, not {value!r}")
    return set(tokens)
