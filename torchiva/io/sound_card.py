"""Capturing and playing through `sounddevice`, which is the extra `soundcard`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

CHUNK_SECONDS = 0.016
RESERVE_CHUNKS = 2  # of silence, played first, so that the card does not run dry while a block is learned from


@contextmanager
def capturing(device: str, rate: int, channels: int, warn: Callable[[str], None]) -> Iterator[Iterator[Tensor]]:
    """Endless chunks (channel, time) from a `device`: its number, part of its name, or "" for the default."""

    def chunks(card: Any) -> Iterator[Tensor]:
        while True:
            samples, has_overflowed = card.read(round(CHUNK_SECONDS * rate))
            if has_overflowed:
                warn("the sound card dropped samples, since they were not read in time")
            yield torch.from_numpy(samples.T)

    with _opened("InputStream", device, rate, channels) as card:
        yield chunks(card)


@contextmanager
def playing(device: str, rate: int, warn: Callable[[str], None]) -> Iterator[Callable[[Tensor], None]]:
    """A function that plays mono samples (time,), clipped at full scale."""
    is_first = True

    def play(samples: Tensor) -> None:
        nonlocal is_first
        reserve = np.zeros(is_first * RESERVE_CHUNKS * round(CHUNK_SECONDS * rate), np.float32)
        if card.write(np.concatenate([reserve, samples.clamp(-1, 1).numpy()])) and not is_first:
            warn("the sound card ran out of samples, which leaves a gap")
        is_first = False

    with _opened("OutputStream", device, rate, 1) as card:
        yield play


@contextmanager
def _opened(kind: str, device: str, rate: int, channels: int) -> Iterator[Any]:
    if not find_spec("sounddevice"):
        raise ValueError("a sound card needs the extra 'soundcard': pip install sounddevice")
    import sounddevice

    chosen = int(device) if device.isdecimal() else device or None
    try:
        with getattr(sounddevice, kind)(rate, device=chosen, channels=channels, dtype="float32") as card:
            yield card
    except sounddevice.PortAudioError as error:
        task = f"capture {channels} channels" if kind == "InputStream" else "play"
        raise OSError(f"cannot {task} at {rate} Hz: {error} (python -m sounddevice lists the cards)") from error
