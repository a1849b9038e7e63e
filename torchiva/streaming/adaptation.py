"""How a stream learns: for each block, one turn of the causal pilot network and one of the separator."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.beamforming.running import RunningFit
from torchiva.channels.judge import dead_channels, reference_channel, usable_channels
from torchiva.core.checks import full_precision, is_readable
from torchiva.geometry.steering import diffuse_coherence, steering_vectors, unit_vector
from torchiva.networks.bands import mask_stft, spread_over_bins
from torchiva.networks.features import Aim, Features
from torchiva.networks.mask import MaskNetwork, blend
from torchiva.networks.timeline import CausalTimeline
from torchiva.primitives import to_planes

FRAMES = 3  # in a block: 96 ms
MAX_TAPS = 3
MEMORY_SECONDS = 3.0
IDLE_PACE = 0.1  # of learning and forgetting while the target is quiet, so the filters are ready when they go on
SILENCE = 1e-10  # of the running power; below it, nothing is learned or forgotten
SLACK, TURN = 5.0, 8.0  # degrees: the aim may wobble by the first, and each of the second costs 63 % of the past


class Bearing(NamedTuple):
    """What depends only on `key` (batch, 2 + mic): the angles and the usable channels. `fields` are `RunningFit`'s."""

    key: Tensor
    aim: Aim
    fields: Tensor


class Knowledge(NamedTuple):
    """What has been learned so far. Every tensor has the batch first.

    Attributes:
        filters: (batch, freq, tap, mic).
        presence: The logit that the target spoke in the last half second.
        gram: (batch, mic, mic), the channels' running inner products, over `blocks` blocks.
        anchor: (batch, 3), the direction in which all this was learned.
        timeline: The pilot's running averages and past frames.
    """

    filters: Tensor
    presence: Tensor
    fit: RunningFit
    gram: Tensor
    blocks: Tensor
    anchor: Tensor
    timeline: tuple[Tensor, ...] = ()
    bearing: Bearing | None = None


