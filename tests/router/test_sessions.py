import math
import random

import pytest

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.sessions import TURN_TOKENS, Sessions
from tests.router.test_intake import LIMITS, refusal, request
from tests.router.text_models import text_model


class Conversation:
    def __init__(self, **options):
        self.closed, self.aborted = [], []
        self.sessions = Sessions(10, lambda name, _: self.closed.append(name))
        self.sessions.open(pb.OpenSessionRequest(session_id="s", **options), 0)

    def begin(self, rid, prompt, parent="", new_tokens=3, now=0, **params):
        """Returns the whole prompt, and what ends the turn with a reply."""
        asked = pb.GenerateRequest(rid=rid, session_params={"id": "s", "rid": parent} | params)
        history = self.sessions.history(asked, now)
        tokens = [*history.tokens, *prompt]
        job = Job(prompt_length=len(tokens), max_length=len(tokens) + new_tokens)
        turn = self.sessions.begin(history, asked, job, lambda: self.aborted.append(rid))

        def end(reply, now=0):
            self.sessions.end(history.session, turn, None if reply is None else prompt + reply, now)

        return tokens, end


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_that_shares_prefixes_gives_the_prompts_that_whole_copies_would(seed):
    rng, talk = random.Random(seed), Conversation()
    copies = {"": ([], [], ())}  # each turn's prompt, reply and ancestors
    for rid in map(str, range(150)):
        parent = rng.choice(list(copies))
        prompt, reply = (rng.choices(range(99), k=rng.randint(0, 3)) for _ in range(2))
        offset, drop, replace = rng.choice([0, 0, rng.randint(-9, 9)]), rng.random() < 0.2, rng.random() < 0.05
        tokens, end = talk.begin(rid, prompt, parent, offset=offset, drop_previous_output=drop, replace=replace)
        end(reply)
        earlier = copies[parent][0] + ([] if drop else copies[parent][1])
        assert tokens == (earlier[:offset] if offset else earlier) + prompt
        for gone in [each for each, (_, _, above) in copies.items() if replace and parent in above]:
            del copies[gone]
            assert "was replaced" in refusal(talk.begin, "x", [1], gone).message
        copies[rid] = tokens, reply, (*copies[parent][2], parent)


def test_only_a_finished_request_can_be_continued_and_replacing_aborts_a_running_one():
    talk = Conversation()
    _, end = talk.begin("a", [1])
    assert "has not finished" in refusal(talk.begin, "b", [2], "a").message
    end(None)
    assert "has no request 'a'" in refusal(talk.begin, "b", [2], "a").message
    talk.begin("a", [1])
    assert refusal(talk.begin, "a", [1]).code == pb.ERROR_CODE_DUPLICATE_REQUEST
    talk.begin("b", [1], replace=True)
    assert talk.aborted == ["a"]


def test_a_session_is_charged_for_each_token_once():
    talk = Conversation(capacity_tokens=112)
    talk.begin("root", [1] * 100)[1]([2])
    for rid in "abcd":
        talk.begin(rid, [3], "root")[1]([4])
    assert "room for 3" in refusal(talk.begin, "e", [3], "root").message
    talk.begin("e", [3] * 8, "root", replace=True)


def test_all_sessions_together_are_limited_and_closing_makes_room(monkeypatch):
    monkeypatch.setattr("baton.router.sessions.MAX_HELD_TOKENS", TURN_TOKENS + 100)
    talk = Conversation()
    for _ in range(3):
        talk.begin("a", [1] * 90)[1]([])
        assert refusal(talk.begin, "b", [1] * 90).code == pb.ERROR_CODE_OVERLOADED
        talk.sessions.close("s", 0)
        talk.sessions.open(pb.OpenSessionRequest(session_id="s"), 0)


def test_a_session_expires_only_while_it_is_idle():
    talk = Conversation(timeout_s=5)
    _, end = talk.begin("a", [1], now=4)
    talk.sessions.expire(100)
    end([2], now=100)
    talk.sessions.expire(104)
    assert not talk.closed
    assert refusal(talk.begin, "b", [1], now=105).code == pb.ERROR_CODE_SESSION_NOT_FOUND and len(talk.closed) == 1


def test_the_nodes_hear_of_a_close_after_the_last_request():
    talk = Conversation()
    _, end = talk.begin("a", [1])
    talk.sessions.close("s", 0)
    assert not talk.closed
    end([2])
    assert len(talk.closed) == 1


@pytest.mark.parametrize(
    "fields", [{"session_id": "s"}, {"session_id": "x" * 257}, {"timeout_s": math.nan}, {"capacity_tokens": 2**40}]
)
def test_a_bad_opening_is_refused_by_name(fields):
    with pytest.raises(RequestError) as caught:
        Conversation().sessions.open(pb.OpenSessionRequest(**fields), 0)
    assert caught.value.param in fields


def test_a_later_turn_has_no_second_bos():
    model, talk = text_model("mistral"), Conversation()
    bos, words = model.reference.bos_token_id, model.reference.encode("the cat")
    assert words[0] == bos
    talk.begin("a", words)[1]([9])
    chat = {"messages": [{"role": "user", "content": "the cat"}]}
    for prompt in ({"text": "the cat"}, {"input_ids": {"ids": words}}, {"chat": chat}):
        asked = request(session_params={"id": "s", "rid": "a"}, **prompt)
        tokens = model.intake.prepare_checked(asked, LIMITS, talk.sessions.history(asked, 0)).job.tokens
        assert tokens[:] == [*words, 9, *model.intake.prepare(request(**prompt), LIMITS).job.tokens[1:]]
        assert tokens[:].count(bos) == 1
