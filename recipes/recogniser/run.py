"""Word error with each front end, and fine-tuning the pilot network on the recogniser's own loss."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchmetrics.functional.text import word_error_rate

from recipes.common import RATE, report, speech_parser, table, talkers
from recipes.localization.clips import measured_pairs
from recipes.recogniser import baselines
from recipes.recogniser.whisper import Whisper
from recipes.thesis.experiment import ARRAY, CONFIGURATIONS, ROOM
from torchiva import Extractor, MicArray
from torchiva.simulation import Scene, render
from torchiva.training.clip_task import ClipTraining
from torchiva.training.recipe import read_recipe
from torchiva.training.run import train

MODEL, SECONDS, STEPS = "openai/whisper-base", 10, 60
RECOGNISER_WEIGHT = 20  # for each nat a token, beside 1 for each dB

Case = tuple[Scene, MicArray, float]


def thesis_cases(speech: Path, rng: np.random.Generator) -> Iterator[Case]:
    for places in CONFIGURATIONS:
        responses = ROOM.responses(ARRAY, [ROOM.place(*place) for place in places.items()], RATE)
        for target, azimuth in [*enumerate(places)] * 3:
            yield render(talkers(speech, 2, SECONDS, rng), responses.roll(target, 0), ARRAY, RATE, rng), ARRAY, azimuth


def measured_cases(speech: Path, folder: Path, rng: np.random.Generator) -> Iterator[Case]:
    for index, (array, responses, azimuths) in enumerate(measured_pairs(folder, [slice(0, 8, 2), slice(0, 8)])):
        target, voices = (index + index // 2) % 2, talkers(speech, 2, SECONDS, rng)
        yield render(voices, responses.roll(target, 0), array, RATE, rng, sir=0), array, azimuths[target]


def fine_tune(whisper: Whisper, speech: Path) -> Path:
    class RecogniserTraining(ClipTraining):
        """The waveform loss stays in, so that presence and the level keep their meaning."""

        def judge(self, speech: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            return RECOGNISER_WEIGHT * whisper.loss(speech, whisper.transcribe(target))

    settings = f"speech={speech}", f"steps_per_epoch={STEPS}", "out=runs/recogniser", "learning_rate=0.0003"
    sizes = "epochs=1", "accumulate=1", "validation_batches=2", "seconds=[6,8]"
    return train(read_recipe("speech", [*settings, *sizes]), task=RecogniserTraining)


def scores(whisper: Whisper, cases: list[Case], methods: dict) -> Iterator[str]:
    references = whisper.words(torch.stack([scene.images[0, 0] for scene, _, _ in cases]))
    for method in methods.values():
        outputs = torch.stack([method(*case) for case in cases])
        yield f"{word_error_rate(whisper.words(outputs), references):.1%}"


def streamed(scene: Scene, array: MicArray, azimuth: float) -> torch.Tensor:
    stream = Extractor(array).stream(azimuth)
    return torch.cat([stream.push(scene.mixture), stream.flush()])


if __name__ == "__main__":
    parser = speech_parser(__doc__)
    parser.add_argument("--rirs", type=Path, help="the REVERB 2014 responses, as *AnglA.wav and *AnglB.wav")
    parser.add_argument("--train", type=Path, help="other speakers, on whom to fine-tune")
    args, rng, whisper = parser.parse_args(), np.random.default_rng(0), Whisper(MODEL)
    methods = {
        "First microphone": lambda scene, *_: scene.mixture[0],
        "Steered MPDR": baselines.steered_mpdr,
        "Blind IVA, best output": baselines.blind_iva,
        "Oracle-mask MVDR": baselines.oracle_mask_mvdr,
        "`Extractor.stream`, 32 ms": streamed,
        "`Extractor`": lambda scene, array, azimuth: Extractor(array)(scene.mixture, azimuth),
    }
    if args.train:
        tuned = fine_tune(whisper, args.train)
        name = f"`Extractor`, after {STEPS} steps on Whisper's loss"
        methods[name] = lambda scene, array, azimuth: Extractor(array, weights=tuned)(scene.mixture, azimuth)
    torch.set_grad_enabled(False)
    suites = {"The thesis' room": list(thesis_cases(args.speech, rng))}
    if args.rirs:
        suites["Measured rooms"] = list(measured_cases(args.speech, args.rirs, rng))
    columns = [scores(whisper, cases, methods) for cases in suites.values()]
    report(
        __file__,
        "# Word error",
        f"`python -m recipes.recogniser.run SPEECH --rirs FOLDER --train FOLDER`, which needs `transformers`. Each "
        f"scene is {SECONDS} s of two LibriSpeech speakers that no pilot network has heard. The recogniser is "
        f"`{MODEL}`. The references are model-labelled: they are its own transcripts of the target alone at the first "
        "microphone. Insertions can take the figure past 100 %.",
        table(
            ["Front end", *(f"{name} ({len(cases)} scenes)" for name, cases in suites.items())],
            [*zip(methods, *columns, strict=True)],
        ),
    )
