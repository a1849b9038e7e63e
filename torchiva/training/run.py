"""One training run, from a recipe to a weights file."""

from __future__ import annotations

import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from torchiva.core.devices import choose_device
from torchiva.geometry.spec import parse_array
from torchiva.io.files import atomic_path
from torchiva.networks.localizer import LocalizerNetwork
from torchiva.networks.mask import OVERSAMPLING, MaskNetwork
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.callbacks import BestWeights, Listening, Seeding
from torchiva.training.clip_task import ClipTraining
from torchiva.training.data import SceneData
from torchiva.training.directions_task import DirectionsTraining
from torchiva.training.joint_task import JointTraining
from torchiva.training.localizer_task import InformedTraining, LocalizerTraining
from torchiva.training.module import Training
from torchiva.training.recipe import Recipe
from torchiva.training.stream_task import StreamTraining
from torchiva.weights import Network, read_weights, shipped_weights

TASKS: dict[str, type[Training]] = {
    "joint": JointTraining,
    "directions": DirectionsTraining,
    "pilot": ClipTraining,
    "stream": StreamTraining,
    "localizer": LocalizerTraining,
    "informed": InformedTraining,
}
EQUALIZER = 40  # channels, in networks that dereverberate clips
LONGER = 2 * OVERSAMPLING  # in the last pass of those that do not: frames of 1,024 ms
RECORD = "recipe.json"
FREE_ON_RESUME = ("out", "cache", "workers", "accelerator")  # these do not change the result


def train(recipe: Recipe, callbacks: list[pl.Callback] | None = None, task: type[Training] | None = None) -> Path:
    """Train, carrying on from the last finished epoch in `recipe.out`, and return the file of the best weights.

    `task` takes the place of the recipe's own Lightning module.
    """
    out = Path(recipe.out)
    checkpoint, weights = out / "last.ckpt", out / f"{recipe.task}.safetensors"
    _require_same_run(recipe, checkpoint, weights)
    torch.manual_seed(recipe.seed)
    networks, extras = {recipe.task: initial_network(recipe)}, {}
    if recipe.task == "joint":
        localizer = read_weights(_file(recipe.localizer_init, "directions"), ["directions"])
        networks["directions"] = extras["localizer"] = localizer
    trainer = _trainer(recipe, networks, checkpoint, callbacks or [])
    data = SceneData(recipe, networks[recipe.task])
    if trainer.is_global_zero:
        out.mkdir(parents=True, exist_ok=True)
        with atomic_path(out / RECORD) as record:
            record.write_text(json.dumps(_settings(recipe), indent=2))
    module = training_module(recipe, networks[recipe.task], task, **extras)
    trainer.fit(module, data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    return weights


def training_module(recipe: Recipe, network: Network, task: type[Training] | None = None, **extras: Any) -> Training:
    steps = recipe.epochs * recipe.steps_per_epoch
    module = (task or TASKS[recipe.task])(network, recipe.learning_rate, steps, **extras)
    if recipe.recogniser:
        from torchiva.training.recogniser import Recogniser  # only this setting needs transformers

        dtype = torch.bfloat16 if "bf16" in recipe.precision else torch.float32
        module.listen(Recogniser(recipe.recogniser, dtype).distance, recipe.recogniser_weight)
    return module


def _trainer(recipe: Recipe, networks: dict[str, Network], checkpoint: Path, extra: list[pl.Callback]) -> pl.Trainer:
    saving = ModelCheckpoint(recipe.out, checkpoint.stem, enable_version_counter=False)
    callbacks = [TQDMProgressBar(), Seeding(recipe.seed), BestWeights(networks, recipe), saving, *extra]
    loggers: list[Logger] = [CSVLogger(recipe.out, "logs")]
    if find_spec("tensorboard"):
        loggers.append(board := TensorBoardLogger(recipe.out, "tensorboard", version="", default_hp_metric=False))
        if recipe.task not in ("directions", "localizer"):
            callbacks.append(Listening(board, networks[recipe.task]))
    try:
        return pl.Trainer(
            accelerator=choose_device(None).type if recipe.accelerator in ("auto", "mps") else recipe.accelerator,
            devices=recipe.devices,
            precision=cast(Any, recipe.precision),
            max_epochs=recipe.epochs,
            accumulate_grad_batches=recipe.accumulate,
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            num_sanity_val_steps=0 if checkpoint.exists() else -1,  # the whole validation, before the first step
            log_every_n_steps=min(50, recipe.steps_per_epoch),
            enable_model_summary=False,
            logger=loggers,
            callbacks=callbacks,
        )
    except (MisconfigurationException, ModuleNotFoundError) as error:
        raise ValueError(f"accelerator={recipe.accelerator} devices={recipe.devices}: {error}") from error


def initial_network(recipe: Recipe) -> Network:
    array = parse_array(recipe.array) if recipe.array else None
    if recipe.init is None:
        if recipe.kind == "directions":
            return LocalizerNetwork(tuple(recipe.widths))
        if array and recipe.kind == "localizer":
            return PhaseMapCNN(array.positions, SAMPLE_RATE, recipe.widths, recipe.resolution, recipe.dropout)
        return _mask_network(recipe)
    path = _file(recipe.init, f"{recipe.kind}-direct" if recipe.dereverb else recipe.kind)
    network = read_weights(path, ["stream", "pilot"] if recipe.kind == "stream" else [recipe.kind])
    if list(network.widths) != recipe.widths:
        raise ValueError(f"init has widths {list(network.widths)}, not {recipe.widths}: add init=null to start afresh")
    if isinstance(network, MaskNetwork):
        fresh = _mask_network(recipe)
        fresh.load_state_dict(network.state_dict(), strict=False)  # a stream may start from the weights for clips
        return fresh
    if array and isinstance(network, PhaseMapCNN):
        network.require(array, SAMPLE_RATE)
        network.dropout.p = recipe.dropout
    return network


def _mask_network(recipe: Recipe) -> MaskNetwork:
    is_live = recipe.kind == "stream"
    equalizer = EQUALIZER if recipe.dereverb and not is_live else 0
    oversampling = OVERSAMPLING if recipe.dereverb or is_live else LONGER
    return MaskNetwork(tuple(recipe.widths), recipe.passes, is_live, recipe.dereverb, equalizer, oversampling)


def _file(init: str, shipped: str) -> Path:
    return shipped_weights(shipped) if init == "shipped" else Path(init)


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {name: value for name, value in asdict(recipe).items() if name not in FREE_ON_RESUME}


def _require_same_run(recipe: Recipe, checkpoint: Path, weights: Path) -> None:
    """Refuse to continue or overwrite a run that had other settings. One with a checkpoint may get more epochs."""
    if not (checkpoint.exists() or weights.exists()):
        return
    record = checkpoint.with_name(RECORD)
    earlier = json.loads(record.read_text()) if record.exists() else {}
    if checkpoint.exists():
        earlier["epochs"] = max(recipe.epochs, earlier.get("epochs", 0))
    if changed := [name for name, value in _settings(recipe).items() if earlier.get(name) != value]:
        raise ValueError(
            f"{recipe.out} holds a run with another {', '.join(changed)}: choose a new folder with out=..."
        )
