"""The extractor's gain as one thing at a time departs from an ordinary scene."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, gain, report, speech_parser, table, talkers
from torchiva import Extractor, MicArray
from torchiva.simulation import Room, render

SCENES = 8


@dataclass(frozen=True)
class Condition:
    rt60: float = 0.3
    gap: float = 60
    error: float = 0
    mics: int = 4
    radius: float = 0.05
    seconds: float = 8
    diffuse_snr: float = 30
    sensor_snr: float = 30
    rival: str = "talker"


CHANGES = {
    "None": {},
    **{f"RT60 {value} s": {"rt60": value} for value in (0.15, 0.6, 0.9)},
    **{f"Gap {value} degrees": {"gap": value} for value in (10, 20, 30, 150)},
    **{f"Direction {value} degrees off, towards the other": {"error": value} for value in (10, 20, 30)},
    **{f"{value} microphones": {"mics": value} for value in (2, 3, 8, 16)},
    **{f"Radius {value * 100:g} cm": {"radius": value} for value in (0.02, 0.1)},
    **{f"Clip of {value} s": {"seconds": value} for value in (1, 3)},
    "Diffuse noise at 5 dB SNR": {"diffuse_snr": 5},
    "Sensor noise at 5 dB SNR": {"sensor_snr": 5},
    "White noise in the other's place": {"rival": "noise"},
    "No other talker; diffuse noise at 0 dB SNR": {"rival": "none", "diffuse_snr": 0},
}


def gains(condition: Condition, speech: Path, weights: list[Path | None]) -> torch.Tensor:
    """(scene, method): for each of `weights`, and then for the default stream."""
    array, found = MicArray.circular(condition.mics, condition.radius), []
    for rng in map(np.random.default_rng, range(SCENES)):
        room = Room((*rng.uniform([5.5, 5], [7, 6]), 2.8), condition.rt60, (2.7, 2.4, 1.2))
        azimuth = rng.uniform(20, 100)
        places = [room.place(azimuth + turn, rng.uniform(1, 2), rng.uniform(0, 10)) for turn in (0, condition.gap)]
        sources = talkers(speech, 2, 9, rng)[:, RATE : RATE + int(condition.seconds * RATE)]
        if condition.rival == "noise":
            sources[1] = torch.from_numpy(rng.standard_normal(sources.shape[1]))
        count = 1 if condition.rival == "none" else 2
        responses = room.responses(array, places[:count], RATE, diffuse=rng)
        noises = {"diffuse_snr": condition.diffuse_snr, "sensor_snr": condition.sensor_snr}
        scene = render(sources[:count], responses, array, RATE, rng, sir=0, **noises)
        outputs = [Extractor(array, weights=path)(scene.mixture, azimuth + condition.error) for path in weights]
        stream = Extractor(array).stream(azimuth + condition.error)
        outputs.append(torch.cat([stream.push(scene.mixture), stream.flush()]))
        found.append(gain(torch.stack(outputs), scene.mixture[0], scene.images[0, 0]))
    return torch.stack(found)


if __name__ == "__main__":
    parser = speech_parser(__doc__)
    parser.add_argument("--noise-only", type=Path, help="the weights from torchiva-train noise")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    rows = []
    for name, changes in CHANGES.items():
        found = gains(replace(Condition(), **changes), args.speech, [None, *filter(None, [args.noise_only])])
        rows.append([name, *(f"{column.mean():.1f} ({column.min():.1f})" for column in found.T)])
    report(
        __file__,
        "# Gain by condition",
        "`python -m recipes.conditions.run SPEECH`, with LibriSpeech speakers that no network has "
        f"heard. Cells are the mean (and the worst) SI-SDR gain in dB over {SCENES} simulated scenes. The ordinary "
        "scene is 8 s of two equally loud talkers, 60 degrees apart and 1 to 2 m from a circle of 4 microphones with a "
        "radius of 5 cm, at an RT60 of 0.3 s, with diffuse and sensor noise each at 30 dB SNR.",
        table(["Change", "`Extractor`", *["Trained on noise only"] * bool(args.noise_only), "Stream, 32 ms"], rows),
    )
