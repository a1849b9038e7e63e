"""From a recording to the places where somebody speaks in each block of 96 ms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from torchiva.channels.repair import Health, Repaired, repair
from torchiva.core.precision import full_precision
from torchiva.core.spans import Audio, even_parts
from torchiva.core.stft import mask_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import unit_vector
from torchiva.networks.history import History
from torchiva.networks.localizer import LOOKAHEAD, WIDTH, LocalizerNetwork, bump
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.networks.steered import BLOCK, Cells, Steering
from torchiva.primitives import to_planes

PEAKS = 4  # talkers that are looked for in one block
ADJACENT = 7  # points, with itself, that a summit must top
REACH = 2.2 * WIDTH  # of slowness, over which a peak is averaged
CELLS_AT_ONCE = 110_000  # frames times directions, which keeps the hidden layers in a CPU's cache
GPU_CELLS_AT_ONCE = 4_000_000
SECTION_BLOCKS, SECTION_SAMPLES = 320, 6_000_000  # the most of a long recording that is read at once: 30 s
WARM_UP_BLOCKS = 20  # read before each section

Localizing = LocalizerNetwork | PhaseMapCNN
Section = tuple[Tensor, Health, int]  # a recording (mic, time) that was read, its health, and its first sample
Listener = Callable[[Tensor, Health, int], object]


class Detections(NamedTuple):
    """The highest peaks of each block: `slowness` (..., block, PEAKS, 3), and `strength` (..., block, PEAKS), which is
    about the probability of a talker there."""

    slowness: Tensor
    strength: Tensor


def detect_throughout(
    network: Localizing, audio: Audio, array: MicArray, sample_rate: int, listener: Listener | None = None
) -> Detections:
    """The detections (1, block, ...) of one recording of any length."""
    found = []
    for probability, section in map_throughout(network, audio, array, sample_rate):
        found.append(detect(probability, array.grid))
        if listener:
            listener(*section)
    return Detections(*(torch.cat(parts, 1) for parts in zip(*found, strict=True)))


def detect_roughly(network: LocalizerNetwork, repaired: Repaired, array: MicArray, sample_rate: int) -> Detections:
    """The detections (batch, block, ...) of a batch of clips, on the coarse grid, which takes half the time."""
    stretches = _stretches(network, repaired, array.centred(repaired.waveform), array.coarse_grid, sample_rate)
    return detect(torch.cat([*stretches], 1), array.coarse_grid)


def map_throughout(
    network: Localizing, audio: Audio, array: MicArray, sample_rate: int
) -> Iterator[tuple[Tensor, Section]]:
    """`speech_map` (1, frame, direction) a section at a time, in bounded memory even with gradients."""
    block = BLOCK * mask_stft(sample_rate).hop
    blocks, longest = -(-max(1, audio.samples) // block), min(SECTION_BLOCKS, SECTION_SAMPLES // (block * len(array)))

    def run(recording: Tensor) -> tuple[Tensor, Health]:
        repaired = repair(recording[None], array.centred(recording[None]), sample_rate)
        return speech_map(network, repaired, array, sample_rate), repaired.health.item(0)

    parts = even_parts(0, blocks, longest)
    for start, stop in parts:
        first, last = (
            max(0, start - WARM_UP_BLOCKS) * block,
            min(audio.samples, (stop + LOOKAHEAD // BLOCK + 1) * block),
        )
        recording = audio.read(first, last)
        recording = recording if last else pad(recording, (0, 1))
        recomputed = torch.is_grad_enabled() and len(parts) > 1
        probability, health = checkpoint(run, recording, use_reentrant=False) if recomputed else run(recording)
        skipped = first // block
        wanted = slice(BLOCK * (start - skipped), None if stop == blocks else BLOCK * (stop - skipped))
        yield probability[:, wanted], (recording, health, first)


def speech_map(network: Localizing, repaired: Repaired, array: MicArray, sample_rate: int) -> Tensor:
    """The probability (batch, frame, direction) of a talker at each point of the array's grid, in whole blocks."""
    if isinstance(network, PhaseMapCNN):
        return _phase_map(network, repaired, array.grid)
    return torch.cat([*_stretches(network, repaired, array.centred(repaired.waveform), array.grid, sample_rate)], 1)


