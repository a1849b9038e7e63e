"""Word error with each front end, and fine-tuning the mask network on the recogniser's own loss."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchmetrics.functional.text import word_error_rate

from recipes.common import report, speech_parser, table
from recipes.extraction import baselines
from recipes.extraction.scenes import SCENES, SECONDS, Scene, measured, simulated
from recipes.recogniser.whisper import Whisper
from torchiva import Extractor
from torchiva.training.clip_task import ClipTraining
from torchiva.training.recipe import read_recipe
from torchiva.training.run import train

MODEL, STEPS = "openai/whisper-base", 60
RECOGNISER_WEIGHT = 20  # for each nat a token, beside 1 for each dB


def fine_tune(whisper: Whisper, speech: Path) -> Path:
    class RecogniserTraining(ClipTraining):
        """The waveform loss stays in, so that presence and the level keep their meaning."""

        def judge(self, speech: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            return RECOGNISER_WEIGHT * whisper.loss(speech, whisper.transcribe(target))

    settings = f"speech={speech}", f"steps_per_epoch={STEPS}", "out=runs/recogniser", "learning_rate=0.0003"
    sizes = "epochs=1", "accumulate=1", "validation_batches=2", "seconds=[6,8]"
    return train(read_recipe("speech", [*settings, *sizes]), task=RecogniserTraining)


def scores(whisper: Whisper, scenes: list[Scene], methods: dict) -> Iterator[str]:
    references = whisper.words(torch.stack([scene.said for scene in scenes]))
    sizes = torch.tensor([len(text.split()) for text in references])
    for method in methods.values():
        heard = whisper.words(torch.stack([method(scene) for scene in scenes]))
        rates = torch.stack([*map(word_error_rate, heard, references)]).clamp_max(1)
        yield f"{(rates * sizes).sum() / sizes.sum():.1%}"


if __name__ == "__main__":
    parser = speech_parser(__doc__, noise=True)
    parser.add_argument("--rirs", type=Path, help="the REVERB 2014 responses, as *AnglA.wav and *AnglB.wav")
    parser.add_argument("--train", type=Path, help="other speakers, on whom to fine-tune")
    args, whisper = parser.parse_args(), Whisper(MODEL)
    methods = {
        "First microphone": lambda scene: scene.mixture[0],
        "Steered MPDR": baselines.steered_mpdr,
        "Oracle-mask MVDR, 128 ms": partial(baselines.oracle_mask_mvdr, stft=baselines.SHORT),
        "Oracle-mask MVDR, 512 ms": partial(baselines.oracle_mask_mvdr, stft=baselines.LONG),
        "`Extractor`": baselines.extracted,
        "`Extractor`, `dereverb=True`": partial(baselines.extracted, dereverb=True),
        "Stream, 32 ms": baselines.streamed,
        "Stream, `dereverb=True`": partial(baselines.streamed, dereverb=True),
    }
    if args.train:
        tuned = fine_tune(whisper, args.train)
        name = f"`Extractor`, after {STEPS} steps on Whisper's loss"
        methods[name] = lambda scene: Extractor(scene.array, weights=tuned)(scene.mixture, scene.azimuth)
    torch.set_grad_enabled(False)
    suites = {"Seated": [simulated("Seated", args.speech, args.noise, 100 + index) for index in range(SCENES)]}
    if args.rirs:
        suites["Measured rooms"] = list(measured(args.speech, args.rirs, np.random.default_rng(0)))
    columns = [scores(whisper, scenes, methods) for scenes in suites.values()]
    report(
        __file__,
        "# Word error",
        "`python -m recipes.recogniser.run SPEECH NOISE --rirs FOLDER`, which needs `transformers`. The suites are "
        f"those of [Extraction](../extraction/results.md): {SCENES} scenes of {SECONDS} s each. The recogniser is "
        f"`{MODEL}`. The references are model-labelled: they are its own transcripts of the dry speech. A clip counts "
        "as at most all wrong.",
        table(["Front end", *suites], [*zip(methods, *columns, strict=True)]),
    )
