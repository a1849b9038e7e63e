"""Training the mask network on whole clips, by a loss on waveforms, through the Wiener fit."""

from __future__ import annotations

import math

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from torchiva.core.precision import full_precision
from torchiva.extraction.passes import Analysis
from torchiva.networks.mask import MaskNetwork
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.module import Training, compressed, error_db, gains, spectral_error_db, wanted
from torchiva.training.scenes import Example

# Weights, beside 1 for the SNR of the last pass's output
EARLIER_PASSES, ESTIMATE, COMPRESSED, PRESENCE, SPEAKING = 0.2, 0.25, 0.7, 2.0, 2.0


class ClipTraining(Training):
    network: MaskNetwork

    def forward(self, batch: Example) -> tuple[Tensor, dict[str, Tensor]]:
        """Negative SNR in dB of the outputs and estimates, plus the cross-entropy of presence, in all and by frame.

        Where the target is silent only presence is scored, so the filters learn to take the nearest talker, which
        makes them tolerant of a wrong direction.
        """
        analysis, target = Analysis(batch.mixture, batch.positions, SAMPLE_RATE), wanted(self.network, batch)
        passes = list(analysis.passes(self.network, batch.azimuth, batch.elevation, truncate=True))
        heard = target.any(-1)
        present, loss = heard.to(target.dtype), target.new_zeros(())
        with full_precision(target):
            spectrogram, speech = analysis.short(target / analysis.scale), passes[-1].speech
            for result in passes:
                signal = error_db(result.speech, target) + ESTIMATE * spectral_error_db(result.estimate, spectrogram)
                presence = binary_cross_entropy_with_logits(result.presence, present)
                speaking = binary_cross_entropy_with_logits(result.speaking, batch.speaking[:, 0])
                total = (signal * present).mean() + PRESENCE * presence + SPEAKING * speaking
                loss = loss + total * (1 if result is passes[-1] else EARLIER_PASSES)
            quiet = spectral_error_db(*map(compressed, (analysis.short(speech / analysis.scale), spectrogram)))
        loss = loss + COMPRESSED * (quiet * present).mean() + self.judged(speech, target)
        figures = {"compressed": quiet.where(heard, math.nan), "presence": (passes[-1].presence > 0) == heard}
        return loss, {"gain": gains(speech, target, batch), **figures}
