"""How a stream learns: for each block, one turn of the causal mask network and one of the Wiener fit."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.beamforming.running import RunningFit
from torchiva.channels.monitor import ChannelMonitor
from torchiva.core.checks import either, may_hold_any
from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.geometry.steering import diffuse_coherence, distances, steering_vectors, unit_vector
from torchiva.networks.bands import spread_over_bins
from torchiva.networks.features import Aim, Features
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.steered import BLOCK
from torchiva.networks.timeline import CausalTimeline
from torchiva.primitives import to_planes
from torchiva.streaming.gate import Gate
from torchiva.streaming.steering import Steerer, SteererState

MAX_TAPS = 3
MEMORY_SECONDS = 3.0
IDLE_PACE = 0.1  # of learning and forgetting while the target is quiet, so the filters are ready when they go on
SLACK, TURN = 5.0, 8.0  # degrees: the aim may wobble by the first, and each of the second costs 63 % of the past
OFFSET_BINS = 2  # that a constant offset fills
ABSENT = -30.0  # the logit of presence in silence


class Target(NamedTuple):
    """What depends only on `key` (batch, 2 + mic): the angles and the usable channels.

    Attributes:
        coherences: Those that `RunningFit.filters` takes.
    """

    key: Tensor
    aim: Aim
    coherences: Tensor


class AdaptationState(NamedTuple):
    """What has been learned so far. Every tensor has the batch first, and keeps its shape.

    Attributes:
        filters: (batch, freq, tap, mic), for channels whose polarity has been corrected.
        presence: The logit that the target spoke in the last half second.
        anchor: (batch, 3), the direction in which all this was learned.
        timeline: The mask network's running averages and past frames.
    """

    filters: Tensor
    presence: Tensor
    fit: RunningFit
    monitor: ChannelMonitor
    anchor: Tensor
    gate: Gate
    target: Target
    steerer: SteererState | tuple[()] = ()
    timeline: tuple[Tensor, ...] = ()

    @property
    def applied(self) -> Tensor:
        """The filters (batch, freq, tap, mic) for the channels as they come."""
        return self.filters * (self.monitor.sign * (self.monitor.level * self.gate.gain)[:, None])[:, None, None]


class Adaptation:
    """The learning step for arrays at `positions` (batch, mic, 3). It holds no state.

    Args:
        unknowns: The most taps times microphones that the filter has in each bin, unless one tap is more.
        steerer: Finds the elevation, or follows the talker. Without one, the angles are taken as they are given.

    Attributes:
        block: Samples between steps.
        span: Samples that a step reads.
    """

    def __init__(
        self,
        network: MaskNetwork,
        positions: Tensor,
        sample_rate: int,
        unknowns: int = 16,
        steerer: Steerer | None = None,
    ) -> None:
        self.network, self.positions, self.stft, self.steerer = network, positions, mask_stft(sample_rate), steerer
        self.taps = min(MAX_TAPS, max(1, unknowns // positions.shape[1]))
        self.block, self.span = BLOCK * self.stft.hop, (BLOCK + self.taps) * self.stft.hop
        self.bin_hertz = sample_rate / self.stft.n_fft
        self.forget = math.exp(-self.block / sample_rate / MEMORY_SECONDS)
        self.frequencies, self.gaps = self.stft.frequencies(sample_rate, positions), distances(positions)
        self.diffuse = diffuse_coherence(positions, self.frequencies)

    @torch.no_grad()
    def start(self, angles: Tensor) -> AdaptationState:
        """The state before any sound. A step on silence shows the shapes of the networks' memories."""
        batch, mics, _ = self.positions.shape
        zeros, usable = self.positions.new_zeros(batch), torch.ones_like(self.gaps[:, 0], dtype=torch.bool)
        filters = self._starting_filters(zeros.long()).to(zeros.dtype.to_complex()).repeat(1, self.stft.hop + 1, 1, 1)
        state = AdaptationState(
            filters=filters,
            presence=zeros + ABSENT,
            fit=RunningFit.empty(filters),
            monitor=ChannelMonitor.start(self.positions),
            anchor=zeros.new_zeros(batch, 3),
            gate=Gate(zeros + 1, zeros, zeros),
            target=self._target(angles, usable),
            steerer=self.steerer.start(angles, usable) if self.steerer else (),
        )
        memories = self._step(zeros.new_zeros(batch, mics, self.span), angles, state)[0].timeline
        return state._replace(timeline=tuple(map(torch.zeros_like, memories)))

    def step(self, samples: Tensor, angles: Tensor, state: AdaptationState) -> tuple[AdaptationState, Tensor]:
        """Learn from the newest `samples` (batch, mic, span), aiming at azimuth and elevation `angles` (batch, 2).

        Returns the new state, and the masked estimate (batch, freq, BLOCK). A block on which a factorization fails
        teaches nothing.
        """
        new, estimate = self._step(samples, angles, state)
        failed = ~(torch.view_as_real(new.filters.detach().resolve_conj()).sum((1, 2, 3, 4)) + new.presence).isfinite()
        if may_hold_any(failed):
            new = either(failed, state, new)
        return new, estimate

    def _step(self, samples: Tensor, angles: Tensor, state: AdaptationState) -> tuple[AdaptationState, Tensor]:
        with full_precision(samples):
            frames = self.stft.analyze(samples[..., self.stft.hop :], samples[..., : self.stft.hop])[0]
            newest = samples[..., -self.block :].detach(), frames[..., -BLOCK:].detach()
            monitor, channels, audible = state.monitor.updated(*newest, self.stft, self.gaps, self.forget)
            frames = frames * (monitor.sign * channels.usable)[..., None, None]
            frames[:, :, :OFFSET_BINS] = 0
            newest_frames, steerer = frames[..., -BLOCK:], state.steerer
            if self.steerer and steerer:
                angles, steerer = self.steerer.step(newest_frames.detach(), channels.usable, angles, steerer)
            anchor, staying = _drag(state.anchor, self._heard(angles))
            # What was learned for another reference or another polarity no longer holds.
            is_same = (monitor.sign * state.monitor.sign).sum(1).abs() == monitor.sign.shape[1]
            staying = staying * (is_same & (monitor.reference == state.monitor.reference))
            target = state.target
            if may_hold_any(torch.cat([angles, channels.usable], 1) != target.key):
                target = self._target(angles, channels.usable)

            # The newest tap first: (batch, tap * mic, freq, BLOCK)
            delayed = torch.cat([frames[..., self.taps - 1 - tap :][..., :BLOCK] for tap in range(self.taps)], 1)
            start = self._starting_filters(channels.reference)
            filters = start + (state.filters.detach() - start) * staying[:, None, None, None]
            mixture, output = channels.of_reference(newest_frames), (filters.flatten(2).mT[..., None] * delayed).sum(1)
            power = channels.power * self.stft.window_energy
            unit = channels.of_reference(power)
            timeline = CausalTimeline(state.timeline, unit, audible, self.forget**audible * staying)
            features = Features(to_planes(newest_frames * power.rsqrt()[..., None, None]), channels.usable, timeline)
            inputs, scale = features.towards(target.aim), unit.rsqrt()[:, None, None]
            feedback = features.feedback(scaled := output * scale, scaled, mixture * scale)
        prediction = self.network(self.network.embed(*inputs), timeline, feedback)
        with full_precision(samples):
            (estimate, goal), bins = prediction.estimates(output, mixture), output.shape[1]
            presence, confidence = (
                timeline.peak(prediction.speaking),
                spread_over_bins(prediction.confidence.exp(), bins),
            )
            pace = audible * (IDLE_PACE + (1 - IDLE_PACE) * presence.detach().sigmoid())
            fit = state.fit.updated(delayed, goal, confidence, pace, self.forget**pace * staying)
            if may_hold_any(~channels.usable):
                fit = fit.without(~channels.usable.repeat(1, self.taps))
            assert prediction.priors is not None
            filters = fit.filters(start, target.coherences, spread_over_bins(prediction.priors.exp(), bins))
            presence = presence.where(audible > 0, ABSENT)
            gate = state.gate.updated(
                presence.detach().sigmoid(), torch.view_as_real(mixture.detach()).square().mean((1, 2, 3)), audible
            )
        memories = tuple(timeline.kept)
        new = AdaptationState(filters, presence, fit, monitor, anchor, gate, target, steerer, memories)
        return new, estimate

    def _heard(self, angles: Tensor) -> Tensor:
        """The direction (batch, 3). Of one that was found, only the part that the array hears can be trusted."""
        direction = unit_vector(*angles.detach().T)
        return self.steerer.grid.slowness(direction) if self.steerer else direction

    def _target(self, angles: Tensor, usable: Tensor) -> Target:
        wave = steering_vectors(self.positions, unit_vector(*angles.T)[:, None], self.frequencies)
        coherences = torch.stack([wave.mT * wave.conj(), self.diffuse.to(wave.dtype)], 1)
        coherences = coherences * (usable[:, None] & usable[..., None])[:, None, None]
        aim = Aim.of(self.positions, usable, angles[:, 0], angles[:, 1], self.bin_hertz)
        return Target(torch.cat([angles, usable], 1), aim, coherences)

    def _starting_filters(self, reference: Tensor) -> Tensor:
        """Filters (batch, 1, tap, mic) that pass half of the `reference` (batch,) microphone."""
        unknowns = torch.arange(self.taps * self.positions.shape[1], device=reference.device).view(self.taps, -1)
        return (unknowns == reference[:, None, None, None]).to(self.positions.dtype) / 2


def _drag(anchor: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Drag `anchor` to within SLACK of `direction`. Returns it, and the share (batch,) of the past that still holds."""
    offset = direction - anchor
    gap = offset.norm(dim=1)
    moved = (gap - math.radians(SLACK)).clamp_min(0).where(anchor.any(1), gap)
    return anchor + offset * (moved / gap.clamp_min(1e-9))[:, None], (-moved / math.radians(TURN)).exp()
