"""Telling speech from other sounds: in each cell, and for a source as a whole."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchiva.networks.bands import BANDS
from torchiva.networks.candidates import CANDIDATE_FEATURES
from torchiva.networks.history import CausalConv, History

STRIDE = 4  # bands in each row of the hidden layers
EVIDENCE = 32  # channels that are pooled over a source's frames
USUAL_FRAMES = 30  # of activity, for which the length of a turn counts neither way


class SpeechMask(nn.Module):
    """From (batch, frame, band, feature) to a logit (batch, band, frame), and a summary (batch, frame, channel)."""

    def __init__(self, features: int, local: int, full: int) -> None:
        super().__init__()
        rows = BANDS // STRIDE
        self.entry = CausalConv(features, local, height=2 * STRIDE, stride=STRIDE)
        self.place = nn.Parameter(torch.zeros(rows * local))
        self.before, self.after = CausalConv(local, local, 1, height=3), CausalConv(local, local, 2)
        self.down, self.up = nn.Linear(rows * local, full), nn.Linear(full, rows * local)
        self.temporal = nn.ModuleList(CausalConv(full, full, dilation) for dilation in (1, 2, 4, 8))
        self.head = nn.Linear(local, STRIDE)

    def forward(self, spectrum: Tensor, history: History) -> tuple[Tensor, Tensor]:
        hidden = self.entry(spectrum.to(self.head.weight.dtype), history)
        hidden = hidden + self.place.view(hidden.shape[2:]).to(hidden.dtype)
        hidden = self.before(hidden.relu(), history).add_(hidden)
        summary = self.down(hidden.relu().flatten(2))[:, :, None]
        for layer in self.temporal:
            summary = summary + layer(summary.relu(), history)
        summary = summary[:, :, 0].relu()
        hidden = hidden + self.up(summary).view(hidden.shape)
        hidden = self.after(hidden.relu(), history).add_(hidden)
        return self.head(hidden.relu_()).flatten(2).mT, summary


class Verdict(NamedTuple):
    """Logits, for each source.

    Attributes:
        presence: (source,), that it is a person.
        speaking: (source, frame), that this person speaks.
        speech: (source, band, frame), of a cell that their direct sound fills.
    """

    presence: Tensor
    speaking: Tensor
    speech: Tensor


class Verifier(nn.Module):
    """Listens to one source at a time, and says whether it is a person: not a machine, an echo, or somebody's double.

    The localizer marks speech before it looks at directions, so it is unsure of somebody who is talked over. This
    network marks speech within one direction, and then pools over the source's turns.
    """

    def __init__(self, local: int, full: int) -> None:
        super().__init__()
        self.mask = SpeechMask(CANDIDATE_FEATURES, local, full)
        self.speaking, self.evidence = nn.Linear(full, 1), nn.Linear(full, EVIDENCE)
        self.hidden, self.head = nn.Linear(2 * EVIDENCE + 3, EVIDENCE), nn.Linear(EVIDENCE, 1)

    def forward(self, features: Tensor, activity: Tensor) -> Verdict:
        """From `candidate_features`, and the localizer's `activity` (source, frame)."""
        speech, summary = self.mask(features, History())
        speaking, evidence = (layer(summary).to(activity.dtype) for layer in (self.speaking, self.evidence))
        weights = torch.stack([activity.square(), activity * speaking[..., 0].sigmoid()], 1)
        frames = weights.sum(-1) + 1e-3
        pooled = (weights @ evidence / frames[..., None]).flatten(1)
        whole = torch.cat([pooled, (frames / USUAL_FRAMES).log(), 4 * activity.amax(1, keepdim=True) - 3], 1)
        presence = self.head(self.hidden(whole.to(self.head.weight.dtype)).relu())
        return Verdict(presence[:, 0].to(activity.dtype), speaking[..., 0], speech.to(activity.dtype))
