"""The short-time Fourier transform. The batch form is the streaming form, run from silence to silence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.core.constants import kept

HOP_SECONDS = 0.032  # of the networks' frames

Count = TypeVar("Count", int, Tensor)


@dataclass(frozen=True)
class STFT:
    """A Hann-windowed transform with exact reconstruction and no lag.

    Frame `k` ends at sample `(k + 1) * hop`, and the signal is zero outside its length, so every sample is covered
    by the same number of frames.

    Args:
        n_fft: Frame length in samples.
        hop: Frame step in samples. It must divide `n_fft`, and be at most half of it.

    >>> stft, waveform = STFT(512, 128), torch.randn(4, 1000)
    >>> stft(waveform).shape
    torch.Size([4, 257, 11])
    >>> torch.allclose(stft.inverse(stft(waveform), 1000), waveform, atol=1e-5)
    True
    """

    n_fft: int = 2048
    hop: int = 512

    def __post_init__(self) -> None:
        if not 0 < 2 * self.hop <= self.n_fft or self.n_fft % self.hop:
            raise ValueError(f"n_fft must be 2 or more whole hops, but got n_fft={self.n_fft} and hop={self.hop}")

    @property
    def overlap(self) -> int:
        """Samples that neighbouring frames share."""
        return self.n_fft - self.hop

    @property
    def window_energy(self) -> float:
        """The mean power of a cell, for white noise of unit power."""
        return 3 / 8 * self.n_fft

    def frame_count(self, samples: Count) -> Count:
        """How many frames a waveform of this length gives."""
        return (samples + self.n_fft - 1) // self.hop

    def frequencies(self, sample_rate: float, like: Tensor) -> Tensor:
        """Bin centres (freq,) in hertz, with the device and real precision of `like`."""
        return torch.fft.rfftfreq(self.n_fft, 1 / sample_rate, dtype=like.real.dtype, device=like.device)

    def __call__(self, waveform: Tensor) -> Tensor:
        """(..., time) to (..., freq, frame)."""
        samples = waveform.shape[-1]
        return self._frames(pad(waveform, (self.overlap, self.frame_count(samples) * self.hop - samples)))

    def inverse(self, spectrogram: Tensor, length: int) -> Tensor:
        """(..., freq, frame) to (..., length)."""
        if length > spectrogram.shape[-1] * self.hop - self.overlap:
            raise ValueError(f"{length} samples need {self.frame_count(length)} frames, not {spectrogram.shape[-1]}")
        return self.synthesize(spectrogram)[0][..., self.overlap : self.overlap + length]

    def analyze(self, chunk: Tensor, tail: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The frames (..., freq, frame) that `chunk` (..., time) completes, and the tail for the next call."""
        samples = pad(chunk, (self.overlap, 0)) if tail is None else torch.cat([tail, chunk], -1)
        count = (samples.shape[-1] - self.overlap) // self.hop
        if count == 0:
            return chunk.new_zeros(*chunk.shape[:-1], self.n_fft // 2 + 1, 0, dtype=chunk.dtype.to_complex()), samples
        return self._frames(samples), samples[..., count * self.hop :]

    def synthesize(self, spectrogram: Tensor, tail: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`hop` finished samples for each frame, `overlap` samples behind the input, and the tail for the next call."""
        *batch, bins, count = spectrogram.shape
        if bins != self.n_fft // 2 + 1:
            raise ValueError(f"expected (..., {self.n_fft // 2 + 1}, frame), but got {tuple(spectrogram.shape)}")
        window = _dual_window(spectrogram, self.n_fft, self.hop)
        blocks = window.new_zeros(*batch, count + len(window) - 1, self.hop)
        if tail is not None:
            blocks[..., : len(window) - 1, :] = tail.unflatten(-1, (-1, self.hop))
        if count:
            frames = torch.fft.irfft(spectrogram.mT, self.n_fft).unflatten(-1, window.shape)
            for shift, part in enumerate((frames * window).unbind(-2)):
                blocks[..., shift : shift + count, :] += part
        samples = blocks.flatten(-2)
        return samples[..., : count * self.hop], samples[..., count * self.hop :]

    def _frames(self, samples: Tensor) -> Tensor:
        return torch.fft.rfft(samples.unfold(-1, self.n_fft, self.hop) * _window(samples, self.n_fft)).mT


@kept
def _window(like: Tensor, size: int) -> Tensor:
    return torch.hann_window(size, dtype=like.real.dtype, device=like.device)


@kept
def _dual_window(like: Tensor, size: int, hop: int) -> Tensor:
    """(size / hop, hop): the window for synthesis, whose product with `_window` overlaps to 1."""
    window = _window(like, size).view(-1, hop)
    return window / window.square().sum(0)


def mask_stft(sample_rate: int) -> STFT:
    """The networks' frames, of about 64 ms. The hop is a multiple of 32 samples, which keeps the transform quick."""
    hop = 32 * round(HOP_SECONDS * sample_rate / 32)
    return STFT(2 * hop, hop)
