"""Qwen2-Audio: Whisper's log-mel spectrogram, padded to one window."""

from typing import ClassVar

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MediaKind
from baton.router.media.processor import BadFile, FileLimits, Positive, Processed

TOP_HZ = 8000.0
# Slaney's mel scale is linear up to this knee, and logarithmic above.
KNEE_HZ, KNEE_MEL = 1000.0, 15.0
LOG_PER_MEL = np.log(6.4) / 27
DYNAMIC_RANGE_BELS = 8.0


class Qwen2AudioProcessor(msgspec.Struct, kw_only=True, frozen=True):
    """The fields are those of the processor's files."""

    kind: ClassVar[MediaKind] = MEDIA_KIND_AUDIO
    placeholder: ClassVar[str] = "<|AUDIO|>"

    feature_size: Positive = 80
    sampling_rate: Positive = 16000
    hop_length: Positive = 160
    chunk_length: Positive = 30
    n_fft: Positive = 400
    padding_value: float = 0.0
    dither: float = 0.0

    def __post_init__(self) -> None:
        if self.dither:
            raise ValueError("dither must be 0, or the same clip would never give the same tokens")

    def process(self, data: bytes, limits: FileLimits, low_detail: bool) -> Processed:
        from baton.router.media.sounds import read_sound

        samples = read_sound(data, self.sampling_rate, limits.max_audio_seconds)
        padding = self.chunk_length * self.sampling_rate - len(samples)
        if padding < 0:
            raise BadFile(f"is longer than the {self.chunk_length} s that this model hears at once")
        frames = -(-len(samples) // self.hop_length)
        # The encoder halves them twice: by a padded convolution, then by pooling.
        if not (tokens := (frames + 1) // 2 // 2):
            raise BadFile("is too short to make one token")
        features = self._log_mel(np.pad(samples, (0, padding), constant_values=self.padding_value))
        return Processed({"features": features, "frames": np.array([frames], np.int64)}, (), self.placeholder * tokens)

    def _log_mel(self, samples: np.ndarray) -> np.ndarray:
        """[mel bins, frames]"""
        centred = np.pad(samples, self.n_fft // 2, mode="reflect")
        windows = sliding_window_view(centred, self.n_fft)[:: self.hop_length][:-1]
        power = np.abs(np.fft.rfft(windows * np.hanning(self.n_fft + 1)[:-1])) ** 2
        bels = np.log10(np.maximum(self._mel_filters() @ power.T, 1e-10))
        return (np.maximum(bels, bels.max() - DYNAMIC_RANGE_BELS) / 4 + 1).astype(np.float32)

    def _mel_filters(self) -> np.ndarray:
        """[mel bins, frequencies]: triangles of equal area."""
        mels = np.linspace(0, KNEE_MEL + np.log(TOP_HZ / KNEE_HZ) / LOG_PER_MEL, self.feature_size + 2)
        corners = KNEE_HZ * np.where(mels < KNEE_MEL, mels / KNEE_MEL, np.exp((mels - KNEE_MEL) * LOG_PER_MEL))
        hertz = np.linspace(0, self.sampling_rate // 2, self.n_fft // 2 + 1)
        triangles = sliding_window_view(corners, 3)
        return np.stack([np.interp(hertz, each, (0, 2 / (each[2] - each[0]), 0)) for each in triangles])
