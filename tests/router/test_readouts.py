import random
import struct

import pytest

from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job, Output
from baton.router.intake import Prepared
from baton.router.reply import Reply
from tests.router.text_models import KINDS, random_text, text_model

LENGTH = pb.FINISH_REASON_LENGTH


def start(kind, tokens, **fields):
    prepared = Prepared(pb.Accepted(), Job(tokens=tokens, prompt_length=len(tokens)))
    reply = Reply(text_model(kind).intake.tokenizer, pb.GenerateRequest(**fields), prepared)
    prepared.job.tokens.append(7)  # as the journal does before the reply hears of a token
    return reply


def event_of(reply, *outputs):
    event = pb.GenerateEvent()
    for output in outputs:
        reply.add(Output(**output), event)
    return event


def floats(*values):
    return struct.pack(f"<{len(values)}f", *values)


@pytest.mark.parametrize("kind", KINDS)
def test_an_echo_is_the_callers_text_with_each_tokens_place_in_it(kind):
    rng, model = random.Random(0), text_model(kind)
    for _ in range(100):
        text = "the" + "".join(rng.choices([" cat", "日本", "😀", "\n", "  ", "é", " a"], k=6))
        encoded = model.reference(text, return_offsets_mapping=True)
        tokens = encoded["input_ids"]
        reply = start(kind, tokens, text=text, echo=True, return_logprob=True, logprob_start_len=0)
        event = event_of(reply, {"no_token": True, "finish": LENGTH, "prompt": {"logprobs": [-1] * len(tokens[1:])}})
        assert (event.prompt.text, event.prompt.token_ids, event.prompt.first_is_unscored) == (text, tokens, True)
        assert event.prompt.text_offsets == [first for first, _ in encoded["offset_mapping"]]
        assert (event.token_ids, event.logprobs, event.finish) == ([], [], pb.Finish(reason=LENGTH))


@pytest.mark.parametrize("kind", KINDS)
def test_an_echo_of_token_ids_is_their_decoding(kind):
    reference = text_model(kind).reference
    tokens = reference.encode(random_text(random.Random(1), 30))
    event = event_of(start(kind, tokens, input_ids={"ids": tokens}, echo=True), {"token": 5})
    assert event.prompt.text == reference.decode(tokens)


def test_the_prompt_is_reported_once_and_each_token_with_its_own_numbers():
    fields = {"return_logprob": True, "logprob_start_len": 2, "token_ids_logprob": [9, 8], "input_ids": {}}
    fields |= {"return_entropy": True, "return_hidden_states": True}
    prompt = {"logprobs": [-1, -2], "top_tokens": [20, 21], "top_logprobs": [-3, -4], "listed": [-5, -6, -7, -1e9]}
    prompt["hidden_states"] = floats(*range(8))
    first = {"token": 30, "listed_logprobs": [-1, -2], "entropy": 0.5, "hidden_state": floats(1, 2), "prompt": prompt}
    second = first | {"entropy": 1.5, "hidden_state": floats(3, 4)}
    event = event_of(start("smollm", [10, 11, 12, 13], **fields), first, second)

    def numbers(entry):
        return [(each.token_id, each.logprob) for each in (entry, *entry.top, *entry.listed)]

    expected = [[(12, -1), (20, -3), (9, -5), (8, -6)], [(13, -2), (21, -4), (9, -7), (8, -9999)]]
    assert list(map(numbers, event.prompt.logprobs)) == expected
    assert not event.prompt.first_is_unscored
    assert event.prompt.hidden_states == pb.Matrix(columns=2, data=floats(*range(8)))
    assert list(map(numbers, event.logprobs)) == [[(30, 0), (9, -1), (8, -2)]] * 2
    assert (event.entropies, event.hidden_states) == ([0.5, 1.5], pb.Matrix(columns=2, data=floats(1, 2, 3, 4)))
    resumed = start("smollm", [10, 11, 12, 13], resume={"output_ids": [30]}, **fields)
    assert not event_of(resumed, second).HasField("prompt")


def test_a_stop_string_ends_no_reply_shorter_than_min_new_tokens():
    tokens = text_model("smollm").reference.encode("a b a b a b")
    params = {"stop": ["a b"], "min_new_tokens": 3}
    reply = start("smollm", [5], input_ids={}, sampling_params=params)
    event = event_of(reply, *({"token": token} for token in tokens[:4]))
    assert (event.text, event.finish.matched_text, event.finish.completion_tokens) == ("a b ", "a b", 4)
