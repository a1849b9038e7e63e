"""What is wrong with a recording's channels, in words."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchiva.channels.drift import DriftMeter
from torchiva.channels.repair import Health
from torchiva.core.spans import joined, runs
from torchiva.core.stft import mask_stft

CLIPPED_SHARE = 1e-3  # of samples that sit at a channel's peak
THROUGHOUT = 0.95  # the share of a recording from which a fault's times are not listed
JOINED_SECONDS = 2.0  # spans closer than this are listed as one
SPANS_LISTED = 3
FAULTS = {
    "dead": "is dead",
    "unrelated": "shares no sound with the others",
    "swamped": "is swamped by wind, a knock or a thump",
}

Spans = list[tuple[float, float]]


class ChannelReport:
    """Gathers findings piece by piece. Messages name `channels` (from 0), the recording's own, counting from 1."""

    def __init__(self, channels: Sequence[int], sample_rate: int) -> None:
        self.names, self.sample_rate = [channel + 1 for channel in channels], sample_rate
        self.spans: dict[tuple[int, str], Spans] = {}
        self.lone: Spans = []
        self.heard: Spans = []
        self.clipped, self.samples, self.most_usable = torch.zeros(len(channels)), 0, 0
        self.drift = DriftMeter(sample_rate)

    def add(self, recording: Tensor, health: Health, start: int = 0) -> None:
        """Take in `recording` (mic, time), which begins at sample `start`, and its `health`, with no batch axis."""
        magnitude = recording.detach().abs().cpu()
        at_peak = magnitude >= 0.9999 * magnitude.amax(1, keepdim=True).clamp_min(1e-2)
        self.clipped += (at_peak[:, 1:] & at_peak[:, :-1]).sum(1)
        self.samples += recording.shape[1]
        if not magnitude.any():
            return
        health = Health(*(part.cpu() for part in health))
        whole = start / self.sample_rate, (start + recording.shape[1]) / self.sample_rate
        self.heard.append(whole)
        self.most_usable = max(self.most_usable, int(health.usable.sum()))
        self.lone += self._spans(health.lone, whole)
        for mic in range(len(self.names)):
            copy = f"is a copy of channel {self.names[int(health.original[mic])]}"
            for field, words in (FAULTS | {"copied": copy}).items():
                self._note(mic, words, self._spans(getattr(health, field)[mic], whole))
            self._note(mic, "has reversed polarity, which was corrected", [whole] * bool(health.sign[mic] < 0))
        if reference := int(health.reference):
            self._note(reference, f"is the reference instead of channel {self.names[0]}", [whole])
        self.drift.add(recording.detach())

    def require_direction(self) -> None:
        if self.most_usable == 1:
            raise ValueError(
                f"{'; '.join(self.faults())}: a direction cannot be told from the one channel that is left"
            )

    def faults(self) -> list[str]:
        if not self.heard:
            return ["the recording is silent"]
        found = [f"channel {self.names[mic]} {words}{self._when(spans)}" for (mic, words), spans in self.spans.items()]
        for name, count in zip(self.names, self.clipped.tolist(), strict=True):
            if count > CLIPPED_SHARE * self.samples:
                found.append(f"channel {name} is clipped in {count / self.samples:.1%} of its samples")
        if self.lone:
            found.append(f"one microphone was passed through unseparated{self._when(self.lone)}")
        for mic, ppm in self.drift.drifting():
            found.append(
                f"the clock of channel {self.names[mic]} drifts by about {abs(ppm):.0f} ppm from that of channel "
                f"{self.names[0]}, which spoils the result: resample the channels to one clock"
            )
        return found

    def _note(self, mic: int, words: str, spans: Spans) -> None:
        if spans:
            self.spans.setdefault((mic, words), []).extend(spans)

    def _spans(self, flags: Tensor, whole: tuple[float, float]) -> Spans:
        seconds = mask_stft(self.sample_rate).hop / self.sample_rate
        return [(min(whole[0] + a * seconds, whole[1]), min(whole[0] + b * seconds, whole[1])) for a, b in runs(flags)]

    def _when(self, spans: Spans) -> str:
        covered, heard = (sum(stop - start for start, stop in joined(each, 0)) for each in (spans, self.heard))
        return "" if covered >= THROUGHOUT * heard else f" {describe_spans(spans)}"


def describe_spans(spans: Spans) -> str:
    """
    >>> describe_spans([(0, 1), (5, 6.5)])
    'from 0.0 to 1.0 s, from 5.0 to 6.5 s'
    """
    spans = joined(spans, JOINED_SECONDS)
    listed = ", ".join(f"from {start:.1f} to {stop:.1f} s" for start, stop in spans[:SPANS_LISTED])
    return listed + (f" and in {len(spans) - SPANS_LISTED} more places" if len(spans) > SPANS_LISTED else "")
