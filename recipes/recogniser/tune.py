"""Fine-tuning the localizer and the extractor together for one array, from a recogniser's loss."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, report, speech_parser, table
from recipes.extraction.scenes import SECONDS, Scene, simulated
from recipes.recogniser.whisper import Critic, Whisper, word_errors
from recipes.stage import BOARDS
from torchiva import MicArray, Separator
from torchiva.geometry.steering import angle_between
from torchiva.training.joint_task import JointTraining
from torchiva.training.recipe import read_recipe
from torchiva.training.run import train
from torchiva.training.scenes import Example

BOARD, TEACHER, OTHER = "respeaker-usb", "openai/whisper-tiny", "openai/whisper-base"
EPOCHS, STEPS, BATCH = 3, 80, 4
SETTINGS = "rooms=72", "highest_elevation=45", "seconds=[3,4]", "validation_batches=12", "learning_rate=0.002"
WORDS, ENCODING = 10, 10  # for each nat a token and for each dB, beside 1 for each dB of the waveform
SUITES, SCENES = ("Seated", "Noisy"), 30
NEAR = 20  # degrees from the stated azimuth, within which a talker who was found is the one asked for
RESAMPLINGS, AT_ONCE = 10_000, 10


class RecogniserTraining(JointTraining):
    """The waveform's loss stays in, so that presence and the level keep their meaning."""

    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.critic = Critic(TEACHER)

    def forward(self, batch: Example) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        self.clean = batch.direct[batch.target.any(-1)]
        return super().forward(batch)

    def judge(self, speech: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        words, encoding = self.critic.losses(speech, self.clean)
        return WORDS * words + ENCODING * encoding


def tuned(out: Path, data: list[str], task: type[JointTraining]) -> Separator:
    sizes = f"epochs={EPOCHS}", f"steps_per_epoch={STEPS}", f"batch_size={BATCH}", "accumulate=1"
    weights = train(read_recipe("joint", [f"out={out}", f"array={BOARD}", *data, *sizes, *SETTINGS]), task=task)
    return Separator(MicArray.preset(BOARD), RATE, weights, weights.with_name("directions.safetensors"))


def front_end(separator: Separator, scene: Scene) -> torch.Tensor:
    """The localizer aims the extractor at the talker whom it finds near the stated azimuth."""
    talkers = separator.localizer.analyze(scene.mixture)
    gaps = angle_between(talkers.azimuth, scene.azimuth)
    if not (gaps < NEAR).any():
        return separator.extractor(scene.mixture, scene.azimuth)
    nearest = gaps.argmin()
    return separator.extractor(scene.mixture, talkers.azimuth[nearest], elevation=talkers.elevation[nearest])


def transcripts(whisper: Whisper, clips: torch.Tensor) -> list[str]:
    return [text for part in clips.split(AT_ONCE) for text in whisper.words(part)]


def compared(wrong: torch.Tensor, before: torch.Tensor, words: torch.Tensor) -> str:
    """The word error, and its change in points with a 95 % interval, by a paired bootstrap over the clips."""
    rate, change = f"{100 * wrong.sum() / words.sum():.1f} %", wrong - before
    if wrong is before:
        return rate
    draws = np.random.default_rng(0).integers(len(words), size=(RESAMPLINGS, len(words)))
    low, high = np.percentile(100 * change[draws].sum(1) / words[draws].sum(1), [2.5, 97.5])
    return f"{rate} ({low:+.1f} to {high:+.1f})"


if __name__ == "__main__":
    parser = speech_parser(__doc__, noise=True)
    parser.add_argument("train_speech", type=Path, help="other speakers, on whom to fine-tune")
    parser.add_argument("train_noise", type=Path, help="other noises")
    parser.add_argument("--out", type=Path, default=Path("runs/recogniser"))
    args, array = parser.parse_args(), MicArray.preset(BOARD)
    data = [f"speech={args.train_speech}", f"noise={args.train_noise}", f"cache={args.out / 'rooms'}"]
    separators = {
        "Shipped": Separator(array),
        "Tuned on the recogniser's loss": tuned(args.out / "recogniser", data, RecogniserTraining),
        "Tuned on the waveform's loss alone": tuned(args.out / "waveform", data, JointTraining),
        "Shipped, `dereverb=True`": Separator(array, dereverb=True),
    }
    torch.set_grad_enabled(False)
    seeds = BOARDS.index(BOARD) + len(BOARDS) * np.arange(100, 100 + SCENES)  # a scene's seed picks its board
    scenes = [simulated(suite, args.speech, args.noise, int(seed)) for suite in SUITES for seed in seeds]
    outputs = [torch.stack([*map(partial(front_end, each), scenes)]) for each in separators.values()]
    recognisers = [Whisper(name, torch.bfloat16) for name in (TEACHER, OTHER)]
    said, which = torch.stack([scene.said for scene in scenes]).unique(dim=0, return_inverse=True)
    references, columns = [*np.array(transcripts(recognisers[1], said))[which]], []
    for whisper in recognisers:
        results = [word_errors(transcripts(whisper, output), references) for output in outputs]
        before, words = results[0]
        columns.append([compared(wrong, before, words) for wrong, _ in results])
    report(
        __file__,
        "# Fine-tuning from a recogniser's loss",
        "`python -m recipes.recogniser.tune SPEECH NOISE TRAIN_SPEECH TRAIN_NOISE`, which needs `transformers`. The "
        f"localizer and the extractor train together for `{BOARD}`, for {EPOCHS * STEPS} steps of {BATCH} clips, and "
        f"keep their best epoch. The loss is that of `{TEACHER}`: the cross-entropy of its transcript of the talker's "
        "direct sound, and the distance from its encoding of that sound.",
        f"The test has {SCENES} scenes of {SECONDS} s from each of the suites {' and '.join(SUITES)} of "
        f"[Extraction](../extraction/results.md), with {len(said)} speakers whom training did not hear, and "
        f"{words.sum()} words. The references are model-labelled: they are the transcripts of the dry speech by "
        f"`{OTHER}`. A clip counts as at most all wrong. In brackets is the change from the first row in points, as a "
        "95 % interval from a paired bootstrap over the clips.",
        table(["Front end", f"`{TEACHER}`", f"`{OTHER}`"], [*zip(separators, *columns, strict=True)]),
        name="tuning.md",
    )
