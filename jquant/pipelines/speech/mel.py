"""Log-mel spectrograms of fixed-length windows."""

import dataclasses
import functools

import numpy as np
from scipy import fft, sparse

from jquant.checkpoints.configs import import_transformers


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogMel:
    """transformers' extractor gives the same values, but one frame at a time unless PyTorch is installed."""

    bands: int
    columns: int
    rate: int
    hop: int
    size: int

    @property
    def samples(self) -> int:
        return self.columns * self.hop

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """`[bands, columns]` of at most a window's samples, with silence after them."""
        padded = np.pad(np.pad(samples, (0, self.samples - len(samples))), self.size // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.size)[:: self.hop][: self.columns]
        power = np.abs(fft.rfft(frames * np.hanning(self.size + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)

    @functools.cached_property
    def _filters(self) -> sparse.csr_array:
        bank = import_transformers().audio_utils.mel_filter_bank
        return sparse.csr_array(bank(self.size // 2 + 1, self.bands, 0, 8000, self.rate, "slaney", "slaney").T)
