"""The forms in which models write tool calls."""

import hashlib
import json
from dataclasses import dataclass, replace

from baton.cluster.errors import StartError

# Newer Mistral models write a bare name, then these.
ARGUMENTS_MARKER = "[ARGS]"
ID_MARKER = "[CALL_ID]"
MISTRAL_ID_CHARACTERS = 9


@dataclass(frozen=True)
class CallFormat:
    name: str
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare_names: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        others = (ARGUMENTS_MARKER, ID_MARKER) if self.name == "mistral" else ()
        return tuple(filter(None, (self.opener, self.closer, *others)))

    @property
    def frame(self) -> tuple[str, str, str]:
        """What stands before the first call, between two, and after the last."""
        if self.name == "hermes":
            return f"{self.opener}\n", f"\n{self.closer}\n{self.opener}\n", f"\n{self.closer}"
        if self.name == "llama3":
            return "", "; ", ""
        return (self.opener, self.opener, "") if self.bare_names else (f"{self.opener} [", ", ", "]")

    def around_arguments(self, name: str) -> tuple[str, str]:
        if self.bare_names:
            return name + ARGUMENTS_MARKER, ""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": ', "}"

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Each call is a name, and its arguments as JSON."""
        before, between, after = self.frame
        return before + between.join(arguments.join(self.around_arguments(name)) for name, arguments in calls) + after

    def call_id(self, source: str) -> str:
        """The same on every router. Mistral's templates take nine letters and digits, and nothing else."""
        digest = hashlib.sha256(source.encode()).hexdigest()
        return digest[:MISTRAL_ID_CHARACTERS] if self.name == "mistral" else f"call_{digest[:24]}"


HERMES = CallFormat("hermes", "<tool_call>", "</tool_call>")
# A call that opens the reply needs no marker.
LLAMA3 = CallFormat("llama3", "<|python_tag|>", arguments_key="parameters")
MISTRAL = CallFormat("mistral", "[TOOL_CALLS]")
NAMES = {
    **dict.fromkeys(["hermes", "qwen", "qwen25"], HERMES),
    **dict.fromkeys(["llama3", "llama3_json", "llama4_json"], LLAMA3),
    "mistral": MISTRAL,
}


def named_format(name: str, template_source: str) -> CallFormat:
    if name not in NAMES:
        raise StartError(f"--tool-call-parser must be one of auto, {', '.join(NAMES)}, not {name!r}")
    return replace(MISTRAL, bare_names=ARGUMENTS_MARKER in template_source) if name == "mistral" else NAMES[name]
