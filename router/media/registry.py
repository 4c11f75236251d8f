"""The processor of each `model_type` that takes more than text."""

from baton.router.media.processor import Processor
from baton.router.media.qwen2_audio import Qwen2AudioProcessor
from baton.router.media.qwen_vl import QwenVlProcessor
from baton.router.media.smolvlm import SmolVlmProcessor

PROCESSORS: dict[str, type[Processor]] = {
    "idefics3": SmolVlmProcessor,
    "qwen2_5_vl": QwenVlProcessor,
    "qwen3_vl": QwenVlProcessor,
    "qwen2_audio": Qwen2AudioProcessor,
}
