"""The channel stage for clips: it judges each channel over time, repairs what it can, and says what it did."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.channels import levels
from torchiva.channels.faults import AUDIBLE, WINDOW, Faults, examine
from torchiva.channels.judge import Judgement, channel_power, judge
from torchiva.core.checks import inside, may_hold_any
from torchiva.core.constants import constant
from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.geometry.steering import distances

USUAL_GAP = 0.15  # metres, taken to be between any two microphones whose positions are unknown
LEFT_OUT = 0.015  # the share of the time for which a channel may be out, and still be patched from a neighbour
AVOIDED = 0.03  # the share of the time for which the reference may be swamped
ENOUGH = 3  # sound channels, beside which one that is often swamped is left out too
HOPELESS = 0.85  # the share of the time from which a channel is left out even if that leaves only one


class Health(NamedTuple):
    """What was wrong, and what was done. The first four are (..., mic, frame), on frames 32 ms apart.

    Attributes:
        dead: Silent, or nearly.
        unrelated: Sharing nothing with the other channels, or at odds with its own polarity elsewhere.
        swamped: By wind, a knock or a thump.
        copied: A multiple of the channel `original` (..., mic).
        sign: (..., mic), -1 where the polarity is reversed.
        gain: (..., mic), each channel's amplitude over a typical one's, or NaN if it is never sound.
        usable: (..., mic), false for channels that were left out.
        reference: (...), the microphone that outputs are aligned with.
        lone: (..., frame), true where too few channels are left to tell directions.
    """

    dead: Tensor
    unrelated: Tensor
    swamped: Tensor
    copied: Tensor
    original: Tensor
    sign: Tensor
    gain: Tensor
    usable: Tensor
    reference: Tensor
    lone: Tensor

    def item(self, index: int) -> Health:
        return Health(*(part[index] for part in self))


class Repaired(NamedTuple):
    """A recording with its faults put right. A sound one is only scaled.

    Attributes:
        waveform: (batch, mic, time), over its `peak` (batch, 1). It is zero in channels that are left out, and in the
            lone frames.
        spectrogram: (batch, mic, freq, frame) of that, without constant offsets.
        audible: (batch,), false for silence.
        spare: (batch, time or 1), the reference microphone in the lone frames, and zero elsewhere.
    """

    waveform: Tensor
    spectrogram: Tensor
    peak: Tensor
    channels: Judgement
    audible: Tensor
    spare: Tensor
    health: Health


def repair(waveform: Tensor, positions: Tensor | None, sample_rate: int, lengths: Tensor | None = None) -> Repaired:
    """Repair `waveform` (batch, mic, time), which is finite, not empty, and zero beyond `lengths` (batch,).

    A channel that is out for long is left out. Short outages, and the bands that wind or a knock swamps, are patched
    from the nearest sound microphone. A thump is limited to each bin's usual level. Gradients pass through all of it.
    """
    (batch, mics, samples), stft = waveform.shape, mask_stft(sample_rate)
    lengths = torch.full((batch,), samples, device=waveform.device) if lengths is None else lengths
    valid = inside(lengths, samples).to(waveform.dtype)[:, None]
    with full_precision(waveform):
        peak = waveform.detach().abs().amax((1, 2))[:, None]
        peak = peak.where(peak > 0, 1)
        scaled = waveform / peak[..., None]
        centred = scaled.addcmul(scaled.sum(-1, keepdim=True) / lengths.clamp_min(1)[:, None, None], valid, value=-1)
        x = stft(centred)
        gaps = USUAL_GAP * (1 - torch.eye(mics, device=x.device))[None] if positions is None else distances(positions)
        gaps = gaps.detach().to(waveform.dtype).expand(batch, -1, -1)
        faults = examine(centred.detach(), x.detach(), gaps, stft, lengths)
        frames, sign = stft.frame_count(lengths)[:, None], faults.sign[..., None]
        faulty, avoided, lone = _triage(faults, frames)
        patched = (faults.swamped | faults.out[:, :, None]) & ~faulty[..., None, None]

        mended = None
        if may_hold_any(patched, faults.thumps, sign < 0):
            x = x * sign[..., None]
            mended = _patch(x, patched, ~(faults.out | faulty[..., None]), faults.gain, gaps)
            mended = _limit(mended, faults.thumps, inside(frames[:, 0], x.shape[-1]))
            x, change = (kept := mended * ~lone[:, None, None]), stft.inverse(kept - x, samples) * valid
            is_changed = (patched.any(2) | faults.thumps | lone[:, None]).any(-1, keepdim=True)
            scaled, centred = (signal * sign + change for signal in (centred.where(is_changed, scaled), centred))
        gram = centred @ centred.mT / lengths.clamp_min(1)[:, None, None]
        channels, spare = judge(gram, faulty=faulty, avoided=avoided), torch.zeros_like(peak)
        if mended is not None:
            spare = stft.inverse(channels.of_reference(mended) * lone[:, None], samples) * valid[:, 0]
        if may_hold_any(~channels.usable):
            scaled, x = scaled * channels.usable[..., None], x * channels.usable[..., None, None]
    spoilt = faults.audibly_swamped | faults.thumps
    found = faults.dead, faults.unrelated, spoilt, faults.copied, faults.original, faults.sign, faults.gain
    health = Health(*found, channels.usable, channels.reference, lone)
    return Repaired(scaled, x, peak, channels, channel_power(gram).amax(1) > AUDIBLE, spare, health)


def _triage(faults: Faults, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The channels (batch, mic) to leave out, those to avoid as the reference, and the lone frames (batch, frame).

    The best two stay even if they are out for long, as long as they are sound for some of the `frames` (batch, 1).
    """
    counts = faults.out.sum(-1)
    is_out = counts > LEFT_OUT * frames
    is_needed = (counts.argsort(stable=True).argsort() < 2) & (frames - counts > WINDOW) & (counts < HOPELESS * frames)
    lone = (faults.out & (is_out & is_needed)[..., None]).any(1)
    avoided = is_out | (faults.audibly_swamped.sum(-1) > AVOIDED * frames)
    is_spare = avoided & ((~avoided).sum(1, keepdim=True) >= ENOUGH)
    return (is_out & ~is_needed) | is_spare, avoided, lone


