"""Callers, which drive the real journals and resume on another router from the tokens that they have."""

from baton.proto.node_pb2 import Job
from baton.router.journal import Journal
from baton.router.sampling import choice_seed
from tests.simulation.model import right_answer


class Client:
    """With `stop_token`, it ends a choice itself, as a router does at a stop string."""

    def __init__(self, world, job, n=1, stop_token=None):
        self.world, self.job, self.stop_token = world, job, stop_token
        self.choices = [Choice(self, index) for index in range(n)]
        self.router = self.error = self.first = None
        self.aborted = False

    @property
    def unfinished(self):
        return [choice for choice in self.choices if not choice.finished]

    @property
    def ended(self):
        return not self.unfinished or self.aborted or self.error is not None

    @property
    def waits(self):
        return not self.ended and not all(choice.journal.attempt for choice in self.unfinished)

    def start(self):
        if not self.ended:
            self.router = self.world.rng.choice([router for router in self.world.routers if router.alive])
            self.first = self.unfinished[0]
            self.router.dispatcher.submit_choices([choice.new_journal() for choice in self.unfinished], self.world.now)
            self.router.tick_soon()

    def abort(self):
        if self.router and not self.ended:
            self.aborted = True
            self.router.dispatcher.cancel(self.unfinished[0].journal)

    def lose_router(self):
        for choice in self.unfinished:
            del choice.tokens[self.world.rng.randint(0, len(choice.tokens)) :]  # these were still on their way
        self.router = None
        self.world.later(self.world.notice_s(), self.start)


class Choice:
    def __init__(self, client, index):
        self.client = client
        self.job = Job()
        self.job.CopyFrom(client.job)
        self.job.sampling.seed = choice_seed(client.job.sampling.seed, index)
        self.tokens = []
        self.journal = None
        self.finished = False

    def right_answer(self):
        answer, stop = right_answer(self.job), self.client.stop_token
        return answer[: answer.index(stop) + 1] if stop in answer else answer

    def new_journal(self):
        job = Job()
        job.CopyFrom(self.job)
        job.tokens.extend(self.tokens)
        self.journal = Journal(job, self, self.client.world.now)
        return self.journal

    def on_placed(self):
        assert not self.client.ended

    def on_output(self, output):
        client = self.client
        assert not (client.ended or self.finished), "a token came after the end"
        assert client.first in (None, self), "a choice overtook the one that reports on the prompt"
        client.first = None
        if not output.no_token:
            self.tokens.append(output.token)
        self.finished = bool(output.finish) or output.token == client.stop_token
        if self.finished:
            client.router.dispatcher.end_choice(self.journal, client.world.now)

    def on_error(self, error):
        self.client.error = error
