"""The Lightning wrapper around the pilot network."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_optimizer import Muon
from torch import Tensor

from torchiva.metrics import si_sdr
from torchiva.pilots.network import PilotNetwork
from torchiva.refinement import Pass, Refinement

from .bank import SAMPLE_RATE
from .loss import extraction_loss
from .scenes import Example

WARM_UP_STEPS = 30
DECAY_SHARE = 0.7  # of all steps, over which the learning rate falls to zero
MAX_GRADIENT_NORM = 5.0
MAX_SKIPPED_IN_A_ROW = 50


class PilotTraining(pl.LightningModule):
    """Trains `network` through the separator, for `total_steps` optimizer steps."""

    def __init__(self, network: PilotNetwork, learning_rate: float, total_steps: int) -> None:
        super().__init__()
        self.network, self.learning_rate, self.total_steps = network.train(), learning_rate, total_steps
        self.skipped_in_a_row = 0

    def forward(self, batch: Example) -> list[Pass]:
        refinement = Refinement(batch.mixture, batch.positions, SAMPLE_RATE)
        return list(refinement.passes(self.network, batch.azimuth, batch.elevation, truncate=True))

    def training_step(self, batch: Example) -> Tensor:
        loss = extraction_loss(self(batch), batch.target)
        self.log("loss", loss, prog_bar=True, on_step=True, on_epoch=True, batch_size=len(batch.target))
        return loss

    def validation_step(self, batch: Example) -> None:
        """Logs the mean SI-SDR gain in dB where the target is present, and how often presence is judged rightly."""
        result, present = self(batch)[-1], batch.target.any(-1)
        gain = si_sdr(result.speech, batch.target) - si_sdr(batch.mixture[:, 0], batch.target)
        right = ((result.presence > 0) == present).float().mean()
        self.log("gain", gain.where(present, 0).mean(), prog_bar=True, batch_size=int(present.sum()), sync_dist=True)
        self.log("presence", right, prog_bar=True, batch_size=len(present), sync_dist=True)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        """Clip, and drop a non-finite step. The gradients are averaged by now, so all processes agree."""
        finite = torch.nn.utils.clip_grad_norm_(self.parameters(), MAX_GRADIENT_NORM).isfinite()
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        self.log("skipped", float(not finite), on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        if not finite:
            self.zero_grad(set_to_none=True)
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise FloatingPointError(f"{self.skipped_in_a_row} steps in a row had non-finite gradients")

    def configure_optimizers(self) -> Any:
        """Muon for the hidden layers' weights, and Adam for the biases and the outputs."""
        outputs = (self.network.head.weight, self.network.presence[-1].weight)
        hidden = [p for p in self.parameters() if p.ndim > 1 and not any(p is output for output in outputs)]
        others = [p for p in self.parameters() if not any(p is weight for weight in hidden)]
        optimizer = Muon(
            [
                {"params": hidden, "use_muon": True, "lr": self.learning_rate, "weight_decay": 0.02},
                {"params": others, "use_muon": False, "lr": self.learning_rate / 5},
            ]
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self._rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _rate_factor(self, step: int) -> float:
        return min((step + 1) / WARM_UP_STEPS, 1.0, (1 - step / self.total_steps) / DECAY_SHARE)
