"""Fine-tuning the localizer and the extractor together, by a loss on the waveform that the one aims the other at."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.geometry.steering import angles_of, unit_vector
from torchiva.localization.detections import REACH, detect
from torchiva.networks.localizer import LOOKAHEAD, LocalizerNetwork
from torchiva.networks.mask import MaskNetwork
from torchiva.training.clip_task import ClipTraining
from torchiva.training.directions_task import supervise
from torchiva.training.scenes import Example

SUPERVISION = 2.0  # the weight of the localizer's own loss, which keeps its probabilities true
STATED = 0.02  # the weight of the stated direction, which rules where the localizer hears nobody


class JointTraining(ClipTraining):
    def __init__(
        self, network: MaskNetwork, learning_rate: float, total_steps: int, localizer: LocalizerNetwork
    ) -> None:
        super().__init__(network, learning_rate, total_steps)
        self.localizer = localizer.train()

    def forward(self, batch: Example) -> tuple[Tensor, dict[str, Tensor]]:
        """The extractor is aimed at the mean of the detections near the stated direction, as a track would aim it."""
        losses, directions = [], []
        for item in zip(*batch, strict=True):
            example = Example(*(part[None] for part in item))
            loss, _, prediction, grid = supervise(self.localizer, example)
            slowness, strength = (part.flatten(0, 2) for part in detect(prediction.late[:, LOOKAHEAD:].sigmoid(), grid))
            stated = grid.slowness(unit_vector(example.azimuth, example.elevation))
            weights = strength[:, None] ** 3 * ((slowness - stated).norm(dim=-1, keepdim=True) < REACH)
            mean = ((weights * slowness).sum(0) + STATED * stated[0]) / (weights.sum() + STATED)
            losses.append(loss)
            directions.append(grid.unit_vector(mean))
        azimuth, elevation = angles_of(torch.stack(directions))
        loss, figures = super().forward(batch._replace(azimuth=azimuth, elevation=elevation))
        return loss + SUPERVISION * torch.stack(losses).mean(), figures | {
            "cross_entropy": torch.stack(losses).detach()
        }
