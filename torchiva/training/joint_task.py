"""Fine-tuning the localizer and the extractor together, by a loss on the waveform that the one aims the other at."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.channels.repair import repair
from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import angles_of, unit_vector
from torchiva.localization.detections import REACH, detect, speech_map
from torchiva.networks.localizer import LOOKAHEAD, LocalizerNetwork
from torchiva.networks.mask import MaskNetwork
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.clip_task import ClipTraining
from torchiva.training.directions_task import supervise
from torchiva.training.mixtures import knows_all_talkers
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
        items = [Example(*(part[None] for part in item)) for item in zip(*batch, strict=True)]
        losses, directions = map(torch.stack, zip(*map(self._localize, items), strict=True))
        azimuth, elevation = angles_of(directions)
        loss, figures = super().forward(batch._replace(azimuth=azimuth, elevation=elevation))
        supervised = {"cross_entropy": losses.detach()} if knows_all_talkers(batch) else {}
        return loss + SUPERVISION * losses.mean(), figures | supervised

    def _localize(self, item: Example) -> tuple[Tensor, Tensor]:
        """The localizer's own loss for a batch of one, and the direction (3,) in which it finds the target."""
        if knows_all_talkers(item):
            loss, _, prediction, grid = supervise(self.localizer, item)
            probability = prediction.late[:, LOOKAHEAD:].sigmoid()
        else:
            array, repaired = MicArray(item.positions[0]), repair(item.mixture, item.positions, SAMPLE_RATE)
            probability, grid = speech_map(self.localizer, repaired, array, SAMPLE_RATE), array.grid
            loss = probability.new_zeros(())
        slowness, strength = (part.flatten(0, 2) for part in detect(probability, grid))
        stated = grid.slowness(unit_vector(item.azimuth, item.elevation))
        weights = strength[:, None] ** 3 * ((slowness - stated).norm(dim=-1, keepdim=True) < REACH)
        mean = ((weights * slowness).sum(0) + STATED * stated[0]) / (weights.sum() + STATED)
        return loss, grid.unit_vector(mean)
