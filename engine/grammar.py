"""Which tokens a job's grammar allows next.

A guide's matcher follows the tokens after the prompt, and knows nothing else. So any node can take a job up anywhere.
"""

import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from baton.cluster.matchers import FORCES_TOO_MUCH, MAX_FORCED_TOKENS, error_line, new_matcher, without_forcing
from baton.engine.forced_runs import Scout
from baton.proto.node_pb2 import Job

# Copies of a matcher share its automaton, which stays warm, but also its lock. So a grammar is compiled up to this
# many times, and its jobs take turns among these lanes.
LANES = 16
CACHED_MATCHERS = 8 * LANES
# An automaton grows as it is used, up to a limit at which it fails. After this many jobs it starts afresh.
JOBS_PER_MATCHER = 256
# The tokens that one call may have tokenised in its search for forced ones.
JUMP_BUDGET_TOKENS = 1024

Mask = NDArray[np.uint32]


class Vocabulary(NamedTuple):
    """What all of a node's guides share."""

    tokenizer: LLTokenizer
    # The model's, which may be larger than the tokenizer's or smaller.
    size: int
    executor: LLExecutor


class GrammarGuide:
    """After `ready`, its calls must not overlap."""

    _vocabulary: Vocabulary
    _matcher: LLMatcher

    def __init__(self, job: Job) -> None:
        self.ready = False
        self.error = ""
        self.lane = 0
        self._end_tokens = list(job.sampling.grammar.end_tokens)
        self._stop_tokens = list(job.stop_token_ids)
        self._min_length = job.prompt_length + job.sampling.min_new_tokens
        # The matcher has consumed the history up to here, and then `_ahead`, which the grammar forces.
        self._length = job.prompt_length
        self._ahead: list[int] = []
        self._scout: Scout | None = None

    def start(self, vocabulary: Vocabulary, matcher: LLMatcher, scout: Scout | None, tokens: "array[int]") -> None:
        self._vocabulary, self._matcher, self._scout = vocabulary, matcher, scout
        if len(tokens) == self._length:  # the router's trial has been here
            self._look_ahead()
        self._follow(tokens)

    def forced(self, tokens: "array[int]") -> list[int]:
        self._follow(tokens)
        return [] if self.error else list(self._ahead)

    def allows(self, tokens: "array[int]", drafts: list[int]) -> int:
        if self.error:
            return 0
        self._follow(tokens)
        for index, (draft, forced) in enumerate(zip(drafts, self._ahead, strict=False)):
            if draft != forced:
                return index
        known, vocab_size = min(len(drafts), len(self._ahead)), self._vocabulary.tokenizer.vocab_size
        rest = list(takewhile(lambda token: token < vocab_size, drafts[known:]))
        return known + self._matcher.validate_tokens(rest) if rest else known

    def branch(self, tokens: "array[int]") -> "GrammarGuide":
        """A guide for a longer history, which may not come true. This one stays where it is."""
        branch = copy(self)
        branch._matcher, branch._ahead = self._matcher.deep_copy(), list(self._ahead)
        branch._scout = self._scout and self._scout.branch()
        branch._follow(tokens)
        return branch

    def _follow(self, tokens: "array[int]") -> None:
        if self.error or len(tokens) == self._length:
            return
        new, known = tokens[self._length :].tolist(), len(self._ahead)
        if self._ahead[: len(new)] != new[:known] or (new[known:] and not self._matcher.consume_tokens(new[known:])):
            self.error = f"the grammar cannot follow the reply so far: {error_line(self._matcher) or 'a wrong token'}"
            return
        self._length = len(tokens)
        del self._ahead[: len(new)]
        if self._scout:
            self._scout.follow(new)
            # Only a token that was not forced can lead into a new run.
            if new[known:] and (fault := self._scout.fault()):
                self.error = fault
                return
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Consumes forced tokens one at a time, as masks would give them: the rest of a run may be cut anew."""
        budget = JUMP_BUDGET_TOKENS
        while budget > 0 and len(self._ahead) < JUMP_BUDGET_TOKENS and (run := self._matcher.compute_ff_tokens()):
            if len(run) > MAX_FORCED_TOKENS:
                self.error = f"the grammar {FORCES_TOO_MUCH}"
            token, (tokenizer, size, _) = run[0], self._vocabulary
            if tokenizer.is_special_token(token) and not self._matcher.validate_tokens([token]):
                # Forced text that spells a special token comes back as that token, which is not text.
                token = tokenizer.greedy_tokenize(self._matcher.compute_ff_bytes().decode(errors="ignore")[0])[0]
            if self.error or token >= size or not self._matcher.consume_token(token):
                return
            self._ahead.append(token)
            budget -= len(run)

    def _adjust(self, mask: Mask) -> None:
        """Turns the matcher's mask into the job's."""
        if self._ahead:
            _put(mask, self._ahead[0], True)
            return
        eos_token = self._vocabulary.tokenizer.eos_token
        if _has(mask, eos_token):
            if self._matcher.is_error():
                self.error = f"the grammar failed: {error_line(self._matcher)}"
            _put(mask, eos_token, False)
            for token in self._end_tokens:
                _put(mask, token, True)
        size = self._vocabulary.size
        if size < self._vocabulary.tokenizer.vocab_size:
            mask[size >> 5] &= (1 << (size & 31)) - 1
            mask[(size >> 5) + 1 :] = 0
        if self._length < self._min_length and any(_has(mask, token) for token in self._stop_tokens):
            longer = mask.copy()
            for token in self._stop_tokens:
                _put(longer, token, False)
            if longer.any():  # or else the grammar is at its end, and so is the reply
                mask[:] = longer


def compute_masks(guides: list[GrammarGuide], histories: "list[array[int]]") -> NDArray[np.int32]:
    """A row of bits for each guide, with some token allowed unless its `error` is set. None may have failed before."""
    tokenizer, size, executor = guides[0]._vocabulary
    for guide, tokens in zip(guides, histories, strict=True):
        guide._follow(tokens)
    masks = np.zeros((len(guides), -(-tokenizer.vocab_size // 32)), np.int32)
    open_rows = [row for row, guide in enumerate(guides) if not (guide.error or guide._ahead)]
    if open_rows:
        open_rows.sort(key=lambda row: guides[row].lane)  # a thread takes neighbours, so few wait for a lock
        fill_next_token_bitmask_par(executor, [(guides[row]._matcher, row) for row in open_rows], masks)
    if (missing_words := -(-size // 32) - masks.shape[1]) > 0:
        masks = np.pad(masks, ((0, 0), (0, missing_words)))
    for guide, mask in zip(guides, masks.view(np.uint32), strict=True):
        guide._adjust(mask)
    for row in np.flatnonzero(masks.view(np.uint32).max(axis=1) == 0).tolist():
        guides[row].error = guides[row].error or "the grammar allows no token of this model here"
    return masks


def _has(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def _put(mask: Mask, token: int, allowed: bool) -> None:
    word, bit = mask.item(token >> 5), 1 << (token & 31)
    mask[token >> 5] = word | bit if allowed else word & ~bit


class Guides:
    """Makes guides, and compiles their grammars on a thread. `wake` is called from there as each gets ready."""

    def __init__(
        self, load_tokenizer: Callable[[], LLTokenizer], vocab_size: int, threads: int, wake: Callable[[], None]
    ) -> None:
        self._load_tokenizer = load_tokenizer
        self._vocab_size = vocab_size
        self._threads = threads
        self._wake = wake
        self._compiler = ThreadPoolExecutor(1, "baton-grammar")
        # The rest belongs to that thread.
        self._vocabulary: Vocabulary | None = None
        self._matchers: OrderedDict[tuple[str, int], tuple[LLMatcher, int]] = OrderedDict()
        self._started = 0

    def new(self, job: Job) -> GrammarGuide:
        guide = GrammarGuide(job)
        self._compiler.submit(self._start, weakref.ref(guide), job)
        return guide

    def _start(self, reference: "weakref.ref[GrammarGuide]", job: Job) -> None:
        if (guide := reference()) is None:  # its job has ended
            return
        try:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._load_tokenizer(), self._vocab_size, LLExecutor(self._threads))
            self._started += 1
            guide.lane = self._started % LANES
            tokenizer, source = self._vocabulary.tokenizer, job.sampling.grammar.source
            matcher, scout = self._matcher(tokenizer, source, guide.lane), None
            if unforced := without_forcing(source):
                scout = Scout(tokenizer, self._matcher(tokenizer, unforced, guide.lane))
            if matcher.is_error():
                guide.error = f"the grammar does not compile: {error_line(matcher)}"
            guide.start(self._vocabulary, matcher, scout, array("i", job.tokens))
        except BaseException as error:  # a panic in Rust is no Exception, and the job must not wait for ever
            guide.error = f"this node cannot run grammars: {error}"
        guide.ready = True
        self._wake()

    def _matcher(self, tokenizer: LLTokenizer, source: str, lane: int) -> LLMatcher:
        original, jobs = self._matchers.pop((source, lane), (None, 0))
        # A mask shows whether an earlier job has exhausted the automaton.
        if original is None or jobs >= JOBS_PER_MATCHER or _fails(original.deep_copy()):
            original, jobs = new_matcher(tokenizer, source), 0
        self._matchers[source, lane] = original, jobs + 1
        if len(self._matchers) > CACHED_MATCHERS:
            self._matchers.popitem(last=False)
        return original.deep_copy()


def _fails(matcher: LLMatcher) -> bool:
    matcher.compute_bitmask()
    return matcher.is_error()
