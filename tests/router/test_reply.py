import math
import random
import re

import pytest

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job, Output
from baton.router.intake import Prepared
from baton.router.reply import Reply
from baton.router.stop_strings import StopStrings
from tests.router.text_models import KINDS, LIMITS, random_text, text_model

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH
CHAT = {"messages": [{"role": "user", "content": "the cat"}]}
PADDING_TOKEN = LIMITS.vocab_size - 1


def start(kind, resume=None, **fields):
    """With `resume`, as a second router would: from the first one's record."""
    intake, request = text_model(kind).intake, pb.GenerateRequest(**fields)
    if resume:
        request.resume.CopyFrom(pb.Resume(accepted=intake.prepare(request, LIMITS).accepted, **resume))
    return Reply(intake.tokenizer, request, intake.prepare(request, LIMITS))


def stream(reply, tokens, reason=LENGTH, tokens_per_event=1):
    events = []
    for index, token in enumerate(tokens):
        if index % tokens_per_event == 0:
            events.append(pb.GenerateEvent())
        ended = reply.add(Output(token=token, finish=reason if index == len(tokens) - 1 else None), events[-1])
        assert ended == events[-1].HasField("finish")
        if ended:
            break
    return events


def joined(events, text=""):
    for event in events:
        assert event.text_offset == len(text)
        text += event.text
    return text


def spell(kind, *pieces):
    return text_model(kind).reference.convert_tokens_to_ids(list(pieces))


def random_tokens(kind, rng):
    """Real text, with its characters cut by stray tokens and bytes."""
    reference = text_model(kind).reference
    tokens = reference.encode(random_text(rng), add_special_tokens=False)
    for _ in range(rng.choice([0, 0, 1, 5])):
        stray = rng.choice([rng.randrange(260), rng.randrange(len(reference)), PADDING_TOKEN])
        tokens.insert(rng.randint(0, len(tokens)), stray)
    return tokens[: rng.randint(1, len(tokens))]


