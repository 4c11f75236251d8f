"""From a request's grammar, through the router's check and a node's guide, to the tokens that the sampler picks."""

import json
import random
import re
import threading
from array import array
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import tokenizers
import torch
from llguidance import LLMatcher

from baton.cluster.errors import RequestError
from baton.cluster.matchers import matcher_tokenizer, new_matcher
from baton.engine.core.sequence import Sequence
from baton.engine.grammar import Guides, compute_masks
from baton.engine.sampler import Sampler
from baton.proto.inference_pb2 import Choices, SamplingParams
from baton.proto.node_pb2 import Grammar, Job, Sampling
from baton.router.grammar import MAX_GRAMMAR_BYTES, Grammars
from tests.engine.test_sampler import last_span
from tests.router.text_models import WORDS

EOS, END_OF_TURN, THINK, END_THINK, PROMPT = 0, 1, 2, 3, [9, 9]
CORPUS = [*WORDS, '{"name": "Ada", "age": 36, "tags": ["one", "two"], "active": true, "note": null}\n    ', "日本語"]


class Model:
    """A small byte-level vocabulary, which the model pads."""

    def __init__(self):
        backend = self.backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        added = ["<eos>", "<end>", "<think>", "</think>"]
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        options = {"vocab_size": 330, "special_tokens": added, "initial_alphabet": alphabet, "show_progress": False}
        backend.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(**options))
        backend.enable_truncation(4)  # as some published files have it
        spec, self.vocab_size = backend.to_str(), 400
        backend.no_truncation()
        self.tokenizer = matcher_tokenizer(spec, EOS)
        front = SimpleNamespace(backend_json=spec, eos_token_id=EOS, added_tokens={t: n for n, t in enumerate(added)})
        self.grammars = Grammars(front, self.vocab_size)
        self._woken = threading.Semaphore(0)
        self._guides = self.guides(lambda: self.tokenizer, self.vocab_size)

    def guides(self, load_tokenizer, vocab_size):
        return Guides(load_tokenizer, vocab_size, 2, self._woken.release)

    def compile(self, after="", opener="", **grammar):
        return self.grammars.compile(SamplingParams(**grammar), None, after, opener)

    def sequence(self, source, output=(), guides=None, stops=(), **options):
        grammar = Grammar(source=source, end_tokens=[END_OF_TURN])
        sampling = Sampling(**{"temperature": 1, "top_p": 1, **options}, grammar=grammar)
        job = Job(tokens=[*PROMPT, *output], prompt_length=2, stop_token_ids=[END_OF_TURN, *stops], sampling=sampling)
        sequence = Sequence(job, now=0)
        sequence.guide = (guides or self._guides).new(job)
        assert self._woken.acquire(timeout=60) and sequence.guide.ready
        return sequence

    def generate(self, sequences, jump=True, most_steps=1500):
        """Under random logits that favour the tokens that close things, and the ones that no grammar allows."""
        sampler, generator = Sampler(self.vocab_size, "cpu"), torch.Generator().manual_seed(0)
        lean = torch.zeros(self.vocab_size)
        lean[[self.backend.token_to_id(mark) for mark in '"]},']] = 4
        lean[:4] = lean[self.backend.get_vocab_size() :] = 6
        for _ in range(most_steps):
            if running := [each for each in sequences if each.tokens[-1] not in each.stop_token_ids]:
                logits = torch.randn(len(running), self.vocab_size, generator=generator) + lean
                for each, sampled in zip(
                    running, sampler.sample(logits, [*map(last_span, running)]).wait(), strict=True
                ):
                    assert not sampled.error
                    each.tokens.append(sampled.token)
                    if jump and sampled.token not in each.stop_token_ids:
                        each.tokens.extend(each.guide.forced(each.tokens))
        assert not running
        return [self.backend.decode(each.tokens[2:-1], skip_special_tokens=False) for each in sequences]

    def accepts(self, source, text):
        matcher = new_matcher(self.tokenizer, source)
        return matcher.consume_tokens(self.backend.encode(text).ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def model():
    return Model()


def random_schema(rng, depth=3):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 12)},
        {"type": "string", "pattern": r"^[a-f]{2}-\d+$"},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(4, 300), "multipleOf": 3},
        {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2},
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(["one", "two", 'a"b\\', "日本語", "e\u0301", "<eos>", 7, None, [1], {"a": 1}], 3)},
        {"$ref": "#/$defs/tree"},
    ]
    kind = rng.choice(["leaf", "object", "object", "array", "union"]) if depth else "leaf"
    if kind == "object":
        keys = rng.sample(["name", "names", "age", "tags", "z", "é ü", "a/b", ""], rng.randint(1, 4))
        properties, others = {key: random_schema(rng, depth - 1) for key in keys}, rng.choice([False, {"const": 0}])
        return {"type": "object", "properties": properties, "required": keys[::2], "additionalProperties": others}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
    return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]} if kind == "union" else rng.choice(leaves)


