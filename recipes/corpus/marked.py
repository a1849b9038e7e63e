"""`torchiva batch` on a Kaldi folder of meetings, in which only the turns and their speakers are marked."""

import tempfile
from pathlib import Path

import soundfile
import torch

from recipes.common import RATE, TORCHIVA, machine, report, speech_parser, table
from recipes.corpus.run import cost
from recipes.meetings.scenes import Meeting, meeting
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr

MEETINGS = 10


def write_corpus(data: Path, meetings: list[Meeting]) -> None:
    """Each meeting has its own array, and each turn is an utterance."""
    tables: dict[str, list[str]] = {"wav.scp": [], "reco2array": [], "segments": [], "utt2spk": []}
    data.mkdir()
    for number, each in enumerate(meetings):
        soundfile.write(data / f"{number}.wav", each.mixture.T.numpy(), RATE)
        (data / f"{number}.json").write_text(str(each.array.positions.tolist()))
        tables["wav.scp"].append(f"{number} {data / f'{number}.wav'}")
        tables["reco2array"].append(f"{number} {number}.json")
        for talker, start, stop in each.turns:
            tables["segments"].append(f"{number}-{talker}-{start} {number} {start / RATE} {stop / RATE}")
            tables["utt2spk"].append(f"{number}-{talker}-{start} {number}-{talker}")
    for name, lines in tables.items():
        (data / name).write_text("\n".join(lines))


def scores(out: Path, meetings: list[Meeting]) -> torch.Tensor:
    """The SI-SDR (utterance, 2) of the first microphone and of the output."""
    rows = []
    for number, each in enumerate(meetings):
        for talker, start, stop in each.turns:
            output = read_audio(out / f"wav/{number}-{talker}-{start}.wav")[0][0]
            rows.append(si_sdr(torch.stack([each.mixture[0, start:stop], output]), each.voices[talker, start:stop]))
    return torch.stack(rows)


if __name__ == "__main__":
    args = speech_parser(__doc__, noise=True).parse_args()
    meetings = [meeting(args.speech, args.noise, seed) for seed in range(MEETINGS)]
    length = sum(each.mixture.shape[1] for each in meetings) / RATE
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "out")
        write_corpus(data, meetings)
        seconds, megabytes = cost([*TORCHIVA, "batch", data, "-o", out])
        found = scores(out, meetings)
    rows = [
        [name, f"{column.mean():.1f}", int((column < 0).sum())]
        for name, column in zip(("First microphone", "`torchiva batch`"), found.T, strict=True)
    ]
    report(
        __file__,
        "# A corpus with marked speakers",
        f"`python -m recipes.corpus.marked SPEECH NOISE` on {machine()}, with one torch thread.",
        f"A Kaldi folder holds {MEETINGS} simulated meetings of 3 to 8 people on several arrays, with {len(found)} "
        "utterances. Half of the turns overlap, some are one word, and no direction is given.",
        table(["", "Mean SI-SDR (dB)", "Utterances under 0 dB"], rows),
        f"Its {length / 60:.0f} minutes ran at {length / seconds:.0f} times real time, in {megabytes:.0f} MB. "
        "That is CPU time, user and system, with start-up.",
        name="marked.md",
    )
