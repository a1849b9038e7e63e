"""Pictures of a recording. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from torchiva.core.stft import STFT, mask_stft
from torchiva.extraction.extractor import Extraction
from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import angles_of
from torchiva.io.files import atomic_path
from torchiva.io.rttm import Turns
from torchiva.localization.talkers import BLOCK_SECONDS, Talker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = 1000  # about the most that a picture has along time
RANGE = 70  # dB, in a spectrogram
BEAM_ROWS = 64


def check_path(path: Path) -> None:
    """Refuse, before any work is done, a picture that could not be written."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot must be a .png, .svg or .pdf file, but got {path}")
    if not find_spec("matplotlib"):
        raise ValueError("plots need matplotlib: run pip install matplotlib")


@contextmanager
def _drawing(path: Path, size: tuple[float, float]) -> Iterator[Figure]:
    from matplotlib.figure import Figure

    figure = Figure(size, dpi=110, layout="constrained")
    yield figure
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())


def direction_over_time(path: Path, speech: Tensor, azimuths: Tensor, seconds: float, talkers: Sequence[float]) -> None:
    """The probability of `speech` (direction, frame) over `azimuths`, with a line at each of the `talkers`."""
    first, last = azimuths[[0, -1]].tolist()
    columns = adaptive_avg_pool1d(speech, min(speech.shape[1], COLUMNS)).numpy()
    with _drawing(path, (9, 4)) as figure:
        axes = figure.subplots()
        image = axes.imshow(columns, origin="lower", aspect="auto", extent=(0, seconds, first, last), cmap="Greys")
        for azimuth in talkers:
            axes.axhline(first + (azimuth - first) % 360, color="tab:red", linewidth=0.8, linestyle="--")
        axes.set(xlabel="Time (s)", ylabel="Azimuth (degrees)")
        figure.colorbar(image, label="Probability of speech")


def conversation(path: Path, talkers: Mapping[str, Talker], turns: Mapping[str, Turns], seconds: float) -> None:
    """Each talker's turns, above their azimuth during them."""
    with _drawing(path, (10, 4 + len(talkers) / 4)) as figure:
        who, where = figure.subplots(2, sharex=True, height_ratios=(1 + len(talkers) / 4, 3))
        for row, (name, talker) in enumerate(talkers.items()):
            who.broken_barh([(start, end - start) for start, end in turns[name]], (row - 0.4, 0.8), color=f"C{row}")
            times, speaking = BLOCK_SECONDS * (np.arange(len(talker.path)) + 0.5), np.zeros(len(talker.path), bool)
            for start, end in turns[name]:
                speaking |= (times >= start) & (times <= end)
            where.scatter(times[speaking], angles_of(talker.path)[0].numpy(force=True)[speaking], 6, f"C{row}")
        who.set_yticks(range(len(talkers)), talkers, parse_math=False)
        where.set(
            xlim=(0, seconds), ylim=(-5, 365), yticks=range(0, 361, 60), xlabel="Time (s)", ylabel="Azimuth (degrees)"
        )


def extraction(
    path: Path, array: MicArray, sample_rate: int, recording: Tensor, result: Extraction, azimuth: float
) -> None:
    """Spectrograms before and after, the masked estimate, and the filters' response to a plane wave from each azimuth.

    `recording` is (mic, time), and `result` is its analysis, with no batch axes.
    """
    hop = len(result.filters) - 1
    short, long, samples = mask_stft(sample_rate), STFT(2 * hop, hop), recording.shape[1]
    filters, reference = result.filters.cpu(), int(result.reference)
    signals = recording[reference], result.speech.cpu(), long.inverse(result.pilot.cpu(), samples)
    levels = _decibels(short(torch.stack(signals)))
    angles, frequencies = torch.arange(0.0, 361, 2), long.frequencies(sample_rate, filters)
    response = (array.steering(frequencies, angles) * filters).sum(-1)
    beam = _decibels(adaptive_avg_pool1d(response.abs().square(), BEAM_ROWS).sqrt().T)
    style = {"origin": "lower", "aspect": "auto", "cmap": "magma"}
    top, height = float(levels[0].max()), sample_rate / 2000
    with _drawing(path, (9, 5)) as figure:
        *panels, last = figure.subplots(2, 2, sharey=True).flat
        for axes, level, title in zip(panels, levels - top, ("Microphone", "Output", "Masked estimate"), strict=True):
            image = axes.imshow(level, extent=(0, samples / sample_rate, 0, height), vmin=-RANGE, vmax=0, **style)
            axes.set(title=title, xlabel="Time (s)")
        figure.colorbar(image, ax=panels[1], label="Level (dB)")
        image = last.imshow(beam, extent=(0, 360, 0, height), vmin=-30, vmax=10, **style)
        last.axvline(azimuth % 360, color="white", linewidth=1, linestyle="--")
        last.set(title="Beam pattern", xlabel="Azimuth (degrees)", xticks=range(0, 361, 60))
        figure.colorbar(image, label="Gain (dB)")
        figure.supylabel("Frequency (kHz)", fontsize="medium")


def _decibels(values: Tensor) -> np.ndarray:
    return 20 * values.abs().clamp_min(1e-20).log10().numpy(force=True)
