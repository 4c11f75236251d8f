"""Asks Transformers what a folder's tokenizer is. The router runs this file as a short-lived child.

tokenizer.json alone is not the answer: Transformers rebuilds many tokenizers from their class and their config, with
other pre-tokenizers and special tokens. Asking in a child keeps torch and Transformers out of the router's memory.
The answer takes seconds, so it is cached for the next start.
"""

import hashlib
import json
import os
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

from baton.cluster.process import follow_parent

CACHE_FOLDER = "baton/tokenizers-v1"
# Every kind of file that Transformers may read for a tokenizer.
READ_FILES = ("*.json", "*.txt", "*.model*", "*.jinja", "*.tiktoken", "additional_chat_templates/*")


class TokenizerExport(TypedDict):
    backend: str  # for tokenizers.Tokenizer.from_str
    split_special_tokens: bool
    chat_templates: dict[str, str]  # by name; a model's only one is "default"
    special_tokens: dict[str, str]  # bos_token and the like, which templates read
    eos_token_id: int | None


def export_tokenizer(folder: str | Path) -> TokenizerExport:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    templates = _processors_template(Path(folder)) or tokenizer.chat_template or {}
    return TokenizerExport(
        backend=tokenizer.backend_tokenizer.to_str(),
        split_special_tokens=tokenizer.split_special_tokens,
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
        special_tokens=tokenizer.special_tokens_map,
        eos_token_id=tokenizer.eos_token_id,
    )


def _processors_template(folder: Path) -> str | None:
    """Where a processor would not use its tokenizer's, which may know nothing of images or audio."""

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    if not (read("processor_config.json") or read("preprocessor_config.json")):
        return None
    template: str | None = (read("chat_template.json") | read("processor_config.json")).get("chat_template")
    if template or (folder / "chat_template.jinja").is_file() or read("config.json").get("model_type") != "qwen2_audio":
        return template
    from transformers.models.qwen2_audio.processing_qwen2_audio import Qwen2AudioProcessor

    return str(object.__new__(Qwen2AudioProcessor).default_chat_template)


def cached_export(folder: Path) -> str:
    """As JSON. A cache that is damaged or cannot be written only costs the time."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", CACHE_FOLDER, f"{_cache_key(folder)}.json")
    with suppress(OSError, ValueError):
        json.loads(text := path.read_text())  # no part of a JSON object is one
        return text
    text = json.dumps(export_tokenizer(folder))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(path)
    return text


def _cache_key(folder: Path) -> str:
    files = {Path(__file__), *(path for pattern in READ_FILES for path in folder.glob(pattern) if path.is_file())}
    digests = sorted((path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files)
    return hashlib.sha256(repr((version("transformers"), version("tokenizers"), digests)).encode()).hexdigest()


def main() -> None:
    follow_parent()
    # Transformers imports torch wherever it finds it, which takes longer than all the rest.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        sys.stdout.write(cached_export(Path(sys.argv[1])))
    except Exception as error:  # the tokenizers library raises plain Exception
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    main()
