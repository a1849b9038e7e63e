"""Extraction a piece at a time, for recordings of any length and talkers who move. Times are in samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from torchiva.channels.repair import Health
from torchiva.core.spans import Audio
from torchiva.core.threads import side_by_side
from torchiva.extraction.changes import still_parts
from torchiva.geometry.steering import angles_of

OVERLAP_SECONDS = 0.1  # of still pieces; it is short, as each one's filters are wrong for the next scene
TRAVEL = 0.12  # how far a talker may move between two pieces, as the chord of the unit circle: 7 degrees
SHORTEST_SECONDS = 0.7  # between two pieces
CONTEXT_SECONDS = 0.55  # read on each side of a moving talker's piece, beyond its fades
PIECES_AT_ONCE = 2  # given as many threads. Each can take 700 MB.
PRESENT = 0.5  # the presence from which a talker counts as found
FADE = (0.25, PRESENT)  # between these presences, the output rises to its full level
ABSENT_GAIN = 10 ** (-30 / 20)  # not zero, so that a misjudged talker can still be turned back up


def absence_gain(presence: Tensor) -> Tensor:
    """What keeps somebody else's words from being passed off as those of a target who is not there."""
    return ABSENT_GAIN ** ((FADE[1] - presence) / (FADE[1] - FADE[0])).clamp(0, 1)


class Span(NamedTuple):
    """A piece to extract. It reads from `first` to `last`, and gives the part from `start` to `stop`."""

    first: int
    start: int
    stop: int
    last: int
    azimuth: float | Tensor
    elevation: float | Tensor | None

    def shifted(self, samples: int) -> Span:
        return Span(self.first + samples, self.start + samples, self.stop + samples, self.last + samples, *self[4:])


class Voice(NamedTuple):
    """What one set of filters made of a clip, as in `Extraction`, but with `speech` not faded."""

    speech: Tensor
    presence: Tensor
    azimuth: Tensor
    elevation: Tensor
    speaking: Tensor
    health: Health

    def item(self, index: int) -> Voice:
        return tree_map(lambda part: part[index], self)


class Piece(NamedTuple):
    """A `span`, the `recording` (mic, time) that it read, and the `voice` in it, with no batch axis."""

    span: Span
    recording: Tensor
    voice: Voice

    @property
    def speech(self) -> Tensor:
        return self.voice.speech[self.span.start - self.span.first : self.span.stop - self.span.first]


def still_spans(
    audio: Audio, mics: int, sample_rate: int, azimuth: float | Tensor, elevation: float | Tensor | None
) -> Iterator[Span]:
    """For a talker who stays in one place: a piece for each scene."""
    half = round(OVERLAP_SECONDS * sample_rate / 2)
    for start, stop in still_parts(audio, mics, sample_rate):
        first, last = max(0, start - half), min(audio.samples, stop + half)
        yield Span(first, first, last, last, azimuth, elevation)


def moving_spans(audio: Audio, mics: int, sample_rate: int, path: Tensor, step: float) -> Iterator[Span]:
    """For a talker on a `path` (point, 3) of unit vectors, `step` samples apart: a piece each time that they move on.

    Neighbours overlap by up to half, since short filters differ more than long ones.
    """
    shortest, context = round(SHORTEST_SECONDS * sample_rate / step), round(CONTEXT_SECONDS * sample_rate)
    points, marks = path.detach().cpu().numpy(), [0]
    for index in range(shortest, len(points) - shortest):
        if index - marks[-1] >= shortest and ((points[index] - points[marks[-1]]) ** 2).sum() > TRAVEL**2:
            marks.append(index)
    edges = [*(round(mark * step) for mark in marks), audio.samples]
    halves = [
        0,
        *(min(b - a, c - b, 2 * sample_rate) // 2 for a, b, c in zip(edges, edges[1:], edges[2:], strict=False)),
        0,
    ]
    for number, (begin, end) in enumerate(pairwise([*marks, len(points)])):
        start, stop = edges[number] - halves[number], edges[number + 1] + halves[number + 1]
        first, last = max(0, start - context), min(audio.samples, stop + context)
        for span in still_spans(audio.part(first, last), mics, sample_rate, *angles_of(path[begin:end].mean(0))):
            span = span.shifted(first)
            yield span._replace(start=max(start, span.start), stop=min(stop, span.stop))


def extract_pieces(
    extract: Callable[..., Voice], audio: Audio, spans: Iterable[Span], fade: bool = True
) -> Iterator[Piece]:
    """Run `extract(waveform, azimuth, elevation)` on each span.

    With gradients, a piece is computed again in the backward pass, so memory does not grow with the length. When the
    reference microphone changes, the level does not. With `fade`, a piece in which the talker is absent is turned down.
    """

    def extracted(recording: Tensor, span: Span) -> Piece:
        inputs = recording[None], span.azimuth, span.elevation
        voices = checkpoint(extract, *inputs, use_reentrant=False) if torch.is_grad_enabled() else extract(*inputs)
        return Piece(span, recording, voices.item(0))

    jobs = ((audio.read(span.first, span.last), span) for span in spans)
    reference, level, gains = None, 1.0, None
    for span, recording, voice in side_by_side(extracted, jobs, PIECES_AT_ONCE):
        measured = voice.health.gain
        if gains is not None:
            gains = (measured * (gains / measured).nanmedian().nan_to_num(1)).where(measured.isfinite(), gains)
        gains = measured if gains is None else gains
        if measured.isfinite().any():
            now = int(voice.health.reference)
            level *= 1 if reference is None else float((gains[reference] / gains[now]).nan_to_num(1))
            reference = now
        gain = level * absence_gain(voice.presence) if fade else level
        yield Piece(span, recording, voice._replace(speech=voice.speech * gain))
