"""The localizers beside pyroomacoustics' SRP-PHAT, MUSIC and NormMUSIC, on the same clips."""

from functools import partial
from pathlib import Path

import numpy as np
import pyroomacoustics as pra
import torch
from scipy.optimize import linear_sum_assignment

from recipes.common import RATE, report, speech_parser, table
from recipes.localization import clips, counting
from torchiva import SRPPHAT, STFT, Localizer
from torchiva.geometry.azimuths import azimuth_grid
from torchiva.geometry.steering import angle_between
from torchiva.localization.peaks import peaks
from torchiva.weights import load_localizer

PAIRS = 30


def peer(name: str, resolution: float, clip: clips.Clip) -> torch.Tensor:
    grid = azimuth_grid(clip.array, resolution).deg2rad().numpy()
    method = pra.doa.algorithms[name](
        clip.array.positions.numpy().T, RATE, 512, num_src=len(clip.azimuths), azimuth=grid
    )
    method.locate_sources(STFT(512, 256)(clip.waveform).numpy(), freq_range=[300, 7000])
    return torch.tensor(np.degrees(method.azimuth_recon))


def peers(resolution: float, names: tuple[str, ...] = ("SRP", "MUSIC", "NormMUSIC")) -> dict:
    return {f"pyroomacoustics {name}": partial(peer, name, resolution) for name in names}


def errors(found: torch.Tensor, clip: clips.Clip) -> torch.Tensor:
    """Each talker's error in degrees, under the best pairing. One that is left unpaired has 180."""
    gaps = angle_between(torch.tensor(clip.azimuths)[:, None].float(), found.float())
    paired = gaps[linear_sum_assignment(gaps.clamp_max(20))]
    return torch.nn.functional.pad(paired, (0, len(gaps) - len(paired)), value=180)


def cnn_tables(blocks: list[clips.Clip]) -> list[str]:
    network, rows = load_localizer(), []

    def posterior(clip: clips.Clip) -> torch.Tensor:
        return network(network.stft(clip.waveform))

    for name, method in {
        "`PhaseMapCNN`": lambda c: peaks(posterior(c).mean(1), network.azimuths, 2),
        **peers(5),
    }.items():
        found = torch.cat([errors(method(clip), clip) for clip in blocks])
        rows.append([name, f"{(found <= 5.01).float().mean():.1%}", f"{found.median():.0f}"])
    best = [angle_between(network.azimuths[posterior(c).argmax(0), None], torch.tensor(c.azimuths)) for c in blocks]
    return [
        table(["Method", "Talkers within 5 degrees", "Median error (degrees)"], rows),
        f"In single frames, the CNN's likeliest direction is within 5 degrees of a talker in "
        f"{(torch.cat(best).amin(1) <= 5).float().mean():.1%}.",
    ]


def mistakes(weights: Path | None, suite: list[clips.Clip], tolerance: float = 10) -> torch.Tensor:
    """(clip, 2): the talkers missed and invented, with no number given."""
    rows = []
    for clip in suite:
        found = Localizer(clip.array, weights=weights).locate(clip.waveform)
        matched = int((errors(found, clip) <= tolerance).sum())
        rows.append([len(clip.azimuths) - matched, len(found) - matched])
    return torch.tensor(rows)


def any_array_tables(suites: dict[str, list[clips.Clip]], networks: dict[str, Path | None]) -> list[str]:
    methods = {
        name: lambda clip, path=path: Localizer(clip.array, weights=path).locate(clip.waveform, len(clip.azimuths))
        for name, path in networks.items()
    }
    methods["`SRPPHAT`"] = lambda clip: SRPPHAT(clip.array, resolution=2).locate(clip.waveform, len(clip.azimuths))
    rows = [
        [name, *(int(sum((errors(method(clip), clip) > 10).sum() for clip in suite)) for suite in suites.values())]
        for name, method in (methods | peers(2, ("SRP", "NormMUSIC"))).items()
    ]
    return [table(["Method", *map(heading, suites.items())], rows)]


