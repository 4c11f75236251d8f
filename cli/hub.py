"""MODEL, as a local folder: either it is one, or it names a Hugging Face model, whose needed files are fetched."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from baton.cluster.errors import StartError
from baton.cluster.model_files import VOCABULARY_FILES, has_tokenizer, read_json_object
from baton.cluster.settings import Settings

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# It lists an embedding model's steps, each of which has a config.json in a folder such as 1_Pooling.
MODULES_FILE = "modules.json"
MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json", re.ASCII)
# In the order of download. The vocabulary comes last, so a cached folder that has one has the rest too.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "merges.txt",
    "vocab.txt",
    *VOCABULARY_FILES,
)
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

Vet = Callable[[Path], None]


def resolve_model(
    model: str, revision: str | None, with_weights: bool, vet: Vet = lambda folder: None, is_embedding: bool = False
) -> Path:
    """`vet` sees the small files before any weights are downloaded, and may refuse them."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if not HUB_NAME.fullmatch(model):
            raise StartError(f"model {model!r} is neither a folder nor a Hugging Face name")
        return _from_hub(model, revision, with_weights, vet, is_embedding)
    if revision is not None:
        raise StartError(f"--revision is for Hugging Face names, but {model!r} is a folder")
    if not (folder / "config.json").is_file():
        raise StartError(f"the model folder {model!r} has no config.json")
    return folder.absolute()


def with_draft_folder(settings: Settings, with_weights: bool) -> Settings:
    """--revision is the served model's alone."""
    if (name := settings.speculative_draft_model_path) is None:
        return settings
    try:
        return replace(settings, speculative_draft_model_path=str(resolve_model(name, None, with_weights)))
    except StartError as error:
        raise StartError(f"--speculative-draft-model-path: {error}") from error


def _from_hub(name: str, revision: str | None, with_weights: bool, vet: Vet, is_embedding: bool) -> Path:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # the HTTP library that this version of it raises errors of

    try:
        cached = _cached_folder(name, revision, with_weights)
        if cached is not None and _looks_whole(cached, is_embedding):
            return cached
        try:
            return _download(name, revision, with_weights, vet)
        except (httpx.TransportError, errors.OfflineModeIsEnabled):
            if cached is None:
                raise
            logging.getLogger(__name__).warning("Hugging Face is out of reach; the cached %s may lack files", name)
            return cached
    except errors.GatedRepoError as error:
        raise StartError(f"model {name!r} is gated: accept its terms on Hugging Face and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartError(f"model {name!r} has no revision {revision or 'main'!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartError(
            f"model {name!r} is not a folder, and Hugging Face has no such model (a private one needs HF_TOKEN)"
        ) from error
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        response = getattr(error, "response", None)
        cause = f"Hugging Face answered {response.status_code}" if response is not None else error
        wanted = f"model {name!r}" + (f" at revision {revision!r}" if revision else "")
        raise StartError(f"{wanted} is not a folder or in the cache, and cannot be downloaded: {cause}") from error


def _looks_whole(folder: Path, is_embedding: bool) -> bool:
    """Another program may have cached the tokenizer alone, or the model without the files that say how it pools."""
    pools = (folder / MODULES_FILE).is_file() and any(folder.glob("*_Pooling/config.json"))
    return has_tokenizer(folder) and (pools or (not is_embedding and (folder / "generation_config.json").is_file()))


def _cached_folder(name: str, revision: str | None, with_weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = _shards(folder / WEIGHTS_INDEX) if (folder / WEIGHTS_INDEX).is_file() else [WEIGHTS_FILE]
    return folder if not with_weights or all((folder / file).is_file() for file in weights) else None


def _download(name: str, revision: str | None, with_weights: bool, vet: Vet) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision))

    files = set(list_repo_files(name, revision=revision))
    if "config.json" not in files:
        raise StartError(f"model {name!r} has no config.json")
    if with_weights and not files & {WEIGHTS_FILE, WEIGHTS_INDEX}:
        raise StartError(f"model {name!r} has no {WEIGHTS_FILE} or {WEIGHTS_INDEX}; only safetensors are supported")
    print(f"Downloading {name}", flush=True)
    folder = [fetch(file) for file in SMALL_FILES if file in files][0].parent  # noqa: RUF015
    for file in sorted(file for file in files if file == MODULES_FILE or MODULE_CONFIG.fullmatch(file)):
        fetch(file)
    if with_weights:
        vet(folder)
        for file in _shards(fetch(WEIGHTS_INDEX)) if WEIGHTS_INDEX in files else [WEIGHTS_FILE]:
            print(f"Downloading {file}", flush=True)
            fetch(file)
    return folder


def _shards(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartError(f"{index} has no weight_map")
    return sorted({str(file) for file in weight_map.values()})