def whole_decode(kind, tokens, skip):
    """Transformers' text. It drops the valid characters of a run of byte tokens that has an invalid byte, and we keep
    them, so such a run is decoded here with a separator after each valid character and each invalid byte."""
    reference = text_model(kind).reference
    if kind in ("smollm", "qwen2"):
        return reference.decode(tokens, skip_special_tokens=skip)
    [separator] = spell(kind, "<é ü>")
    tokens = [token for token in tokens if token < len(reference) and not (skip and token < 3)]
    data = bytes(token - 3 if 3 <= token < 259 else 0 for token in tokens)
    characters = data.decode(errors="surrogateescape")
    if not re.search("[\udc80-\udcff]", characters):
        return reference.decode(tokens)
    remaining, parted = iter(tokens), []
    for character in characters:
        parted += [next(remaining) for _ in character.encode(errors="surrogateescape")] + [separator]
    return re.sub("(<é ü>|.*?)<é ü>", r"\1", reference.decode(parted), flags=re.DOTALL)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_join_to_the_whole_decode(kind):
    rng, reference = random.Random(0), text_model(kind).reference
    for _ in range(1000):
        tokens, skip = random_tokens(kind, rng), rng.random() < 0.5
        prompt = reference.encode(rng.choice([random_text(rng), " ", "<s>"]))
        fields, context = rng.choice([({"chat": CHAT}, []), ({"input_ids": {"ids": prompt}}, prompt)])
        reply = start(kind, sampling_params={"skip_special_tokens": skip}, **fields)
        events = stream(reply, tokens, tokens_per_event=rng.randint(1, 4))
        assert whole_decode(kind, context, skip) + joined(events) == whole_decode(kind, context + tokens, skip)
        assert [token for event in events for token in event.token_ids] == tokens
        assert events[-1].finish == pb.Finish(reason=LENGTH, completion_tokens=len(tokens))


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_alone_decodes_as_in_transformers(kind):
    model = text_model(kind)
    vocabulary, [lead] = model.intake.tokenizer.vocabulary, spell(kind, "a")
    expected = model.reference.decode([[lead, token] for token in range(len(model.reference))])
    assert ["a" + vocabulary.token_bytes(token).decode(errors="replace") for token in range(len(expected))] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_stop_strings_cut_the_whole_decode_and_any_cut_resumes(kind):
    rng, stopped = random.Random(1), 0
    for _ in range(150):
        tokens, keep = random_tokens(kind, rng), rng.random() < 0.3
        whole = whole_decode(kind, tokens, skip=True)
        starts = [rng.randrange(len(whole) + 1) for _ in range(3)]
        stops = [whole[at : at + rng.randint(1, 6)] + rng.choice(["", "#", "#"]) or "#" for at in starts]
        fields = {"chat": CHAT, "sampling_params": {"stop": stops, "no_stop_trim": keep, "ignore_eos": True}}
        events = stream(start(kind, **fields), tokens)
        text, finish = joined(events), events[-1].finish

        if any(stop in whole for stop in stops):
            stopped += 1
            assert finish.reason == STOP and finish.matched_text in stops
            assert text == whole[: whole.index(finish.matched_text)] + finish.matched_text * keep
            earlier = whole_decode(kind, tokens[: len(events) - 1], skip=True).rstrip("\ufffd")
            assert not any(stop in earlier or (stop in text and not keep) for stop in stops)
        else:
            assert (text, finish.reason) == (whole, LENGTH)

        for cut in range(len(events)):
            had = joined(events[:cut])
            had = rng.choice([had, had[: rng.randint(0, len(had))]])
            reply = start(kind, {"output_ids": tokens[:cut], "text_length": len(had)}, **fields)
            rest = stream(reply, tokens[cut:], tokens_per_event=rng.randint(1, 3))
            assert (joined(rest, had), rest[-1].finish) == (text, finish)
    assert 30 < stopped < 140


def test_exactly_the_possible_start_of_a_stop_string_is_held_and_the_earliest_match_wins():
    rng = random.Random(2)
    for _ in range(1000):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3))]
        matcher, seen, sent = StopStrings(stops, keep_match=False), "", ""
        while not any(stop in seen for stop in stops):
            open_at = min(at for at in range(len(seen) + 1) if any(stop.startswith(seen[at:]) for stop in stops))
            assert (sent, matcher.matched) == (seen[:open_at], None)
            piece = "".join(rng.choices("aabbc", k=rng.randint(0, 4)))
            seen, sent = seen + piece, sent + matcher.add(piece)
        match = re.search("|".join(sorted(stops, key=len)), seen)
        assert (sent, matcher.matched) == (seen[: match.start()], match.group())


@pytest.mark.parametrize(
    ("prompt", "text"), [({"text": "the"}, " cat"), ({"chat": CHAT}, "cat"), ({"input_ids": {"ids": [1]}}, "cat")]
)
def test_the_first_space_is_kept_only_after_a_prompt_with_text(prompt, text):
    assert joined(stream(start("llama2", **prompt), spell("llama2", "▁cat"))) == text


def test_a_character_that_the_prompt_began_is_finished_by_the_reply():
    first, *rest = spell("llama2", "<0xE2>", "<0x82>", "<0xAC>")
    events = stream(start("llama2", input_ids={"ids": [1, first]}), rest)
    assert [event.text for event in events] == ["", "€"]


