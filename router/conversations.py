"""Chat templates that are only a few fixed strings around each message: the built-in ones, and SGLang's JSON form."""

from dataclasses import dataclass, replace

SOURCE = """
{%- set given = messages | selectattr("role", "eq", "system") | map(attribute="content") | join("\\n\\n") %}
{%- set system = given or form.default_system %}
{{- form.bos ~ (form.system[0] ~ system ~ form.system[1] if system else form.no_system) }}
{%- for message in messages if message.role != "system" %}
    {%- if message.role not in ("user", "assistant") %}{{ raise_exception("unknown role " ~ message.role) }}{% endif %}
    {%- set before, after = form[message.role] %}
    {%- if not (loop.first and message.role == "user" and form.system_opens_turn) %}{{ before }}{% endif %}
    {{- (message.content | trim if form.trims else message.content) ~ after }}
{%- endfor %}
{%- if add_generation_prompt %}{{ form.cue }}{% endif %}"""


@dataclass(frozen=True)
class Conversation:
    # What stands before and after each role's text.
    system: tuple[str, str]
    user: tuple[str, str]
    assistant: tuple[str, str]
    # What asks for the reply.
    cue: str
    stops: tuple[str, ...] = ()
    default_system: str = ""
    no_system: str = ""
    # The system's text lies inside the first user's turn.
    system_opens_turn: bool = False
    trims: bool = False
    bos: str = ""


# By SGLang's `sep_style`: what follows the system's text, a turn, and the cue. `end` is `sep`, or in the styles that
# alternate, `sep2` after the assistant.
STYLES = {
    "ADD_COLON_SINGLE": ("{sep}", "{role}: |{sep}", "{role}:"),
    "ADD_COLON_TWO": ("{sep}", "{role}: |{end}", "{role}:"),
    "ADD_COLON_SPACE_SINGLE": ("{sep}", "{role}: |{sep}", "{role}: "),
    "ADD_NEW_LINE_SINGLE": ("{sep}", "{role}\n|{sep}", "{role}\n"),
    "NO_COLON_SINGLE": ("", "{role}|{sep}", "{role}"),
    "NO_COLON_TWO": ("", "{role}|{end}", "{role}"),
    "CHATML": ("{sep}\n", "{role}\n|{sep}\n", "{role}\n"),
    "DEEPSEEK_CHAT": ("", "{role}: |{end}", "{role}:"),
    "FALCON_CHAT": ("{sep}", "{role}: |{sep}", "{role}:"),
    "GEMMA3": ("", "{role}|{sep}", "{role}"),
    "LLAMA2": ("", "{role} |{end}", "{role}"),
    "LLAMA3": ("", "{role}|{sep}", "{role}"),
    "MPT": ("{sep}", "{role}|{sep}", "{role}"),
    "ROBIN": ("{sep}", "{role}:\n|{sep}", "{role}:\n"),
}


def styled(style: str, system: tuple[str, str], user: str, assistant: str, sep: str, sep2: str = "") -> Conversation:
    """`system` is what surrounds the system's text, short of any separator."""
    after_system, turn, cue = STYLES[style]
    if style == "LLAMA3":
        user, assistant = (f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in (user, assistant))
        sep = "<|eot_id|>"
    before, after = turn.split("|")
    return Conversation(
        system=(system[0], system[1] + after_system.format(sep=sep)),
        user=(before.format(role=user), after.format(sep=sep, end=sep)),
        assistant=(before.format(role=assistant), after.format(sep=sep, end=sep2)),
        cue=cue.format(role=assistant),
        system_opens_turn=style in ("LLAMA2", "GEMMA3"),
        trims=style == "LLAMA3",
    )


def built_in_conversations() -> dict[str, Conversation]:
    chatml = styled("CHATML", ("<|im_start|>system\n", ""), "<|im_start|>user", "<|im_start|>assistant", "<|im_end|>")
    llama2 = styled("LLAMA2", ("[INST] <<SYS>>\n", "\n<</SYS>>\n\n"), "[INST]", "[/INST]", " ", " </s><s>")
    llama3 = styled("LLAMA3", ("<|start_header_id|>system<|end_header_id|>\n\n", "<|eot_id|>"), "user", "assistant", "")
    user, model = "<start_of_turn>user\n", "<start_of_turn>model\n"
    gemma = styled("GEMMA3", (user, "\n\n"), user, model, "<end_of_turn>\n")
    helpful = "You are a helpful assistant."
    return {
        "chatml": replace(chatml, default_system=helpful, stops=("<|im_end|>", "<|endoftext|>")),
        "gemma-it": replace(gemma, no_system=user, stops=("<end_of_turn>",)),
        "llama-2": replace(llama2, no_system="[INST] ", stops=("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>")),
        "llama-3": replace(llama3, stops=("<|eot_id|>", "<|end_of_text|>")),
        "mistral": replace(
            llama2,
            system=("[SYSTEM_PROMPT]\n", "\n[/SYSTEM_PROMPT]\n\n[INST] "),
            no_system="[INST] ",
            stops=("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
        ),
        "vicuna_v1.1": replace(
            styled("ADD_COLON_TWO", ("", ""), "USER", "ASSISTANT", " ", "</s>"),
            # The words that the model was trained with.
            default_system="A chat between a curious user and an artificial intelligence assistant. "
            "The assistant gives helpful, detailed, and polite answers to the user's questions.",
        ),
    }
