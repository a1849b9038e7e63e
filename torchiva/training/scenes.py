"""Training batches, made on the fly. A batch depends only on its seed and index, never on the worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset, default_collate

from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angle_between, unit_vector
from torchiva.simulation.noise import white_noise
from torchiva.training.bank import SAMPLE_RATE, SWAY_POINTS, Place, Responses, RoomBank
from torchiva.training.crowd import crowd
from torchiva.training.mixing import Mixer, Voice
from torchiva.training.sources import Source

MAX_TALKERS = 5
LENGTHS = 4  # from the shortest clip to the longest; each new shape costs a GPU new plans
CLOSEST = 0.17  # slowness between two sources: 10 degrees
CLEAR = 0.33  # slowness around a direction from which nobody speaks: 19 degrees
ANECHOIC = 0.06  # the share of rooms that lose their walls, so that dry speech is left as it is
CLEAN_ANECHOIC = 0.7  # that share, where one clean voice is all there is
MACHINE, DIFFUSE, DIN = (-20, 4), (-32, -2), (-9, 1)  # ranges of level, in dB beside the target
FAINT, HISS, LOUD_HISS = (-90, -35), (-45, -18), (-18, -4)  # the same, of the microphones' own noise
CROWDED = 0.2  # the share of noises, from one place or from all around, that are a crowd
UNSTATED = 45.0  # degrees of elevation up to which the extractor must cope without being told


class Example(NamedTuple):
    """One scene. Signals are as the first microphone hears them.

    Attributes:
        mixture: (mic, time).
        target: (time,), the talker in the direction asked for, or zeros if nobody is there.
        direct: (time,), their direct sound.
        speech: (MAX_TALKERS, time), each talker's direct sound.
        directions: (MAX_TALKERS, frame, 3), unit vectors, on the networks' frames. The target is the first.
        speaking: (MAX_TALKERS, frame), 0 or 1.
    """

    mixture: Tensor
    target: Tensor
    positions: Tensor
    azimuth: Tensor
    elevation: Tensor
    direct: Tensor
    speech: Tensor
    directions: Tensor
    speaking: Tensor


class Odds(NamedTuple):
    """The chances of 0, 1, 2 ... `rivals` and `machines`, and of the rest."""

    rivals: tuple[float, ...]
    machines: tuple[float, ...]
    absent: float
    short_turn: float
    diffuse: float
    widest_walk: int  # in points of the bank's walk
    pacing: float  # that somebody takes the whole of that walk, briskly
    din: float  # that noise from one place and from all around is about as loud as the talker
    clean: float = 0.0  # that one voice is all there is; a network that seldom hears this takes it for a machine


EXTRACTING = Odds((0.14, 0.52, 0.23, 0.05, 0.06), (0.62, 0.35, 0.03), 0.07, 0.25, 0.6, 8, 0.0, 0.2, 0.06)
LOCALIZING = Odds((0.3, 0.25, 0.22, 0.18, 0.05), (0.25, 0.47, 0.28), 0.22, 0.55, 0.7, 16, 0.35, 0.0)
ALONE = Odds((1.0,), (1.0,), 0.2, 0.25, 0.0, 8, 0.0, 0.0)


@dataclass
class Scenes(Dataset[Example]):
    """Batches of up to five talkers, who sway or walk, among machines and diffuse noise, on imperfect microphones.

    Attributes:
        seconds: The shortest and the longest clip.
        replicas: Runs of this many indices share a length and a microphone count, so parallel processes keep pace.
        direction_error: About the most, in degrees, by which the azimuth asked for is wrong.
    """

    bank: RoomBank
    voice: Source
    noise: Source
    batch_size: int
    seconds: tuple[float, float]
    seed: int
    replicas: int = 1
    measured: list[Responses] = field(default_factory=list)
    direction_error: float = 12.0
    odds: Odds = EXTRACTING

    def __getitem__(self, index: int) -> Example:
        turn = index // self.replicas
        seconds = np.random.default_rng([self.seed, turn, 0]).choice(np.linspace(*self.seconds, LENGTHS))
        samples = max(1, round(2 * seconds)) * SAMPLE_RATE // 2
        rng = np.random.default_rng([self.seed, index, 1])
        return default_collate([self._example(self._room(turn, rng), samples, rng) for _ in range(self.batch_size)])

    def _room(self, turn: int, rng: np.random.Generator) -> Responses:
        if self.measured and rng.random() < 0.5:
            return self.measured[rng.integers(len(self.measured))]
        room = self.bank.draw(turn, rng)
        return _without_walls(room) if rng.random() < ANECHOIC else room

    def _example(self, room: Responses, samples: int, rng: np.random.Generator) -> Example:
        is_clean = self.odds.clean > 0 and rng.random() < self.odds.clean
        odds, order = ALONE if is_clean else self.odds, np.arange(len(room.positions))
        if is_clean and not self.measured and rng.random() < CLEAN_ANECHOIC:
            room = _without_walls(room)
        order = order if self.bank.array else rng.permutation(order)
        grid, mixer = DirectionGrid.of(room.positions), Mixer(room, order, samples, rng)
        present = rng.random() > odds.absent
        paces = rng.random() < odds.pacing
        places = _shuffled(room.places, odds.widest_walk, rng)
        first, *others = _apart([room.places[0]] * paces + places, grid, CLOSEST if present else CLEAR)
        rivals = others[: max(is_clean and not present, rng.choice(len(odds.rivals), p=odds.rivals))]
        spare = others[len(rivals) :] if present or rng.random() < 0.5 else [first, *others[len(rivals) :]]
        is_din = rng.random() < odds.din
        machines = spare[: max(is_din, rng.choice(len(odds.machines), p=odds.machines))]

        lead = min(samples // 3, 1.5 * SAMPLE_RATE) * (rng.random() < 0.3)  # recordings often open with noise alone
        levels = [0, *np.clip(rng.normal(-1, 4.5, len(rivals)), -12, 12)]
        voices = [
            mixer.add_talker(self._turn(samples, int(lead * rng.uniform(0.3, 1)), rng), place, level, paces)
            for place, level in [*zip([first, *rivals], levels, strict=True)][not present :]
        ]
        for place in machines:
            mixer.add_machine(self._noise(samples, rng), place, rng.uniform(*DIN if is_din else MACHINE))
        if is_din or rng.random() < odds.diffuse:
            mixer.add_diffuse(self._noise(samples, rng), rng.uniform(*DIN if is_din else DIFFUSE))
        mixer.add_sensor_noise(rng.uniform(*(FAINT if is_clean else HISS if rng.random() < 0.8 else LOUD_HISS)))

        nobody = Voice.silent(samples)
        voices = [*[nobody] * (not present), *voices, *[nobody] * MAX_TALKERS][:MAX_TALKERS]
        mixture, parts = mixer.record([voices[0].heard, *(voice.direct for voice in voices)])
        target, direct, speech = parts[0], parts[1], parts[1:]
        misplaced = white_noise(rng, len(order), 3) * rng.choice([0, 0.0007]) @ grid.projection
        positions = (room.positions[order] + misplaced) * rng.normal(1, 0.015)
        azimuth, elevation = self._stated(first, [*rivals, *machines] if present else rivals, grid, rng)
        directions, speaking = (torch.stack([getattr(v, name) for v in voices]) for name in ("directions", "speaking"))
        return Example(mixture, target, positions, azimuth, elevation, direct, speech, directions, speaking)

    def _noise(self, samples: int, rng: np.random.Generator) -> Tensor:
        return crowd(self.voice, self.noise, samples, rng) if rng.random() < CROWDED else self.noise(samples, rng)

    def _turn(self, samples: int, lead: int, rng: np.random.Generator) -> Tensor:
        """A dry voice (time,) at unit power, that goes on throughout or for one turn, which may be a single word."""
        span = samples - lead
        if rng.random() < self.odds.short_turn:
            span = min(span, int(rng.uniform(0.35, 1) * SAMPLE_RATE + span * rng.random() ** 1.5))
        start = int(rng.integers(lead, samples - span + 1))
        dry, since = self.voice(span, rng), torch.arange(span)
        dry = dry * (torch.minimum(since, span - since) / 160).clamp_max(1)
        return pad(dry, (start, samples - start - span))

    def _stated(
        self, place: Place, others: list[Place], grid: DirectionGrid, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The angles as a user or the localizer gives them: a little wrong, but nearer the target than any other."""
        azimuth, elevation = place.angles.mean(0)
        error = self.direction_error * (rng.normal(0, 0.2) if rng.random() < 0.65 else rng.uniform(-1.2, 1.2))
        gaps = [float(angle_between(other.angles[:, 0], azimuth).min()) for other in others]
        if grid.rank == 1:
            gaps = [57 * _gap(place, other, grid) for other in others]
            heard = grid.unit_vector(unit_vector(azimuth, elevation) @ grid.projection)
            if min(gaps, default=90) < 30 or abs(elevation) > 30:
                azimuth = heard[1].atan2(heard[0]).rad2deg()
            elevation = 0 * elevation
        elif abs(elevation) < UNSTATED and min(gaps, default=90) > 20 and rng.random() < 0.3:
            elevation = 0 * elevation
        elif grid.rank == 2:  # a plane hears the cosine, and not the sign
            side = elevation.sign() if rng.random() < 0.3 else 1
            elevation = side * (elevation.deg2rad().cos() + rng.normal(0, 0.035)).clamp(0, 1).acos().rad2deg()
        else:
            elevation = (elevation + rng.normal(0, 4)).clamp(-90, 90)
        limit = 0.35 * max(min(gaps, default=90), 6)
        return azimuth + float(np.clip(error, -limit, limit)), elevation


