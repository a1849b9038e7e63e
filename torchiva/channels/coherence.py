"""Faults that show between channels: one that shares nothing with the others, and one that is reversed.

Low notes reach neighbouring microphones almost alike, whatever their direction. Tensors are on the mask network's STFT.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.geometry.steering import SPEED_OF_SOUND
from torchiva.primitives import correlation

LOW_BINS = slice(4, 68)  # 60 to 1060 Hz
BIN_HERTZ = 15.625  # near enough, at any sample rate
UNRELATED = 1.7  # times the squared coherence that chance gives in a window of equal weights
RELATED = 0.2  # the squared coherence, above chance, of two channels that vouch for each other
STEADY, LIVELY = 0.03, 0.5  # the variance of log power over time, of a hiss and of speech
WAVELENGTH_SHARE = 1 / 7  # microphones closer than this hear any sound in phase, even around a rigid body
SURE_OF_SIGN = 0.25  # mean real coherence


class LowBand(NamedTuple):
    """Sums over frames, which can be added up or let decay.

    Attributes:
        phases: Complex (..., freq, mic, mic), of `u u^H`, where `u` are cells at unit magnitude.
        loudness: (..., 2, mic), of each frame's log power and of its square.
        frames: (...), how many there are.
    """

    phases: Tensor
    loudness: Tensor
    frames: Tensor

    @classmethod
    def of(cls, x: Tensor, counted: Tensor) -> LowBand:
        """From a spectrogram (..., mic, freq, frame), in the frames (..., frame) that are `counted`."""
        planes = torch.view_as_real(x[..., LOW_BINS, :]).movedim(-1, -4).movedim(-2, -4)  # (..., freq, 2, mic, frame)
        power = planes.square().sum(-3, keepdim=True) + 1e-30
        unit = (planes * (power.rsqrt() * counted[..., None, None, None, :])).flatten(-3, -2)
        level = power.mean(-4)[..., 0, :, :].log()
        loudness = (torch.stack([level, level.square()], -3) * counted[..., None, None, :]).sum(-1)
        return cls(correlation(unit, unit), loudness, counted.sum(-1).to(level.dtype))

    def after(self, earlier: LowBand, share: Tensor) -> LowBand:
        """These sums (batch, ...), plus a `share` (batch,) of the `earlier` ones."""
        return LowBand(
            *(new + old * share.view(-1, *[1] * (old.ndim - 1)) for new, old in zip(self, earlier, strict=True))
        )

    def squared_coherence(self) -> Tensor:
        """(..., mic, mic), the mean over the band, and 0 on the diagonal."""
        squares = torch.view_as_real(self.phases).square().sum(-1).mean(-3)
        return (squares.tril(-1) + squares.triu(1)) / self.frames[..., None, None].clamp_min(1).square()

    def unrelated(self, gaps: Tensor, chance: float = 1.0) -> Tensor:
        """(..., mic): channels that share nothing with any other, though there is a sound to share.

        The proof of such a sound is a coherent pair that is not much closer together than this microphone is to its
        neighbour, or a channel that rises and falls while this one stays level. `gaps` (..., mic, mic) are in metres.
        `chance` is below 1 for sums that decay, as those hold more frames than their weights add up to.
        """
        frames, apart, squared = self.frames[..., None, None].clamp_min(1), gaps > 0, self.squared_coherence()
        alone = squared.amax(-1) < UNRELATED * chance / frames[..., 0]
        nearest = gaps.where(apart, torch.inf).amin(-1)
        vouched = (gaps * (squared > RELATED + 1 / frames)).amax((-2, -1))[..., None] >= nearest / 2
        mean, mean_square = (self.loudness / frames).unbind(-2)
        variance = mean_square - mean.square()
        level = (variance < STEADY) & (variance.amax(-1, keepdim=True) > LIVELY)
        return alone & (vouched | level)

    def agreement(self, gaps: Tensor) -> Tensor:
        """(..., mic, mic): 1 for pairs in phase, -1 for pairs in opposition, and 0 where the low notes do not tell."""
        frequencies = BIN_HERTZ * torch.arange(LOW_BINS.start, LOW_BINS.stop, device=gaps.device)[:, None, None]
        close = gaps[..., None, :, :] * frequencies < WAVELENGTH_SHARE * SPEED_OF_SOUND
        cells = close.sum(-3) * self.frames[..., None, None]
        mean = (self.phases.real * close).sum(-3) / cells.clamp_min(1)
        return mean.sign() * (mean.abs() > SURE_OF_SIGN + 3 * cells.clamp_min(1).rsqrt()) * (gaps > 0)


def polarity(agreement: Tensor) -> Tensor:
    """The signs (..., mic) that bring the channels into `agreement` (..., mic, mic), leaving most as they are.

    Signs spread from the channel that agrees with most others, so a long line needs no pair across its whole length.
    """
    mics = agreement.shape[-1]
    start = (agreement.sum(-1) + mics * agreement.any(-1)).argmax(-1, keepdim=True)
    signs = (torch.arange(mics, device=agreement.device) == start).to(agreement.dtype)
    links = agreement + torch.eye(mics, dtype=agreement.dtype, device=agreement.device)
    for _ in range((mics - 1).bit_length()):
        links = (links[..., None] * links[..., None, :, :]).sum(-2).sign()
    signs = (links * signs[..., None, :]).sum(-1)
    return 1 - 2 * (signs * (signs.sum(-1, keepdim=True) + 0.5) < 0).to(signs.dtype)
