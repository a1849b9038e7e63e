"""Where to cut a long recording: where its scene changes, so that each piece can have fixed filters."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchiva.core.precision import full_precision
from torchiva.core.spans import Audio
from torchiva.core.stft import mask_stft
from torchiva.primitives import correlation, load_diagonal, power, to_planes, whitening

WHOLE_SECONDS = 30  # up to this length, a recording is not cut
LONGEST_SECONDS = 64
MOST_SAMPLES = 8_200_000  # times channels, in one piece, which bounds memory
BINS = slice(16, 144, 2)  # 250 to 2250 Hz
STEP = 16  # frames between the places where a change is looked for: 0.5 s
SHORTEST = 14  # steps in a piece: 7 s
DOUBT = 8  # steps on each side of a change, among whose frames the cut is then placed
CHANGED = 4.2  # times the score of chance
LEAST_CHANCE = 1e-2  # which keeps silence and pure tones from being cut
LOADING = 1e-3


def longest_piece(mics: int, sample_rate: int, seconds: float = LONGEST_SECONDS) -> int:
    return int(min(seconds * sample_rate, MOST_SAMPLES // mics))


def still_parts(audio: Audio, mics: int, sample_rate: int) -> Iterator[tuple[int, int]]:
    """Stretches, in samples, that follow on from each other and cover the recording."""
    longest, hop = longest_piece(mics, sample_rate), mask_stft(sample_rate).hop
    shortest = SHORTEST * STEP * hop
    start, whole = 0, longest_piece(mics, sample_rate, WHOLE_SECONDS)
    while (left := audio.samples - start) > (min(whole, 2 * shortest) if start else whole):
        recording = audio.read(start, start + min(left, longest + shortest))
        with torch.no_grad(), full_precision(recording):
            change = first_change(unit_cells(recording, sample_rate), is_forced=left > longest)
        if change:
            stop = start + change * hop
        elif left > longest:
            stop = start + min(longest, left // 2)
        else:
            break
        yield start, stop
        start = stop
    yield start, audio.samples


def unit_cells(waveform: Tensor, sample_rate: int) -> Tensor:
    """The planes (step, bin, 2 * mic, STEP) of `waveform` (mic, time), with each cell at unit power."""
    x = mask_stft(sample_rate)(waveform / (waveform.abs().max() + 1e-30))[:, BINS]
    steps = x[..., : x.shape[-1] // STEP * STEP].unflatten(-1, (-1, STEP)).movedim(2, 0)
    return normalize(to_planes(steps), dim=2)


def first_change(cells: Tensor, is_forced: bool) -> int:
    """The frame at which the sound field first changes, or 0, by binary segmentation.

    A cut's score is the likelihood ratio `(a + b) log det C - a log det A - b log det B`, for the mean covariances of
    the `a` steps before it, the `b` after it, and all. The best cut is taken, then the best before that, and so on
    while they beat chance: the score of parting odd steps from even. A move that lasts does, and a pause does not.
    If a cut `is_forced` and none beats chance, the best in the second half is taken, as it may be a small move.
    """
    change, count, end = 0, len(cells), len(cells)
    if count < 2 * SHORTEST:
        return change
    covariances = correlation(cells, cells)
    sums, steps = covariances.cumsum(0), torch.arange(1, count + 1, device=covariances.device)
    before = steps * _log_det(sums / steps[:, None, None, None])
    halves = covariances[0::2], covariances[1::2]
    chance = before[-1] - sum(len(half) * _log_det(half.mean(0)) for half in halves)
    while count >= 2 * SHORTEST:
        cuts = slice(SHORTEST - 1, count - SHORTEST)
        rest = count - steps[cuts]
        after = rest * _log_det((sums[count - 1] - sums[cuts]) / rest[:, None, None, None])
        scores = before[count - 1] - before[cuts] - after
        score, best = scores.max(0)
        if not score > CHANGED * (chance + LEAST_CHANCE):
            if is_forced and not change:
                half = len(scores) // 2
                change = SHORTEST + half + int(scores[half:].argmax())
            break
        end, change = count, SHORTEST + int(best)
        count = change
    if not change:
        return change
    first, last = change - DOUBT, change + DOUBT
    sides = torch.stack([covariances[:first].mean(0), covariances[last:end].mean(0)])
    return first * STEP + _likeliest_frame(cells[first:last], sides)


def _likeliest_frame(cells: Tensor, sides: Tensor) -> int:
    """Where in `cells` one of the covariances `sides` (2, bin, mic, mic) gives way to the other.

    A cell's cost is `mics log x^H C^-1 x + log det C`, that of a complex angular central Gaussian.
    """
    planes, (_, bins, mics, _) = cells.permute(1, 2, 0, 3).flatten(2).expand(2, -1, -1, -1), sides.shape
    misfits = power(whitening(_loaded(sides)), planes.contiguous(), None, bins).sum(1)
    earlier, later = mics * (misfits + 1e-30).log().mean(1) + _log_det(sides)[:, None]
    return int((earlier - later).cumsum(0).argmin())


def _loaded(covariances: Tensor) -> Tensor:
    return load_diagonal(covariances, LOADING / covariances.shape[-1], 1e-6)


def _log_det(covariances: Tensor) -> Tensor:
    """The mean over the bins, which is a Gaussian model's cost for each step."""
    return 2 * torch.linalg.cholesky_ex(_loaded(covariances)).L.diagonal(dim1=-2, dim2=-1).real.log().sum(-1).mean(-1)
