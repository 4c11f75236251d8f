"""Asks Transformers what a folder's tokenizer is. The router runs this file as a short-lived child.

tokenizer.json alone is not the answer: Transformers rebuilds many tokenizers from their class and their config, with
other pre-tokenizers and special tokens. Asking in a child keeps torch and Transformers out of the router's memory.
"""

import json
import sys
from pathlib import Path
from typing import Any, TypedDict

from baton.cluster.process import follow_parent


class TokenizerExport(TypedDict):
    backend: str  # for tokenizers.Tokenizer.from_str
    split_special_tokens: bool
    chat_templates: dict[str, str]  # by name; a model's only one is "default"
    special_tokens: dict[str, str]  # bos_token and the like, which templates read
    eos_token_id: int | None


def export_tokenizer(folder: str | Path) -> TokenizerExport:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    templates = tokenizer.chat_template or {}
    return TokenizerExport(
        backend=tokenizer.backend_tokenizer.to_str(),
        split_special_tokens=tokenizer.split_special_tokens,
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
        special_tokens=tokenizer.special_tokens_map,
        eos_token_id=tokenizer.eos_token_id,
    )


def main() -> None:
    follow_parent()
    # Transformers imports torch wherever it finds it, which takes longer than all the rest.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        export = export_tokenizer(sys.argv[1])
    except Exception as error:  # the tokenizers library raises plain Exception
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    json.dump(export, sys.stdout)


if __name__ == "__main__":
    main()
