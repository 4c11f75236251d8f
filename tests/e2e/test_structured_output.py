"""Grammars, biases and processors through real processes, and so across the hand-off."""

import json
import re

import jsonschema

from tests.e2e.calls import generate, generate_all, idle_nodes, post, total

SCHEMA = {
    "type": "object",
    "properties": {
        "name_of_the_capital_city": {"type": "string", "maxLength": 12},
        "is_by_the_sea": {"type": "boolean"},
    },
    "required": ["name_of_the_capital_city", "is_by_the_sea"],
    "additionalProperties": False,
}


def ask(new_tokens=80, **params):
    params = {"max_new_tokens": new_tokens, "temperature": 0.8, "seed": 1} | params
    return {"text": "The capital of France, as JSON:", "sampling_params": params}


def test_each_kind_of_grammar_holds_across_the_hand_off_and_a_jump_changes_no_token(smol_cluster):
    received, by_schema = total(smol_cluster, "decode", "kv_tokens_received"), ask(json_schema=json.dumps(SCHEMA))
    jumped, stepped, by_regex, by_ebnf, by_choice = replies = generate_all(
        smol_cluster,
        [
            by_schema,
            by_schema | {"return_logprob": True},  # which needs every position's logits
            ask(regex=r"\d{2}-[a-z]{1,3}", ignore_eos=True),
            ask(ebnf='root ::= city (", " city)?\ncity ::= "Paris" | "Lyon"'),
            ask(choices=["Paris", "Rome"]),
        ],
    )
    jsonschema.validate(json.loads(jumped["text"]), SCHEMA)
    assert jumped["output_ids"] == stepped["output_ids"]
    assert re.fullmatch(r"\d{2}-[a-z]{3}", by_regex["text"])
    assert re.fullmatch("(Paris|Lyon)(, (Paris|Lyon))?", by_ebnf["text"])
    assert by_choice["text"] in ("Paris", "Rome")
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"stop"}
    assert total(smol_cluster, "decode", "kv_tokens_received") > received

    refusal = post(smol_cluster, "/generate", ask(json_schema='{"uniqueItems": true}') | {"stream": True})
    assert refusal.status_code == 400 and "uniqueItems" in refusal.text


def test_a_processor_runs_on_both_nodes_and_its_failure_is_its_requests_alone(tiny_cluster):
    def counting(**params):
        params = {"max_new_tokens": 6, "presence_penalty": 1, "custom_params": params}
        return {"input_ids": [5, 20], "sampling_params": params, "custom_logit_processor": "count"}

    nodes = {node["id"] for node in tiny_cluster.nodes()}
    for position in (0, 3):  # on the prefill node, and on the decode node
        failure = post(tiny_cluster, "/generate", counting(fail_at=position))
        assert failure.status_code == 400 and "'count' raised ValueError: as asked" in failure.text
    assert generate(tiny_cluster, counting())["output_ids"] == [20, 21, 22, 23, 24, 25]
    assert post(tiny_cluster, "/generate", counting() | {"custom_logit_processor": "other"}).status_code == 400
    assert {node["id"] for node in idle_nodes(tiny_cluster)} == nodes
