"""Finding when each channel of a clip is at fault."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.channels import levels
from torchiva.channels.coherence import LOW_BINS, LowBand, polarity
from torchiva.channels.judge import copied_channels, inner_products
from torchiva.core.checks import inside
from torchiva.core.stft import STFT

WINDOW = 32  # frames over which channels are compared with each other: 1 s
FEWEST_FRAMES = 12  # in a window that is judged
GUST = 8  # frames on each side of a swamped one that are searched for more of it
RUMBLE = 3.0  # a thump must stand this much further above a channel's steady infrasound
AUDIBLE = 1e-14  # of the peak's power


class Faults(NamedTuple):
    """As in `Health`, but `swamped` is (batch, mic, band, frame), and `thumps` (batch, mic, frame) stand apart."""

    dead: Tensor
    unrelated: Tensor
    copied: Tensor
    swamped: Tensor
    thumps: Tensor
    original: Tensor
    sign: Tensor
    gain: Tensor

    @property
    def out(self) -> Tensor:
        """(batch, mic, frame), where a channel has nothing of its own to give."""
        return self.dead | self.unrelated | self.copied

    @property
    def audibly_swamped(self) -> Tensor:
        """(batch, mic, frame). Infrasound alone does not count, as it lies under all speech."""
        return self.swamped[:, :, 1:].any(2)


def examine(waveform: Tensor, x: Tensor, gaps: Tensor, stft: STFT, lengths: Tensor) -> Faults:
    """From `waveform` (batch, mic, time) with a peak of 1, its spectrogram `x`, and `gaps` in metres."""
    frames, powers = x.shape[-1], levels.band_powers(x)
    heard = inside(stft.frame_count(lengths), frames) & (powers[:, 1:].sum(1).amax(-1) > AUDIBLE)
    counted = heard[..., None]
    usual = powers[:, 2:].sum(1).amax(-1).where(heard, torch.nan).nanmedian(1).values.nan_to_num()
    dead = levels.dropouts(powers, usual) & counted

    low = LowBand.of(_windows(x[:, :, : LOW_BINS.stop], WINDOW), _windows(heard, WINDOW))
    judged = (low.frames >= FEWEST_FRAMES)[..., None]
    sign = polarity(LowBand(*(part.sum(1) for part in low)).agreement(gaps))
    turned = polarity(low.agreement(gaps[:, None]) * (sign[:, None, None] * sign[:, None, :, None])) < 0
    unrelated = _by_frame((low.unrelated(gaps[:, None]) | turned) & judged, frames) & counted & ~dead
    copies = _copies(_windows(waveform, WINDOW * stft.hop), judged)

    log_gains = levels.relative_gains(powers, counted & ~(dead | unrelated)).nanmedian(1).values
    gains = log_gains.nan_to_num().exp()
    dead = levels.dropouts(powers, usual, gains) & counted
    proof, cells = levels.swamping(powers, gains, counted & ~(dead | unrelated), gaps)
    return Faults(
        dead=_widen(dead.mT, 1),
        unrelated=unrelated.mT,
        copied=(_by_frame(copies.any(-1), frames) & counted).mT,
        swamped=cells.permute(0, 3, 1, 2) & _widen(proof.mT, GUST)[:, :, None],
        thumps=_widen(_thumps(powers, counted).mT, 1),
        original=copies.any(1).int().argmax(-1),
        sign=sign,
        gain=(log_gains / 2).exp(),
    )


def _copies(windows: Tensor, judged: Tensor) -> Tensor:
    """(batch, window, mic, mic). A talker in free air can make all channels alike, so that counts only if it lasts."""
    copies = copied_channels(inner_products(windows))
    lasting = (copies | ~judged[:, : copies.shape[1], :, None]).all(1, keepdim=True)
    return copies & (lasting | (copies.any(-1).sum(-1) < copies.shape[-1] - 1)[..., None, None])


def _thumps(powers: Tensor, counted: Tensor) -> Tensor:
    """(batch, frame, mic), where infrasound is far above both the sound's mean power and its own steady level."""
    infrasound = powers[:, 0]
    sound = (powers[:, 1:].sum(1) * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp_min(1)
    steady = infrasound.where(counted, torch.nan).nanmedian(1, keepdim=True).values
    return infrasound > levels.THUMP * sound.maximum(RUMBLE * steady)


def _windows(values: Tensor, size: int) -> Tensor:
    """(batch, ..., time) to (batch, window, ..., size), filled up with zeros."""
    count = (values.shape[-1] + size - 1) // size
    return pad(values, (0, count * size - values.shape[-1])).unflatten(-1, (count, size)).movedim(-2, 1)


def _by_frame(flags: Tensor, frames: int) -> Tensor:
    """(batch, window, mic) to (batch, frame, mic). Frames past the last window take its flags."""
    return flags.index_select(1, (torch.arange(frames, device=flags.device) // WINDOW).clamp_max(flags.shape[1] - 1))


def _widen(flags: Tensor, frames: int) -> Tensor:
    return pad(flags, (frames, frames)).unfold(-1, 2 * frames + 1, 1).any(-1)
