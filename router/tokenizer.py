"""Text and chat to token ids, with the same ids as Transformers."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

import tokenizers

from baton.cluster.errors import RequestError, StartError
from baton.cluster.model_files import has_tokenizer
from baton.cluster.process import spawn
from baton.proto import inference_pb2 as pb
from baton.router.chat import ChatPrompt, ChatReader
from baton.router.detokenizer import Vocabulary
from baton.router.infill import load_infill
from baton.router.template_files import Templates, load_chat_template
from baton.router.tokenizer_export import TokenizerExport


@dataclass(frozen=True)
class TextOptions:
    """The flags of the same names."""

    chat_template: str | None = None
    completion_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"


DEFAULT_OPTIONS = TextOptions()


class Tokenizer:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, export: TokenizerExport, options: TextOptions = DEFAULT_OPTIONS) -> None:
        self.backend_json = export["backend"]
        self._backend = tokenizers.Tokenizer.from_str(self.backend_json)
        self._backend.encode_special_tokens = export["split_special_tokens"]
        # Some files ask for these, and Transformers applies neither unless its caller does.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)
        self.eos_token_id = export["eos_token_id"]
        self.added_tokens = {added.content: token for token, added in self._backend.get_added_tokens_decoder().items()}

        templates = Templates(export["chat_templates"])
        if options.chat_template is not None:
            bos = export["special_tokens"].get("bos_token", "")
            adds_bos = self.encode("a")[:1] == [self.added_tokens.get(bos)]
            templates = load_chat_template(options.chat_template, bos if adds_bos else "")
        self._chat = ChatReader(
            templates, export["special_tokens"], self.added_tokens, options.tool_call_parser, options.reasoning_parser
        )
        self.tool_call_parser, self.reasoning_parser = self._chat.tool_call_parser, self._chat.reasoning_parser
        self._infill = load_infill(options.completion_template, self.added_tokens)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_pair(self, first: str, second: str) -> tuple[list[int], int]:
        """The ids, and where the second segment starts among them, or 0 if the tokenizer marks none."""
        [encoding] = self._backend.encode_batch_fast([(first, second)])
        segments = encoding.type_ids
        return encoding.ids, segments.index(1) if 1 in segments else 0

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        [text] = self._backend.decode_batch([list(tokens)], skip_special_tokens=skip_special_tokens)
        return text

    def render_chat(self, chat: pb.Chat) -> str:
        """The prompt's text. It has its special tokens already, so encode it without adding any."""
        return self._chat.render(chat)

    def read_chat(self, chat: pb.Chat) -> ChatPrompt:
        """The same text, with how to read the reply."""
        return self._chat.read(chat)

    def fill_in_middle(self, text: str, suffix: str) -> str:
        """The prompt that asks for what lies between the two."""
        if self._infill is None:
            message = "suffix needs a model that fills in the middle: start the cluster with --completion-template"
            raise RequestError(message, "suffix")
        return self._infill.render(text, suffix)


def load_tokenizer(folder: str | Path, options: TextOptions = DEFAULT_OPTIONS) -> Tokenizer | None:
    """None if the folder has no tokenizer files."""
    if not has_tokenizer(folder):
        for name, value in asdict(options).items():
            if value != getattr(DEFAULT_OPTIONS, name):
                raise StartError(f"--{name.replace('_', '-')} needs a tokenizer, and {folder} has none")
        return None
    argv = [sys.executable, "-P", "-m", "baton.router.tokenizer_export", str(folder)]
    with spawn(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as child:
        export, log = child.communicate()
    if child.returncode:
        last_line = log.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartError(f"cannot load the tokenizer in {folder} (exit status {child.returncode}): {last_line}")
    return Tokenizer(json.loads(export), options)
