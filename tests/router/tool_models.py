"""Tokenizers whose templates write tool calls in each format, and the chats that tests send them."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from baton.proto import inference_pb2 as pb
from baton.router.tokenizer import TextOptions, Tokenizer
from baton.router.tokenizer_export import export_tokenizer
from tests.router.text_models import byte_level_backend, sentencepiece_backend, write_model


def template_with(calls: str) -> str:
    return (
        "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}{% set f = call.function %}" + calls + "{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
    )


TEMPLATES = {
    "hermes": template_with("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "llama3": template_with(
        "{% if loop.length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "mistral": template_with(
        "{% if call.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}[TOOL_CALLS] [{{ f | tojson }}]"
    ),
    "mistral-bare": template_with("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
}
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "</think>"]
WEATHER = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "city": {"type": "string", "maxLength": 6}},
    "required": ["unit", "city"],
    "$defs": {"unit": {"enum": ["°C", "K"]}},
}
TOOLS = [
    pb.Tool(name="weather", description="Today's, é.", parameters_json=json.dumps(WEATHER)),
    pb.Tool(name="weather_now"),
]
QUESTION = [{"role": "user", "content": "the cat"}]


@cache
def _exported(special_markers: bool, sentencepiece: bool):
    backend = sentencepiece_backend() if sentencepiece else byte_level_backend()
    if special_markers:
        backend.add_special_tokens(MARKERS)
    with TemporaryDirectory() as folder:
        write_model("mistral", Path(folder), backend)
        return export_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def reference():
    return _exported(False, False)[1]


def tokenizer_with(template, special_markers=False, sentencepiece=False, **options) -> Tokenizer:
    templates = template if isinstance(template, dict) else {"default": TEMPLATES.get(template, template)}
    export = _exported(special_markers, sentencepiece)[0] | {"chat_templates": templates}
    return Tokenizer(export, TextOptions(**options))
