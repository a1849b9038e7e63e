"""The thesis' room, and its two measures for any online rule."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, talkers
from torchiva import CIVA, IVA, SIVA, SRPPHAT, STFT, MicArray, Online, pilots
from torchiva.metrics import distortion_index, sir_gain
from torchiva.simulation import Room, render

ARRAY, ROOM, TRANSFORM, SECONDS = MicArray.linear(4, 0.08), Room((7.5, 5.5, 3), 0.15), STFT(512, 256), 20
CONFIGURATIONS = ({75: 0.9, 35: 2.4}, {65: 1.5, 130: 1.5})  # azimuth: distance, for sources 1 and 2


@dataclass
class Score:
    """Each is (configuration, pair, target)."""

    gain: torch.Tensor
    distortion: torch.Tensor
    first: torch.Tensor  # whether output 0 is the nearest to the target
    speech: torch.Tensor  # output 0's spectrogram, for the first pair only

    def cell(self, configuration: int, target: int | slice = slice(None)) -> str:
        gain, distortion = (part[configuration, :, target].mean() for part in (self.gain, self.distortion))
        return f"{gain:.2f} / {distortion:.2f}"


class Experiment:
    """Every configuration, speaker pair and target, as one batch."""

    def __init__(self, speech: Path, pairs: int) -> None:
        rng, scenes = np.random.default_rng(0), []
        voices = talkers(speech, 2 * pairs, SECONDS, rng).unflatten(0, (pairs, 2))
        for places in CONFIGURATIONS:
            responses = ROOM.responses(ARRAY, [ROOM.place(*place) for place in places.items()], RATE)
            scenes += [render(pair, responses, ARRAY, RATE, rng, diffuse_snr=30, sensor_snr=40) for pair in voices]
        waveforms = torch.stack([scene.mixture for scene in scenes]).unflatten(0, (2, pairs, 1))
        self.x = TRANSFORM(waveforms).expand(-1, -1, 2, -1, -1, -1)
        self.images = TRANSFORM(torch.stack([scene.images for scene in scenes]).unflatten(0, (2, pairs)))
        self.clean = self.images[:, :, :, 0]
        azimuths = torch.tensor([list(places) for places in CONFIGURATIONS])[:, None]
        self.steering = ARRAY.steering(TRANSFORM.frequencies(RATE, self.x), azimuths).expand(-1, pairs, -1, -1, -1)
        localizer = SRPPHAT(ARRAY, RATE, TRANSFORM)
        self.posterior = pilots.region_activity(localizer(waveforms), localizer.azimuths, azimuths)

    def noiseless_pilot(self) -> torch.Tensor:
        """Each source's own magnitude. The spare outputs follow the interferer."""
        own = pilots.from_images(pilots.oracle_activity(self.clean), self.clean)
        return torch.stack([own, *[own.flip(2)] * 3], 3)

    def noisy_pilot(self, dominant: bool = True) -> torch.Tensor:
        return pilots.from_activity(
            pilots.oracle_activity(self.clean, self.clean.flip(2) if dominant else None), self.x, 4
        )

    def localized_pilot(self, activation=pilots.hard_activation, all_microphones: bool = True) -> torch.Tensor:
        return pilots.from_activity(activation(self.posterior), self.x, 4, all_microphones)

    def siva(self, pilot: torch.Tensor, passes: int = 1, **settings) -> Score:
        return self.score(SIVA(**settings), passes, pilot=pilot)

    def civa(self) -> Score:
        return self.score(CIVA(), 1, steering=self.steering)

    def iva(self) -> Score:
        return self.score(IVA(), 1)

    def score(self, rule: torch.nn.Module, passes: int, **guides: torch.Tensor) -> Score:
        """Filter the target and the interferer apart, with the time-varying filters of the last pass."""
        online, state, parts = Online(rule), None, []
        for _ in range(passes - 1):
            state = online(self.x, state=state, **guides)[1]
        for frames in torch.arange(self.x.shape[-1]).split(64):
            guide = {name: part[..., frames] if name == "pilot" else part for name, part in guides.items()}
            result, state = online.analyze(self.x[..., frames], state=state, **guide)
            images, filters = self.images[..., frames], result.filters[..., 0, :, :].transpose(-2, -3)
            filtered = [(filters * part).sum(-3) for part in (images, images.flip(2))]
            misses = (result.sources - images[:, :, :, :1]).abs().square().sum((-1, -2))
            parts.append((*filtered, result.sources[:, 0, :, 0], misses[..., None]))
        target, other, speech, misses = (torch.cat(part, -1) for part in zip(*parts, strict=True))
        spectrograms = self.clean, self.clean.flip(2), target, other
        signals = [torch.view_as_real(part.contiguous()).flatten(-3) for part in spectrograms]
        return Score(
            sir_gain(*signals), distortion_index(signals[0], signals[2]), misses.sum(-1).argmin(-1) == 0, speech
        )