def _phase_map(network: PhaseMapCNN, repaired: Repaired, grid: DirectionGrid) -> Tensor:
    """Its frames are half as long, and its directions all lie in the horizontal plane."""
    posterior, frames = network(network.stft(repaired.waveform)), repaired.spectrogram.shape[-1]
    posterior = (
        pad(posterior, (0, 2 * (frames + -frames % BLOCK) - posterior.shape[-1])).unflatten(-1, (-1, 2)).mean(-1)
    )
    azimuths = network.azimuths.to(posterior)
    bumps = bump(grid.points_like(posterior), grid.slowness(unit_vector(azimuths, 0 * azimuths)))
    return (posterior.mT @ bumps).clamp_max(1) * repaired.audible[:, None, None]


def _stretches(
    network: LocalizerNetwork, repaired: Repaired, positions: Tensor, grid: DirectionGrid, sample_rate: int
) -> Iterator[Tensor]:
    x, history, points = repaired.spectrogram, History(), grid.points_like(positions)
    with full_precision(x):
        steering = Steering.of(positions, repaired.channels.usable, points, sample_rate / mask_stft(sample_rate).n_fft)
    blocks = (x.shape[-1] + LOOKAHEAD + BLOCK - 1) // BLOCK
    most = (CELLS_AT_ONCE if x.is_cpu else GPU_CELLS_AT_ONCE) // (len(points) * len(x))
    for first, last in even_parts(0, blocks, max(2 * LOOKAHEAD, most) // BLOCK):
        start, stop = BLOCK * first, BLOCK * last
        part, history = x[..., start:stop], History(tuple(history.kept))
        with full_precision(x):
            cells = Cells(to_planes(pad(part, (0, stop - start - part.shape[-1]))), steering, history)
            audible = history.extend(cells.audible.to(points.dtype), LOOKAHEAD)[:, :-LOOKAHEAD, None]
        yield (network(cells, grid.rank, history).late.sigmoid() * audible)[:, max(0, LOOKAHEAD - start) :]


def detect(probability: Tensor, grid: DirectionGrid) -> Detections:
    """The highest summits of each block of `probability` (..., frame, direction).

    A summit's slowness is the mean over the points around it, so it lies between them. Its strength is the height of
    the bump that holds as much probability there.
    """
    blocks, points = probability.unflatten(-2, (-1, BLOCK)).mean(-2), grid.points_like(probability)
    neighbours = grid.neighbours_like(probability)
    around = blocks.detach().movedim(-1, 0)[neighbours[:, :ADJACENT].T].amax(0).movedim(0, -1)
    heights, summits = (blocks.detach() * (blocks >= around)).topk(PEAKS)
    nearby = neighbours[summits]  # (..., block, PEAKS, neighbour)
    values, places = blocks.gather(-1, nearby.flatten(-2)).view(nearby.shape), points[nearby]
    slowness = places[..., 0, :]
    for _ in range(2):
        squared = (places - slowness.detach()[..., None, :]).square().sum(-1)
        near = (1 - (squared / REACH**2).square()).relu()
        weights = (values.square() + 1e-12) * near + 1e-20
        slowness = (weights[..., None] * places).sum(-2) / weights.sum(-1, keepdim=True)
    strength = (values * near).sum(-1) / ((bump(places, slowness.detach()) * near).sum(-1) + 1e-6)
    gaps = (slowness.detach()[..., None, :] - slowness.detach()[..., None, :, :]).norm(dim=-1)
    is_shoulder = (gaps < REACH).tril(-1).any(-1)
    return Detections(slowness, strength.clamp_max(1) * ((heights > 0) & ~is_shoulder))
