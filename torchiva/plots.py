"""Pictures of a recording. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import adaptive_avg_pool1d

from torchiva.corpus.job import Clip
from torchiva.files import atomic_path
from torchiva.localizer import Localizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = 1000  # about the most that a picture has along time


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


def direction_over_time(path: Path, localizer: Localizer, clip: Clip, talkers: Sequence[float]) -> None:
    """The posterior, with a line at each of the `talkers`' azimuths."""
    columns = []
    for index, piece in enumerate(clip.pieces()):
        posterior = localizer(piece[:, clip.overlap * (index > 0) :])
        columns.append(adaptive_avg_pool1d(posterior, min(posterior.shape[1], 1 + COLUMNS // clip.piece_count)))
    first, last = localizer.azimuths[[0, -1]].tolist()
    with _drawing(path, (9, 4)) as figure:
        axes = figure.subplots()
        extent = 0, clip.frames / clip.sample_rate, first, last
        image = axes.imshow(torch.cat(columns, 1), origin="lower", aspect="auto", extent=extent, cmap="Greys")
        for azimuth in talkers:
            axes.axhline(azimuth, color="tab:red", linewidth=0.8, linestyle="--")
        axes.set(xlabel="Time (s)", ylabel="Azimuth (degrees)")
        figure.colorbar(image, label="Probability")
