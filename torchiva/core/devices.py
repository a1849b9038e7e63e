"""Choosing a device, and telling when it is full."""

from __future__ import annotations

import re

import torch

# As torch, cuFFT, cuBLAS, cuDNN and Windows word it
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|ALLOC_FAILED|CUFFT_INTERNAL_ERROR", re.I)


def choose_device(name: str | None, index: int = 0) -> torch.device:
    """The device of this `name`, or a CUDA one if there is one. Process `index` gets a GPU of its own.

    Apple's MPS cannot solve complex systems, so the CPU takes its place.
    """
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "mps":
            return torch.device("cpu")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", index % max(1, torch.cuda.device_count()))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
