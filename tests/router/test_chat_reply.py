"""Reasoning and tool calls, from tokens to events, and the grammars that enforce the calls."""

import json
import random
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from baton.cluster.errors import RequestError
from baton.cluster.matchers import matcher_tokenizer, new_matcher
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job, Output
from baton.router.call_formats import HERMES, LLAMA3, MISTRAL
from baton.router.call_parser import CallParser
from baton.router.grammar import Grammars
from baton.router.intake import Prepared
from baton.router.reasoning import ReasoningParser
from baton.router.reply import Reply
from baton.router.tool_grammar import tool_grammar
from tests.router.tool_models import MARKERS, QUESTION, TEMPLATES, TOOLS, tokenizer_with

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH
ARGUMENTS = '{"city": "é\\"}</b>\\\\", "n": [{"a": 1}]}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
BARE = '{"name": "weather_now"}'
ONE, TWO = [("weather", ARGUMENTS)], [("weather", ARGUMENTS), ("weather_now", "{}")]
QUOTED = [("weather", '{"a": "</tool_call>"}')]
FRAGMENTS = [*MARKERS, "<think>", CALL, CALL, BARE, CALL[:20], CALL[:40], *'<[]{}",; \n\n', "weather", "the 日本"]
tokenizer_for = cache(tokenizer_with)


@dataclass
class Whole:
    text: str
    reasoning: str
    calls: list[tuple[str, str]]
    ids: list[str]
    finish: pb.Finish


def start(tokenizer, resume=None, params=None, choice=0, **fields):
    chat = pb.Chat(messages=QUESTION, **{"tools": TOOLS} | fields)
    prepared = Prepared(pb.Accepted(rid="r"), Job(tokens=[1], prompt_length=1), chat=tokenizer.read_chat(chat))
    return Reply(tokenizer, pb.GenerateRequest(chat=chat, sampling_params=params), prepared, choice, resume)


def stream(reply, tokens, tokens_per_event=1):
    events = []
    for index, token in enumerate(tokens):
        if index % tokens_per_event == 0:
            events.append(pb.GenerateEvent())
        if reply.add(Output(token=token, finish=LENGTH if index == len(tokens) - 1 else None), events[-1]):
            break
    return events


def join(events):
    whole = Whole("", "", [], [], events[-1].finish)
    for event in events:
        assert event.text_offset == len(whole.text)
        whole.text += event.text
        whole.reasoning += event.reasoning_text
        for piece in event.tool_calls:
            assert bool(piece.id) == bool(piece.name) == (piece.index == len(whole.calls))
            if piece.id:
                whole.calls.append((piece.name, ""))
                whole.ids.append(piece.id)
            name, arguments = whole.calls[piece.index]
            whole.calls[piece.index] = name, arguments + piece.arguments
    assert whole.finish.called_tools == bool(whole.calls)
    return whole


def read(tokenizer, text, **fields):
    return join(stream(start(tokenizer, **fields), tokenizer.encode(text, add_special_tokens=False)))


@pytest.mark.parametrize("special_markers", [False, True])
@pytest.mark.parametrize(
    ("template", "text", "content", "calls"),
    [
        ("hermes", f"Well.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{BARE}</tool_call>\n", "Well.", TWO),
        ("hermes", f"a<tool_call>{CALL}</tool_call> b", "a b", ONE),
        ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}', "", ONE),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}', "", ONE),
        ("hermes", f"<tool_call>{CALL[:-1]}</tool_call>", "", ONE),
        ("hermes", f"<tool_call>{CALL[:42]}", "", [("weather", ARGUMENTS[:9])]),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"a": "</tool_call>"}}', "", QUOTED),
        ("llama3", f" {CALL.replace('arguments', 'parameters')}; {BARE}", "", TWO),
        ("llama3", f'<|python_tag|>{{"type": "function", {CALL[1:]}', "", ONE),
        ("mistral", f'So [TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {BARE}]', "So", TWO),
        ("mistral", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather_now[CALL_ID]a1[ARGS]{{}}", "", TWO),
    ],
)
def test_calls_leave_the_content(template, special_markers, text, content, calls):
    whole = read(tokenizer_for(template, special_markers), text)
    assert (whole.text, whole.calls) == (content, calls)
    assert len(set(whole.ids)) == len(calls)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("hermes", " Use <tool_call> and </tool_call>, not <tool_cal "),
        ("hermes", f"<tool_call>\n{CALL.replace('weather', 'other')}\n</tool_call>"),
        ("hermes", CALL),
        ("hermes", '<tool_call>{"name": "weath'),
        ("llama3", '{"name": "weather", "age": 3}'),
        ("llama3", f"Like this: {CALL}"),
        ("mistral", "[TOOL_CALLS] [1, 2] [TOOL_CALLS]weather is fine"),
    ],
)
def test_text_that_only_looks_like_a_call_stays_content(template, text):
    whole = read(tokenizer_for(template), text)
    assert (whole.text, whole.calls) == (text, [])


