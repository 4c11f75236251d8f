import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import decoders
from transformers import AutoTokenizer

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.router.chat_template import ChatTemplate
from baton.router.tokenizer import load_tokenizer
from tests.router.text_models import (
    KINDS,
    LIMITS,
    quick_intake,
    random_text,
    sentencepiece_backend,
    smollm_folder,
    text_model,
    write_json,
    write_model,
)

HELLO = [{"role": "user", "content": "the cat"}]


def prompt_ids(intake, **fields):
    return list(intake.prepare(pb.GenerateRequest(**fields), LIMITS).job.tokens)


def reference_chat_ids(reference, messages, **kwargs):
    return reference.apply_chat_template(messages, add_generation_prompt=True, **kwargs)["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
def test_text_gets_the_ids_that_transformers_gives(kind):
    model, rng = text_model(kind), random.Random(0)
    for _ in range(300):
        text = random_text(rng)
        assert model.intake.tokenizer.encode(text) == model.reference.encode(text), text


@pytest.mark.parametrize("kind", KINDS)
def test_chat_gets_the_ids_that_transformers_gives(kind):
    model, rng = text_model(kind), random.Random(1)
    for _ in range(50):
        messages = [
            {"role": rng.choice(["system", "user", "assistant"]), "content": rng.choice(["", random_text(rng)])}
            | rng.choice([{}, {"name": "ann"}])
            for _ in range(rng.randint(1, 5))
        ]
        kwargs = rng.choice(
            [{}, {"extra": {"<é>": [3, 0.5, None, True], "a": "", "b": {}, "c": 1}}, {"eos_token": "."}]
        )
        ours = prompt_ids(model.intake, chat={"messages": messages, "chat_template_kwargs": kwargs})
        assert ours == reference_chat_ids(model.reference, messages, **kwargs), messages


@pytest.mark.parametrize("kind", ["llama2", "mistral"])
@pytest.mark.parametrize("prompt", [{"text": "the cat"}, {"chat": {"messages": HELLO}}])
def test_a_prompt_opens_with_exactly_one_bos(kind, prompt):
    ids = prompt_ids(text_model(kind).intake, **prompt)
    assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize(
    "config", [{"split_special_tokens": True}, {"legacy": True}, {"add_prefix_space": False}, {"add_eos_token": True}]
)
def test_the_tokenizer_config_is_obeyed(tmp_path, config):
    folder = write_model("llama2", tmp_path, **config)
    text = "the cat</s>the <s> cat"
    assert prompt_ids(quick_intake(folder), text=text) == AutoTokenizer.from_pretrained(folder).encode(text)


def test_the_real_tokenizer_loads_without_transformers_or_torch_in_the_process():
    program = (
        "import sys; from baton.router.tokenizer import load_tokenizer;"
        "print(load_tokenizer(sys.argv[1]).encode('Café 2026<|im_end|>'), {'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, smollm_folder()], text=True)
    assert printed == f"{text_model('smollm').reference.encode('Café 2026<|im_end|>')} set()\n"


def test_a_folder_without_tokenizer_files_has_no_tokenizer(tmp_path):
    write_json(tmp_path, "config", model_type="qwen2")
    assert load_tokenizer(tmp_path) is None


def test_a_tokenizer_that_needs_the_folders_own_code_is_refused_in_one_line(tmp_path):
    write_model("llama2", tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    write_json(tmp_path, "config", model_type="own")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(StartError, match=r"^cannot load the tokenizer in .*custom code.*$"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_unknown_decoder_is_refused_by_name(tmp_path):
    backend = sentencepiece_backend()
    backend.decoder = decoders.CTC()
    with pytest.raises(StartError, match="CTC"):
        quick_intake(write_model("mistral", tmp_path, backend))


def test_other_threads_run_and_encode_while_a_long_text_is_encoded():
    model = text_model("smollm")
    expected, turns = model.reference.encode("the cat"), 0
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(model.intake.tokenizer.encode, " the cat" * 100_000)
        while not long.done():
            assert model.intake.tokenizer.encode("the cat") == expected
            turns += 1
            time.sleep(0.001)
    assert len(long.result()) == 200_000
    assert turns > 5  # a call that held the GIL would allow a turn or two


def test_developer_is_system_unless_the_template_knows_it():
    chat = pb.Chat(messages=[{"role": "developer"}])
    assert ChatTemplate("You are a developer: {{ messages[0].role }}", {}).render(chat).endswith(": system")
    assert ChatTemplate("{{ messages[0].role == 'developer' }}", {}).render(chat) == "True"


def test_the_default_of_several_templates_is_used(tmp_path):
    templates = [{"name": "tool_use", "template": "cat"}, {"name": "default", "template": "the"}]
    folder = write_model("llama2", tmp_path, chat_template=templates)
    expected = reference_chat_ids(AutoTokenizer.from_pretrained(folder), HELLO)
    assert prompt_ids(quick_intake(folder), chat={"messages": HELLO}) == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{# nothing #}", "empty"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_a_bad_request(tmp_path, template, reason):
    intake = quick_intake(write_model("llama2", tmp_path, chat_template=template))
    with pytest.raises(RequestError, match=reason) as caught:
        prompt_ids(intake, chat={"messages": HELLO})
    assert (caught.value.param, caught.value.code) == ("messages", pb.ERROR_CODE_INVALID_REQUEST)


def test_a_template_that_does_not_compile_stops_the_start():
    with pytest.raises(StartError, match="line 2"):
        ChatTemplate("\n{% if %}", {})


@pytest.mark.parametrize(
    "kwargs", [{"messages": []}, {"add_generation_prompt": False}, {"chat_template": "x"}, {"x": float("nan")}]
)
def test_template_kwargs_cannot_replace_our_arguments_or_be_other_than_json(kwargs):
    with pytest.raises(RequestError) as caught:
        prompt_ids(text_model("llama2").intake, chat={"messages": HELLO, "chat_template_kwargs": kwargs})
    assert caught.value.param == "chat_template_kwargs"
