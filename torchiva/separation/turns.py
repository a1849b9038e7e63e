"""When a talker speaks: first roughly, from the localizer, and then exactly, from their extracted voice."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchiva.core.spans import joined, rise, runs
from torchiva.core.stft import HOP_SECONDS
from torchiva.extraction.pieces import Voice

SURE, LIKELY = 0.45, 0.15  # the localizer's activity that shows a turn by itself, and with the extractor's word too
SPEAKING = 0.8  # that word, as a probability
LONGEST_PAUSE = 0.4  # seconds, within a turn
AUDIBLE = 10 ** (-17 / 10)  # of the turns' mean power, from which a frame of the voice is speech
OWN_SHARE = 0.5  # of the mixture's power, from which a frame is the talker's though the localizer missed it
LEAD, TAIL = 0.1, 0.26  # seconds that a track stays open before and after a turn
FADE_IN, FADE_OUT = 0.04, 0.14  # seconds, within those

Spans = list[tuple[int, int]]


def rough_turns(activity: Tensor, gap: float) -> Spans:
    """Where `activity` (step,) hints at speech, with pauses of up to `gap` steps bridged."""
    return joined(runs(activity > LIKELY), gap)


def exact_turns(voice: Voice, mixture: Tensor, activity: Tensor, hop: int) -> Spans:
    """The turns, in frames of `hop` samples, in an extracted `voice`.

    A frame is speech if the voice is loud there, and either the localizer's `activity` (frame,) agrees or the voice is
    a good part of the `mixture` (time,). A turn must hold a frame that the networks are sure of.
    """
    own, whole = (_frame_power(signal, hop, len(activity)) for signal in (voice.speech, mixture))
    is_likely = activity > LIKELY
    sure = (activity > SURE) | (is_likely & (voice.speaking[: len(activity)] > SPEAKING))
    if not sure.any():
        return []
    is_speech = (own > AUDIBLE * own[sure].mean()) & (is_likely | (own > OWN_SHARE * whole))
    return [(a, b) for a, b in joined(runs(is_speech), LONGEST_PAUSE / HOP_SECONDS) if sure[a:b].any()]


def gate(turns: Spans, like: Tensor, sample_rate: int) -> Tensor:
    """A gain (time,) for a voice `like` this, which is 1 over its `turns`, in samples, and 0 away from them."""
    lead, tail, fade_in, fade_out = (round(seconds * sample_rate) for seconds in (LEAD, TAIL, FADE_IN, FADE_OUT))
    gain = like.new_zeros(lead + len(like) + tail)
    for start, stop in joined([(start, min(stop, len(like)) + lead + tail) for start, stop in turns], 0):
        gain[start:stop] = 1
        gain[start : start + fade_in] = rise(fade_in, like)
        gain[stop - fade_out : stop] = 1 - rise(fade_out, like)
    return gain[lead:-tail]


def _frame_power(signal: Tensor, hop: int, frames: int) -> Tensor:
    """(frames,), over each hop and its neighbours."""
    squares = pad(signal.detach().square(), (0, frames * hop - len(signal)))
    return avg_pool1d(squares.view(1, frames, hop).mean(-1), 3, 1, 1)[0]
