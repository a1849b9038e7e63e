"""`torchiva check`."""

from __future__ import annotations

from argparse import Namespace

import torch

from torchiva.channels.report import ChannelHealth
from torchiva.corpus.job import find_clip
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.localization.geometry_fit import GOOD_FIT, MIN_CLARITY, GeometryFit
from torchiva.primitives import unfused

HALF_HEIGHT = 6  # rows; a character is about half as wide as it is tall


def run(args: Namespace) -> int:
    array = parse_array(args.array)
    clip = find_clip(tuple(args.inputs), array, args.channels)
    health, loudest = ChannelHealth(clip.channels), torch.empty(0)
    for piece in clip.pieces():
        health.add(piece)
        loudest = max(piece, loudest, key=lambda samples: float(samples.norm()))
    print(f"{len(array)} microphones, {clip.sample_rate} Hz, {clip.frames / clip.sample_rate:.1f} s\n")
    print(draw_array(array, health.names), end="\n\n")

    faults, usable = health.faults(), health.usable()
    names = [name for name, kept in zip(health.names, usable, strict=True) if kept]
    if len(names) > 1:
        with unfused():
            fit = GeometryFit(loudest[usable], array.positions[usable], clip.sample_rate)
        if fit.clarity < MIN_CLARITY:
            print("Geometry: not tested, as no sound comes clearly from one direction.")
        else:
            print(f"Geometry: explains {fit.score():.0%} of the delays between channels.")
            if swaps := [f"{names[first]} and {names[second]}" for first, second in fit.best_swaps()]:
                faults.append(f"channels {', or '.join(swaps)} seem to be swapped")
            elif fit.score() < GOOD_FIT:
                faults.append("the geometry fits poorly: check the positions, their unit and the channel order")
    print("\n".join(f"Fault: {fault}" for fault in faults) or "No faults found.")
    return 1 if faults else 0


def draw_array(array: MicArray, names: list[int]) -> str:
    """The array from above, as text, with each microphone's channel and the angle convention."""
    points = (array.positions - array.positions.mean(0))[:, :2]
    extent = max(float(points.abs().max()), 1e-3)
    half_width = 2 * HALF_HEIGHT + 3
    rows = [[" "] * (2 * half_width + 1) for _ in range(2 * HALF_HEIGHT + 1)]
    for row in rows:
        row[half_width] = ":"
    rows[HALF_HEIGHT] = ["."] * (2 * half_width + 1)
    for (x, y), name in zip((points / extent * HALF_HEIGHT).tolist(), map(str, names), strict=True):
        column = half_width + round(2 * x)
        rows[HALF_HEIGHT - round(y)][column : column + len(name)] = name
    lines = [f"{'':9}{''.join(row)}" for row in rows]
    lines[HALF_HEIGHT] = f"180 (-x) {lines[HALF_HEIGHT][9:]} 0 (+x)"
    top, bottom = (f"{'':9}{label:^{2 * half_width + 1}}" for label in ("90 (+y)", "270 (-y)"))
    legend = f"Seen from above, {2000 * extent:.0f} mm across. Numbers inside are channels, and outside are azimuths."
    return "\n".join(line.rstrip() for line in (top, *lines, bottom, "", legend))
