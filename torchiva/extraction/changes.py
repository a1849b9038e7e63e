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
SIDE = 14  # steps that are compared on each side, and so the shortest piece: 7 s
CHANGED = 2.3  # times the score of chance
LOADING = 1e-3


def longest_piece(mics: int, sample_rate: int, seconds: float = LONGEST_SECONDS) -> int:
    return int(min(seconds * sample_rate, MOST_SAMPLES // mics))


def still_parts(audio: Audio, mics: int, sample_rate: int) -> Iterator[tuple[int, int]]:
    """Stretches, in samples, that follow on from each other and cover the recording."""
    longest, step = longest_piece(mics, sample_rate), STEP * mask_stft(sample_rate).hop
    start, whole = 0, longest_piece(mics, sample_rate, WHOLE_SECONDS)
    while (left := audio.samples - start) > (2 * SIDE * step if start and whole > 2 * SIDE * step else whole):
        recording = audio.read(start, start + min(left, longest + SIDE * step))
        with torch.no_grad(), full_precision(recording):
            scores = change_scores(recording, sample_rate)
        changed = (scores > CHANGED).nonzero()
        if len(changed):
            first = int(changed[0])
            stop = start + (SIDE + first + int(scores[first : first + SIDE].argmax())) * step
        elif left > longest:
            stop = start + min(longest, left // 2)
        else:
            break
        yield start, stop
        start = stop
    yield start, audio.samples


def change_scores(waveform: Tensor, sample_rate: int) -> Tensor:
    """How unlike the sound field is before and after each step of `waveform` (mic, time), from step SIDE on.

    It is the generalized likelihood ratio `log det (A + B) / 2 - (log det A + log det B) / 2` of the two sides' spatial
    covariances, which a new place of sound raises. It is given over what chance makes of it: the same ratio between
    the odd and the even steps of both sides.
    """
    x = mask_stft(sample_rate)(waveform / (waveform.abs().max() + 1e-30))[:, BINS]
    steps = x.shape[-1] // STEP
    if steps < 2 * SIDE:
        return waveform.new_zeros(0)
    cells = normalize(to_planes(torch.stack(x[..., : steps * STEP].split(STEP, -1))), dim=2)
    covariances, chosen = correlation(cells, cells), waveform.new_zeros(3, steps - 2 * SIDE + 1, steps)
    for first, (before, after, even) in enumerate(chosen.unbind(1)):
        before[first : first + SIDE] = after[first + SIDE : first + 2 * SIDE] = even[first : first + 2 * SIDE : 2] = 1
    before, after, even = torch.einsum("ksn,nfij->ksfij", chosen.to(covariances.dtype), covariances)
    both = _log_det((before + after) / 2)
    change, chance = (both - (_log_det(a) + _log_det(before + after - a)) / 2 for a in (before, even))
    return change.mean(1) / (chance.mean(1).median() + 1e-4)


def _log_det(covariances: Tensor) -> Tensor:
    loaded = load_diagonal(covariances, LOADING / covariances.shape[-1], 1e-6)
    return 2 * torch.linalg.cholesky_ex(loaded).L.diagonal(dim1=-2, dim2=-1).real.log().sum(-1)