def test_a_special_marker_that_opens_no_call_is_skipped_like_any_special_token():
    tokenizer, text = tokenizer_for("llama3", True), "<|python_tag|>print(1)"
    assert read(tokenizer, text).text == "print(1)"
    assert read(tokenizer, text, params={"skip_special_tokens": False}).text == text


def test_arguments_stream_and_ids_differ_between_choices():
    tokenizer = tokenizer_for("hermes")
    tokens = tokenizer.encode(f"<tool_call>{CALL}")
    events = stream(start(tokenizer), tokens)
    assert sum(len(event.tool_calls) for event in events) > 20
    assert join(events).ids != join(stream(start(tokenizer, choice=1), tokens)).ids


def test_a_required_call_that_is_cut_short_leaves_no_content():
    whole = read(tokenizer_for("hermes"), '<tool_call>{"name": "wea', tool_choice=pb.TOOL_CHOICE_REQUIRED)
    assert (whole.text, whole.calls, whole.finish.reason) == ("", [], LENGTH)


def test_without_parallel_calls_the_first_ends_the_reply():
    whole = read(tokenizer_for("llama3"), f"{CALL}; {BARE}", parallel_tool_calls=False)
    assert (whole.text, whole.calls, whole.finish.reason) == ("", ONE, STOP)


@pytest.mark.parametrize("special_markers", [False, True])
@pytest.mark.parametrize(
    ("opening", "thought", "rest", "reasoning", "content"),
    [
        ("", "\n<think>\na\n\n<b\n</think>", "\n\nc </b>", "a\n\n<b", "c </b>"),
        ("<think>\n", f"<tool_call>{BARE}</think>", "c", f"<tool_call>{BARE}", "c"),
        ("<think>\n", "cut short </thi", "", "cut short </thi", ""),
        ("", "", " c <think>", "", " c <think>"),
        ("<think></think>", "", "<think>c", "", "<think>c"),
    ],
)
def test_reasoning_is_what_opens_the_reply(special_markers, opening, thought, rest, reasoning, content):
    tokenizer, kwargs = tokenizer_for("hermes", special_markers), {"opening": opening}
    whole = read(tokenizer, thought + rest, chat_template_kwargs=kwargs)
    assert (whole.reasoning, whole.text, whole.calls) == (reasoning, content, [])
    assert whole.finish.reasoning_tokens == len(tokenizer.encode(thought))
    kept = read(tokenizer, thought + rest, chat_template_kwargs=kwargs, separate_reasoning=False)
    assert (kept.reasoning, kept.text, kept.calls) == ("", thought + rest, [])


def test_parsers_give_the_same_however_the_text_is_cut():
    rng, calls_seen = random.Random(0), 0

    def parse(pieces, format, is_open):
        thinker, caller = ReasoningParser(is_open, verbatim=False), CallParser(format, ["weather", "weather_now"], True)
        reasoning, content, calls = "", "", {}
        for index, piece in enumerate(pieces, 1):
            thought, answer = thinker.add(piece, index == len(pieces))
            said, found = caller.add(answer, index == len(pieces))
            reasoning, content = reasoning + thought, content + said
            for call in found:
                calls[call.index] = calls.get(call.index, "") + call.name + "".join(call.arguments)
        return reasoning, content, calls

    for _ in range(1500):
        format, is_open = rng.choice([HERMES, LLAMA3, MISTRAL]), rng.random() < 0.2
        text = "".join(rng.choices(FRAGMENTS + [format.frame[0]] * 6, k=rng.randint(1, 10)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, len(text) + 1)))
        whole = parse([text], format, is_open)
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], format, is_open) == whole
        calls_seen += bool(whole[2])
        assert whole[2] or is_open or "<think>" in text or whole[1] == text
    assert calls_seen > 100


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_resume_from_any_token_sends_nothing_twice_and_loses_nothing(template):
    rng, calls_seen = random.Random(1), 0
    for _ in range(5):
        tokenizer = tokenizer_for(template, rng.random() < 0.5, rng.random() < 0.5)
        call = tokenizer.read_chat(pb.Chat(messages=QUESTION, tools=TOOLS)).calls.format.write(
            [("weather", '{"é": 1}')]
        )
        text = rng.choice(["", "<think>\nthe 😀\n</think>\n"]) + "".join(rng.choices([call, " the <", "\n"], k=3))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        fields = {"params": {"stop": rng.sample(["the <\n", "1}}x", "</thinks"], 2)}}
        fields |= {"parallel_tool_calls": rng.random() < 0.7, "separate_reasoning": rng.random() < 0.7}
        events = stream(start(tokenizer, **fields), tokens)
        whole = join(events)
        calls_seen += bool(whole.calls)
        for cut in range(len(events)):
            resume = pb.Resume.Choice(output_ids=tokens[:cut], text_length=sum(len(e.text) for e in events[:cut]))
            assert (
                join(events[:cut] + stream(start(tokenizer, resume, **fields), tokens[cut:], rng.randint(1, 9)))
                == whole
            )
    assert calls_seen


