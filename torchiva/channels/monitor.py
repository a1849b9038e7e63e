"""The channel stage for streams: the same tests as for clips, on running averages, a block at a time."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.channels import levels
from torchiva.channels.coherence import LOW_BINS, RELATED, LowBand, polarity
from torchiva.channels.judge import SILENT_POWER, Judgement, channel_power, inner_products, judge
from torchiva.core.stft import STFT

SILENCE = 1e-10  # of the running power; below it, nothing is learned or forgotten
RECENT = 0.85  # the share of the low band's evidence that each block keeps: about 0.6 s
DECAYING_CHANCE = 0.7
FEWEST_FRAMES = 8  # from which channels are compared with each other
STRIKES, STRIKE_MEMORY = 3.5, 0.93  # faulty blocks from which a channel is left out, and what a block keeps of them
HELD_BLOCKS = 20  # for which a channel stays out after its last fault
THUMP, THUMP_PARTS = 0.55, 24  # a block holds one if this share of its power lies in the means of so many parts
LONGEST_THUMP = 12  # blocks
GAIN_BLOCKS, GAIN_ERROR = 60, 0.7  # over which a log gain is averaged, and the most by which one may differ from it
PROVEN = 5  # blocks, from which the first microphone's gain is known


class ChannelMonitor(NamedTuple):
    """What a stream knows of its channels. Every tensor has the batch first.

    Attributes:
        gram: (batch, mic, mic), the running inner products of each pair, over `blocks` (batch, mic) sound blocks.
        log_gains: (batch, mic), of each channel's power over a typical one's, from `proofs` (batch, mic) blocks in
            which it was surely sound.
        reference: (batch,). It moves only when it must.
        sign: (batch, mic), -1 where the polarity is reversed.
        strikes: (batch, mic), a fading count of each channel's faulty blocks.
        out: (batch, mic), for how many more blocks each channel is left out.
        thumping: (batch,), blocks in a row that held a thump.
    """

    gram: Tensor
    blocks: Tensor
    low: LowBand
    log_gains: Tensor
    proofs: Tensor
    reference: Tensor
    sign: Tensor
    strikes: Tensor
    out: Tensor
    thumping: Tensor

    @classmethod
    def start(cls, positions: Tensor) -> ChannelMonitor:
        """For `positions` (batch, mic, 3)."""
        zeros = torch.zeros_like(positions[..., 0])
        gram = zeros[..., None] * zeros[:, None]
        phases = gram[:, None].repeat(1, LOW_BINS.stop - LOW_BINS.start, 1, 1).to(gram.dtype.to_complex())
        low = LowBand(phases, zeros[:, None].repeat(1, 2, 1), zeros[:, 0])
        return cls(gram, zeros, low, zeros, zeros, zeros[:, 0].long(), zeros + 1, zeros, zeros, zeros[:, 0])

    def updated(
        self, block: Tensor, x: Tensor, stft: STFT, gaps: Tensor, forget: float
    ) -> tuple[ChannelMonitor, Judgement, Tensor]:
        """Take in the newest `block` (batch, mic, time) and its frames `x` (batch, mic, freq, frame).

        Args:
            gaps: (batch, mic, mic), in metres.
            forget: The share of the running power that a block keeps.

        Returns:
            The new monitor, its judgement, and whether the block is one to learn from: (batch,), 0 or 1.
        """
        latest, powers = inner_products(block), levels.band_powers(x)
        heard = latest.amax((1, 2)) > SILENCE * self.gram.amax((1, 2)) + SILENT_POWER
        slow = channel_power(inner_products(block.unflatten(-1, (THUMP_PARTS, -1)).mean(-1)))
        thumping = (self.thumping + 1) * ((slow > THUMP * channel_power(latest)).sum(1) > block.shape[1] / 2)
        heard = heard & ((thumping == 0) | (thumping > LONGEST_THUMP))
        audible = heard.to(block.dtype)

        low = LowBand.of(x, heard[:, None].expand(-1, x.shape[-1])).after(self.low, RECENT**audible)
        unrelated = low.unrelated(gaps, DECAYING_CHANCE) & (low.frames >= FEWEST_FRAMES)[:, None]
        agreement = low.agreement(gaps)
        sign = self.sign * polarity(agreement * self.sign[:, None] * self.sign[..., None])

        is_first = self.proofs == 0
        usual = channel_power(self.gram).amax(1) * (stft.window_energy * stft.n_fft / 2)
        usual = usual.where(usual > 0, torch.inf)
        dead = levels.dropouts(powers[:, :, -1:], usual)[:, 0]
        logs = levels.relative_gains(powers.sum(2, keepdim=True), ~(dead | unrelated)[:, None])[:, 0]
        log_gains = logs.nan_to_num().where(is_first, self.log_gains)
        dead = levels.dropouts(powers, usual, log_gains.exp()).any(1)
        live = ~(dead | unrelated)[:, None].expand(-1, x.shape[-1], -1)
        swamped = levels.swamping(powers, log_gains.exp(), live, gaps)[0].any(1)
        is_sure = (
            (low.squared_coherence().amax(-1) > RELATED + 1 / low.frames[:, None]) & heard[:, None] & ~(dead | swamped)
        )
        proofs = (self.proofs + is_sure).clamp_max(GAIN_BLOCKS)
        log_gains = log_gains + (logs - log_gains).nan_to_num().clamp(
            -GAIN_ERROR, GAIN_ERROR
        ) * is_sure / proofs.clamp_min(1)

        failing = (dead | unrelated | swamped) & heard[:, None]
        strikes = self.strikes * STRIKE_MEMORY ** audible[:, None] + failing
        is_lasting = failing & ((strikes > STRIKES) | (self.blocks < STRIKES) | (self.out > 0))
        out = (self.out - audible[:, None]).clamp_min(0).where(~is_lasting, HELD_BLOCKS)
        too_few = ((out == 0).sum(1) < 2)[:, None]
        faulty = (out > 0) & (failing | ~too_few)
        audible = audible * ~(failing & ~faulty).any(1)  # a knock or a dropout only costs its own blocks

        sound = audible[:, None] * ~failing
        blocks = self.blocks * forget**sound + sound
        rate = sound / blocks.clamp_min(1)
        gram = self.gram.lerp(latest, (rate[:, None] * rate[..., None]).sqrt())
        others = torch.arange(block.shape[1], device=block.device) != self.reference[:, None]
        channels = judge(gram, faulty=faulty, avoided=others)
        return (
            ChannelMonitor(gram, blocks, low, log_gains, proofs, channels.reference, sign, strikes, out, thumping),
            channels,
            audible,
        )

    @property
    def level(self) -> Tensor:
        """(batch,), the gain that brings the reference to the level of the first microphone, if that was ever sound."""
        difference = self.log_gains[:, 0] - self.log_gains.gather(1, self.reference[:, None])[:, 0]
        return (difference / 2 * (self.proofs[:, 0] >= PROVEN)).exp()
