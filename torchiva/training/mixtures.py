"""Batches from a user's own mixtures. As with scenes, a batch depends only on its seed and index."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch
from torch.nn.functional import max_pool1d, pad
from torch.utils.data import Dataset, default_collate

from torchiva.channels.repair import repair
from torchiva.extraction.aims import aim
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.mixing import HELD_FRAMES, STFT, VOICED
from torchiva.training.pairs import Pair
from torchiva.training.scenes import Example
from torchiva.training.sources import resample

FAINTEST = 10 ** (-30 / 20)  # of the mixture's level, below which a reference holds only the echo of a talker


class Excerpts(Dataset[Example]):
    """Random excerpts for training, from `seconds[0]` to `seconds[1]` long. Each second is equally likely."""

    def __init__(self, pairs: list[Pair], batch_size: int, seconds: list[float], seed: int) -> None:
        self.batch_size, self.seconds, self.seed = batch_size, seconds, seed
        by_count = defaultdict(list)
        for pair in pairs:
            by_count[len(pair.array)].append(pair)
        self.groups = list(by_count.values())  # a batch has one number of microphones
        self.ends = [np.cumsum([pair.seconds for pair in group]) for group in self.groups]

    def __getitem__(self, index: int) -> Example:
        rng = np.random.default_rng([self.seed, index, 3])
        totals = np.array([ends[-1] for ends in self.ends])
        group = rng.choice(len(totals), p=totals / totals.sum())
        rows = self.ends[group].searchsorted(rng.uniform(0, totals[group], self.batch_size))
        pairs = [self.groups[group][row] for row in rows]
        seconds = min(rng.uniform(self.seconds[0], self.seconds[1]), max(pair.seconds for pair in pairs))
        samples, examples = max(1, round(2 * seconds)) * SAMPLE_RATE // 2, []
        for pair in pairs:
            span = min(samples * pair.mixture.sample_rate // SAMPLE_RATE, pair.stop - pair.start)
            start = int(rng.integers(pair.start, pair.stop - span + 1))
            examples.append(_example(pair, start, start + span, samples))
        return default_collate(examples)


class Pieces(Dataset[Example]):
    """All of every row for validation, in batches of one."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pieces = [(pair, *piece) for pair in pairs for piece in pair.pieces()]

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, index: int) -> Example:
        return default_collate([_example(*self.pieces[index % len(self)], SAMPLE_RATE // 2)])


def knows_all_talkers(batch: Example) -> bool:
    """A simulated scene does. Of a user's mixture, only the target is known."""
    return batch.directions.numel() > 0


@torch.no_grad()
def _example(pair: Pair, start: int, stop: int, least: int) -> Example:
    """At 16 kHz and unit power, filled up to `least` samples, and aimed as `Extractor` would aim."""
    signals, rate = pair.read(start, stop), pair.mixture.sample_rate
    signals = signals if rate == SAMPLE_RATE else resample(signals, max(1, round((stop - start) * SAMPLE_RATE / rate)))
    signals = pad(signals, (0, max(0, least - signals.shape[1])))
    signals = signals / signals[0].std().clamp_min(1e-10)
    mixture, target = signals[:-1], signals[-1] * (signals[-1].std() > FAINTEST)

    stated = torch.tensor([float(pair.azimuth)]), None if pair.elevation is None else torch.tensor([pair.elevation])
    repaired = repair(mixture[None], pair.array.centred(mixture[None]), SAMPLE_RATE)
    azimuth, elevation, positions = (part[0] for part in aim(pair.array, SAMPLE_RATE, repaired, *stated))

    power = STFT(target).abs().square().sum(0)
    speaking = max_pool1d((power > VOICED * power.mean()).float()[None], 2 * HELD_FRAMES + 1, 1, HELD_FRAMES)
    return Example(
        mixture=mixture,
        target=target,
        positions=positions,
        azimuth=azimuth,
        elevation=elevation,
        direct=target,
        speech=torch.zeros(0, len(target)),
        directions=torch.zeros(0, len(power), 3),
        speaking=speaking,
    )
