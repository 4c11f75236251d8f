"""A model that can fail: its KV is plain values, and a stale, shared or missing page changes the next token."""

from baton.engine.core.plan import Sampled

VOCAB_SIZE = 12


def next_token(job, context):
    return hash((job.sampling.seed, *context)) % VOCAB_SIZE


def kv(job, position, token, model=0):
    """`model` stands for the weights and the adapter that computed it."""
    return hash((len(job.cache_namespace), position, token)) ^ model


def right_answer(job):
    """The tokens that a job yields when nothing goes wrong."""
    tokens = list(job.tokens)
    while len(tokens) < job.max_length:
        tokens.append(next_token(job, [kv(job, *pair) for pair in enumerate(tokens)]))
        if tokens[-1] in job.stop_token_ids:
            break
    return tokens[job.prompt_length :]


class Oracle:
    """A drafter that knows each next token with this `accuracy`. It scribbles on every position that it may use."""

    def __init__(self, runner, rng, accuracy):
        self.runner, self.rng, self.accuracy = runner, rng, accuracy

    def grade(self, sequence):
        return 1

    def draft(self, orders):
        return [self._draft(*order) for order in orders]

    def _draft(self, sequence, count):
        job, size, first = sequence.job, self.runner.page_size, len(sequence.tokens) - 1
        for position in range(first, first + count):
            self.runner.memory[0][sequence.pages[position // size]][position % size] = "scribble"
        tokens, model = list(sequence.tokens), self.runner.model_for(job)
        for _ in range(count):
            right = next_token(job, [kv(job, *pair, model) for pair in enumerate(tokens)])
            tokens.append(right if self.rng.random() < self.accuracy else (right + 1) % VOCAB_SIZE)
        return tokens[first + 1 :]


class FakeRunner:
    """Runs a step only when it is awaited, as late as a device could, so pages that were freed too early show.

    `run_layer` lets the oldest step get ahead. A position counts only if all its layers hold what they should.
    """

    def __init__(self, pages, page_size, layers=1):
        self.memory = [[[None] * page_size for _ in range(pages)] for _ in range(layers)]
        self.page_size = page_size
        self.steps = []
        self.model_for = lambda job: 0
        self._layers_run = 0
        self._previous_tokens = []

    def forward(self, plan):
        self.steps.append((plan, [(span, list(span.pages)) for span in plan.spans]))

    def sample(self, plan):
        known = (len(span.sequence.tokens) + len(span.drafts) >= span.end for span in plan.sampling)
        assert all(known), "sampled with half a history"
        return self._finish

    def run_layer(self):
        """False if the oldest step has no layer left."""
        if not self.steps or self._layers_run == len(self.memory):
            return False
        (plan, spans), layer = self.steps[0], self.memory[self._layers_run]
        size, tokens = self.page_size, iter(plan.token_ids)
        for span, pages in spans:
            model = self.model_for(span.sequence.job)
            for position in range(span.start, span.end):
                token = next(tokens)
                token = token if token >= 0 else self._previous_tokens[~token]
                layer[pages[position // size]][position % size] = kv(span.sequence.job, position, token, model)
        self._layers_run += 1
        if plan.stored:
            plan.stored(self._layers_run)
        return True

    def _finish(self):
        while self.run_layer():
            pass
        (_, spans), self._layers_run = self.steps.pop(0), 0
        self._previous_tokens = [
            next_token(span.sequence.job, self._read(pages, span.end)) for span, pages in spans if span.samples
        ]
        return [Sampled(token) for token in self._previous_tokens]

    def _read(self, pages, length):
        first, *others = ([value for page in pages for value in layer[page]][:length] for layer in self.memory)
        return first if all(other == first for other in others) else [None]
