import json
import math

import pytest

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import POOLING_FIRST, POOLING_LAST, POOLING_MEAN, Job, Output, PromptOutput
from baton.router.pooling import Pooler

LLAMA = {"model_type": "llama", "hidden_size": 3}
BERT = {"model_type": "bert", "hidden_size": 3}
CROSS_ENCODER = BERT | {"architectures": ["BertForSequenceClassification"]}
POOLED = Output(prompt=PromptOutput(pooled=[3, 4, 12]))
OLD, NEW = "sentence_transformers.models.", "sentence_transformers.sentence_transformer.modules.pooling."
TASKS = {
    "generate": {},
    "embed": {"embed": {}},
    "score": {"score": {"label_token_ids": [1]}},
    "classify": {"classify": {}},
}


def write(folder, config, pooling=None, stages=("Transformer", "Pooling", "Normalize"), package=OLD):
    (folder / "config.json").write_text(json.dumps(config))
    if pooling is not None:
        modules = [{"type": package + name, "path": f"{i}_{name}" if i else ""} for i, name in enumerate(stages)]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir(exist_ok=True)
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def embed(pooler, dimensions=0):
    request, job = pb.GenerateRequest(text="a", embed={"dimensions": dimensions}), Job()
    pooler.check(request)
    pooler.apply(request, job, 10)
    return job.readout.pooling, pooler.result(request, POOLED)


@pytest.mark.parametrize(
    ("config", "is_embedding", "able"),
    [
        (LLAMA, False, "generate score"),
        (LLAMA, True, "embed"),
        (BERT, False, "embed"),
        (CROSS_ENCODER, True, "classify"),
    ],
)
def test_a_model_refuses_the_tasks_that_it_cannot_do(tmp_path, config, is_embedding, able):
    pooler = Pooler(write(tmp_path, config), is_embedding)
    assert pooler.generates == ("generate" in able)
    for task, fields in TASKS.items():
        if task in able:
            pooler.check(pb.GenerateRequest(text="a", **fields))
        else:
            with pytest.raises(RequestError, match="which cannot"):
                pooler.check(pb.GenerateRequest(text="a", **fields))


@pytest.mark.parametrize(
    ("config", "pooling", "package", "expected"),
    [
        (BERT, None, OLD, POOLING_FIRST),
        (LLAMA, None, OLD, POOLING_LAST),
        (BERT, {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, OLD, POOLING_MEAN),
        (LLAMA, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, OLD, POOLING_FIRST),
        (BERT, {"pooling_mode_lasttoken": True}, OLD, POOLING_LAST),
        (LLAMA, {"pooling_mode": "mean"}, NEW, POOLING_MEAN),
        (BERT, {"pooling_mode": ["lasttoken"]}, NEW, POOLING_LAST),
    ],
)
def test_pooling_follows_the_models_files_in_either_spelling(tmp_path, config, pooling, package, expected):
    pooler = Pooler(write(tmp_path, config, pooling, package=package), is_embedding=True)
    assert embed(pooler) == (expected, [3 / 13, 4 / 13, 12 / 13])


def test_modules_with_no_normalize_leave_the_vector_as_it_is(tmp_path):
    assert embed(Pooler(write(tmp_path, BERT, {}, ("Transformer", "Pooling")))) == (POOLING_MEAN, [3, 4, 12])


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"pooling": {}, "stages": ("Transformer", "Pooling", "Dense", "Normalize")}, "Dense"),
        ({"pooling": {}, "package": "custom."}, "custom.Transformer"),
        ({"pooling": {"pooling_mode_max_tokens": True}}, "max_tokens"),
        ({"pooling": {"pooling_mode": ["cls", "mean"]}}, '"cls", "mean"'),
    ],
)
def test_files_that_ask_for_another_computation_are_refused_by_name(tmp_path, files, named):
    with pytest.raises(StartError, match=named):
        Pooler(write(tmp_path, BERT, **files))


def test_lower_casing_is_served_only_where_the_tokenizer_does_it(tmp_path):
    (write(tmp_path, BERT, {}) / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    with pytest.raises(StartError, match="do_lower_case"):
        Pooler(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert not Pooler(tmp_path).generates


def test_only_a_matryoshka_model_is_cut_and_it_is_normalised_afterwards(tmp_path):
    with pytest.raises(RequestError, match="needs a Matryoshka model"):
        embed(Pooler(write(tmp_path, BERT)), 2)
    any_size = Pooler(tmp_path, overrides_json='{"is_matryoshka": true}')
    listed = Pooler(write(tmp_path, BERT | {"matryoshka_dimensions": [3, 2]}))
    assert embed(any_size, 2)[1] == embed(listed, 2)[1] == [0.6, 0.8]
    for pooler, size, message in ((any_size, 4, "at most 3"), (listed, 1, r"one of \[2, 3\]")):
        with pytest.raises(RequestError, match=message):
            embed(pooler, size)
    with pytest.raises(StartError, match="matryoshka_dimensions"):
        Pooler(tmp_path, overrides_json='{"matryoshka_dimensions": [4]}')


def test_labels_too_unlikely_for_a_float_still_share_a_softmax(tmp_path):
    request = pb.GenerateRequest(score={"label_token_ids": [1, 2], "apply_softmax": True})
    scores = Pooler(write(tmp_path, LLAMA)).result(request, Output(listed_logprobs=[-2000, -2001]))
    assert scores == pytest.approx([1 / (1 + math.exp(-1)), 1 / (1 + math.e)])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"return_hidden_states": True}, "return_hidden_states"),
        ({"sampling_params": {"max_new_tokens": 5}}, "max_new_tokens"),
        ({"sampling_params": {"n": 2}}, "n"),
        ({"input_embeds": {"columns": 3}}, "input_embeds"),
    ],
)
def test_a_task_refuses_fields_that_it_would_drop(tmp_path, fields, param):
    with pytest.raises(RequestError) as refusal:
        Pooler(write(tmp_path, BERT)).check(pb.GenerateRequest(embed={}, **fields))
    assert refusal.value.param == param
