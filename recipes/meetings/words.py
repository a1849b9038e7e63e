"""Speaker-attributed word error of meetings, beside guided source separation with the true time marks."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchmetrics.functional.text import word_error_rate

from recipes.common import RATE, report, speech_parser, table
from recipes.meetings.guided import guided_turns
from recipes.meetings.run import SEEDS, separated
from recipes.meetings.scenes import meeting
from recipes.recogniser.whisper import Whisper

MODEL, MEETINGS, MARGIN = "openai/whisper-base", 5, RATE // 5


def words_by_speaker(whisper: Whisper, turns: list[tuple[int, int, int]], speech: list[torch.Tensor]) -> list[str]:
    """Each speaker's turns are joined in order of time, and transcribed together."""
    texts = []
    for speaker in sorted({speaker for speaker, *_ in turns}):
        own = [
            part
            for turn, part in sorted(zip(turns, speech, strict=True), key=lambda pair: pair[0])
            if turn[0] == speaker
        ]
        joined = torch.cat([torch.nn.functional.pad(part, (0, MARGIN)) for part in own])
        texts.append(" ".join(whisper.words(part[None])[0] for part in joined.split(28 * RATE)))
    return texts


def errors(references: list[str], heard: list[str]) -> float:
    """Under the best pairing of speakers. One left unpaired has all their words wrong."""
    size = max(len(references), len(heard))
    references, heard = ([*texts, *[""] * (size - len(texts))] for texts in (references, heard))
    costs = np.array(
        [[word_error_rate(b, a) * len(a.split()) if a else len(b.split()) for b in heard] for a in references]
    )
    return costs[linear_sum_assignment(costs)].sum()


def cut(tracks: torch.Tensor, turns: list[tuple[int, int, int]]) -> list[torch.Tensor]:
    return [tracks[track, max(0, start - MARGIN) : stop + MARGIN] for track, start, stop in turns]


if __name__ == "__main__":
    args, whisper = speech_parser(__doc__, noise=True).parse_args(), Whisper(MODEL)
    torch.set_grad_enabled(False)
    wrong, total = {}, 0
    for each in (meeting(args.speech, args.noise, seed) for seed in SEEDS[:MEETINGS]):
        references = words_by_speaker(whisper, each.turns, [*map(torch.from_numpy, each.said)])
        outputs = {
            "First microphone, true marks": (each.turns, cut(each.mixture[:1].expand_as(each.voices), each.turns)),
            "Guided source separation, true marks": (each.turns, guided_turns(each)),
        }
        for name, dereverb in (("`separate`", False), ("`separate --dereverb`", True)):
            tracks, turns = separated(each, each.array, dereverb=dereverb)
            outputs[name] = turns, cut(tracks, turns)
        total += sum(len(text.split()) for text in references)
        for name, output in outputs.items():
            wrong[name] = wrong.get(name, 0) + errors(references, words_by_speaker(whisper, *output))
    report(
        __file__,
        "# Word error in meetings",
        f"`python -m recipes.meetings.words SPEECH NOISE`, on the first {MEETINGS} of the [meetings](results.md), with "
        f"{total} words. The recogniser is `{MODEL}`. The references are model-labelled: they are its own transcripts "
        "of the dry speech. Words count only for the right speaker, under the best pairing.",
        table(["Front end", "Word error"], [[name, f"{count / total:.1%}"] for name, count in wrong.items()]),
        "A noise that holds speech, such as a café, can get a track. The recogniser may repeat itself on it for "
        "hundreds of words, which all count as errors. Guided source separation is told who is there,"
        " and so has no such track.",
        name="words.md",
    )
