"""Fill-in-the-middle prompts, for `suffix`."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from pathlib import Path

import msgspec

from baton.cluster.errors import StartError
from baton.cluster.model_files import read_json_object
from baton.router.template_files import read_form


@dataclass(frozen=True)
class Infill:
    before_text: str
    before_suffix: str
    before_reply: str

    def render(self, text: str, suffix: str) -> str:
        return f"{self.before_text}{text}{self.before_suffix}{suffix}{self.before_reply}"


BUILT_IN = {
    "deepseek_coder": Infill("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
    "star_coder": Infill("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "qwen_coder": Infill("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
}


class InfillFile(msgspec.Struct):
    """SGLang's form. `fim_position` says where the middle token goes."""

    fim_begin_token: str
    fim_middle_token: str
    fim_end_token: str
    fim_position: str


def load_infill(choice: str | None, added_tokens: Collection[str]) -> Infill | None:
    """With no choice, the built-in form whose three markers are all among the tokenizer's own tokens, if any is."""
    if choice is None:
        return next((form for form in BUILT_IN.values() if all(mark in added_tokens for mark in astuple(form))), None)
    if choice in BUILT_IN:
        return BUILT_IN[choice]
    path = Path(choice).expanduser()
    if not path.is_file():
        raise StartError(f"--completion-template {choice!r} is neither a file nor one of {', '.join(BUILT_IN)}")
    file = read_form(read_json_object(path), InfillFile, path)
    if file.fim_position == "MIDDLE":
        return Infill(file.fim_begin_token, file.fim_middle_token, file.fim_end_token)
    if file.fim_position == "END":
        return Infill(file.fim_begin_token, file.fim_end_token, file.fim_middle_token)
    raise StartError(f"{path}: fim_position must be MIDDLE or END, not {file.fim_position!r}")
