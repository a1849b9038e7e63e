"""Training the phase-map CNN: on frames of noise, and then on speech through the unrolled separator."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from torchiva.informed import InformedIVA
from torchiva.localization.cnn import PhaseMapCNN

from .bank import SAMPLE_RATE
from .module import Training, error_db, gains
from .phase_maps import Frames
from .scenes import Example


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
        """Negative SNR in dB of one causal pass, where there is a target."""
        speech = InformedIVA(self.network.array, SAMPLE_RATE, self.network)(batch.mixture, batch.azimuth)
        return (error_db(speech, batch.target) * batch.target.any(-1)).mean(), {"gain": gains(speech, batch)}
