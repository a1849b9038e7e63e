"""One talker's track: extracted only around their turns, and silent between them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.core.spans import Audio, cross_fade, joined
from torchiva.core.stft import mask_stft
from torchiva.extraction.extractor import Extractor
from torchiva.extraction.pieces import Span, extract_pieces, moving_spans, still_spans
from torchiva.localization.talkers import BLOCK_SECONDS, Talker
from torchiva.networks.steered import BLOCK
from torchiva.separation.turns import LONGEST_PAUSE, Spans, exact_turns, gate, rough_turns

CONTEXT_SECONDS = 1.0  # on each side of a turn, in which the filters hear the others alone


class TalkerTrack:
    """Iterating over it extracts the track, in consecutive parts (time,) and in bounded memory.

    Args:
        marks: The talker's turns in samples, if they are known.

    Attributes:
        turns: In samples. They are complete once the track has been read.
    """

    def __init__(self, extractor: Extractor, audio: Audio, talker: Talker, marks: Spans | None = None) -> None:
        self.extractor, self.audio, self.talker, self.marks = extractor, audio, talker, marks
        self.rate, self.hop = extractor.sample_rate, mask_stft(extractor.sample_rate).hop
        self.turns: Spans = []

    def __iter__(self) -> Iterator[Tensor]:
        return cross_fade(self._parts(), self.audio.samples, self.talker.direction)

    def _parts(self) -> Iterator[tuple[int, Tensor]]:
        found: Spans = []
        extract = partial(self.extractor.voice, refine=False)
        for piece in extract_pieces(extract, self.audio, self._spans(), fade=False):
            span, voice = piece.span, piece.voice
            if self.marks is None:
                frames = torch.arange(span.first, span.last, self.hop, device=voice.speech.device) // self.hop + 1
                activity = pad(self.talker.activity, (0, 1))[(frames // BLOCK).clamp_max(len(self.talker.activity))]
                in_frames = exact_turns(voice, piece.recording[int(voice.health.reference)], activity, self.hop)
                turns = [(span.first + a * self.hop, min(span.last, span.first + b * self.hop)) for a, b in in_frames]
            else:
                turns = [(max(a, span.first), b) for a, b in self.marks if a < span.last and b > span.first]
            gain = gate([(a - span.first, b - span.first) for a, b in turns], voice.speech, self.rate)
            found += [(max(a, span.start), min(b, span.stop)) for a, b in turns if a < span.stop and b > span.start]
            yield span.start, piece.speech * gain[span.start - span.first : span.stop - span.first]
        self.turns = self.marks or joined(found, LONGEST_PAUSE * self.rate)

    def _spans(self) -> Iterator[Span]:
        block, context = BLOCK * self.hop, round(CONTEXT_SECONDS / BLOCK_SECONDS)
        rough = rough_turns(self.talker.activity, LONGEST_PAUSE / BLOCK_SECONDS)
        if self.marks is not None:
            rough = [(start // block, -(-stop // block)) for start, stop in self.marks]
        mics = len(self.extractor.array)
        for start, stop in joined([(max(0, start - context), stop + context) for start, stop in rough], 0):
            first, last = start * block, min(self.audio.samples, stop * block)
            if first >= last:
                continue
            part = self.audio.part(first, last)
            if self.talker.walks:
                spans = moving_spans(part, mics, self.rate, self.talker.path[start:stop], block)
            else:
                spans = still_spans(part, mics, self.rate, *self.talker.angles)
            yield from (span.shifted(first) for span in spans)
