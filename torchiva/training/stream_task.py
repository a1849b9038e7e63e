"""Training the causal mask network, by running the very steps that a live stream takes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, max_pool1d, pad

from torchiva.core.precision import full_precision
from torchiva.networks.mask import MaskNetwork
from torchiva.streaming.adaptation import Adaptation
from torchiva.streaming.step import Step
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.module import Training, compressed, error_db, gains, spectral_error_db, wanted
from torchiva.training.scenes import Example

SETTLED, ESTIMATE, COMPRESSED, PRESENCE, ABSENT = 0.4, 0.4, 0.4, 4.0, 0.3  # weights, beside 1 for the whole output
HELD_BLOCKS = 5  # for which a talker still counts as present
ACTIVE = 0.02  # of the power of the target's loudest block


class StreamTraining(Training):
    network: MaskNetwork

    def forward(self, batch: Example) -> tuple[Tensor, dict[str, Tensor]]:
        """Negative SNR in dB, plus the cross-entropy of presence. With no target, the output should fall silent.

        The start rules the SNR of the whole clip, so each second's SNR is scored too.
        """
        adaptation = Adaptation(self.network, batch.positions, SAMPLE_RATE)
        stft, step = adaptation.stft, Step(adaptation, adaptation.stft.hop)
        speech, estimate, presence = _streamed(step, batch)
        with full_precision(speech):
            target = wanted(self.network, batch)
            present = target.any(-1, keepdim=True)
            scale = target.where(present, 3 * batch.mixture[:, 0])
            seconds = (part.unfold(-1, min(SAMPLE_RATE, part.shape[-1]), SAMPLE_RATE // 2) for part in (speech, target))
            frames = stft(torch.stack([speech, target, scale]))[..., : estimate.shape[-1]]
            signal = (
                error_db(speech, target, scale)
                + SETTLED * error_db(next(seconds), next(seconds), scale[:, None]).mean(-1)
                + ESTIMATE * spectral_error_db(estimate, *frames[1:])
                + COMPRESSED * spectral_error_db(*compressed(frames / stft.window_energy**0.5))
            )
            power = pad(target, (0, step.delay)).unfold(-1, adaptation.block, adaptation.block).square().mean(-1)
            active = max_pool1d(pad(power, (HELD_BLOCKS - 1, 0)), HELD_BLOCKS, 1) > ACTIVE * power.amax(-1, True)
            loss = (signal * torch.where(present[:, 0], 1, ABSENT)).mean()
            loss = loss + PRESENCE * binary_cross_entropy_with_logits(presence, active.to(presence.dtype))
        figures = {"gain": gains(speech, target, batch), "presence": (presence > 0) == active}
        return loss + self.judged(speech, target), figures


def _streamed(step: Step, batch: Example) -> tuple[Tensor, Tensor, Tensor]:
    """The output (batch, time), the masked estimate (batch, freq, frame), and the logits (batch, block) of presence."""
    direction = torch.stack([batch.azimuth, batch.elevation, torch.zeros_like(batch.azimuth)], 1)
    parts, estimates, presences = [], [], []
    for samples, state in step.through(pad(batch.mixture, (0, step.delay)), direction, step.start(len(direction)), 0):
        parts.append(samples)
        if samples.shape[-1] == step.block:
            estimates.append(state.learned.estimate)
            presences.append(state.learned.presence)
    return torch.cat(parts, -1)[:, step.delay :], torch.cat(estimates, -1), torch.stack(presences, -1)
