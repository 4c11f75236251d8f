"""An audio file as one channel at a model's rate."""

from io import BytesIO

import numpy as np
import soundfile
from scipy.signal import resample_poly

from baton.router.media.processor import BadFile

# The resampler's filter grows with the rate.
MAX_RATE_HZ = 768_000
BLOCK_SAMPLES = 2**20


def read_sound(data: bytes, rate_hz: int, max_seconds: float) -> np.ndarray:
    try:
        with soundfile.SoundFile(BytesIO(data)) as file:
            if file.samplerate > MAX_RATE_HZ:
                raise BadFile(f"has {file.samplerate} samples a second; the limit is {MAX_RATE_HZ}")
            samples, own_rate_hz = _mixed(file, max_seconds), file.samplerate
    except soundfile.LibsndfileError as error:
        raise BadFile(f"is not a whole WAV, FLAC, MP3 or Ogg file: {error.error_string}") from None
    if not np.isfinite(samples).all():
        raise BadFile("is corrupt: it holds samples that are not numbers")
    return np.asarray(resample_poly(samples, rate_hz, own_rate_hz))


def _mixed(file: soundfile.SoundFile, max_seconds: float) -> np.ndarray:
    """Counts as it decodes, since a header may not know the length, or may lie."""
    blocks, frames = [], 0
    while len(block := file.read(BLOCK_SAMPLES // file.channels, "float32", always_2d=True)):
        if (frames := frames + len(block)) > max_seconds * file.samplerate:
            raise BadFile(f"is longer than {max_seconds:g} s (--max-audio-seconds)")
        blocks.append(block.mean(axis=1, dtype=np.float64))
    if not blocks:
        raise BadFile("holds no samples")
    return np.concatenate(blocks)
