"""The long frames on which a clip's filters are fitted, which take in most of the room's response.

The longer they are, the closer a filter can follow the mask network's estimate. Between passes that is a fault, as
the network learns most from where the filter could not follow it. So only the last pass may have longer ones.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchiva.beamforming.wiener import fit_clip
from torchiva.core.checks import inside
from torchiva.core.stft import STFT, mask_stft
from torchiva.networks.bands import spread_over_bins


def filter_stft(sample_rate: int, oversampling: int) -> STFT:
    """The transform in which filters act, whose frames are `oversampling` times as long as the mask's."""
    short = mask_stft(sample_rate)
    return STFT(oversampling * short.n_fft, oversampling * short.hop)


def sounding(waveform: Tensor, sample_rate: int) -> Tensor:
    """(batch, time), false in each hop of `waveform` (batch, mic, time) that is all zeros. Long filters ring there."""
    hop, samples = mask_stft(sample_rate).hop, waveform.shape[-1]
    count = (samples + hop - 1) // hop
    hops = pad(waveform.detach(), (0, count * hop - samples)).unflatten(-1, (count, hop))
    return (hops.abs().amax((1, 3)) > 0).repeat_interleave(hop, -1)[:, :samples]


class LongFrames:
    """A `waveform` (batch, mic, time) with `lengths` (batch,), on frames `oversampling` times as long as the mask's.

    Attributes:
        spectrogram: (batch, mic, freq, frame).
        valid: (batch, 1, frame), 1 inside each item's length.
    """

    def __init__(self, waveform: Tensor, lengths: Tensor, sample_rate: int, oversampling: int) -> None:
        self.stft, self.oversampling = filter_stft(sample_rate, oversampling), oversampling
        self.spectrogram = self.stft(waveform)
        self.valid = inside(self.stft.frame_count(lengths), self.spectrogram.shape[-1])[:, None].to(waveform.dtype)

    def fit(self, goal: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        """`fit_clip` to a `goal` (batch, time), under log weights `confidence` (batch, band, frame) of the mask's."""
        ratio, (bins, frames) = self.oversampling, self.spectrogram.shape[2:]
        padded = pad(confidence, (ratio // 2, ratio * frames - confidence.shape[-1]))
        weights = spread_over_bins(avg_pool1d(padded, ratio + 1, ratio)[..., :frames].exp(), bins, ratio)
        return fit_clip(self.spectrogram, self.stft(goal), weights, self.valid)
