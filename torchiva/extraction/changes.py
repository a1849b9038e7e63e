"""Where to cut a long recording: where its scene changes, so that each piece can have fixed filters."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchiva.core.spans import Audio
from torchiva.core.stft import mask_stft
from torchiva.primitives import correlation, load_diagonal, to_planes

WHOLE_SECONDS = 30  # up to this length, a recording is not cut
LONGEST_SECONDS = 64
MOST_SAMPLES = 8_200_000  # times channels, in one piece, which bounds memory
BINS = slice(16, 144, 2)  # 250 to 2250 Hz
STEP = 16  # frames between the places where a cut can fall: 0.5 s
SIDE = 14  # steps that are compared on each side, and so the shortest piece: 7 s
CHANGED = 0.16  # nats for each microphone and cell
LOADING = 1e-3


def longest_piece(mics: int, sample_rate: int, seconds: float = LONGEST_SECONDS) -> int:
    return int(min(seconds * sample_rate, MOST_SAMPLES // mics))


def still_parts(audio: Audio, mics: int, sample_rate: int) -> Iterator[tuple[int, int]]:
    """Stretches, in samples, that follow on from each other and cover the recording."""
    longest, step = longest_piece(mics, sample_rate), STEP * mask_stft(sample_rate).hop
    start, whole = 0, longest_piece(mics, sample_rate, WHOLE_SECONDS)
    while (left := audio.samples - start) > (2 * SIDE * step if start and whole > 2 * SIDE * step else whole):
        with torch.no_grad():
            scores = change_scores(audio.read(start, start + min(left, longest + SIDE * step)), sample_rate)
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
    covariances. A new place of sound raises it, while a change in who is louder hardly does.
    """
    x = mask_stft(sample_rate)(waveform / (waveform.abs().max() + 1e-30))[:, BINS]
    steps = x.shape[-1] // STEP
    if steps < 2 * SIDE:
        return waveform.new_zeros(0)
    cells = normalize(to_planes(torch.stack(x[..., : steps * STEP].split(STEP, -1))), dim=2)
    sums = pad(correlation(cells, cells).cumsum(0), (0, 0, 0, 0, 0, 0, 1, 0))
    sides = load_diagonal(sums[SIDE:] - sums[:-SIDE], LOADING / len(waveform), 1e-6)
    each, both = _log_det(sides), _log_det((sides[SIDE:] + sides[:-SIDE]) / 2)
    return (both - (each[SIDE:] + each[:-SIDE]) / 2).mean(1) / len(waveform)


def _log_det(covariances: Tensor) -> Tensor:
    return 2 * torch.linalg.cholesky_ex(covariances).L.diagonal(dim1=-2, dim2=-1).real.log().sum(-1)
