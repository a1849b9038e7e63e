"""One training run, from a recipe to a weights file."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger

from torchiva.core.devices import choose_device
from torchiva.geometry.spec import parse_array
from torchiva.networks.localizer import LocalizerNetwork
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.clip_task import ClipTraining
from torchiva.training.data import SceneData
from torchiva.training.directions_task import DirectionsTraining
from torchiva.training.joint_task import JointTraining
from torchiva.training.localizer_task import InformedTraining, LocalizerTraining
from torchiva.training.module import Training
from torchiva.training.recipe import Recipe
from torchiva.training.stream_task import StreamTraining
from torchiva.weights import Network, read_weights, save_network, shipped_weights

TASKS: dict[str, type[Training]] = {
    "joint": JointTraining,
    "directions": DirectionsTraining,
    "pilot": ClipTraining,
    "stream": StreamTraining,
    "localizer": LocalizerTraining,
    "informed": InformedTraining,
}
FREE_ON_RESUME = ("out", "cache", "workers", "accelerator")  # these do not change the result


def train(recipe: Recipe, callbacks: list[pl.Callback] | None = None, task: type[Training] | None = None) -> Path:
    """Train, carrying on from the last finished epoch in `recipe.out`, and return the weights file.

    `task` takes the place of the recipe's own Lightning module.
    """
    out = Path(recipe.out)
    checkpoint, weights = out / "last.ckpt", out / f"{recipe.task}.safetensors"
    torch.manual_seed(recipe.seed)
    network = _initial_network(recipe)
    data = SceneData(recipe, network)
    saving = ModelCheckpoint(out, checkpoint.stem, enable_version_counter=False)
    trainer = pl.Trainer(
        accelerator=choose_device(None).type if recipe.accelerator in ("auto", "mps") else recipe.accelerator,
        devices=recipe.devices,
        precision=cast(Any, recipe.precision),
        max_epochs=recipe.epochs,
        accumulate_grad_batches=recipe.accumulate,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        log_every_n_steps=min(50, recipe.steps_per_epoch),
        enable_model_summary=False,
        logger=CSVLogger(out, "logs"),
        callbacks=[TQDMProgressBar(), saving, *(callbacks or [])],
    )
    if trainer.is_global_zero:
        _claim(out, recipe, resuming=checkpoint.exists())
    extras = (
        {"localizer": read_weights(_file(recipe.localizer_init, "directions"), ["directions"])}
        if recipe.task == "joint"
        else {}
    )
    steps = recipe.epochs * recipe.steps_per_epoch
    module = (task or TASKS[recipe.task])(network, recipe.learning_rate, steps, **extras)
    trainer.fit(module, data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    if trainer.is_global_zero:
        save_network(network, weights, recipe.kind, recipe.shareable())
        for localizer in extras.values():
            save_network(localizer, out / "directions.safetensors", "directions", recipe.shareable())
    return weights


def _initial_network(recipe: Recipe) -> Network:
    array = parse_array(recipe.array) if recipe.array else None
    if recipe.init is None:
        if recipe.kind == "directions":
            return LocalizerNetwork(tuple(recipe.widths))
        if array and recipe.kind == "localizer":
            return PhaseMapCNN(array.positions, SAMPLE_RATE, recipe.widths, recipe.resolution, recipe.dropout)
        return MaskNetwork(tuple(recipe.widths), recipe.passes, recipe.kind == "stream", recipe.dereverb)
    path = _file(recipe.init, f"{recipe.kind}-direct" if recipe.dereverb else recipe.kind)
    network = read_weights(path, ["stream", "pilot"] if recipe.kind == "stream" else [recipe.kind])
    if list(network.widths) != recipe.widths:
        raise ValueError(f"init has widths {list(network.widths)}, not {recipe.widths}: add init=null to start afresh")
    if isinstance(network, MaskNetwork):
        fresh = MaskNetwork(network.widths, recipe.passes, recipe.kind == "stream", recipe.dereverb)
        fresh.load_state_dict(network.state_dict(), strict=False)  # a stream may start from the weights for clips
        return fresh
    if array and isinstance(network, PhaseMapCNN):
        network.require(array, SAMPLE_RATE)
    return network


def _file(init: str, shipped: str) -> Path:
    return shipped_weights(shipped) if init == "shipped" else Path(init)


def _claim(out: Path, recipe: Recipe, resuming: bool) -> None:
    """Record the settings in `out`, and refuse to continue or overwrite a run that had other ones."""
    record = out / "recipe.json"
    settings = {name: value for name, value in asdict(recipe).items() if name not in FREE_ON_RESUME}
    if resuming or (out / f"{recipe.task}.safetensors").exists():
        earlier = json.loads(record.read_text()) if record.exists() else {}
        if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
            raise ValueError(f"{out} holds a run with another {', '.join(changed)}: choose a new folder with out=...")
    else:
        out.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(settings, indent=2))
