"""`Online` as a live caller uses it."""

from functools import partial

import torch

from recipes.common import table
from recipes.speed.workload import SHORT, best_time, make_scene
from torchiva import IVA, AuxIVA, AuxIVE, Online

SECONDS = 4


@torch.inference_mode()
def stream(online: Online, frames: tuple[torch.Tensor, ...]) -> None:
    state = None
    for frame in frames:
        _, state = online(frame, state=state)


def frame_by_frame(device: str) -> list[str]:
    frames = SHORT(make_scene(4, SECONDS)[1].mixture).to(device).split(1, -1)
    times = {rule.__name__: best_time(partial(stream, Online(rule()), frames), 3) for rule in (AuxIVE, IVA, AuxIVA)}
    return [
        "## One frame a call",
        "`Online` on 4 microphones at 512/256, under `torch.inference_mode`.",
        table(["Rule", "Times real time"], [[name, f"{SECONDS / time:.0f}"] for name, time in times.items()]),
    ]
