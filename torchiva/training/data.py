"""The Lightning data module: which batches each process sees in each epoch."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torchiva.geometry.spec import parse_array
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.training.bank import RoomBank
from torchiva.training.measured import read_measured_rooms
from torchiva.training.phase_maps import PhaseMaps
from torchiva.training.recipe import Recipe
from torchiva.training.scenes import EXTRACTING, LOCALIZING, Scenes
from torchiva.training.sources import FolderSource, Source, synthetic_noise, synthetic_voice
from torchiva.weights import Network

VALIDATION_SECONDS = (8.0, 8.0)
SYNTHETIC_NOISE = 0.3  # the share of noises that are synthesized, even where there are recorded ones


class SceneData(pl.LightningDataModule):
    """Every step has its own numbered batch, so a resumed run sees exactly what an unbroken one would."""

    def __init__(self, recipe: Recipe, network: Network) -> None:
        super().__init__()
        self.recipe, self.network = recipe, network
        array = parse_array(recipe.array) if recipe.array else None
        self.measured = read_measured_rooms(Path(recipe.measured), array) if recipe.measured and array else []
        self.voices = FolderSource.split(recipe.folders("speech"), True) if recipe.speech else (synthetic_voice,) * 2
        self.noises: tuple[Source, ...] = (synthetic_noise,) * 2
        if recipe.noise:
            self.noises = tuple(partial(_either, each) for each in FolderSource.split(recipe.folders("noise"), False))
        self.odds = LOCALIZING if recipe.task == "directions" else EXTRACTING
        self.banks = (
            RoomBank(Path(recipe.cache), recipe.rooms, 0, array, recipe.longest_rt60, recipe.highest_elevation),
            RoomBank(
                Path(recipe.cache), min(recipe.rooms, 96), 1, array, recipe.longest_rt60, recipe.highest_elevation
            ),
        )

    def prepare_data(self) -> None:
        for bank in self.banks:
            bank.build()

    def training_scenes(self, replicas: int = 1) -> Scenes:
        recipe, sources = self.recipe, (self.banks[0], self.voices[0], self.noises[0])
        seconds, error = (recipe.seconds[0], recipe.seconds[1]), recipe.direction_error
        return Scenes(*sources, recipe.batch_size, seconds, recipe.seed, replicas, self.measured, error, self.odds)

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        recipe, replicas = self.recipe, self.trainer.world_size
        scenes = self.training_scenes(replicas)
        count = recipe.steps_per_epoch * recipe.accumulate * replicas
        first = self.trainer.global_step // recipe.steps_per_epoch * count
        return self._loader(scenes, range(first + self.trainer.global_rank, first + count, replicas))

    def val_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        replicas = self.trainer.world_size
        scenes = Scenes(
            self.banks[1],
            self.voices[1],
            self.noises[1],
            1,
            VALIDATION_SECONDS,
            1,
            measured=self.measured,
            direction_error=self.recipe.direction_error,
            odds=self.odds,
        )
        count = -(-self.recipe.validation_batches // replicas) * replicas
        return self._loader(scenes, range(self.trainer.global_rank, count, replicas))

    def _loader(self, scenes: Scenes, indices: range) -> DataLoader:
        batches: Dataset = scenes
        if self.recipe.task == "localizer":
            assert isinstance(self.network, PhaseMapCNN)
            batches = PhaseMaps(scenes.bank, self.network, scenes.batch_size, scenes.seed)
        return DataLoader(batches, batch_size=None, sampler=indices, num_workers=self.recipe.workers)


def _either(recorded: Source, samples: int, rng: np.random.Generator) -> Tensor:
    return (synthetic_noise if rng.random() < SYNTHETIC_NOISE else recorded)(samples, rng)
