"""Weights files: safetensors, with the network's kind and settings as JSON under one metadata key."""

from __future__ import annotations

import json
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from torchiva.core.stft import HOP_SECONDS
from torchiva.io.files import atomic_path
from torchiva.networks.localizer import LocalizerNetwork
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.phase_map import PhaseMapCNN

FORMAT_VERSION = 2
KEY = "torchiva"
# For each kind of file, its network and what uses it
KINDS: dict[str, tuple[type, str]] = {
    "pilot": (MaskNetwork, "Extractor"),
    "stream": (MaskNetwork, "Extractor.stream"),
    "directions": (LocalizerNetwork, "Localizer"),
    "localizer": (PhaseMapCNN, "InformedIVA"),
}

Network = MaskNetwork | LocalizerNetwork | PhaseMapCNN
File = str | PathLike[str]

_FROZEN: dict[str, LocalizerNetwork] = {}  # by device


def shipped_weights(name: str = "pilot") -> Path:
    """A default file: inside the package when it is installed, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "checkpoints"
    return (folder if folder.is_dir() else package.parent / "checkpoints") / f"{name}.safetensors"


def save_network(network: Network, path: File, kind: str, recipe: dict[str, Any]) -> None:
    """Write `network`, with its `kind` (a key of KINDS) and the `recipe` that trained it."""
    hop = network.stft.hop / network.sample_rate if isinstance(network, PhaseMapCNN) else HOP_SECONDS
    stft = {"window": "hann", "frame_seconds": 2 * hop, "hop_seconds": hop}
    header = {"format": FORMAT_VERSION, "kind": kind, "network": network.settings(), "stft": stft, "recipe": recipe}
    dtype = torch.half if kind == "localizer" else torch.float
    tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in network.state_dict().items()}
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(save(tensors, {KEY: json.dumps(header)}))


def load_network(path: File | None = None, kind: str = "pilot", dereverb: bool = False) -> MaskNetwork:
    """The mask network at `path`, or the shipped one: for clips ("pilot") or streams ("stream"), plain or not."""
    return cast(MaskNetwork, read_weights(path or shipped_weights(f"{kind}-direct" if dereverb else kind), [kind]))


def load_localizer(path: File | None = None) -> PhaseMapCNN:
    """The phase-map CNN at `path`, or the shipped one that was trained on noise alone."""
    return cast(PhaseMapCNN, read_weights(path or shipped_weights("localizer"), ["localizer"]))


def mask_network(weights: File | MaskNetwork | None, kind: str, dereverb: bool) -> MaskNetwork:
    """What a module's `weights=` and `dereverb=` ask for. Weights that dereverberate do so without being asked."""
    network = weights if isinstance(weights, MaskNetwork) else load_network(weights, kind, dereverb)
    if dereverb and not network.direct:
        raise ValueError(
            "these weights keep the room's reverberation: train them with dereverb=true, or leave dereverb out and "
            "pass the recording through torchiva.dereverberate first"
        )
    return network


def localizer_network(weights: File | LocalizerNetwork | PhaseMapCNN | None) -> LocalizerNetwork | PhaseMapCNN:
    """What `Localizer(weights=)` asks for."""
    if isinstance(weights, LocalizerNetwork | PhaseMapCNN):
        return weights
    network = read_weights(weights or shipped_weights("directions"), ["directions", "localizer"])
    return cast(LocalizerNetwork | PhaseMapCNN, network)


def frozen_network(device: torch.device) -> LocalizerNetwork:
    """The shipped localizer, shared by the modules that use it but do not train it."""
    if str(device) not in _FROZEN:
        with torch.inference_mode(False):
            network = localizer_network(None).requires_grad_(False)
            _FROZEN[str(device)] = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return _FROZEN[str(device)]


def read_weights(path: File, kinds: list[str]) -> Network:
    """The network in a file that must be of one of these `kinds`, on the CPU. It acts alike in both modes."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no weights file at {path}")
    try:
        # Building the layers must not move the caller's random sequence, nor follow them to the meta device.
        with safe_open(path, "pt") as file, torch.random.fork_rng([]), torch.device("cpu"):
            header = json.loads((file.metadata() or {})[KEY])
            if header["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has weights format {header['format']}, but this torchiva reads up to {FORMAT_VERSION}: "
                    "upgrade torchiva"
                )
            layers, user = KINDS[header["kind"]]
            if header["kind"] not in kinds:
                raise ValueError(f"{path} holds weights for {user}, not for {KINDS[kinds[0]][1]}")
            network: Network = layers(**header["network"])
            network.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
        if zipfile.is_zipfile(path):
            raise ValueError(
                f"{path} is a PyTorch or Lightning checkpoint, not a weights file: load your model from it, and call "
                "save(path) on its torchiva module"
            ) from error
        raise ValueError(f"{path} is damaged, or is not a torchiva weights file") from error
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ValueError(f"{path} is damaged: it holds NaN or infinite weights")
    for part in (*network.modules(), *network.parameters()):
        part._is_hf_initialized = True  # type: ignore[attr-defined]  # or a Hugging Face model around it starts it afresh
    if isinstance(network, PhaseMapCNN):
        network.dropout.p = 0.0  # until a training run sets its own
    return network