class Tracker:
    """The learning step for arrays at `positions` (batch, mic, 3). It holds no state.

    Args:
        unknowns: The most taps times microphones that the filter has in each bin, unless one tap is more.

    Attributes:
        block: Samples between steps.
        span: Samples that a step reads.
    """

    def __init__(self, network: MaskNetwork, positions: Tensor, sample_rate: int, unknowns: int = 16) -> None:
        self.network, self.positions, self.stft = network, positions, mask_stft(sample_rate)
        self.taps = min(MAX_TAPS, max(1, unknowns // positions.shape[1]))
        self.block, self.span = FRAMES * self.stft.hop, (FRAMES + self.taps) * self.stft.hop
        self.bin_hertz, self.forget = (
            sample_rate / self.stft.n_fft,
            math.exp(-self.block / sample_rate / MEMORY_SECONDS),
        )
        self.frequencies = self.stft.frequencies(sample_rate, positions)
        self.diffuse = diffuse_coherence(positions, self.frequencies)

    def start(self) -> Knowledge:
        batch, mics, _ = self.positions.shape
        zeros = self.positions.new_zeros(batch)
        filters = self._undecided(zeros.long()).to(zeros.dtype.to_complex()).expand(-1, self.stft.hop + 1, -1, -1)
        gram, anchor = zeros.new_zeros(batch, mics, mics), zeros.new_zeros(batch, 3)
        return Knowledge(filters, zeros - math.inf, RunningFit.empty(filters), gram, zeros, anchor)

    def step(self, samples: Tensor, angles: Tensor, known: Knowledge) -> tuple[Knowledge, Tensor]:
        """Learn from the newest `samples` (batch, mic, span), aiming at azimuth and elevation `angles` (batch, 2).

        Returns the new knowledge, and the pilot (batch, freq, FRAMES).
        """
        with full_precision(samples):
            anchor, staying = _follow(known.anchor, unit_vector(*angles.T))
            audible, gram, blocks, usable, reference = self._listen(samples[..., -self.block :].detach(), known)
            frames = self.stft.analyze(samples[..., self.stft.hop :], samples[..., : self.stft.hop])[0]
            frames[:, :, :2] = 0  # a constant offset
            stacked = frames.unfold(-1, FRAMES, 1).flip(3).permute(0, 2, 3, 1, 4).flatten(2, 3)
            items, prior = torch.arange(len(samples), device=samples.device), self._undecided(reference)
            filters = prior + (known.filters.detach() - prior) * staying[:, None, None, None]
            mixture, output = frames[items, reference, :, -FRAMES:], (filters.flatten(2)[..., None] * stacked).sum(2)

            variance = gram.diagonal(dim1=1, dim2=2)
            power = variance.where(variance > 1e-30, 1) * (3 / 8 * self.stft.n_fft)
            gain, unit = power.rsqrt() * usable, power[items, reference]
            timeline = CausalTimeline(known.timeline, unit, audible, self.forget**audible * staying)
            features = Features(to_planes(frames[..., -FRAMES:] * gain[..., None, None]), usable, timeline)
            bearing = self._bearing(angles, usable, known.bearing)
            inputs, scale = features.towards(bearing.aim), unit.rsqrt()[:, None, None]
            feedback = features.feedback(scaled := output * scale, scaled, mixture * scale)
        gains, confidence, presence, _, trust = self.network(self.network.embed(*inputs), timeline, feedback)
        with full_precision(samples):
            pilot, confidence = blend(gains, output, mixture), spread_over_bins(confidence.exp(), output.shape[1])
            pace = audible * (IDLE_PACE + (1 - IDLE_PACE) * presence.detach().sigmoid())
            fit = known.fit.updated(stacked, pilot, confidence, pace, self.forget**pace * staying)
            filters = fit.filters(prior, bearing.fields, spread_over_bins(trust.exp(), output.shape[1]))
            presence = presence.where(audible > 0, -30)
        return Knowledge(filters, presence, fit, gram, blocks, anchor, tuple(timeline.kept), bearing), pilot

    def _listen(self, block: Tensor, known: Knowledge) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Whether the block is audible, the new `gram` and `blocks`, the usable channels, and the reference."""
        centred = block - block.mean(-1, keepdim=True)
        latest = centred @ centred.mT / self.block
        heard = latest.amax((1, 2)) > SILENCE * known.gram.amax((1, 2)) + 1e-30
        audible = heard.to(block.dtype)
        blocks = known.blocks * self.forget**audible + audible
        gram = known.gram.lerp(latest, (audible / blocks.clamp_min(1))[:, None, None])
        alive = ~(dead_channels(latest) & heard[:, None])
        living = gram * (alive[:, None] & alive[..., None])
        return audible, gram, blocks, usable_channels(living), reference_channel(living)

    def _bearing(self, angles: Tensor, usable: Tensor, last: Bearing | None) -> Bearing:
        key = torch.cat([angles, usable], 1)
        if last and is_readable(key) and key.equal(last.key):
            return last
        wave = steering_vectors(self.positions, unit_vector(*angles.T)[:, None], self.frequencies)
        fields = torch.stack([wave.mT * wave.conj(), self.diffuse.to(wave.dtype)], 1)
        aim = Aim.of(self.positions, usable, angles[:, 0], angles[:, 1], self.bin_hertz)
        return Bearing(key, aim, fields * (usable[:, None] & usable[..., None])[:, None, None])

    def _undecided(self, reference: Tensor) -> Tensor:
        """Filters (batch, 1, tap, mic) that pass half of the `reference` (batch,) microphone."""
        unknowns = torch.arange(self.taps * self.positions.shape[1], device=reference.device).view(self.taps, -1)
        return (unknowns == reference[:, None, None, None]).to(self.positions.dtype) / 2


def _follow(anchor: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Drag `anchor` to within SLACK of `direction`. Returns it, and the share (batch,) of the past that still holds."""
    offset = direction.detach() - anchor
    gap = offset.norm(dim=1)
    moved = (gap - math.radians(SLACK)).clamp_min(0).where(anchor.any(1), gap)
    return anchor + offset * (moved / gap.clamp_min(1e-9))[:, None], (-moved / math.radians(TURN)).exp()
