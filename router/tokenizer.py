"""Text and chat to token ids, with the same ids as Transformers."""

import json
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE

import tokenizers

from baton.cluster.errors import RequestError, StartError
from baton.cluster.model_files import has_tokenizer
from baton.cluster.process import spawn
from baton.proto import inference_pb2 as pb
from baton.router.chat_template import ChatTemplate
from baton.router.detokenizer import Vocabulary
from baton.router.tokenizer_export import TokenizerExport


class Tokenizer:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, export: TokenizerExport) -> None:
        self._backend = tokenizers.Tokenizer.from_str(export["backend"])
        self._backend.encode_special_tokens = export["split_special_tokens"]
        # Some files ask for these, and Transformers applies neither unless its caller does.
        self._backend.no_truncation()
        self._backend.no_padding()
        source = export["chat_template"]
        self._template = ChatTemplate(source, export["special_tokens"]) if source else None
        self.vocabulary = Vocabulary(self._backend)
        self.eos_token_id = export["eos_token_id"]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def render_chat(self, chat: pb.Chat) -> str:
        """The prompt's text. It has its special tokens already, so encode it without adding any."""
        if self._template is None:
            raise RequestError(
                "this model has no chat template; send text or token ids in place of messages", "messages"
            )
        return self._template.render(chat)


def load_tokenizer(folder: str | Path) -> Tokenizer | None:
    """None if the folder has no tokenizer files."""
    if not has_tokenizer(folder):
        return None
    argv = [sys.executable, "-P", "-m", "baton.router.tokenizer_export", str(folder)]
    with spawn(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as child:
        export, log = child.communicate()
    if child.returncode:
        last_line = log.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartError(f"cannot load the tokenizer in {folder} (exit status {child.returncode}): {last_line}")
    return Tokenizer(json.loads(export))
