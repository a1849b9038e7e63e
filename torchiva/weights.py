"""The pilot network's weights file: safetensors, with its settings as JSON under one metadata key."""

from __future__ import annotations

import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from torchiva.files import atomic_path
from torchiva.pilots.bands import HOP_SECONDS
from torchiva.pilots.network import PilotNetwork

FORMAT_VERSION = 1
KEY = "torchiva"


def shipped_weights() -> Path:
    """The default weights: inside the package when it is installed, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "checkpoints"
    return (folder if folder.is_dir() else package.parent / "checkpoints") / "pilot.safetensors"


def save_network(network: PilotNetwork, path: str | PathLike[str], recipe: dict[str, Any]) -> None:
    """Write `network`, with the `recipe` that trained it."""
    header = {
        "format": FORMAT_VERSION,
        "network": {"widths": network.widths, "passes": network.passes},
        "stft": {"window": "hann", "frame_seconds": 2 * HOP_SECONDS, "hop_seconds": HOP_SECONDS},
        "recipe": recipe,
    }
    tensors = {name: tensor.float().cpu().contiguous() for name, tensor in network.state_dict().items()}
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(save(tensors, {KEY: json.dumps(header)}))


def load_network(path: str | PathLike[str] | None = None) -> PilotNetwork:
    """Read the network at `path`, or the shipped one, in evaluation mode."""
    path = shipped_weights() if path is None else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file at {path}")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[KEY])
            if header["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has weights format {header['format']}, but this torchiva reads up to {FORMAT_VERSION}: "
                    "upgrade torchiva"
                )
            with torch.random.fork_rng([]):  # building the layers must not move the caller's random sequence
                network = PilotNetwork(**header["network"])
            network.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not a torchiva weights file") from error
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ValueError(f"{path} is damaged: it holds NaN or infinite weights")
    return network.eval()