def test_random_schemas_under_random_logits_give_valid_json_with_keys_in_order(model):
    tree = {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}}
    schemas = [random_schema(random.Random(seed)) | {"$defs": tree} for seed in range(80)] + [{"type": "object"}]
    sources = [model.compile(json_schema=json.dumps(schema)) for schema in schemas]
    texts = model.generate([model.sequence(source, seed=seed) for seed, source in enumerate(sources)])
    for schema, text in zip(schemas, texts, strict=True):
        jsonschema.validate(value := json.loads(text), schema)
        if order := schema.get("properties"):
            assert [key for key in value if key in order] == [key for key in order if key in value]


def test_forced_tokens_are_the_masks_own_from_any_point_of_a_reply(model):
    words = {key: {"const": f"the cat sat  {key} e\u0301 日本語 2026"} for key in ("name", "tags")}
    schema = {"properties": words | {"active": {"type": "boolean"}}, "required": [*words, "active"], "type": "object"}
    long_run = {"regex": "[ab](the cat ){60}[0-9]!!"}  # more than one call looks ahead
    for grammar in [{"json_schema": json.dumps(schema | {"additionalProperties": False})}, long_run]:
        source = model.compile(**grammar)
        model.generate([stepped := model.sequence(source)], jump=False)
        reply, longest, plain = stepped.tokens[2:].tolist(), 0, new_matcher(model.tokenizer, source)
        masks = []
        for token in reply:
            masks.append(np.flatnonzero(np.frombuffer(plain.compute_logit_bias(), np.uint8)).tolist())
            plain.consume_token(token)
        for done in range(len(reply) - 1):
            resumed = model.sequence(source, reply[:done])
            forced = resumed.guide.forced(resumed.tokens)
            assert [[token] for token in forced] == masks[done : done + len(forced)]
            assert allowed(resumed) == masks[done]
            longest = max(longest, len(forced))
        assert longest > 5


def allowed(sequence):
    [mask] = compute_masks([sequence.guide], [sequence.tokens])
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def test_whitespace_in_json_is_bounded_whatever_the_schema_says(model):
    source = model.compile(json_schema='{"x-guidance": {"whitespace_pattern": " +"}}')
    assert model.accepts(source, json.dumps({"a": [1, {"b": None}]}, indent=4))
    assert model.accepts(source, '{"a":[1, 2]}')
    for text in ["{  }", "{\n\n}", "{\n" + " " * 33 + "}", "{} ", "[1,\n \n 2]"]:
        assert not model.accepts(source, text)


def test_a_reply_ends_early_only_where_its_grammar_does(model):
    source, [a, b] = model.compile(regex="[xq]{1,3}"), map(model.backend.token_to_id, "qx")
    assert allowed(model.sequence(source)) == [a, b]
    assert allowed(model.sequence(source, [a])) == [END_OF_TURN, a, b]
    assert allowed(model.sequence(source, [a], stops=[b], min_new_tokens=2)) == [a]
    assert allowed(model.sequence(source, [a, a], stops=[b], min_new_tokens=2)) == [END_OF_TURN, a, b]
    assert allowed(model.sequence(source, [a, a, a], min_new_tokens=9)) == [END_OF_TURN]


def test_a_grammar_that_fails_on_a_node_fails_its_own_row(model):
    q, x = map(model.backend.token_to_id, "qx")
    small = model.guides(lambda: model.tokenizer, x)
    sequences = [
        model.sequence(model.compile(regex="[qx]"), guides=small),
        model.sequence(model.compile(regex="[xz]"), guides=small),
        model.sequence(model.compile(regex="q+"), [q, x], small),
        model.sequence("start: [qx]", guides=small),
        model.sequence("start: /q+(x{5000})?/", [q, x], model.guides(lambda: model.tokenizer, model.vocab_size)),
        model.sequence("start: /q/", guides=model.guides(lambda: matcher_tokenizer("{}", None), x)),
    ]
    good, *failed = Sampler(x, "cpu").sample(torch.zeros(6, x), [*map(last_span, sequences)]).wait()
    assert (good.token, good.error) == (q, "")
    causes = ["allows no token", "cannot follow", "does not compile", "forces more than", "no end-of-sequence"]
    assert [cause in sampled.error for cause, sampled in zip(causes, failed, strict=True)] == [True] * 5
    assert sequences[2].guide.forced(array("i", [*PROMPT, q, x, q])) == []


