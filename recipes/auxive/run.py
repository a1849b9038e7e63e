"""The experiment of Janský, Čmejla and Kounovský: blind online AuxIVE, a talker against directional white noise."""

import time

import numpy as np
import torch

from recipes.common import RATE, keep, machine, panels, report, speech_parser, table, talkers
from torchiva import STFT, AuxIVE, MicArray, Online
from torchiva.metrics import sir_gain
from torchiva.simulation import Room, render

ARRAY, ROOM, TRANSFORM = MicArray.linear(5, 0.05), Room((7.5, 5.5, 3), 0.15), STFT(512, 256)
SECONDS, SPEAKERS, WINDOWS = 10, 8, 10


def snr_gains(online: Online, images: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The gain in each window, from the same time-varying filters on the talker and on the noise."""
    filters = online.analyze(x)[0].filters[:, 0].transpose(0, 1)
    parts = torch.cat([images[:, 0], (filters * images).sum(1)])[..., : x.shape[-1] // WINDOWS * WINDOWS]
    return sir_gain(*parts.abs().norm(dim=1).unflatten(-1, (WINDOWS, -1)))


if __name__ == "__main__":
    speech, rng = speech_parser(__doc__).parse_args().speech, np.random.default_rng(0)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    responses = ROOM.responses(ARRAY, [ROOM.place(90, 1), ROOM.place(20, 2)], RATE)
    noise = torch.from_numpy(rng.standard_normal(SECONDS * RATE)).float()
    scenes = [
        render(torch.stack([voice, noise]), responses, ARRAY, RATE, rng, sir=0, diffuse_snr=60)
        for voice in talkers(speech, SPEAKERS, SECONDS, rng)
    ]
    (figure, ((axes,),)), rows = panels(1, 1), []
    for block in (1, 20, 50, 80):
        online, times = Online(AuxIVE(), forget=0.96, block=block), []
        gains = torch.stack([snr_gains(online, TRANSFORM(s.images), TRANSFORM(s.mixture)) for s in scenes]).mean(0)
        for x in (TRANSFORM(scene.mixture) for scene in scenes):
            start = time.perf_counter()
            online(x)
            times.append(time.perf_counter() - start)
        axes.plot((torch.arange(WINDOWS) + 0.5) * SECONDS / WINDOWS, gains, marker="o", label=f"blocks of {block}")
        published = {1: "1.7", 80: "10.7"}.get(block, "")
        rows.append([block, f"{gains.mean():.1f}", f"{gains[-1]:.1f}", f"{min(times):.3f}", published])
    axes.set(xlabel="Time (s)", ylabel="SNR gain (dB)")
    axes.legend()
    report(
        __file__,
        "# Online AuxIVE",
        f"`python -m recipes.auxive.run SPEECH`, on one core of {machine()}. As in the paper: 5 microphones, 10 s of "
        "a talker 1 m in front, white noise 70 degrees away at 2 m, forgetting 0.96, and no pilot. The paper does not "
        f"give the rest: we use the thesis' room, 5 cm spacing, STFT 512/256, 0 dB SNR and {SPEAKERS} speakers.",
        table(["Frames in a block", "Mean SNR gain (dB)", "In the last second", "Seconds", "Published seconds"], rows),
        keep(__file__, figure, "gain.png", "SNR gain over time"),
        "The paper's plot is lost. It found blocks of 80 best, and slowest, which suggests that its blocks slide by "
        "one frame. Ours do not overlap, so longer blocks are cheaper but make fewer updates, and start later.",
    )