def counting_tables(
    suites: dict[str, list[clips.Clip]], close: dict[int, list[clips.Clip]], networks: dict
) -> list[str]:
    rows = [
        [name, *("{} / {}".format(*mistakes(path, each).sum(0)) for each in suites.values())]
        for name, path in networks.items()
    ]
    apart = [
        [name, *(f"{(mistakes(path, each, gap / 2).sum(1) == 0).float().mean():.0%}" for gap, each in close.items())]
        for name, path in networks.items()
    ]
    return [
        "Talkers missed / invented, with no number given. *Noise alone* is 100 clips.",
        table(["Method", *map(heading, suites.items())], rows),
        f"Scenes, of {PAIRS}, in which exactly two talkers are found, each nearer their own place than the other's, "
        "on a circle of 4 microphones 6.5 cm across.",
        table(["Method", *(f"{gap} degrees apart" for gap in close)], apart),
    ]


def heading(suite: tuple[str, list[clips.Clip]]) -> str:
    return f"{suite[0]} ({sum(len(clip.azimuths) for clip in suite[1])} talkers)"


if __name__ == "__main__":
    parser = speech_parser(__doc__, noise=True)
    parser.add_argument("--rirs", type=Path, help="the REVERB 2014 responses, as *AnglA.wav and *AnglB.wav")
    parser.add_argument("--recordings", type=Path, help="the ReSpeaker recordings of Multi_SSL, as NAME_180_225.wav")
    parser.add_argument("--also", nargs=2, action="append", default=[], metavar=("NAME", "WEIGHTS"))
    args, rng = parser.parse_args(), np.random.default_rng(0)
    torch.set_grad_enabled(False)
    blocks, suites = (
        list(clips.line_blocks(args.speech, 30, rng)),
        {"Random arrays": list(clips.random_arrays(args.speech, 45, rng))},
    )
    suites["Among noise"] = list(counting.among_noise(args.speech, args.noise, 200, lambda index: 1 + index % 4, 1))
    if args.rirs:
        suites["Measured rooms"] = list(clips.measured_rooms(args.speech, args.rirs, rng))
    if args.recordings:
        suites["Real board"] = list(clips.recordings(args.recordings))
    networks = {"`Localizer`": None, **{f"`Localizer`, {name}": Path(path) for name, path in args.also}}
    alone = {"Noise alone": list(counting.among_noise(args.speech, args.noise, 100, lambda _: 0, 2))}
    close = {gap: list(counting.pairs(args.speech, gap, PAIRS)) for gap in (10, 15, 20)}
    report(
        __file__,
        "# Localization",
        "`python -m recipes.localization.run SPEECH NOISE --rirs FOLDER --recordings FOLDER`, with LibriSpeech "
        "speakers that no network has heard. Simulated rooms have an RT60 of 0.2 to 0.6 s. The peers search the "
        "horizontal plane, on the same grid and band (300 to 7000 Hz) as ours.",
        "## The phase-map CNN",
        f"{len(blocks)} blocks of 0.8 s in 30 new rooms, in which both of two talkers speak, at least 25 degrees apart "
        "and on the 5 degree grid, at 30 dB SNR. The published figure is about 98 %.",
        *cnn_tables(blocks),
        "## Any array",
        "Talkers missed by over 10 degrees, when their number is given. Random arrays have 4 to 8 microphones and 1 to "
        "3 talkers at least 30 degrees apart, for 6 s at 15 to 30 dB SNR. Unless the array is a line, half the rooms "
        "have talkers raised by up to 45 degrees. *Among noise* is 200 scenes of 6 s on boards, with 1 to 4 people who "
        "overlap, and one or two recorded noises 0 to 10 dB below them.",
        *any_array_tables(suites, networks),
        "## Counting",
        *counting_tables(suites | alone, close, networks),
    )
