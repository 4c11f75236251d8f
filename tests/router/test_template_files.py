import json

import pytest

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.router.infill import load_infill
from tests.router.tool_models import QUESTION, tokenizer_with

ROLES = ["system", "user", "assistant", "user"]
CHAT = pb.Chat(messages=[{"role": role, "content": text} for role, text in zip(ROLES, "SQAR", strict=True)])
JINJA = "{% for m in messages %}\n{{ m.content }}é\n{% endfor %}\n"
CONVERSATION = {
    "name": "mine",
    "system": "<|im_start|>system",
    "user": "<|im_start|>user",
    "assistant": "<|im_start|>assistant",
    "sep_style": "CHATML",
    "sep": "<|im_end|>",
    "stop_str": ["<|im_end|>", "<|im_start|>"],
}
CHATML = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
)


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(folder / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", CHATML),
        ("llama-2", "[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] R [/INST]"),
        ("mistral", "[SYSTEM_PROMPT]\nS\n[/SYSTEM_PROMPT]\n\n[INST] Q [/INST] A </s><s>[INST] R [/INST]"),
        ("vicuna_v1.1", "S USER: Q ASSISTANT: A</s>USER: R ASSISTANT:"),
        (
            "gemma-it",
            "<start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            "llama-3",
            "".join(f"<|start_header_id|>{m.role}<|end_header_id|>\n\n{m.content}<|eot_id|>" for m in CHAT.messages)
            + "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_a_built_in_template_has_a_bos_only_if_the_tokenizer_adds_one(name, text):
    assert tokenizer_with({}, chat_template=name).render_chat(CHAT) == text
    assert tokenizer_with({}, sentencepiece=True, chat_template=name).render_chat(CHAT) == "<s>" + text


def test_a_built_in_template_needs_no_system_message():
    assert (
        tokenizer_with({}, chat_template="llama-2").render_chat(pb.Chat(messages=QUESTION)) == "[INST] the cat [/INST]"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jinja", JINJA.encode()),
        ("a.jinja", JINJA.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jinja", JINJA.encode() + b"\n  \n"),
        ("a.json", {"chat_template": JINJA, "bos_token": None}),
        ("a.JSON", {"chat_template": [{"name": "default", "template": JINJA}]}),
    ],
)
def test_a_file_takes_the_place_of_the_models_template(tmp_path, name, content):
    tokenizer = tokenizer_with("hermes", chat_template=written(tmp_path, name, content))
    assert tokenizer.render_chat(CHAT) == "Sé\nQé\nAé\nRé\n"


def test_a_conversation_file_brings_its_stops(tmp_path):
    tokenizer = tokenizer_with({}, chat_template=written(tmp_path, "a.json", CONVERSATION))
    prompt = tokenizer.read_chat(CHAT)
    assert (prompt.text, prompt.stops) == (CHATML, ("<|im_end|>", "<|im_start|>"))
    assert list(prompt.stop_token_ids) == tokenizer.encode("<|im_end|>")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jinja", b"", "no default template"),
        ("a.jinja", b"{{ messages }}\n{% if %}", "a.jinja is invalid at line 2"),
        ("a.jinja", JINJA.encode("utf-16"), "UTF-8"),
        ("a.json", JINJA.encode(), "not valid JSON"),
        ("a.json", {"template": JINJA}, "neither chat_template"),
        ("a.json", {"chat_template": None}, "chat_template"),
        ("a.json", CONVERSATION | {"sep_style": "DOLLY"}, "sep_style must be one of"),
        ("a.json", CONVERSATION | {"sep_style": "ADD_COLON_TWO"}, "needs sep2"),
        ("a.json", {"sep_style": "CHATML"}, "missing required field `user`"),
    ],
)
def test_a_bad_file_stops_the_start_saying_why(tmp_path, name, content, reason):
    with pytest.raises(StartError, match=reason):
        tokenizer_with({}, chat_template=written(tmp_path, name, content))


def test_a_suffix_needs_a_completion_template_or_a_tokenizer_with_its_tokens(tmp_path):
    with pytest.raises(RequestError, match="--completion-template"):
        tokenizer_with({}).fill_in_middle("a", "b")
    markers = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    assert load_infill(None, markers[:2]) is None
    assert load_infill(None, markers).render("a", "b") == "<fim_prefix>a<fim_suffix>b<fim_middle>"
    qwen = tokenizer_with({}, completion_template="qwen_coder")
    assert qwen.fill_in_middle("a", "b") == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    for position, text in [("MIDDLE", "BaMbE"), ("END", "BaEbM")]:
        form = {"fim_begin_token": "B", "fim_middle_token": "M", "fim_end_token": "E", "fim_position": position}
        assert load_infill(written(tmp_path, "a.json", form), []).render("a", "b") == text
