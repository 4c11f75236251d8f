"""Good bodies for every POST route, damaged at random and sent beside a request that must not notice."""

import copy
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from baton.cluster.keys import Keys
from baton.gateway import model_routes
from baton.gateway.admin_routes import CALLS
from baton.gateway.app import Gateway
from baton.gateway.fields import Fields
from tests.e2e.calls import body, exact, generate, idle_nodes, post

CHATS = ("/v1/chat/completions", "/v1/responses")
SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1, "b"]}, "maxItems": 2}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["b"], "logit_bias": {"7": 2}, "n": 2}
MESSAGES = [{"role": "developer", "content": "x"}, {"role": "user", "content": [{"type": "text", "text": "y"}]}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLED = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "z"}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
ITEMS = [{"role": "user", "content": "x"}, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "y"}]}]
RERANK = {"query": "x", "documents": ["y", {"text": "z"}], "top_n": 1}
GOOD = [
    ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **SAMPLING}),
    ("/v1/chat/completions", {"messages": MESSAGES, "response_format": FORMAT, "stream": True}),
    ("/v1/chat/completions", {"messages": MESSAGES + CALLED, "tools": [{"type": "function", "function": FUNCTION}]}),
    ("/v1/completions", {"prompt": ["x", [5, 6]], "echo": True, "logprobs": 1, **SAMPLING}),
    ("/v1/completions", {"prompt": [[5, 6, 7]], "echo": True, "logprobs": 2, "max_tokens": 1, "seed": 1}),
    ("/v1/completions", {"prompt": "x", "regex": "[a-c]+", "min_tokens": 2, "stream": True}),
    ("/v1/completions", {"prompt": [5], "ebnf": 'root ::= "a" | "b" root', "stop_token_ids": [9]}),
    ("/v1/responses", {"input": ITEMS, "instructions": "x", "text": {"format": {"type": "json_object"}}}),
    ("/v1/responses", {"input": "x", "stream": True, "guided_choice": ["a", "bc"]}),
    ("/generate", {"text": ["x", "y"], "sampling_params": SAMPLING, "return_logprob": True, "logprob_start_len": 0}),
    ("/generate", {"input_ids": [5, 6], "return_logprob": True, "token_ids_logprob": [1], "return_entropy": True}),
    ("/generate", {"input_embeds": [[0.5] * 64], "return_hidden_states": True, "stream": True}),
    ("/replay", {"input_ids": {"ids": [5, 6]}, "sampling_params": {"temperature": 0.5, "seed": 1, "n": 2}}),
    ("/v1/embeddings", {"input": ["x", "y"], "encoding_format": "base64"}),
    ("/encode", {"input_ids": [[5, 6]]}),
    *((f"{prefix}/rerank", RERANK) for prefix in ("", "/v1", "/v2")),
    ("/v1/score", {"query": "x", "items": ["y", "z"], "label_token_ids": [5, 6], "apply_softmax": True}),
    *((f"{prefix}/tokenize", {"prompt": "x", "add_special_tokens": False}) for prefix in ("", "/v1")),
    ("/tokenize", {"messages": MESSAGES}),
    *((f"{prefix}/detokenize", {"tokens": [5, 6]}) for prefix in ("", "/v1")),
    ("/open_session", {"session_id": "s", "timeout": 1, "capacity_of_str_len": 100}),
    ("/close_session", {"session_id": "s"}),
    ("/abort_request", {"rid": "r"}),
    ("/flush_cache", {}),
]
INTEGERS = [0, 1, 2, -1, 21, 255, 256, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63), 2**64, 10**400]
FLOATS = [0.0, 1e-320, 1e-9, 0.999999, 100.0, -100.0, 1e38, 1e308, -1e308]
TEXTS = ["", " ", "\0", "😀", "</s>", "(", "{", "{{ 1 }}", "x" * 300, "assistant", "required", "7", "#"]
SHAPES = [None, True, False, [], {}, [[]], [None], [""], [0], [300], {"$ref": "#"}, {"not": {}}, {"300": 1}]


def field_names(kind=Fields):
    return {*kind.__struct_fields__, *kind.unsupported}.union(*map(field_names, kind.__subclasses__()))


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


def damaged(rng, good, names):
    """Most changes keep a value's type, or few bodies would get past the gateway."""
    payload = copy.deepcopy(good)
    for _ in range(rng.randint(1, 2)):
        parent = rng.choice([payload, *containers(payload)])
        keys = list(parent) if isinstance(parent, dict) else list(range(len(parent)))
        if keys and rng.random() < 0.15:
            del parent[rng.choice(keys)]
        elif keys and rng.random() < 0.75:
            key = rng.choice(keys)
            alike = {int: INTEGERS, float: FLOATS, str: TEXTS}.get(type(parent[key]), SHAPES)
            parent[key] = copy.deepcopy(rng.choice(rng.choice([alike, alike, alike, SHAPES])))
        elif isinstance(parent, dict):
            parent[rng.choice(names)] = copy.deepcopy(rng.choice(rng.choice([INTEGERS, FLOATS, TEXTS, SHAPES])))
    return payload


def kept_short(path, payload):
    if path in ("/generate", "/replay"):
        params = payload.get("sampling_params") or {}
        return payload | {"sampling_params": params | {"max_new_tokens": 3}} if isinstance(params, dict) else payload
    name = {"completions": "max_tokens", "responses": "max_output_tokens"}.get(path.rpartition("/")[2])
    return payload | {name: 3} if name and payload.get(name) is None else payload


def test_no_body_gives_a_5xx_or_harms_a_request_beside_it(tiny_cluster):
    routes = Gateway(SimpleNamespace(tracer=None), list, Keys()).app().routes
    admin_paths = {f"/{name}" for name in CALLS}  # which test_admin.py damages, on a cluster of its own
    admin_paths |= {route.path for route in model_routes.routes(None, Keys())}  # and tests/gateway damages these
    assert {path for path, _ in GOOD} | admin_paths == {route.path for route in routes if "POST" in route.methods}
    send_beside_a_bystander(tiny_cluster, GOOD, 500, bystander_tokens=60)


def test_nor_does_a_chat_that_reaches_a_model(smol_cluster):
    """The tiny model's vocabulary is too small for its chat template."""
    send_beside_a_bystander(smol_cluster, [each for each in GOOD if each[0] in CHATS], 70, bystander_tokens=6)


def send_beside_a_bystander(cluster, good_bodies, count, bystander_tokens):
    rng, names = random.Random(0), sorted(field_names())
    calls = [(path, damaged(rng, good, names)) for path, good in rng.choices(good_bodies, k=count)] + good_bodies
    bystander = body(range(10, 70), bystander_tokens, temperature=1, seed=3)
    alone = exact(generate(cluster, bystander))
    nodes, log_start = {node["id"] for node in cluster.nodes()}, len(cluster.log())

    def send(path, payload):
        response = post(cluster, path, kept_short(path, payload))
        assert response.status_code < 500 and '"server_error"' not in response.text, (path, payload, response.text)
        if path == "/open_session" and response.is_success:
            post(cluster, "/close_session", {"session_id": response.json()})
        return response.status_code

    with ThreadPoolExecutor(8) as threads:
        sent = [threads.submit(send, *call) for call in calls]
        while not all(each.done() for each in sent):
            assert exact(generate(cluster, bystander)) == alone
    statuses = Counter(each.result() for each in sent)
    assert min(statuses[200], statuses[400]) > count / 10, statuses
    assert "Traceback" not in cluster.log()[log_start:]  # which a retry would hide
    assert {node["id"] for node in idle_nodes(cluster)} == nodes
