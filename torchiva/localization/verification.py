"""Deciding which sources are people. Those that the localizer is unsure of are heard again, one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.channels.repair import repair
from torchiva.core.precision import full_precision
from torchiva.core.spans import Audio, even_parts
from torchiva.core.stft import mask_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.grid import DirectionGrid
from torchiva.localization.talkers import Talker
from torchiva.networks.candidates import candidate_features
from torchiva.networks.speech import Verifier
from torchiva.networks.steered import BLOCK
from torchiva.primitives import to_planes

BEYOND_DOUBT = 0.92  # the strength from which a source is a person with no more ado
EXCERPT_BLOCKS = 66  # the most that the verifier hears at once: 6 s
EXCERPTS = 3  # of each source, those in which it is most active
BRIEF_SECONDS, MOST_CHANCES = 1.5, 10  # of talk time, and of excerpts that count against a brief source
HEARD = 0.1  # the activity that a source must reach in an excerpt


@torch.no_grad()
def verified(
    verifier: Verifier, sources: Sequence[Talker], audio: Audio, array: MicArray, sample_rate: int
) -> list[Talker]:
    """The same `sources`, with the verifier's presence in place of the localizer's strength where that is in doubt."""
    doubtful = [index for index, source in enumerate(sources) if source.presence < BEYOND_DOUBT]
    if not doubtful:
        return list(sources)
    activity = torch.stack([source.activity for source in sources])
    excerpts = [slice(*part) for part in even_parts(0, activity.shape[1], EXCERPT_BLOCKS)]
    weights = torch.stack([(activity[doubtful, part] ** 3).sum(1) for part in excerpts], 1)
    least = weights.topk(min(EXCERPTS, len(excerpts))).values[:, -1:]
    weights = weights * (weights >= least.clamp_min(HEARD**3))
    logits = torch.zeros_like(weights)
    for number in weights.any(0).nonzero()[:, 0].tolist():
        rows = weights[:, number].nonzero()[:, 0].tolist()
        asked = [doubtful[row] for row in rows]
        logits[rows, number] = _judge(verifier, sources, asked, excerpts[number], audio, array, sample_rate)
    # A passing echo has had a chance in each excerpt, so a brief source must be that much surer in a long recording.
    brevity = weights.new_tensor([math.exp(-sources[index].seconds / BRIEF_SECONDS) for index in doubtful])
    verdicts = (weights * logits).sum(1) / weights.sum(1) - brevity * math.log(min(len(excerpts), MOST_CHANCES))
    presence = dict(zip(doubtful, verdicts.sigmoid().tolist(), strict=True))
    return [source._replace(presence=presence.get(index, source.presence)) for index, source in enumerate(sources)]


def mean_slowness(source: Talker, blocks: slice, grid: DirectionGrid) -> Tensor:
    """(3,), over some `blocks` in which the source is active."""
    weights = source.activity[blocks] ** 3
    return grid.slowness(weights @ source.path[blocks] / weights.sum())


def _judge(
    verifier: Verifier,
    sources: Sequence[Talker],
    asked: list[int],
    blocks: slice,
    audio: Audio,
    array: MicArray,
    sample_rate: int,
) -> Tensor:
    """The logits of presence for the sources that are `asked` about, from one excerpt."""
    stft = mask_stft(sample_rate)
    start, stop = (min(audio.samples, edge * BLOCK * stft.hop) for edge in (blocks.start, blocks.stop))
    recording = audio.read(start, stop)[None]
    positions = array.centred(recording)
    repaired = repair(recording, positions, sample_rate)
    rivals = [
        source for index, source in enumerate(sources) if index not in asked and source.activity[blocks].max() > HEARD
    ]
    heard = [sources[index] for index in asked] + rivals
    with full_precision(recording):
        channels = repaired.channels
        x = repaired.spectrogram * (channels.usable * (channels.power * stft.window_energy).rsqrt())[..., None, None]
        slowness = torch.stack([mean_slowness(source, blocks, array.grid) for source in heard])
        activity = torch.stack([source.activity[blocks] for source in heard]).repeat_interleave(BLOCK, 1)
        activity = pad(activity, (0, x.shape[-1] - activity.shape[1]))
        features = candidate_features(
            to_planes(x), positions, channels.usable, slowness, activity, sample_rate / stft.n_fft
        )
    return verifier(features[: len(asked)], activity[: len(asked)]).presence
