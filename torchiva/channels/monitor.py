"""The channel stage for streams: the same tests as for clips, on running averages, a block at a time.

Evidence is gathered from every block. The tests take much longer, so once the channels are known to be sound, they run
only when the evidence looks odd, and every few seconds.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.channels import levels
from torchiva.channels.coherence import BIN_HERTZ, LOW_BINS, RELATED, WAVELENGTH_SHARE, LowBand, polarity
from torchiva.channels.judge import SILENT_POWER, Judgement, channel_power, inner_products, judge
from torchiva.core.branches import when
from torchiva.core.stft import STFT
from torchiva.geometry.steering import SPEED_OF_SOUND, distances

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
TRUSTED, ROUTINE = 10, 32  # sound blocks from which the tests may rest, and the most blocks for which they do
IN_PHASE = 0.3  # a channel's mean real coherence with its neighbours, below which it looks odd


class Spacing(NamedTuple):
    """An array's `gaps` (batch, mic, mic) in metres, and the low notes that any sound brings to a pair in phase.

    Attributes:
        close: (batch, freq, mic, mic), weights that add up to 1 for each microphone that has such a neighbour.
    """

    gaps: Tensor
    close: Tensor

    @classmethod
    def of(cls, positions: Tensor) -> Spacing:
        gaps = distances(positions.detach())
        bins = torch.arange(LOW_BINS.start, LOW_BINS.stop, device=gaps.device)
        wavelengths = gaps[:, None] * bins[:, None, None] * BIN_HERTZ / SPEED_OF_SOUND
        close = ((wavelengths > 0) & (wavelengths < WAVELENGTH_SHARE)).to(gaps.dtype)
        return cls(gaps, close / close.sum((1, 3), keepdim=True).clamp_min(1))


class Record(NamedTuple):
    """What the tests have found. Each is (batch, mic).

    Attributes:
        log_gains: Of each channel's power over a typical one's, from `proofs` blocks in which it was surely sound.
        sign: -1 where the polarity is reversed.
        strikes: A fading count of each channel's faulty blocks.
        out: For how many more blocks each channel is left out.
    """

    log_gains: Tensor
    proofs: Tensor
    sign: Tensor
    strikes: Tensor
    out: Tensor


class Choice(NamedTuple):
    """Which channels are used.

    Attributes:
        usable: (batch, mic).
        reference: (batch,). It moves only when it must.
        level: (batch,), the gain that brings the reference to the first microphone's level, if that was ever sound.
        rest: (batch,), the blocks from one test to the next, if nothing looks odd.
    """

    usable: Tensor
    reference: Tensor
    level: Tensor
    rest: Tensor


class ChannelMonitor(NamedTuple):
    """What a stream knows of its channels. Every tensor has the batch first.

    Attributes:
        gram: (batch, mic, mic), the running inner products of each pair, over `blocks` (batch, mic) sound blocks.
        thumping: (batch,), blocks in a row that held a thump.
        waited: (batch,), audible blocks since the last test.
    """

    gram: Tensor
    blocks: Tensor
    low: LowBand
    thumping: Tensor
    waited: Tensor
    record: Record
    choice: Choice

    @classmethod
    def start(cls, zeros: Tensor) -> ChannelMonitor:
        """For `zeros` (batch, mic)."""
        gram, zero = zeros[..., None] * zeros[:, None], zeros[:, 0]
        phases = gram[:, None].repeat(1, LOW_BINS.stop - LOW_BINS.start, 1, 1).to(gram.dtype.to_complex())
        low = LowBand(phases, zeros[:, None].repeat(1, 2, 1), zero)
        record, choice = Record(zeros, zeros, zeros + 1, zeros, zeros), Choice(zeros == 0, zero.long(), zero + 1, zero)
        return cls(gram, zeros, low, zero, zero, record, choice)

    def updated(
        self, block: Tensor, x: Tensor, stft: STFT, spacing: Spacing, forget: float
    ) -> tuple[ChannelMonitor, Judgement, Tensor]:
        """Take in the newest `block` (batch, mic, time) and its frames `x` (batch, mic, freq, frame).

        Args:
            forget: The share of the running power that a block keeps.

        Returns:
            The new monitor, its judgement, and whether the block is one to learn from: (batch,), 0 or 1.
        """
        latest, powers = inner_products(block), levels.band_powers(x)
        slow = block.unflatten(-1, (THUMP_PARTS, -1)).mean(-1).var(-1, correction=0)
        is_thump = (slow > THUMP * channel_power(latest)).sum(1) > block.shape[1] // 2
        thumping = (self.thumping + 1) * is_thump
        heard = latest.amax((1, 2)) > SILENCE * self.gram.amax((1, 2)) + SILENT_POWER
        heard = heard & (~is_thump | (thumping > LONGEST_THUMP))
        audible = heard.to(block.dtype)
        low = LowBand.of(x, audible[:, None].expand(-1, x.shape[-1])).after(self.low, RECENT**audible)
        monitor = self._replace(low=low, thumping=thumping, waited=self.waited + audible)

        is_due = heard & ((monitor.waited >= self.choice.rest) | monitor._looks_odd(powers, spacing.close))
        gaps, sound = spacing.gaps.expand_as(latest), audible[:, None].expand_as(self.blocks)
        calm = self.record, sound, torch.zeros_like(self.choice.usable), audible
        test = partial(ChannelMonitor._tested, stft=stft)
        record, sound, faulty, audible = when(is_due, test, (monitor, powers, gaps), calm)

        blocks = sound.addcmul(self.blocks, forget**sound)
        rate = (sound / blocks.clamp_min(1)).sqrt()
        gram = self.gram.lerp(latest, rate[:, None] * rate[..., None])
        inputs = gram, faulty, record, self.choice.reference
        choice, waited = when(is_due, _chosen, inputs, (self.choice, monitor.waited))
        power = channel_power(gram)
        channels = Judgement(choice.usable, choice.reference, power.where(power > SILENT_POWER, 1))
        return ChannelMonitor(gram, blocks, low, thumping, waited, record, choice), channels, audible

    def _looks_odd(self, powers: Tensor, close: Tensor) -> Tensor:
        """(batch,): whether the channels' levels are far apart in any band, or one is out of phase with the rest."""
        levelled, sign = powers[:, 1:] / self.record.log_gains.exp()[:, None, None], self.record.sign
        is_uneven = (levelled.amax(-1) > levels.SWAMPED * levelled.amin(-1)).flatten(1).any(1)
        agreement = (self.low.phases.real * close * sign[:, None, None]).sum((1, 3)) * sign
        return is_uneven | (agreement.amin(1) < IN_PHASE * self.low.frames)

    def _tested(self, powers: Tensor, gaps: Tensor, stft: STFT) -> tuple[Record, Tensor, Tensor, Tensor]:
        """The record after an audible block, its sound and its faulty channels, and whether to learn from it."""
        record, low = self.record, self.low
        unrelated = low.unrelated(gaps, DECAYING_CHANCE) & (low.frames >= FEWEST_FRAMES)[:, None]
        sign = record.sign * polarity(low.agreement(gaps) * record.sign[:, None] * record.sign[..., None])

        usual = channel_power(self.gram).amax(1) * (stft.window_energy * stft.n_fft / 2)
        usual = usual.where(usual > 0, torch.inf)
        dead = levels.dropouts(powers[:, :, -1:], usual)[:, 0]
        logs = levels.relative_gains(powers.sum(2, keepdim=True), ~(dead | unrelated)[:, None])[:, 0]
        log_gains = logs.nan_to_num().where(record.proofs == 0, record.log_gains)
        dead = levels.dropouts(powers, usual, log_gains.exp()).any(1)
        live = ~(dead | unrelated)[:, None].expand(-1, powers.shape[2], -1)
        swamped = levels.swamping(powers, log_gains.exp(), live, gaps)[0].any(1)

        is_sure = (low.squared_coherence().amax(-1) > RELATED + 1 / low.frames[:, None]) & ~(dead | swamped)
        proofs = (record.proofs + is_sure).clamp_max(GAIN_BLOCKS)
        errors = (logs - log_gains).nan_to_num().clamp(-GAIN_ERROR, GAIN_ERROR)
        log_gains = log_gains + errors * is_sure / proofs.clamp_min(1)

        failing = dead | unrelated | swamped
        strikes = record.strikes * STRIKE_MEMORY ** self.waited[:, None] + failing
        is_lasting = failing & ((strikes > STRIKES) | (self.blocks < STRIKES) | (record.out > 0))
        out = (record.out - 1).clamp_min(0).where(~is_lasting, HELD_BLOCKS)
        too_few = ((out == 0).sum(1) < 2)[:, None]
        faulty = (out > 0) & (failing | ~too_few)
        audible = (~(failing & ~faulty).any(1)).to(out.dtype)  # a knock or a dropout only costs its own blocks
        return Record(log_gains, proofs, sign, strikes, out), audible[:, None] * ~failing, faulty, audible


def _chosen(gram: Tensor, faulty: Tensor, record: Record, reference: Tensor) -> tuple[Choice, Tensor]:
    """The choice after a test, and the blocks waited since then, which are none."""
    others = torch.arange(gram.shape[1], device=gram.device) != reference[:, None]
    usable, reference, _ = judge(gram, faulty=faulty, avoided=others)
    difference = record.log_gains[:, 0] - record.log_gains.gather(1, reference[:, None])[:, 0]
    level = (difference / 2 * (record.proofs[:, 0] >= PROVEN)).exp()
    is_trusted = ((record.proofs >= TRUSTED) & (record.out == 0) & (record.strikes < 1)).all(1)
    return Choice(usable, reference, level, ROUTINE * is_trusted.to(level.dtype)), torch.zeros_like(level)
