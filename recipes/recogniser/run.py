"""Word error with each front end."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from recipes.common import report, speech_parser, table
from recipes.extraction import baselines
from recipes.extraction.scenes import SCENES, SECONDS, Scene, measured, simulated
from recipes.recogniser.whisper import Whisper, word_errors

MODEL = "openai/whisper-base"


def scores(whisper: Whisper, scenes: list[Scene], methods: dict) -> Iterator[str]:
    references = whisper.words(torch.stack([scene.said for scene in scenes]))
    for method in methods.values():
        wrong, words = word_errors(whisper.words(torch.stack([method(scene) for scene in scenes])), references)
        yield f"{wrong.sum() / words.sum():.1%}"


if __name__ == "__main__":
    parser = speech_parser(__doc__, noise=True)
    parser.add_argument("--rirs", type=Path, help="the REVERB 2014 responses, as *AnglA.wav and *AnglB.wav")
    args, whisper = parser.parse_args(), Whisper(MODEL)
    methods = {
        "First microphone": lambda scene: scene.mixture[0],
        "Steered MPDR": baselines.steered_mpdr,
        **baselines.ORACLES,
        "`Extractor`": baselines.extracted,
        "`Extractor`, `dereverb=True`": partial(baselines.extracted, dereverb=True),
        "Stream, 32 ms": baselines.streamed,
        "Stream, `dereverb=True`": partial(baselines.streamed, dereverb=True),
    }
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
