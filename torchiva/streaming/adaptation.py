"""How a stream learns: for each block, one turn of the causal mask network and one of the Wiener fit."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.beamforming.running import RunningFit
from torchiva.channels.monitor import ChannelMonitor, Spacing
from torchiva.core.branches import when
from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.networks.bands import spread_over_bins
from torchiva.networks.features import Features
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.steered import BLOCK
from torchiva.networks.timeline import CausalTimeline
from torchiva.primitives import to_planes
from torchiva.streaming.gate import Gate
from torchiva.streaming.steering import Steerer, SteererState
from torchiva.streaming.target import Aiming, Target

MAX_TAPS = 3
UNKNOWNS = 16  # the most taps times microphones that the filter has in each bin, unless one tap is more
MEMORY_SECONDS = 3.0
IDLE_PACE = 0.1  # of learning and forgetting while the target is quiet, so the filters are ready when they go on
OFFSET_BINS = 2  # that a constant offset fills
ABSENT = -30.0  # the logit of presence in silence


class AdaptationState(NamedTuple):
    """What has been learned so far. Every tensor has the batch first, and keeps its shape.

    Attributes:
        filters: (batch, tap * mic, freq), for channels whose polarity has been corrected.
        presence: The logit that the target spoke in the last half second.
        estimate: (batch, freq, BLOCK), the network's masked estimate of the last block, which training scores.
        timeline: The mask network's running averages and past frames.
    """

    filters: Tensor
    presence: Tensor
    estimate: Tensor
    fit: RunningFit
    monitor: ChannelMonitor
    gate: Gate
    target: Target
    steerer: SteererState | tuple[()]
    timeline: tuple[Tensor, ...]

    @property
    def has_failed(self) -> Tensor:
        """(batch,): whether a factorization failed, or a number overflowed."""
        total = torch.view_as_real(self.filters.detach()).sum((1, 2, 3)) + self.presence.detach()
        return (total - total).isnan()

    @property
    def applied(self) -> Tensor:
        """The filters (batch, mic, tap, freq) for the channels as they come."""
        gains = self.monitor.record.sign * (self.monitor.choice.level * self.gate.gain)[:, None]
        return self.filters.unflatten(1, (-1, gains.shape[1])).transpose(1, 2) * gains[..., None, None]


class Adaptation:
    """The learning step for arrays at `positions` (batch or 1, mic, 3). It holds no state.

    Args:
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
        steerer: Steerer | None = None,
    ) -> None:
        self.network, self.positions, self.stft, self.steerer = network, positions, mask_stft(sample_rate), steerer
        self.taps = min(MAX_TAPS, max(1, UNKNOWNS // positions.shape[1]))
        self.block, self.span = BLOCK * self.stft.hop, (BLOCK + self.taps) * self.stft.hop
        self.forget = math.exp(-self.block / sample_rate / MEMORY_SECONDS)
        self.aiming, self.spacing = Aiming(positions, sample_rate, self.taps, steerer), Spacing.of(positions)
        self.passband = (torch.arange(self.stft.hop + 1, device=positions.device) >= OFFSET_BINS).to(positions.dtype)

    @torch.no_grad()
    def start(self, batch: int) -> AdaptationState:
        """The state before any sound, in any direction. A step on silence shows the shapes of the memories."""
        zeros = self.positions.new_zeros(batch, self.positions.shape[1])
        zero, monitor = zeros[:, 0], ChannelMonitor.start(zeros)
        target, filters = self.aiming.start(monitor)
        state = AdaptationState(
            filters=filters,
            presence=zero + ABSENT,
            estimate=filters.new_zeros(batch, self.stft.hop + 1, BLOCK),
            fit=RunningFit.empty(filters),
            monitor=monitor,
            gate=Gate(zero + 1, zero, zero),
            target=target,
            steerer=self.steerer.start(monitor.choice.usable) if self.steerer else (),
            timeline=(),
        )
        memories = self.step(zeros.new_zeros(*zeros.shape, self.span), zeros.new_zeros(batch, 3), state).timeline
        return state._replace(timeline=tuple(map(torch.zeros_like, memories)))

    def step(self, samples: Tensor, direction: Tensor, state: AdaptationState) -> AdaptationState:
        """Learn from the newest `samples` (batch, mic, span), aiming in `direction` (batch, 3)."""
        with full_precision(samples):
            frames = self.stft.analyze(samples[..., self.stft.hop :], samples[..., : self.stft.hop])[0]
            newest = samples[..., -self.block :].detach(), frames[..., -BLOCK:].detach()
            monitor, channels, audible = state.monitor.updated(*newest, self.stft, self.spacing, self.forget)
            frames = frames.mT * ((monitor.record.sign * channels.usable)[..., None, None] * self.passband)
            x = frames[:, :, -BLOCK:]  # (batch, mic, frame, freq)
            steerer, angles = state.steerer, direction[:, :2]
            if self.steerer and steerer:
                steerer = self.steerer.step(x.mT, channels.usable, direction, steerer)
                angles = steerer.course.angles
            target, filters, staying = self.aiming.updated(state.target, state.filters, angles, direction, monitor)

            # The newest tap first: (batch, tap * mic, frame, freq)
            delayed = torch.cat([frames.narrow(2, self.taps - 1 - tap, BLOCK) for tap in range(self.taps)], 1)
            mixture, output = channels.of_reference(x).mT, (filters[:, :, None] * delayed).sum(1).mT
            power = channels.power * self.stft.window_energy
            unit = channels.of_reference(power)
            timeline = CausalTimeline(state.timeline, unit, audible, self.forget**audible * staying)
            features = Features(to_planes(x.mT * power.rsqrt()[..., None, None]), channels.usable, timeline)
            inputs, scale = features.towards(target.aim), unit.rsqrt()[:, None, None]
            feedback = features.feedback(scaled := output * scale, scaled, mixture * scale)
        prediction = self.network(self.network.embed(*inputs), timeline, feedback)
        with full_precision(samples):
            assert prediction.priors is not None
            (estimate, goal), presence = prediction.estimates(output, mixture), timeline.peak(prediction.speaking)
            logs = torch.cat([prediction.confidence, prediction.priors[..., 0].mT], 2)
            weights = spread_over_bins(logs.exp(), output.shape[1]).mT.contiguous()
            confidence, prior_frames = weights[:, :BLOCK], weights[:, BLOCK:]
            probability = presence.detach().sigmoid() * audible
            pace = (IDLE_PACE * audible).add(probability, alpha=1 - IDLE_PACE)
            fit = state.fit.updated(delayed, goal.mT, confidence, pace, self.forget**pace * staying)
            fit = when(~channels.usable.all(1), self._without_unusable, (fit, channels.usable), fit)
            power = torch.view_as_real(mixture.detach()).square().mean((1, 2, 3))
            return AdaptationState(
                filters=fit.filters(target.priors, prior_frames),
                presence=presence.where(audible > 0, ABSENT),
                estimate=estimate,
                fit=fit,
                monitor=monitor,
                gate=state.gate.updated(probability, power, audible),
                target=target,
                steerer=steerer,
                timeline=tuple(timeline.kept),
            )

    def _without_unusable(self, fit: RunningFit, usable: Tensor) -> RunningFit:
        return fit.without(~usable.repeat(1, self.taps))
