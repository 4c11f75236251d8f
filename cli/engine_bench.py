"""`baton bench steps`, `lora`, `speculation` and `perplexity`, which load one engine in this process."""

import re
from dataclasses import replace
from typing import IO, Any

import click

from baton.cli.hub import resolve_model, with_draft_folder
from baton.cli.options import ListsCommand, options_of
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

MODEL_FLAGS = {
    *(
        "revision",
        "device",
        "dtype",
        "load_format",
        "json_model_override_args",
        "threads",
        "deterministic",
        "page_size",
    ),
    *("quantization", "kv_cache_dtype", "attention_backend", "prefill_attention_backend"),
}
STEP_FLAGS = MODEL_FLAGS | {
    *("decode_attention_backend", "context_length", "kv_tokens", "mem_fraction_static", "chunked_prefill_size"),
    "max_running_requests",
}
CASE = re.compile(r"(?:([1-9][0-9]{0,5})x)?([1-9][0-9]{0,6})(s?)(?(1)(?:d([1-9]|1[0-6]))?)")


def _params(names: set[str]) -> list[click.Parameter]:
    return [click.Argument(["model"]), *(option for option in options_of("up") if option.name in names)]


def _settings(model: str, flags: dict[str, Any]) -> Settings:
    settings = Settings(**flags)
    folder = resolve_model(model, settings.revision, with_weights=settings.load_format != "dummy")
    return replace(settings, model=str(folder), revision=None)


@click.command(params=_params(STEP_FLAGS))
@click.option(
    "--cases",
    default="1x1024,32x1024,128x1024,128x1024s,32x4096,2048,8192",
    show_default=True,
    help="32x1024 decodes 32 streams at that context; 2048 computes such a prompt. An s adds sampling and logprobs, "
    "and then d4 has each stream verify 4 drafts.",
)
@click.option("--kernels", is_flag=True, help="On a GPU, also list the kernels that take the most time.")
def steps(model: str, cases: str, kernels: bool, **flags: Any) -> None:
    """Time one engine's steps, with no front end, beside the device's limits."""
    parsed = _cases(cases)
    from baton.bench.steps import Case, report_steps

    report_steps(_settings(model, flags), [Case(*case) for case in parsed], kernels, click.echo)


@click.command(
    cls=ListsCommand, params=_params(STEP_FLAGS | {"max_lora_rank", "lora_target_modules", "max_loras_per_batch"})
)
@click.option("--cases", default="64x128,64x1024,1x1024,2048,8192", show_default=True, help="As for `steps`.")
@click.option("--adapters", type=click.IntRange(1), default=16, show_default=True, help="Streams take them in turn.")
@click.option("--rank", type=click.IntRange(1), default=16, show_default=True, help="Of each random adapter.")
def lora(model: str, cases: str, adapters: int, rank: int, **flags: Any) -> None:
    """Time one engine's steps with LoRA adapters, beside the base model's."""
    if adapters > flags["max_loras_per_batch"]:
        raise click.BadParameter("it is above --max-loras-per-batch", param_hint="--adapters")
    if rank > flags["max_lora_rank"]:
        raise click.BadParameter("it is above --max-lora-rank", param_hint="--rank")
    parsed = _cases(cases)
    from baton.bench.lora import report_lora
    from baton.bench.steps import Case

    settings = _settings(model, flags | {"enable_lora": True})
    report_lora(settings, [Case(*case) for case in parsed], adapters, rank, click.echo)


@click.command(
    params=_params(
        STEP_FLAGS
        | {
            "speculative_algorithm",
            "speculative_draft_model_path",
            "speculative_num_draft_tokens",
            "speculative_always",
        }
    )
)
@click.option("--new-tokens", type=click.IntRange(2, 1024), default=160, show_default=True, help="Most in a reply.")
def speculation(model: str, new_tokens: int, **flags: Any) -> None:
    """Time one stream that copies and edits a text, without and with --speculative-algorithm."""
    if flags["speculative_algorithm"] == "none":
        raise click.BadParameter("name the one to compare with plain decoding", param_hint="--speculative-algorithm")
    from baton.bench.speculation import report_speculation

    settings = _settings(model, flags)
    report_speculation(with_draft_folder(settings, settings.load_format != "dummy"), new_tokens, click.echo)


def _cases(text: str) -> list[tuple[int, int, bool, int]]:
    matches = [CASE.fullmatch(case.strip().lower()) for case in text.split(",")]
    if not all(matches):
        raise click.BadParameter("each case must look like 32x1024, 32x1024s, 1x1024d4 or 2048", param_hint="--cases")
    return [(int(match[1] or 0), int(match[2]), bool(match[3]), int(match[4] or 0)) for match in matches if match]


@click.command(params=_params(MODEL_FLAGS))
@click.argument("text", type=click.File("rb"))
@click.option("--window", type=click.IntRange(2, 32768), default=1024, show_default=True, help="Tokens of context.")
def perplexity(model: str, text: IO[bytes], window: int, **flags: Any) -> None:
    """The model's perplexity on a UTF-8 TEXT file, to compare number formats."""
    from tokenizers import Tokenizer

    from baton.bench.perplexity import perplexity as measure

    settings = _settings(model, flags)
    try:
        tokenizer = Tokenizer.from_file(f"{settings.model}/tokenizer.json")
    except Exception as error:  # the library raises nothing narrower
        raise StartError(f"cannot read the tokenizer.json of {model}: {error}") from error
    try:
        tokens = tokenizer.encode(text.read().decode("utf-8-sig"), add_special_tokens=False).ids
    except UnicodeDecodeError as error:
        raise click.BadParameter(f"it is not UTF-8: {error}", param_hint="TEXT") from error
    if len(tokens) < 2:
        raise click.BadParameter("it must hold at least two tokens", param_hint="TEXT")
    room = {"context_length": window, "kv_tokens": window + settings.page_size, "max_running_requests": 1}
    click.echo(f"{measure(replace(settings, **room), tokens, window):.4f} over {len(tokens):,} tokens")  # type: ignore[arg-type]
