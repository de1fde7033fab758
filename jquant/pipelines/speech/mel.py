"""Log-mel spectrograms of fixed-length windows."""

import dataclasses
import functools
import math

import numpy as np

_LEAST_POWER = 1e-10
_TOP_HERTZ = 8000
# Slaney's scale is linear up to 15 mels, at 1 kHz, and then takes 27 mels for a factor of 6.4.
_KNEE_MELS, _KNEE_HERTZ, _MELS_PER_NEPER = 15, 1000, 27 / math.log(6.4)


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
        heard = min(-(-(len(samples) + self.size // 2) // self.hop), self.columns)
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.size)[:: self.hop][:heard]
        spectra = np.fft.rfft(frames * np.hanning(self.size + 1)[:-1])
        power = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T)
        levels = np.full((self.bands, self.columns), math.log10(_LEAST_POWER))
        for level, (bins, weights) in zip(levels, self._filters, strict=True):
            # Not BLAS, whose threads would go on spinning while the encoder runs.
            level[:heard] = np.log10(np.maximum(np.einsum("b,bt->t", weights, power[bins]), _LEAST_POWER))
        return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)

    @functools.cached_property
    def _filters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The bins and weights of each band: triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, _KNEE_MELS + _MELS_PER_NEPER * math.log(_TOP_HERTZ / _KNEE_HERTZ), self.bands + 2)
        corners = _KNEE_HERTZ * np.where(
            mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_NEPER)
        )
        hertz = np.linspace(0, self.rate // 2, self.size // 2 + 1)
        triangles = (
            np.interp(hertz, edges, [0, 2 / (edges[2] - edges[0]), 0])
            for edges in np.lib.stride_tricks.sliding_window_view(corners, 3)
        )
        return [(np.flatnonzero(triangle), triangle[triangle != 0]) for triangle in triangles]
