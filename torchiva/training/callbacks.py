"""What a run does beside training: it keeps its best weights, seeds each step, and gives TensorBoard audio."""

from __future__ import annotations

import copy
import math
import random
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor

from torchiva.extraction.extractor import Extractor
from torchiva.extraction.informed import InformedIVA
from torchiva.geometry.array import MicArray
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.module import VALIDATION_LOSS, wanted
from torchiva.training.recipe import KINDS, Recipe
from torchiva.training.scenes import Example
from torchiva.weights import Network, save_network

CLIPS_HEARD = 3  # of each validation


class BestWeights(pl.Callback):
    """Writes the `networks`, which are named by task, as they were when the validation loss was lowest.

    The starting weights compete too, so a run never writes worse ones.
    """

    def __init__(self, networks: dict[str, Network], recipe: Recipe) -> None:
        self.networks, self.recipe = networks, recipe
        self.best: dict[str, Network] = {}
        self.start_loss, self.loss, self.epoch = math.nan, math.inf, 0

    def on_validation_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        loss = float(trainer.callback_metrics[VALIDATION_LOSS])
        if trainer.sanity_checking:
            self.start_loss = loss
            for logger in trainer.loggers:
                logger.log_metrics({name: float(value) for name, value in trainer.callback_metrics.items()}, 0)
        if loss < self.loss or not self.best:
            self.best, self.loss = copy.deepcopy(self.networks), math.inf if math.isnan(loss) else loss
            self.epoch = 0 if trainer.sanity_checking else trainer.current_epoch + 1
            if trainer.is_global_zero and self.epoch:
                self._write(self.best, Path(self.recipe.out))

    def on_fit_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        if not trainer.is_global_zero or not self.best:
            return
        self._write(self.best, Path(self.recipe.out))
        self._write(self.networks, Path(self.recipe.out) / "last")
        if self.epoch:
            print(f"Validation loss: {self.start_loss:.3f} at the start, and {self.loss:.3f} after epoch {self.epoch}")
        else:
            warnings.warn(
                f"no epoch beat the starting validation loss of {self.start_loss:.3f}, so the weights file holds the "
                "starting weights: try a lower learning_rate, or more steps",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        weights = {name: network.state_dict() for name, network in self.best.items()}
        return {"weights": weights, "start_loss": self.start_loss, "loss": self.loss, "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start_loss, self.loss, self.epoch = state["start_loss"], state["loss"], state["epoch"]
        self.best = copy.deepcopy(self.networks)
        for name, network in self.best.items():
            network.load_state_dict(state["weights"][name])

    def _write(self, networks: dict[str, Network], folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, network in networks.items():
            save_network(network, folder / f"{name}.safetensors", KINDS[name], self.recipe.shareable())


class Seeding(pl.Callback):
    """Seeds torch, NumPy and Python from each batch's number, so a resumed run draws what an unbroken one would."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: pl.Trainer, _: pl.LightningModule, batch: Any, index: int) -> None:
        self._seed(trainer.current_epoch + 1, index, trainer.global_rank)

    def on_validation_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, index: int, *__: Any) -> None:
        self._seed(0, index, trainer.global_rank)

    def _seed(self, *numbers: int) -> None:
        seed = int(np.random.SeedSequence([self.seed, *numbers]).generate_state(1)[0])
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)


class Listening(pl.Callback):
    """Logs what the product makes of the first validation clips, beside their mixtures and targets."""

    def __init__(self, logger: TensorBoardLogger, network: Network) -> None:
        self.logger, self.network = logger, network

    def on_validation_batch_end(self, trainer: pl.Trainer, _: Any, __: Any, batch: Any, index: int, *___: Any) -> None:
        if not trainer.is_global_zero or index >= CLIPS_HEARD:
            return
        mixture, sounds = batch.mixture[0, 0], {"output": self._extracted(batch)}
        if trainer.sanity_checking:
            target = wanted(self.network, batch) if isinstance(self.network, MaskNetwork) else batch.target
            sounds |= {"mixture": mixture, "target": target[0]}
        for name, sound in sounds.items():
            levelled = (sound.float() / (1.5 * mixture.abs().max())).nan_to_num().clamp(-1, 1)
            self.logger.experiment.add_audio(f"clip {index + 1}/{name}", levelled, trainer.global_step, SAMPLE_RATE)

    def _extracted(self, batch: Example) -> Tensor:
        network, mixture, azimuth, elevation = self.network, batch.mixture[0], batch.azimuth[0], batch.elevation[0]
        if isinstance(network, PhaseMapCNN):
            return InformedIVA(network.array, SAMPLE_RATE, network)(mixture, azimuth)
        assert isinstance(network, MaskNetwork)
        extractor = Extractor(MicArray(batch.positions[0]), SAMPLE_RATE, network)
        if network.priors is None:
            return extractor(mixture, azimuth, elevation=elevation)
        stream = extractor.stream(azimuth, elevation, weights=network)
        return torch.cat([stream.push(mixture), stream.flush()])