def _patch(x: Tensor, patched: Tensor, live: Tensor, gains: Tensor, gaps: Tensor) -> Tensor:
    """Replace the `patched` cells (batch, mic, band, frame) with those of the nearest sound microphone."""
    sound = live[:, :, None] & ~patched
    cost = gaps[..., None, None].where(sound[:, None], torch.inf)  # (batch, mic, donor, band, frame)
    own = torch.arange(x.shape[1], device=x.device)[:, None, None]
    donors = cost.argmin(2).where(patched & sound.any(1, keepdim=True), own)
    widths = (*levels.WIDTHS[:-1], x.shape[2] - levels.EDGES[-2])
    bands = constant(x, tuple(band for band, width in enumerate(widths) for _ in range(width)), torch.long)
    gains = gains.nan_to_num(1)[..., None, None]
    return (x / gains).gather(1, donors.index_select(2, bands)) * gains


def _limit(x: Tensor, thumps: Tensor, valid: Tensor) -> Tensor:
    """In the frames of `thumps`, hold each bin to its mean power in the other frames."""
    power, calm = x.detach().abs().square(), (~thumps & valid[:, None])[:, :, None]
    usual = (power * calm).sum(-1, keepdim=True) / calm.sum(-1, keepdim=True).clamp_min(1)
    # The thump's own tail fills the lowest bins, so they are held to the level of those above.
    usual = usual.minimum(usual[:, :, levels.EDGES[1] + 1 : levels.EDGES[-1]].amax(2, keepdim=True))
    infrasound = torch.arange(x.shape[2], device=x.device)[:, None] < levels.EDGES[1]
    limited = thumps[:, :, None] | (infrasound & thumps.any(-1)[..., None, None])
    return x * (usual / (power + 1e-30)).clamp_max(1).sqrt().where(limited, 1)