@cache
def enforcers(template, special_markers):
    tokenizer = tokenizer_for(template, special_markers)
    vocabulary = matcher_tokenizer(tokenizer.backend_json, tokenizer.eos_token_id)
    return tokenizer, vocabulary, Grammars(tokenizer, vocabulary.vocab_size)


def matcher_for(template, special_markers, params=None, **fields):
    tokenizer, vocabulary, grammars = enforcers(template, special_markers)
    prompt, params = tokenizer.read_chat(pb.Chat(messages=QUESTION, **fields)), pb.SamplingParams(**params or {})
    source = grammars.compile(params, tool_grammar(prompt, params), prompt.reasoning_end, prompt.reasoning_start)
    return new_matcher(vocabulary, source)


def allows(matcher, tokens):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("special_markers", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", ["", "weather"])
def test_any_reply_that_the_grammar_allows_is_valid_calls(template, special_markers, name):
    fields = {"tools": TOOLS, "tool_choice": pb.TOOL_CHOICE_NAMED if name else pb.TOOL_CHOICE_REQUIRED}
    fields |= {"tool_name": name, "chat_template_kwargs": {"opening": "</think>"}}
    rng, tokenizer = random.Random(2), tokenizer_for(template, special_markers)
    for _ in range(8):
        matcher, tokens = matcher_for(template, special_markers, **fields), []
        while not matcher.is_stopped():
            tokens.append(int(rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)))))
            assert matcher.consume_token(tokens[-1])
        whole = join(stream(start(tokenizer, **fields), tokens))
        assert whole.calls
        assert not name or [called for called, _ in whole.calls] == [name]
        for called, arguments in whole.calls:
            assert list(json.loads(arguments)) == (["unit", "city"] if called == "weather" else [])


@pytest.mark.parametrize("special_markers", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
def test_with_auto_a_strict_tool_or_a_response_format_leaves_the_choice_to_the_model(template, special_markers):
    tokenizer, strict = tokenizer_for(template, special_markers), pb.Tool(strict=True)
    strict.MergeFrom(TOOLS[0])
    fields = {"tools": [strict, TOOLS[1]]}
    write = tokenizer.read_chat(pb.Chat(messages=QUESTION, **fields)).calls.format.write
    good, loose = write([("weather", '{"unit": "K", "city": "a"}')]), write([("weather_now", '{"any": 1}')])
    texts = [good, f"<think>hm</think>\n\n{loose}", write([("weather", '{"unit": "F"}')]), "the < cat", '{"n": 1}']
    free = matcher_for(template, special_markers, **fields)
    assert [allows(free, tokenizer.encode(text)) for text in texts[:4]] == [True, True, False, True]
    formatted = matcher_for(
        template, special_markers, {"json_schema": '{"required": ["n"], "type": "object"}'}, **fields
    )
    assert [allows(formatted, tokenizer.encode(text)) for text in texts] == [True, False, False, False, True]


def test_tools_constrain_nothing_by_themselves_and_refuse_other_grammars():
    prompt = tokenizer_for("hermes").read_chat(pb.Chat(messages=QUESTION, tools=TOOLS))
    assert tool_grammar(prompt, pb.SamplingParams()) is None
    with pytest.raises(RequestError, match="regex cannot be combined with tools"):
        tool_grammar(prompt, pb.SamplingParams(regex="a"))


@pytest.mark.parametrize("asked", [None, True])
def test_a_model_that_knows_no_tools_is_held_to_one_call_unless_several_are_asked_for(asked):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    matcher = matcher_for(template, False, tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED, parallel_tool_calls=asked)
    replies = [tokenizer_for(template).encode(HERMES.write([("weather_now", "{}")] * count)) for count in (1, 2)]
    assert [allows(matcher, tokens) for tokens in replies] == [True, bool(asked)]
