import json
import random

import pytest

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from tests.router.text_models import random_text, text_model
from tests.router.tool_models import QUESTION, TEMPLATES, TOOLS, WEATHER, reference, template_with, tokenizer_with

OPENAI_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's, é.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now"}},
]
CALLS = [{"id": f"call_{city}", "name": "weather", "arguments": f'{{"city": "{city}"}}'} for city in "AB"]
HISTORY = [
    *QUESTION,
    {"role": "assistant", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_A", "content": "sun"},
    {"role": "tool", "tool_call_id": "call_B", "content": "rain"},
]
PARTS_ONLY = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}({{ part.text }}){% endfor %}.{% endfor %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}.{% endfor %}"


def transformers_text(template, messages, **options):
    return reference().apply_chat_template(messages, chat_template=template, tokenize=False, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_calls_results_and_reasoning_render_as_in_transformers(name):
    tokenizer, rng = tokenizer_with(name), random.Random(0)
    assert (tokenizer.tool_call_parser, tokenizer.reasoning_parser) == (name.removesuffix("-bare"), "qwen3")
    for _ in range(30):
        arguments = {"z": random_text(rng), "a": [1, 0.5, None, 10**30]}
        said = {"role": "assistant", "content": rng.choice(["", "Well"]), "reasoning_content": random_text(rng)}
        result = {"role": "tool", "content": random_text(rng), "tool_call_id": "abcdefgh1"}
        ours = {"id": "abcdefgh1", "name": "weather", "arguments": json.dumps(arguments)}
        theirs = {"id": "abcdefgh1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        ending = rng.choice([{"add_generation_prompt": rng.random() < 0.5}, {"continue_final_message": True}])
        chat = pb.Chat(messages=[*QUESTION, said | {"tool_calls": [ours]}, result], tools=TOOLS, **ending)
        messages = [*QUESTION, said | {"tool_calls": [theirs]}, result]
        assert tokenizer.render_chat(chat) == transformers_text(TEMPLATES[name], messages, tools=OPENAI_TOOLS, **ending)


@pytest.mark.parametrize("template", [PLAIN, PARTS_ONLY, TEMPLATES["hermes"]])
@pytest.mark.parametrize("text", ["It is", "It is ", "", "the cat"])
def test_a_continued_message_ends_as_in_transformers(template, text):
    ours = [*QUESTION, {"role": "assistant", "content": text}]
    theirs = [m | {"content": [{"type": "text", "text": m["content"]}]} if template == PARTS_ONLY else m for m in ours]
    rendered = tokenizer_with(template).render_chat(pb.Chat(messages=ours, continue_final_message=True))
    assert rendered == transformers_text(template, theirs, continue_final_message=True)


def test_content_is_a_string_or_parts_as_the_template_wants():
    chat = pb.Chat(messages=[{"role": "system", "content": "a"}, {"role": "user", "parts": ["b", "c"]}])
    assert tokenizer_with(PARTS_ONLY).render_chat(chat) == "system:(a).user:(b)(c)."
    assert tokenizer_with(PLAIN).render_chat(chat) == "system:a.user:bc."


def test_earlier_calls_are_given_in_the_shape_that_the_template_takes():
    chat = pb.Chat(messages=HISTORY, tools=TOOLS)
    as_text = template_with('<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments }}}</tool_call>')
    assert '"arguments": {"city": "A"}' in tokenizer_with(as_text).render_chat(chat)
    assert tokenizer_with("llama3").render_chat(chat).count('[assistant]{"name": "weather"') == 2
    assert "call_A" not in tokenizer_with("mistral").render_chat(chat)
    chat.messages[1].tool_calls[0].arguments = '{"city": "\\ud800'
    assert tokenizer_with("hermes").render_chat(chat).encode()


def test_the_tool_use_template_serves_chats_with_tools():
    tokenizer = tokenizer_with({"default": PLAIN, "tool_use": TEMPLATES["llama3"]})
    expected = transformers_text(TEMPLATES["llama3"], QUESTION, tools=OPENAI_TOOLS, add_generation_prompt=True)
    assert tokenizer.render_chat(pb.Chat(messages=QUESTION, tools=TOOLS)) == expected
    assert tokenizer.render_chat(pb.Chat(messages=QUESTION)) == "user:the cat."
    assert tokenizer.tool_call_parser == "llama3"


def test_tools_are_explained_to_a_model_whose_template_ignores_them():
    tokenizer = text_model("smollm").intake.tokenizer
    text = tokenizer.render_chat(pb.Chat(messages=[{"role": "system", "content": "Be brief."}, *HISTORY], tools=TOOLS))
    system, _, calls, results, cue = text.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert all(json.dumps(tool, ensure_ascii=False) in system for tool in OPENAI_TOOLS)
    assert calls.endswith('\n<tool_call>\n{"name": "weather", "arguments": {"city": "B"}}\n</tool_call>')
    assert (
        results == "<|im_start|>user\n<tool_response>\nsun\n</tool_response>\n<tool_response>\nrain\n</tool_response>"
    )
    assert cue == "<|im_start|>assistant\n"
    unoffered = tokenizer.read_chat(pb.Chat(messages=QUESTION, tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NONE))
    assert unoffered == tokenizer.read_chat(pb.Chat(messages=QUESTION))


def test_a_template_with_no_system_role_has_the_tools_in_the_users_turn():
    tokenizer = tokenizer_with(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    text = tokenizer.render_chat(pb.Chat(messages=[{"role": "system"}, *QUESTION], tools=TOOLS))
    assert text.startswith("user:You can call") and text.endswith("the cat.")


@pytest.mark.parametrize(
    ("template", "fields", "param"),
    [
        ("hermes", {"tools": TOOLS * 2}, "tools"),
        ("hermes", {"tools": [{"name": ""}]}, "tools"),
        ("hermes", {"tools": [{"name": 'a"b'}]}, "tools"),
        ("hermes", {"tools": [{"name": "a", "parameters_json": "[]"}]}, "tools"),
        ("hermes", {"tools": [{"name": "a", "parameters_json": '{"a": "\\ud800"}'}]}, "tools"),
        ("hermes", {"tools": [{"name": "a", "parameters_json": '{"a": ' + "[" * 100_000}]}, "tools"),
        ("hermes", {"tool_choice": pb.TOOL_CHOICE_REQUIRED}, "tool_choice"),
        ("hermes", {"tools": TOOLS, "tool_choice": pb.TOOL_CHOICE_NAMED, "tool_name": "x"}, "tool_choice"),
        ("hermes", {"tools": TOOLS, "tool_name": "weather"}, "tool_name"),
        ("hermes", {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ("{{ messages | length }}", {"continue_final_message": True}, "continue_final_message"),
        (template_with("<call {{ f.name }} {{ f.arguments | tojson }}>"), {"tools": TOOLS}, "tools"),
        ("{{ messages[-1].content }}{{ messages[0].content[:9] }}", {"tools": TOOLS}, "tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(template, fields, param):
    with pytest.raises(RequestError) as caught:
        tokenizer_with(template).read_chat(pb.Chat(messages=QUESTION, **fields))
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("parser", "opening", "begun", "markers"),
    [
        ("auto", "", None, ("<think>", "</think>")),
        ("auto", "<think>\n", None, ("", "</think>")),
        ("auto", "<think>\n\n</think>\n\n", None, ("", "")),
        ("auto", "", "<think>So", ("", "</think>")),
        ("auto", "", "<think>So</think>Yes", ("", "")),
        ("deepseek-r1", "", None, ("", "</think>")),
        ("none", "<think>\n", None, ("", "")),
    ],
)
def test_the_prompts_last_turn_says_whether_reasoning_is_open(parser, opening, begun, markers):
    messages = [{"role": "user", "content": "<think>"}] + [{"role": "assistant", "content": begun}] * bool(begun)
    chat = pb.Chat(messages=messages, chat_template_kwargs={"opening": opening}, continue_final_message=bool(begun))
    prompt = tokenizer_with("hermes", reasoning_parser=parser).read_chat(chat)
    assert (prompt.reasoning_start, prompt.reasoning_end) == markers


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser", "chat_template", "completion_template"])
def test_an_unknown_name_stops_the_start(flag):
    with pytest.raises(StartError, match=f"^--{flag.replace('_', '-')} .*one of"):
        tokenizer_with("hermes", **{flag: "unheard-of"})
