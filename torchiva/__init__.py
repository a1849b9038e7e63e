"""The talkers in a microphone-array recording: one by direction, or all of them."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchiva.bss.auxiva import AuxIVA
    from torchiva.bss.auxive import AuxIVE
    from torchiva.bss.civa import CIVA
    from torchiva.bss.five import FIVE
    from torchiva.bss.iva import IVA
    from torchiva.bss.nmf import NMF
    from torchiva.bss.online import Online
    from torchiva.bss.siva import SIVA
    from torchiva.bss.wpe import WPE
    from torchiva.core.stft import STFT
    from torchiva.corpus.runner import extract_corpus
    from torchiva.extraction.dereverberation import dereverberate
    from torchiva.extraction.extractor import Extractor
    from torchiva.extraction.informed import InformedIVA
    from torchiva.geometry.array import MicArray
    from torchiva.localization.localizer import Localizer
    from torchiva.localization.srp import SRPPHAT
    from torchiva.networks.phase_map import PhaseMapCNN
    from torchiva.separation.separator import Separator

__version__ = "0.3.0"
__all__ = [
    "CIVA",
    "FIVE",
    "IVA",
    "NMF",
    "SIVA",
    "SRPPHAT",
    "STFT",
    "WPE",
    "AuxIVA",
    "AuxIVE",
    "Extractor",
    "InformedIVA",
    "Localizer",
    "MicArray",
    "Online",
    "PhaseMapCNN",
    "Separator",
    "dereverberate",
    "extract_corpus",
]

# Names are imported on first use, so that `torchiva --help` does not wait for torch.
_HOMES = {
    "AuxIVA": "bss.auxiva",
    "AuxIVE": "bss.auxive",
    "CIVA": "bss.civa",
    "Extractor": "extraction.extractor",
    "FIVE": "bss.five",
    "IVA": "bss.iva",
    "InformedIVA": "extraction.informed",
    "Localizer": "localization.localizer",
    "MicArray": "geometry.array",
    "NMF": "bss.nmf",
    "Online": "bss.online",
    "PhaseMapCNN": "networks.phase_map",
    "SIVA": "bss.siva",
    "SRPPHAT": "localization.srp",
    "STFT": "core.stft",
    "Separator": "separation.separator",
    "WPE": "bss.wpe",
    "dereverberate": "extraction.dereverberation",
    "extract_corpus": "corpus.runner",
}


def __getattr__(name: str) -> Any:
    if name in ("metrics", "pilots", "simulation"):
        return import_module(f"torchiva.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'torchiva' has no attribute {name!r}")
    return getattr(import_module(f"torchiva.{_HOMES[name]}"), name)


if "torch" in sys.modules:
    import_module("torchiva.geometry.array")  # which lets torch.load open a checkpoint that holds a MicArray


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
