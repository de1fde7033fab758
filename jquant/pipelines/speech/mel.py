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
        whole = np.pad(samples, (0, self.samples - len(samples)))
        padded = np.pad(whole, self.size // 2, mode="reflect")
        heard = min(-(-(len(samples) + self.size // 2) // self.hop), self.columns)
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.size)[:: self.hop][:heard]
        windowed = frames * np.hanning(self.size + 1)[:-1]
        spectra = np.fft.rfft(windowed)
        power = (spectra.real**2 + spectra.imag**2).T.copy()
        levels = np.full((self.bands, self.columns), math.log10(_LEAST_POWER))
        for level, (bins, weights) in zip(levels, self._filters, strict=True):
            # Not BLAS, whose threads would go on spinning while the encoder runs.
            band = np.einsum("b,bt->t", weights, power[bins]).clip(min=_LEAST_POWER)
            level[:heard] = np.log10(band)
        floor = levels.max() - 8
        return (levels.clip(min=floor) / 4 + 1).astype(np.float32)

    @functools.cached_property
    def _filters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The bins and weights of each band: triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, _KNEE_MELS + _MELS_PER_NEPER * math.log(_TOP_HERTZ / _KNEE_HERTZ), self.bands + 2)
        nepers = (mels - _KNEE_MELS) / _MELS_PER_NEPER
        below, above = mels / _KNEE_MELS, np.exp(nepers)
        corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, below, above)
        hertz = np.linspace(0, self.rate // 2, self.size // 2 + 1)
        edges: list[list[float]] = np.lib.stride_tricks.sliding_window_view(corners, 3).tolist()
        triangles = [np.interp(hertz, three, [0, 2 / (three[2] - three[0]), 0]) for three in edges]
        return [(np.flatnonzero(triangle), triangle[triangle != 0]) for triangle in triangles]
