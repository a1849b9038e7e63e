"""Training the phase-map CNN: on frames of noise, and then on speech through the unrolled separator."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

from torchiva.core.precision import full_precision
from torchiva.extraction.informed import InformedIVA
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.pilots import oracle_activity
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.module import Training, error_db, gains
from torchiva.training.phase_maps import Frames
from torchiva.training.scenes import Example

DOMINANCE = 30.0  # beside 1 for each dB


class LocalizerTraining(Training):
    network: PhaseMapCNN

    def forward(self, batch: Frames) -> tuple[Tensor, dict[str, Tensor]]:
        """The cross-entropy over directions, and whether each frame's likeliest direction is one of its two."""
        logits = self.network.logits(batch.phases).float()
        loss = binary_cross_entropy_with_logits(logits, batch.labels) * logits.shape[1]
        return loss, {"accuracy": batch.labels.gather(1, logits.argmax(1, keepdim=True))}


class InformedTraining(Training):
    network: PhaseMapCNN

    def forward(self, batch: Example) -> tuple[Tensor, dict[str, Tensor]]:
        """Negative SNR in dB of one causal pass, plus the error in saying in which frames the target dominates.

        The gradient through hundreds of updates is noisy, and the second term steadies it.
        """
        module = InformedIVA(self.network.array, SAMPLE_RATE, self.network)
        speech, probability = module.analyze(batch.mixture, batch.azimuth)
        with full_precision(speech):
            target = module.stft(batch.target)
            dominant = oracle_activity(target, module.stft(batch.mixture[:, 0]) - target)
            loss = (error_db(speech, batch.target) * batch.target.any(-1)).mean()
            loss = loss + DOMINANCE * binary_cross_entropy(0.01 + 0.98 * probability, dominant)
        return loss, {"gain": gains(speech, batch.target, batch)}
