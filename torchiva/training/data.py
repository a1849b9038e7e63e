"""The Lightning data module: which batches each process sees in each epoch."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.training.bank import SAMPLE_RATE, Responses, RoomBank
from torchiva.training.measured import read_measured_rooms, split_rooms
from torchiva.training.mixtures import Excerpts, Pieces
from torchiva.training.pairs import Pair, read_pairs, require_apart, split_pairs
from torchiva.training.phase_maps import PhaseMaps
from torchiva.training.recipe import Recipe
from torchiva.training.scenes import EXTRACTING, LOCALIZING, Example, Scenes
from torchiva.training.sources import FolderSource, Source, check_folders, synthetic_noise, synthetic_voice
from torchiva.weights import Network

VALIDATION_SECONDS, VALIDATION_ROOMS, VALIDATION_SEED = (8.0, 8.0), 96, 1
SYNTHETIC_NOISE = 0.3  # the share of noises that are synthesized, even where there are recorded ones


class SceneData(pl.LightningDataModule):
    """Every step has its own numbered batch, so a resumed run sees exactly what an unbroken one would.

    Sources come in twos: for training, and for validation. Making this module checks all their files.
    """

    def __init__(self, recipe: Recipe, network: Network) -> None:
        super().__init__()
        self.recipe, self.network = recipe, network
        array, cache = parse_array(recipe.array) if recipe.array else None, Path(recipe.cache)
        self.pairs = self._read_pairs(array)
        self.measured: tuple[list[Responses], list[Responses]] = [], []
        if recipe.measured and array:
            self.measured = split_rooms(read_measured_rooms(Path(recipe.measured), array))
        self.voices: tuple[Source, ...] = self._read_sounds("speech") or (synthetic_voice,) * 2
        self.noises = tuple(partial(_either, each) for each in self._read_sounds("noise")) or (synthetic_noise,) * 2
        self.odds = LOCALIZING if recipe.task == "directions" else EXTRACTING
        self.banks = [
            RoomBank(cache, size, seed, array, recipe.longest_rt60, recipe.highest_elevation)
            for seed, size in enumerate([recipe.rooms, min(recipe.rooms, VALIDATION_ROOMS)])
        ]

    def prepare_data(self) -> None:
        if self.recipe.simulates:
            self.banks[0].build()
        if not self.pairs[1]:
            self.banks[1].build()

    def training_scenes(self, replicas: int = 1) -> Scenes:
        recipe, sources = self.recipe, (self.banks[0], self.voices[0], self.noises[0])
        seconds, error = (recipe.seconds[0], recipe.seconds[1]), recipe.direction_error
        return Scenes(*sources, recipe.batch_size, seconds, recipe.seed, replicas, self.measured[0], error, self.odds)

    def validation_scenes(self) -> Scenes:
        sources, error = (self.banks[1], self.voices[1], self.noises[1]), self.recipe.direction_error
        return Scenes(*sources, 1, VALIDATION_SECONDS, VALIDATION_SEED, 1, self.measured[1], error, self.odds)

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        recipe, replicas = self.recipe, self.trainer.world_size
        batches = self._batches(self.training_scenes(replicas))
        if self.pairs[0]:
            own = Excerpts(self.pairs[0], recipe.batch_size, recipe.seconds, recipe.seed)
            batches = _Halves(own, batches) if recipe.simulates else own
        count = recipe.steps_per_epoch * recipe.accumulate * replicas
        return self._loader(batches, self.trainer.global_step // recipe.steps_per_epoch * count, count)

    def val_dataloader(self) -> DataLoader:
        if own := Pieces(self.pairs[1]):
            return self._loader(own, 0, len(own))
        return self._loader(self._batches(self.validation_scenes()), 0, self.recipe.validation_batches)

    def _read_pairs(self, array: MicArray | None) -> tuple[list[Pair], list[Pair]]:
        """The user's mixtures for training and for validation."""
        training, validation = (
            read_pairs(Path(manifest), array, Path(self.recipe.cache), self.recipe.dereverb) if manifest else []
            for manifest in (self.recipe.mixtures, self.recipe.validation)
        )
        if isinstance(self.network, PhaseMapCNN):
            for each in {pair.array for pair in training + validation}:
                self.network.require(each, SAMPLE_RATE)
        require_apart(training, validation)
        return split_pairs(training) if training and not validation else (training, validation)

    def _read_sounds(self, name: str) -> tuple[FolderSource, ...]:
        """For training and for validation, if the recipe has such folders."""
        folders = self.recipe.folders(name)
        check_folders(folders, Path(self.recipe.cache))
        return FolderSource.split(folders, name == "speech") if folders else ()

    def _batches(self, scenes: Scenes) -> Dataset:
        if self.recipe.task != "localizer":
            return scenes
        assert isinstance(self.network, PhaseMapCNN)
        return PhaseMaps(scenes.bank, self.network, scenes.batch_size, scenes.seed)

    def _loader(self, batches: Dataset, first: int, count: int) -> DataLoader:
        """This process's share of `count` batches, which is rounded up so that all have as many."""
        assert self.trainer is not None
        replicas = self.trainer.world_size
        indices = range(first + self.trainer.global_rank, first + count + -count % replicas, replicas)
        return DataLoader(batches, batch_size=None, sampler=indices, num_workers=self.recipe.workers)


class _Halves(Dataset[Example]):
    """Takes each batch from one of two sets, by the toss of a coin."""

    def __init__(self, *halves: Dataset[Example]) -> None:
        self.halves = halves

    def __getitem__(self, index: int) -> Example:
        return self.halves[np.random.default_rng(index).integers(2)][index]


def _either(recorded: Source, samples: int, rng: np.random.Generator) -> Tensor:
    return (synthetic_noise if rng.random() < SYNTHETIC_NOISE else recorded)(samples, rng)
