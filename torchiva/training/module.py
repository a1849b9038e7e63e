"""The Lightning wrapper that every task shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_optimizer import Muon
from torch import Tensor, nn

from torchiva.metrics import si_sdr
from torchiva.networks.mask import MaskNetwork
from torchiva.training.scenes import Example

WARM_UP_STEPS = 30
DECAY_SHARE = 0.7  # of all steps, over which the learning rate falls to zero
MAX_GRADIENT_NORM = 5.0
MAX_SKIPPED_IN_A_ROW = 50
CEILING = 1e-3  # errors 30 dB below the target stop mattering
COMPRESSION, COMPRESSION_FLOOR = 0.4, 1e-5  # an exponent, and a power beside the mixture's mean of 1
OUTPUT_LAYERS = ("head.weight", "presence.2.weight", "step.weight", "priors.weight", "sharpness.weight")
VALIDATION_LOSS = "validation_loss"


class Training(pl.LightningModule):
    """Trains `network` for `total_steps` optimizer steps.

    A task's `forward` maps a batch to its loss, and to named figures whose means are logged in validation. A
    figure is NaN where it does not apply. The loss in validation decides which weights are kept.
    """

    distance: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(self, network: nn.Module, learning_rate: float, total_steps: int) -> None:
        super().__init__()
        self.network, self.learning_rate, self.total_steps = network.train(), learning_rate, total_steps
        self.skipped_in_a_row = 0
        self.first_step = 0  # of the learning rate's rise and fall, which start again when a run is extended

    def listen(self, distance: Callable[[Tensor, Tensor], Tensor], weight: float) -> None:
        """Add a recogniser's `distance` to the loss on waveforms, at this `weight` beside 1 for their SNR."""
        self.distance, self.distance_weight = distance, weight

    def judge(self, speech: Tensor, target: Tensor) -> Tensor | float:
        """Override this to add a loss of your own on (batch, time). It sees the items that have a target."""
        return 0.0

    def judged(self, speech: Tensor, target: Tensor) -> Tensor | float:
        """The recogniser's loss and `judge`, as means over the whole batch. Items with no target add nothing."""
        heard = target.any(-1)
        loss = self.distance_weight * (self.distance(speech, target) * heard).mean() if self.distance else 0.0
        if type(self).judge is not Training.judge and heard.any():  # picking items makes a GPU wait
            loss = loss + self.judge(speech[heard], target[heard]) * heard.float().mean()
        return loss

    def training_step(self, batch: Any) -> Tensor:
        loss, _ = self(batch)
        self.log("loss", loss, prog_bar=True, on_step=True, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch: Any) -> None:
        loss, figures = self(batch)
        figures = {name: values[~values.isnan()] for name, values in figures.items()}
        for name, values in {VALIDATION_LOSS: loss, **figures}.items():
            mean = values.float().sum() / max(1, values.numel())
            self.log(name, mean, prog_bar=True, batch_size=values.numel(), sync_dist=True)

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
        hidden, others = list[Tensor](), list[Tensor]()
        for name, parameter in self.named_parameters():
            (hidden if parameter.ndim > 1 and not name.endswith(OUTPUT_LAYERS) else others).append(parameter)
        optimizer = Muon(
            [
                {"params": hidden, "use_muon": True, "lr": self.learning_rate, "weight_decay": 0.02},
                {"params": others, "use_muon": False, "lr": self.learning_rate / 5},
            ]
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self._rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["schedule"] = self.first_step, self.total_steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        first, total = checkpoint.get("schedule", (0, self.total_steps))
        self.first_step = first if total == self.total_steps else checkpoint["global_step"]

    def _rate_factor(self, step: int) -> float:
        done, steps = step - self.first_step, self.total_steps - self.first_step
        return rate_factor(done, done / steps)


def rate_factor(steps: int, progress: float) -> float:
    """The share of the peak learning rate after so many `steps`, which are this share of the run."""
    return min((steps + 1) / WARM_UP_STEPS, 1.0, (1 - progress) / DECAY_SHARE)


def error_db(estimate: Tensor, target: Tensor, scale: Tensor | None = None) -> Tensor:
    """The error's power along the last axis, in dB over that of `scale`, which is the target by default."""
    power = (target if scale is None else scale).square().mean(-1) + 1e-11
    return 10 * ((estimate - target).square().mean(-1) / power + CEILING).log10()


def spectral_error_db(estimate: Tensor, target: Tensor, scale: Tensor | None = None) -> Tensor:
    """As `error_db`, for spectrograms (batch, freq, frame)."""
    parts = (estimate, target, target if scale is None else scale)
    return error_db(*(torch.view_as_real(part).flatten(1) for part in parts))


def compressed(spectrogram: Tensor) -> Tensor:
    """With magnitudes to the power COMPRESSION, so that quiet cells count, as they do for listeners and recognisers."""
    power = spectrogram.real.square() + spectrogram.imag.square()
    return spectrogram * (power + COMPRESSION_FLOOR) ** ((COMPRESSION - 1) / 2)


def wanted(network: MaskNetwork, batch: Example) -> Tensor:
    """What this network is to extract."""
    return batch.direct if network.direct else batch.target


@torch.no_grad()
def gains(speech: Tensor, target: Tensor, batch: Example) -> Tensor:
    """The SI-SDR gains in dB, or NaN for the items that have no target."""
    return (si_sdr(speech, target) - si_sdr(batch.mixture[:, 0], target)).where(target.any(-1), torch.nan)
