"""Weights files: safetensors, with the network's kind and settings as JSON under one metadata key."""

from __future__ import annotations

import json
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from torchiva.io.files import atomic_path
from torchiva.networks.bands import HOP_SECONDS
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.phase_map import PhaseMapCNN

FORMAT_VERSION = 1
KEY = "torchiva"
USES = {"pilot": "Extractor", "stream": "Extractor.stream", "localizer": "InformedIVA"}

Network = MaskNetwork | PhaseMapCNN


def shipped_weights(name: str = "pilot") -> Path:
    """A default file: inside the package when it is installed, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "checkpoints"
    return (folder if folder.is_dir() else package.parent / "checkpoints") / f"{name}.safetensors"


def save_network(network: Network, path: str | PathLike[str], kind: str, recipe: dict[str, Any]) -> None:
    """Write `network`, with its `kind` (a key of USES) and the `recipe` that trained it."""
    hop = network.stft.hop / network.sample_rate if isinstance(network, PhaseMapCNN) else HOP_SECONDS
    stft = {"window": "hann", "frame_seconds": 2 * hop, "hop_seconds": hop}
    header = {"format": FORMAT_VERSION, "kind": kind, "network": network.settings(), "stft": stft, "recipe": recipe}
    dtype = torch.half if kind == "localizer" else torch.float
    tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in network.state_dict().items()}
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(save(tensors, {KEY: json.dumps(header)}))


def load_network(path: str | PathLike[str] | None = None, kind: str = "pilot") -> MaskNetwork:
    """The pilot network at `path`, or the shipped one, for clips ("pilot") or for streams ("stream")."""
    return cast(MaskNetwork, read_weights(path or shipped_weights(kind), [kind]))


def load_localizer(path: str | PathLike[str] | None = None) -> PhaseMapCNN:
    """The phase-map CNN at `path`, or the shipped one that was trained on noise alone."""
    return cast(PhaseMapCNN, read_weights(path or shipped_weights("localizer"), ["localizer"]))


def read_weights(path: str | PathLike[str], kinds: list[str]) -> Network:
    """The network in a file that must be of one of these `kinds`, in evaluation mode."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no weights file at {path}")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[KEY])
            if header["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has weights format {header['format']}, but this torchiva reads up to {FORMAT_VERSION}: "
                    "upgrade torchiva"
                )
            if header["kind"] not in kinds:
                raise ValueError(f"{path} holds weights for {USES[header['kind']]}, not for {USES[kinds[0]]}")
            with torch.random.fork_rng([]):  # building the layers must not move the caller's random sequence
                network: Network = (PhaseMapCNN if "localizer" in kinds else MaskNetwork)(**header["network"])
            network.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not a torchiva weights file") from error
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ValueError(f"{path} is damaged: it holds NaN or infinite weights")
    return network.eval()
