"""Where to cut a long recording: where its scene changes, so that each piece can have fixed filters."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchiva.core.precision import full_precision
from torchiva.core.spans import Audio
from torchiva.core.stft import mask_stft
from torchiva.primitives import correlation, load_diagonal, to_planes

WHOLE_SECONDS = 30  # up to this length, a recording is not cut
LONGEST_SECONDS = 64
MOST_SAMPLES = 8_200_000  # times channels, in one piece, which bounds memory
BINS = slice(16, 144, 2)  # 250 to 2250 Hz
STEP = 16  # frames between the places where a cut can fall: 0.5 s
SHORTEST = 14  # steps in a piece: 7 s
CHANGED = 4.2  # times the score of chance
LEAST_CHANCE = 1e-2  # which keeps silence and pure tones from being cut
LOADING = 1e-3


def longest_piece(mics: int, sample_rate: int, seconds: float = LONGEST_SECONDS) -> int:
    return int(min(seconds * sample_rate, MOST_SAMPLES // mics))


def still_parts(audio: Audio, mics: int, sample_rate: int) -> Iterator[tuple[int, int]]:
    """Stretches, in samples, that follow on from each other and cover the recording."""
    longest, step = longest_piece(mics, sample_rate), STEP * mask_stft(sample_rate).hop
    start, whole = 0, longest_piece(mics, sample_rate, WHOLE_SECONDS)
    while (left := audio.samples - start) > (2 * SHORTEST * step if start and whole > 2 * SHORTEST * step else whole):
        recording = audio.read(start, start + min(left, longest + SHORTEST * step))
        with torch.no_grad(), full_precision(recording):
            change = first_change(step_covariances(recording, sample_rate))
        if change:
            stop = start + change * step
        elif left > longest:
            stop = start + min(longest, left // 2)
        else:
            break
        yield start, stop
        start = stop
    yield start, audio.samples


def step_covariances(waveform: Tensor, sample_rate: int) -> Tensor:
    """(step, bin, mic, mic) of `waveform` (mic, time), with each cell at unit power."""
    x = mask_stft(sample_rate)(waveform / (waveform.abs().max() + 1e-30))[:, BINS]
    steps = x[..., : x.shape[-1] // STEP * STEP].unflatten(-1, (-1, STEP)).movedim(2, 0)
    cells = normalize(to_planes(steps), dim=2)
    return correlation(cells, cells)


def first_change(covariances: Tensor) -> int:
    """The step at which the sound field first changes, or 0, by binary segmentation.

    A cut's score is the likelihood ratio `(a + b) log det C - a log det A - b log det B`, for the mean covariances of
    the `a` steps before it, the `b` after it, and all. The best cut is taken, then the best before that, and so on
    while they beat chance: the score of parting odd steps from even. A move that lasts does, and a pause does not.
    """
    change, count = 0, len(covariances)
    if count < 2 * SHORTEST:
        return change
    sums, steps = covariances.cumsum(0), torch.arange(1, count + 1, device=covariances.device)
    before = steps * _log_det(sums / steps[:, None, None, None])
    halves = covariances[0::2], covariances[1::2]
    chance = before[-1] - sum(len(half) * _log_det(half.mean(0)) for half in halves)
    while count >= 2 * SHORTEST:
        cuts = slice(SHORTEST - 1, count - SHORTEST)
        rest = count - steps[cuts]
        after = rest * _log_det((sums[count - 1] - sums[cuts]) / rest[:, None, None, None])
        score, best = (before[count - 1] - before[cuts] - after).max(0)
        if not score > CHANGED * (chance + LEAST_CHANCE):
            break
        change = count = SHORTEST + int(best)
    return change


def _log_det(covariances: Tensor) -> Tensor:
    """The mean over the bins, which is a Gaussian model's cost for each step."""
    loaded = load_diagonal(covariances, LOADING / covariances.shape[-1], 1e-6)
    return 2 * torch.linalg.cholesky_ex(loaded).L.diagonal(dim1=-2, dim2=-1).real.log().sum(-1).mean(-1)
