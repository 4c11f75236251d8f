"""The flags of speculation that cannot work, as far as that shows without a model."""

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings


def drafts_with_model(settings: Settings) -> bool:
    return settings.speculative_algorithm not in ("none", "ngram")


def check_speculation_flags(settings: Settings) -> None:
    algorithm, has_path = settings.speculative_algorithm, settings.speculative_draft_model_path is not None
    chosen = f"--speculative-algorithm {algorithm}"
    if has_path != (algorithm in ("draft", "eagle")):
        hint = "; for the layer in a DeepSeek V3 checkpoint, choose mtp" if algorithm == "eagle" else ""
        raise StartError(f"{chosen} {'takes no' if has_path else 'needs a'} --speculative-draft-model-path{hint}")
    if algorithm == "none":
        for name in ("speculative_num_draft_tokens", "speculative_always"):
            if getattr(settings, name) != getattr(Settings, name):
                raise StartError(f"--{name.replace('_', '-')} does nothing without --speculative-algorithm")
        return
    if settings.is_embedding:
        raise StartError(f"cannot use {chosen} with --is-embedding, which generates nothing")
    if settings.max_running_requests < 2:
        raise StartError(f"{chosen} needs --max-running-requests 2 or more: it limits a step's rows, drafts included")
