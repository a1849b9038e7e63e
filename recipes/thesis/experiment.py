"""The thesis' room, and its two measures for any online rule."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, talkers
from torchiva import CIVA, IVA, SIVA, STFT, Extractor, InformedIVA, MicArray, Online, pilots
from torchiva.metrics import distortion_index, sir_gain
from torchiva.simulation import Room, render
from torchiva.weights import load_localizer, shipped_weights

ARRAY, ROOM, TRANSFORM, SECONDS = MicArray.linear(4, 0.08), Room((7.5, 5.5, 3), 0.15), STFT(512, 256), 20
CONFIGURATIONS = ({75: 0.9, 35: 2.4}, {65: 1.5, 130: 1.5})  # azimuth: distance, for sources 1 and 2


@dataclass
class Score:
    """`gain`, `distortion` and `first` are (configuration, pair, target).

    Attributes:
        first: Whether output 0 holds more of the target than any other output does.
        speech: Output 0's spectrogram (configuration, target, freq, frame), for the first pair.
        seconds: The processor time for each clip of the batch.
    """

    gain: torch.Tensor
    distortion: torch.Tensor
    first: torch.Tensor
    speech: torch.Tensor
    seconds: float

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
        self.scenes, self.azimuths = scenes, torch.tensor([list(places) for places in CONFIGURATIONS])[:, None]
        x = TRANSFORM(torch.stack([scene.mixture for scene in scenes]).unflatten(0, (2, pairs, 1)))
        self.x = x.expand(-1, -1, 2, -1, -1, -1)
        self.images = TRANSFORM(torch.stack([scene.images for scene in scenes]).unflatten(0, (2, pairs)))
        self.clean = self.images[:, :, :, 0]
        self.networks = {name: load_localizer(shipped_weights(name)) for name in ("localizer", "informed")}
        self.posteriors = {name: network(x) for name, network in self.networks.items()}

    def noiseless_pilot(self) -> torch.Tensor:
        """Each source's own magnitude. The spare outputs follow the interferer."""
        own = pilots.from_images(pilots.oracle_activity(self.clean), self.clean)
        return torch.stack([own, *[own.flip(2)] * 3], 3)

    def noisy_pilot(self, dominant: bool = True) -> torch.Tensor:
        activity = pilots.oracle_activity(self.clean, self.clean.flip(2) if dominant else None)
        return pilots.from_activity(activity, self.x, 4)

    def cnn_pilot(self, name: str = "localizer", **settings) -> torch.Tensor:
        module = InformedIVA(ARRAY, RATE, self.networks[name], **settings)
        return module.pilot(self.x, self.posteriors[name], self.azimuths)

    def siva(self, pilot: torch.Tensor, passes: int = 1, **settings) -> Score:
        return self.score(SIVA(**settings), passes, pilot=pilot)

    def civa(self) -> Score:
        steering = ARRAY.steering(TRANSFORM.frequencies(RATE, self.x), self.azimuths)
        return self.score(CIVA(), 1, steering=steering)

    def iva(self) -> Score:
        return self.score(IVA(), 1)

    def extractor(self) -> Score:
        module, parts, start = Extractor(ARRAY), [], time.process_time()
        for index, scene in enumerate(self.scenes):
            azimuths = self.azimuths[2 * index // len(self.scenes), 0]
            filters = module.analyze(scene.mixture.expand(2, -1, -1), azimuths).filters
            parts.append(module.apply_filters(filters, torch.stack([scene.images, scene.images.flip(0)])))
        target, other = TRANSFORM(torch.stack(parts, 1).unflatten(1, (2, -1)))
        return self._measure(target, other, torch.ones(target.shape[:3]) > 0, target[:, 0] + other[:, 0], start)

    def score(self, rule: torch.nn.Module, passes: int, **guides: torch.Tensor) -> Score:
        """Filter the target and the interferer apart, with the time-varying filters of the last pass."""
        online, state, parts, start = Online(rule), None, [], time.process_time()
        for first in [*range(0, self.x.shape[-1], 16)] * passes:
            frames, parts = slice(first, first + 16), parts if first else []
            guide = {name: part[..., frames] if name == "pilot" else part for name, part in guides.items()}
            result, state = online.analyze(self.x[..., frames], state=state, **guide)
            images, filters = self.images[..., frames], result.filters[..., 0, :, :].transpose(-2, -3)
            filtered = [(filters * part).sum(-3) for part in (images, images.flip(2))]
            held = (result.sources * images[:, :, :, :1].conj()).real.sum((-1, -2))
            parts.append((*filtered, result.sources[:, 0, :, 0], held[..., None]))
        target, other, speech, held = (torch.cat(part, -1) for part in zip(*parts, strict=True))
        return self._measure(target, other, held.sum(-1).argmax(-1) == 0, speech, start)

    def _measure(self, target, other, first, speech, start: float) -> Score:
        seconds = (time.process_time() - start) / first.numel()
        spectrograms = self.clean, self.clean.flip(2), target, other
        signals = [torch.view_as_real(part.contiguous()).flatten(-3) for part in spectrograms]
        return Score(sir_gain(*signals), distortion_index(signals[0], signals[2]), first, speech.clone(), seconds)
