"""Training the pilot network on whole clips, by a loss on waveforms, through the separator's solve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from torchiva.extraction.passes import Refinement
from torchiva.networks.mask import MaskNetwork
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.module import Training, error_db, gains
from torchiva.training.scenes import Example

EARLIER_PASSES, PILOT, TREBLE, PRESENCE = 0.25, 0.25, 0.25, 2.0  # weights, beside 1 for the last pass's output


class ClipTraining(Training):
    network: MaskNetwork

    def forward(self, batch: Example) -> tuple[Tensor, dict[str, Tensor]]:
        """Negative SNR in dB of the outputs and pilots, plus the cross-entropy of presence.

        Where the target is silent only presence is scored, so the filters learn to take the nearest talker, which
        makes them tolerant of a wrong direction.
        """
        refinement, target = Refinement(batch.mixture, batch.positions, SAMPLE_RATE), batch.target
        passes = list(refinement.passes(self.network, batch.azimuth, batch.elevation, truncate=True))
        present = target.any(-1).to(target.dtype)
        loss = torch.zeros_like(present)
        for result in passes:
            signal = error_db(result.speech, target) + PILOT * error_db(result.pilot, target)
            signal = signal + TREBLE * error_db(result.speech.diff(), target.diff())
            presence = binary_cross_entropy_with_logits(result.presence, present, reduction="none")
            loss = loss + (signal * present + PRESENCE * presence) * (1 if result is passes[-1] else EARLIER_PASSES)
        speech, heard = passes[-1].speech, present > 0
        loss = loss.mean() + (self.judge(speech[heard], target[heard]) if heard.any() else 0)
        return loss, {"gain": gains(speech, batch), "presence": (passes[-1].presence > 0) == heard}

    def judge(self, speech: Tensor, target: Tensor) -> Tensor | float:
        """Override this to add a loss of your own on (batch, time), such as a recogniser's."""
        return 0.0