@pytest.mark.parametrize(
    "grammar",
    [
        {"ebnf": 'start: /[qz]{12}/ /x+/ "x"'},  # has no end
        {"regex": "[qz]{12}(x{1000}){1000}"},
        {"json_schema": '{"type": "string", "pattern": "^[qz]{12}(x{1000}){1000}$"}'},
    ],
)
def test_a_huge_forced_run_that_the_trial_missed_is_never_followed(model, grammar):
    opening = '"' * ("json_schema" in grammar) + "q" * 11
    sequence = model.sequence(model.compile(**grammar), [*map(model.backend.token_to_id, opening)])
    assert not sequence.guide.error
    sequence.guide._matcher = SimpleNamespace(consume_tokens=lambda _: True)  # a failure must not hang the tests
    sequence.tokens.append(model.backend.token_to_id("z"))
    assert sequence.guide.forced(sequence.tokens) == [] and "forces more than" in sequence.guide.error


def test_regexes_and_choices_give_texts_that_match(model):
    pattern, choices = r'^\w{2,4}/"\d\.\n(é|日本)+?$', ["yes", "yes, but", "", 'a"\\\n\x7f', "日本語"]
    by_regex, by_choice = model.compile(regex=pattern), model.compile(choices=Choices(texts=choices))
    assert all(re.fullmatch(pattern, text) for text in model.generate([model.sequence(by_regex) for _ in range(8)]))
    assert set(model.generate([model.sequence(by_choice) for _ in range(8)])) <= set(choices)
    assert model.generate([model.sequence(model.compile(regex="<eos>a<think>"))]) == ["<eos>a<think>"]
    assert all(model.accepts(by_choice, text) for text in choices) and not model.accepts(by_choice, "yes,")


@pytest.mark.parametrize(
    ("ebnf", "good", "bad"),
    [
        ('# sums\nroot ::= e\ne ::= n (op e)? | "(" e ")"\nop ::= [-+*/]\nn ::= [0-9]+', ["1+(20/3)"], ["1+", "()"]),
        ('root ::= word "s" # no guess at where a word ends\nword ::= [a-z]+', ["cats", "ss"], ["cat"]),
        ("root ::= 'it\\'s'\n  | \"\\u0041\\x42\\[#\"\n  |", ["it's", "AB[#", ""], ["A"]),
        (
            'root ::= [^"\\]a-c\\-]{ 2, } . my-Rule my_rule\nmy-Rule::="!"\nmy_rule::=("?"|)',
            ["[/\n!?"],
            ["-xx!", "bxx!"],
        ),
        ('?start: pair ("," pair)*\npair: WORD "=" INT\n%import common.WORD\n%import common.INT', ["a=1,b=2"], ["a="]),
    ],
)
def test_ebnf_may_be_gbnf_or_lark(model, ebnf, good, bad):
    source = model.compile(ebnf=ebnf)
    assert [model.accepts(source, text) for text in good + bad] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(("opener", "after"), [("<think>", "</think>"), ("[[", "]]")])
def test_reasoning_is_free_and_the_reply_after_it_is_not(model, opener, after):
    begun, optional = (model.compile(after, each, json_schema='{"type": "object"}') for each in ("", opener))
    texts = [f"hm\n{{{after}\n\n{{ }}", f"{after}{{}}", f"{opener}{after}\n{{}}", "{}", f"{opener}{after}no", "hm"]
    assert [model.accepts(begun, text) for text in texts[:2] + texts[3:]] == [True, True, False, False, False]
    assert [model.accepts(optional, text) for text in texts] == [False, False, True, True, False, False]


def test_reasoning_cannot_spell_out_a_marker_that_is_a_token(model):
    matcher = LLMatcher(model.tokenizer, model.compile("</think>", json_schema='{"type": "object"}'))
    letters = [model.backend.token_to_id(letter) for letter in "a</think>"]
    assert matcher.validate_tokens(letters) == len(letters) - 1


CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)} | {"5000": {}}


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("json_schema", json.dumps({"$ref": "#/$defs/0", "$defs": CHAIN}), "too deeply"),  # overflows the stack
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", "[" * 10**5, "not valid JSON"),
        ("json_schema", "[]", "must be a JSON object"),
        ("json_schema", '{"uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "Unsatisfiable"),
        ("json_schema", '{"$ref": "#"}', "no text can complete it"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", "a" * (MAX_GRAMMAR_BYTES + 1), "may have"),
        ("regex", "[ab]x{5000}", "forces more than"),
        ("ebnf", "root ::= other", "'other' is not defined"),
        ("ebnf", 'root ::= ("a"', "brackets"),
        ("ebnf", 'root ::= "a', "cannot read"),
        ("ebnf", "start: x\nx[temperature=0]: /a+/", "'temperature' is not supported"),
        ("choices", Choices(), "must not be empty"),
        ("regex", "a?" * 10**5, "takes more than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_grammar_is_refused_in_one_line_that_names_its_field(model, field, value, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        model.compile(**{field: value})
    assert refusal.value.param == field and re.fullmatch(rf"{field}.{{1,400}}", refusal.value.message)
