"""Word error with each front end."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

from recipes.common import report, speech_parser, table
from recipes.extraction import baselines
from recipes.extraction.scenes import SCENES, SECONDS, Scene, measured, simulated
from recipes.recogniser.whisper import Whisper, word_errors

MODEL, UNRELATED = "openai/whisper-base", "facebook/wav2vec2-base-960h"


def wav2vec_words(name: str) -> Callable[[torch.Tensor], list[str]]:
    model, processor = Wav2Vec2ForCTC.from_pretrained(name), Wav2Vec2Processor.from_pretrained(name)
    return lambda clips: [processor.decode(model(clip[None] / clip.std()).logits[0].argmax(-1)) for clip in clips]


def scores(recognisers: list[Callable], scenes: list[Scene], methods: dict) -> Iterator[str]:
    references = [words(torch.stack([scene.said for scene in scenes])) for words in recognisers]
    for method in methods.values():
        outputs = torch.stack([method(scene) for scene in scenes])
        counts = (word_errors(words(outputs), said) for words, said in zip(recognisers, references, strict=True))
        yield " / ".join(f"{wrong.sum() / total.sum():.1%}" for wrong, total in counts)


if __name__ == "__main__":
    parser = speech_parser(__doc__, noise=True)
    parser.add_argument("--rirs", type=Path, help="the REVERB 2014 responses, as *AnglA.wav and *AnglB.wav")
    args, recognisers = parser.parse_args(), [Whisper(MODEL).words, wav2vec_words(UNRELATED)]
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
    columns = [scores(recognisers, scenes, methods) for scenes in suites.values()]
    report(
        __file__,
        "# Word error",
        "`python -m recipes.recogniser.run SPEECH NOISE --rirs FOLDER`, which needs `transformers`. The suites are "
        f"those of [Extraction](../extraction/results.md): {SCENES} scenes of {SECONDS} s each. Each cell is for "
        f"`{MODEL}` / `{UNRELATED}`. A smaller Whisper gave part of our networks' loss, and the second is unrelated "
        "to it. The references are model-labelled: they are each recogniser's own transcripts of the dry speech. A "
        "clip counts as at most all wrong.",
        table(["Front end", *suites], [*zip(methods, *columns, strict=True)]),
    )
