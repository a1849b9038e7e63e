"""Gain and listening quality on lifelike scenes and in measured rooms, beside beamformers."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from pesq import pesq
from pystoi import stoi
from speechmos import dnsmos

from recipes.common import RATE, gain, report, speech_parser, table, talkers
from recipes.extraction import baselines
from recipes.extraction.scenes import SCENES, SECONDS, SIMULATED, Scene, measured, simulated
from recipes.localization.clips import measured_pairs, recordings
from torchiva import Extractor, dereverberate
from torchiva.metrics import ratio_db
from torchiva.simulation import render

METHODS = {
    "Steered MPDR": baselines.steered_mpdr,
    "Blind OverIVA, best output": baselines.blind_iva,
    **baselines.ORACLES,
    "**`Extractor`**": baselines.extracted,
    "`Extractor.stream`, 32 ms": baselines.streamed,
}
DRY_METHODS = {
    "First microphone": lambda scene: scene.mixture[0],
    "`Extractor`": baselines.extracted,
    "WPE, then `Extractor`": lambda scene: baselines.extracted(scene._replace(mixture=dereverberate(scene.mixture))),
    "**`dereverb=True`**": partial(baselines.extracted, dereverb=True),
    "The same as a stream": partial(baselines.streamed, dereverb=True),
}
OPINIONS = {"Speech": "sig_mos", "Background": "bak_mos", "Overall": "ovrl_mos"}
LISTENING_LEVEL = 0.05


def gains(method, scenes: list[Scene]) -> str:
    found = torch.stack([gain(method(scene), scene.mixture[0], scene.image[0]) for scene in scenes])
    return f"{found.mean():.1f} ({found.min():.1f})"


def dry_scores(method, scenes: list[Scene]) -> str:
    rows = []
    for scene in scenes:
        output = method(scene)
        pair = scene.direct.numpy(), output.numpy()
        rows.append([gain(output, scene.mixture[0], scene.direct), pesq(RATE, *pair), stoi(*pair, RATE, extended=True)])
    return "{:.1f} / {:.2f} / {:.2f}".format(*np.mean(rows, 0))


def opinion(method, scenes: list[Scene]) -> list[str]:
    outputs = (method(scene) for scene in scenes)
    scores = [dnsmos.run((LISTENING_LEVEL * output / output.std()).clamp(-1, 1).numpy(), RATE) for output in outputs]
    return [f"{np.mean([score[name] for score in scores]):.2f}" for name in OPINIONS.values()]


def real_board(folder: Path) -> list[str]:
    clips = recordings(folder)
    scenes = [Scene(clip.array, azimuth, clip.waveform, clip.waveform) for clip in clips for azimuth in clip.azimuths]
    return [
        "## A real board",
        f"DNSMOS P.835, a model's opinion from 1 to 5, of the {len(scenes)} talkers in the ReSpeaker recordings of "
        "Multi_SSL, which hold one to three each and have no clean reference.",
        table(["Method", *OPINIONS], [[name, *opinion(method, scenes)] for name, method in DRY_METHODS.items()]),
    ]


def fitted_to_the_clip(speech: Path, rirs: Path, rng: np.random.Generator) -> str:
    rows = []
    for array, responses, azimuths in measured_pairs(rirs, [slice(0, 8, 2), slice(0, 8)]):
        first, second = (render(talkers(speech, 2, SECONDS, rng), responses, array, RATE, rng, sir=0) for _ in range(2))
        result = (extractor := Extractor(array)).analyze(first.mixture, azimuths[0])
        estimate = extractor.stft.inverse(result.pilot, SECONDS * RATE)
        outputs = result.speech, extractor.apply_filters(result.filters, second.mixture)
        both = [
            gain(output, each.mixture[0], each.images[0, 0])
            for output, each in zip(outputs, (first, second), strict=True)
        ]
        rows.append([ratio_db(estimate, result.speech - estimate), *both])
    return (
        "In the measured rooms, the filters' output equals the network's masked estimate to {:.0f} dB. They gain "
        "{:.1f} dB on the clip that they were fitted to, and {:.1f} dB on new speech from the same places."
    ).format(*np.mean(rows, 0))


if __name__ == "__main__":
    parser = speech_parser(__doc__, noise=True)
    parser.add_argument(
        "--rirs", type=Path, required=True, help="the REVERB 2014 responses, as *AnglA.wav and *AnglB.wav"
    )
    parser.add_argument("--recordings", type=Path, required=True, help="those of Multi_SSL, as NAME_180_225.wav")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    torch.set_grad_enabled(False)
    suites = {"Measured rooms": list(measured(args.speech, args.rirs, rng))}
    suites |= {name: [simulated(name, args.speech, args.noise, 100 + k) for k in range(SCENES)] for name in SIMULATED}
    dry = {name: suites[name] for name in ("Seated", "Noisy")}
    report(
        __file__,
        "# Extraction",
        "`python -m recipes.extraction.run SPEECH NOISE --rirs FOLDER --recordings FOLDER`, which needs `pesq`, "
        "`pystoi`, `speechmos` and `librosa`. Each suite "
        f"is {SCENES} scenes of {SECONDS} s. *Measured rooms* has two talkers in the rooms of REVERB 2014, on 4 and 8 "
        "microphones. The others are simulated boards of 4 to 8 microphones at an RT60 of 0.25 to 0.65 s, with people "
        "who sway and look away, an azimuth up to 4 degrees off, and no elevation given. *Seated* has two or three "
        "at a table. *Noisy* has one or two, in recorded noise as loud as the target. *Steep* has the target under a "
        "board on the ceiling. In *Walking*, the target walks and is followed, which the baselines cannot do.",
        "## The talker as the microphone hears them",
        "The mean (and the worst) SI-SDR gain in dB over the first microphone. The oracle masks know the clean target.",
        table(
            ["Method", *suites],
            [[name, *(gains(method, each) for each in suites.values())] for name, method in METHODS.items()],
        ),
        fitted_to_the_clip(args.speech, args.rirs, rng),
        "## The direct sound",
        "SI-SDR gain in dB / wide-band PESQ / ESTOI, against the target's direct sound.",
        table(
            ["Method", *dry],
            [[name, *(dry_scores(method, each) for each in dry.values())] for name, method in DRY_METHODS.items()],
        ),
        *real_board(args.recordings),
    )
