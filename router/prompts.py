"""A prompt of any kind, as token ids."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import Media
from baton.proto.node_pb2 import Job
from baton.router.chat import ChatPrompt
from baton.router.checks import MAX_SALT_CHARACTERS, prompt_field
from baton.router.limits import Limits, check_token_ids, too_long
from baton.router.tokenizer import Tokenizer

# Far above any real embedding, and within float16.
MAX_EMBEDDED_NUMBER = 1e4
# How protobuf opens the packed list `Job.tokens`.
JOB_TOKENS_TAG = bytes([Job.TOKENS_FIELD_NUMBER << 3 | 2])


class Prompt(NamedTuple):
    tokens: Sequence[int]
    chat: ChatPrompt | None = None
    second_segment: int = 0
    # The message that holds just these tokens, if there is one.
    packed: pb.TokenIds | None = None
    media: Sequence[Media] = ()

    def copy_to(self, job: Job) -> None:
        job.media.extend(self.media)
        if self.packed is None:
            job.tokens.extend(self.tokens)
            return
        # The same bytes under the job's tag, which spares a Python object for each id.
        self.packed.DiscardUnknownFields()  # or they would become other fields of the job
        job.MergeFromString(JOB_TOKENS_TAG + self.packed.SerializeToString()[1:])


class PromptReader:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        # What the tokenizer puts before a text. Some models call a token their BOS that opens every message.
        self._opening: list[int] = []
        if tokenizer and (plain := tokenizer.encode("a", add_special_tokens=False)):
            marked = tokenizer.encode("a")
            self._opening = marked[: marked.index(plain[0])] if plain[0] in marked else []

    def read(self, request: pb.GenerateRequest, limits: Limits, earlier: Sequence[int] = ()) -> Prompt:
        """`earlier` are the tokens of the conversation that the prompt continues."""
        field = prompt_field(request)
        if field == "input_ids":
            ids = request.input_ids.ids
            check_token_ids(field, ids, limits.vocab_size)
            if not earlier and ids:
                return Prompt(ids, packed=request.input_ids)
            # A list is much quicker to copy from, but one that will be refused is not worth its memory.
            prompt = Prompt(ids[:] if len(ids) <= limits.max_length else ids)
        elif field == "input_embeds":
            prompt = Prompt([0] * _count_rows(request.input_embeds, limits))
        else:
            prompt = self._tokenize(request, limits, is_first=not earlier)
            check_token_ids(field, prompt.tokens, limits.vocab_size)
        if earlier:
            skipped = len(self._opening) if prompt.tokens[: len(self._opening)] == self._opening else 0
            return prompt._replace(tokens=[*earlier, *prompt.tokens[skipped:]])
        if not prompt.tokens:
            raise RequestError("the prompt is empty once tokenised", field)
        return prompt

    def _tokenize(self, request: pb.GenerateRequest, limits: Limits, is_first: bool) -> Prompt:
        tokenizer = self._tokenizer
        assert tokenizer is not None

        def fitting(text: str) -> str:
            fewest_tokens = len(text) // tokenizer.vocabulary.longest_token_bytes
            if fewest_tokens > limits.max_length:
                size = f"the prompt has {len(text)} characters, so at least {fewest_tokens} tokens"
                raise too_long(size, fewest_tokens, limits, prompt_field(request))
            return text

        if request.HasField("chat"):
            chat = tokenizer.read_chat(request.chat)
            return Prompt(tokenizer.encode(fitting(chat.text), add_special_tokens=False), chat)
        if request.HasField("pair"):
            tokens, second_segment = tokenizer.encode_pair(fitting(request.pair.first), fitting(request.pair.second))
            return Prompt(tokens, second_segment=second_segment)
        text = tokenizer.fill_in_middle(request.text, request.suffix) if request.suffix else request.text
        return Prompt(tokenizer.encode(fitting(text), add_special_tokens=is_first))


def embeds_namespace(salt: str, embeds: bytes) -> str:
    """Longer than any salt, so that no prompt of tokens can name the pages of these embeddings."""
    return hashlib.sha256(embeds).hexdigest().ljust(MAX_SALT_CHARACTERS + 1) + salt


def _count_rows(embeds: pb.Matrix, limits: Limits) -> int:
    if embeds.columns != limits.hidden_size:
        message = f"input_embeds has rows of {embeds.columns} numbers, but the model's have {limits.hidden_size}"
        raise RequestError(message, "input_embeds")
    numbers = np.frombuffer(embeds.data, "<f4")
    if not -MAX_EMBEDDED_NUMBER <= numbers.min() <= numbers.max() <= MAX_EMBEDDED_NUMBER:  # NaN is in no range
        message = f"input_embeds must hold finite numbers from {-MAX_EMBEDDED_NUMBER:g} to {MAX_EMBEDDED_NUMBER:g}"
        raise RequestError(message, "input_embeds")
    return len(numbers) // embeds.columns
