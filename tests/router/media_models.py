"""Folders with the tokenizer and processor of each family, Transformers' reading of them, and files to send."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import soundfile
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from tests.router.text_models import byte_level_backend

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TOKENS += ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"]
QWEN_VL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# Qwen2.5-VL's files name their budget in the older way.
QWEN_VL_FILES = {
    "qwen2_5_vl": {"min_pixels": 56 * 56, "max_pixels": 600 * 600},
    "qwen3_vl": {
        "size": {"shortest_edge": 64 * 64, "longest_edge": 600 * 600},
        "patch_size": 16,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    },
}


def smolvlm_folder() -> Path:
    return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt"]))


def write_processor(family: str, folder: Path):
    """For the three Qwens. It has fewer than 512 tokens, and returns Transformers' processor."""
    backend = byte_level_backend()
    backend.add_special_tokens(QWEN_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    if family == "qwen2_audio":
        (features := transformers.WhisperFeatureExtractor(feature_size=128)).save_pretrained(folder)
        return transformers.Qwen2AudioProcessor(features, tokenizer)
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_VL_FILES[family]))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": QWEN_VL_TEMPLATE}))

    class WithoutVideo(transformers.Qwen3VLProcessor if family == "qwen3_vl" else transformers.Qwen2_5_VLProcessor):
        """A video processor would need torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            pass

    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return WithoutVideo(images, tokenizer, None, chat_template=QWEN_VL_TEMPLATE)


def picture(width, height, seed=0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def image_file(image: Image.Image, format="PNG", **options) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tones(seconds, rate_hz=16000) -> np.ndarray:
    times = np.arange(round(seconds * rate_hz)) / rate_hz
    return (0.4 * np.sin(2 * np.pi * 440 * times) + 0.2 * np.sin(2 * np.pi * 1900 * times)).astype(np.float32)


def sound_file(samples, rate_hz=16000, format="WAV", subtype=None) -> bytes:
    soundfile.write(file := io.BytesIO(), samples, rate_hz, format=format, subtype=subtype)
    return file.getvalue()


def data_url(file: bytes, media_type="image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"