def _without_walls(room: Responses) -> Responses:
    return room._replace(places=[place._replace(taps=place.direct) for place in room.places])


def _shuffled(places: list[Place], widest_walk: int, rng: np.random.Generator) -> list[Place]:
    """In random order, with any walk cut short."""
    shuffled = [places[index] for index in rng.permutation(len(places))]
    for index, place in enumerate(shuffled):
        if len(place.angles) > SWAY_POINTS:
            points = int(rng.integers(4, widest_walk + 1))
            span = torch.arange(points) + int(rng.integers(len(place.angles) - points + 1))
            span = span.flip(0) if rng.random() < 0.5 else span
            shuffled[index] = Place(*(part[span] for part in place))
    return shuffled


def _apart(places: list[Place], grid: DirectionGrid, clearance: float) -> list[Place]:
    """Those that are not too close to an earlier one. None is within `clearance` of the first."""
    chosen: list[Place] = []
    for place in places:
        gaps = [_gap(place, other, grid) for other in chosen]
        if not gaps or (gaps[0] >= clearance and min(gaps) >= CLOSEST):
            chosen.append(place)
    return chosen


def _gap(first: Place, second: Place, grid: DirectionGrid) -> float:
    """The least difference in slowness."""
    ours, theirs = (unit_vector(*place.angles.T) @ grid.projection for place in (first, second))
    return float((ours[:, None] - theirs).norm(dim=-1).min())