@pytest.mark.parametrize(
    ("last", "params", "text"),
    [
        ("▁cat", {}, "a"),
        ("▁cat", {"no_stop_trim": True}, "a cat"),
        ("▁cat", {"stop": ["a c"]}, "a"),
        ("</s>", {"skip_special_tokens": False}, "a"),
        ("</s>", {"no_stop_trim": True}, "a"),
        ("</s>", {"no_stop_trim": True, "skip_special_tokens": False}, "a</s>"),
    ],
)
def test_a_stop_token_counts_but_its_text_is_trimmed(last, params, text):
    tokens = spell("llama2", "a", last)
    events = stream(start("llama2", text="the", sampling_params=params), tokens, STOP)
    assert joined(events) == text
    assert events[-1].finish == pb.Finish(reason=STOP, matched_token_id=tokens[-1], completion_tokens=2)


def test_a_stop_string_wins_over_the_length():
    [event] = stream(start("llama2", text="the", sampling_params={"stop": ["at"]}), spell("llama2", "▁cat"), LENGTH)
    assert (event.text, event.finish) == (" c", pb.Finish(reason=STOP, matched_text="at", completion_tokens=1))


def test_an_abort_sends_what_was_held():
    reply = start("llama2", text="the", sampling_params={"stop": ["cats"]})
    events = [*stream(reply, spell("llama2", "▁cat", "<0xE2>"), reason=None), pb.GenerateEvent()]
    reply.abort(events[-1])
    assert [event.text for event in events] == [" ", "", "cat\ufffd"]
    assert events[-1].text_offset == 1
    assert events[-1].finish == pb.Finish(reason=pb.FINISH_REASON_ABORT, completion_tokens=2)


@pytest.mark.parametrize(("kind", "lead_byte"), [("llama2", "<0xE2>"), ("smollm", "â")])
def test_endless_invalid_bytes_do_not_pile_up(kind, lead_byte):
    events = stream(start(kind, text="the"), spell(kind, lead_byte) * 1000, reason=None)
    assert [event.text for event in events] == [""] + ["\ufffd"] * 999


def test_logprobs_carry_text_and_bytes_and_are_clamped():
    cat, byte, end = spell("llama2", "▁cat", "<0xE2>", "</s>")
    top = {"top_tokens": [byte, end, PADDING_TOKEN], "top_logprobs": [-1e9, -math.inf, math.nan]}
    output, event, unasked = Output(token=cat, logprob=-0.5, **top), pb.GenerateEvent(), pb.GenerateEvent()
    start("llama2", chat=CHAT, return_logprob=True, top_logprobs_num=3).add(output, event)
    start("llama2", chat=CHAT).add(output, unasked)
    rivals = [
        pb.TokenLogprob(token_id=byte, logprob=-9999, text="\ufffd", raw=b"\xe2"),
        pb.TokenLogprob(token_id=end, logprob=-9999, text="</s>", raw=b"</s>"),
        pb.TokenLogprob(token_id=PADDING_TOKEN, logprob=-9999),
    ]
    assert event.logprobs == [pb.TokenLogprob(token_id=cat, logprob=-0.5, text=" cat", raw=b" cat", top=rivals)]
    assert not unasked.logprobs


def test_without_a_tokenizer_a_reply_is_ids_alone():
    request = pb.GenerateRequest(input_ids={"ids": [1]}, return_logprob=True, resume={"output_ids": [4]})
    reply = Reply(None, request, Prepared(pb.Accepted(), Job(tokens=[1, 4], prompt_length=1)))
    finish = {"reason": STOP, "matched_token_id": 5, "completion_tokens": 2}
    assert stream(reply, [5], STOP) == [pb.GenerateEvent(token_ids=[5], logprobs=[{"token_id": 5}], finish=finish)]


@pytest.mark.parametrize(
    ("param", "stop", "text_length"), [("text_length", "#", 5), ("text_length", "cats", 2), ("output_ids", "ca", 1)]
)
def test_a_resume_that_no_router_could_have_sent_is_refused(param, stop, text_length):
    resume = {"output_ids": spell("llama2", "▁cat"), "text_length": text_length}
    with pytest.raises(RequestError) as caught:
        start("llama2", resume, text="the", sampling_params={"stop": [stop]})
    assert caught.value.param == param
