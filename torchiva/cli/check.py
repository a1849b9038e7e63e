"""`torchiva check`."""

from __future__ import annotations

from argparse import Namespace

import torch

from torchiva.channels.repair import repair
from torchiva.channels.report import ChannelReport
from torchiva.cli.common import kernels_for, open_inputs
from torchiva.cli.drawing import draw_array
from torchiva.core.spans import even_parts
from torchiva.extraction.changes import WHOLE_SECONDS, longest_piece
from torchiva.geometry.array import MicArray
from torchiva.geometry.comparison import compare
from torchiva.geometry.estimation import GeometryError, estimate_positions
from torchiva.io.clip import Clip


@torch.inference_mode()
def run(args: Namespace) -> int:
    array, clip = open_inputs(args)
    assert array is not None
    report, rate = ChannelReport(clip.channels, clip.sample_rate), clip.sample_rate
    with kernels_for(clip):
        for start, stop in even_parts(0, clip.frames, longest_piece(len(array), rate, WHOLE_SECONDS)):
            recording = clip.read(start, stop)[None]
            report.add(recording[0], repair(recording, array.centred(recording), rate).health.item(0), start)
        print(f"{len(array)} microphones, {rate} Hz, {clip.frames / rate:.1f} s\n")
        print(draw_array(array, report.names), end="\n\n")
        faults = report.faults() + ([] if array.is_ambisonic else _geometry_faults(array, clip, report.names))
    print("\n".join(f"Fault: {fault}" for fault in faults) or "No faults found.")
    return 1 if faults else 0


def _geometry_faults(array: MicArray, clip: Clip, names: list[int]) -> list[str]:
    try:
        estimate = estimate_positions(clip.audio(), clip.sample_rate)
    except GeometryError as error:
        print(f"Geometry: not tested, since {error}.")
        return []
    orders, scale, difference, is_to_scale, is_alike = compare(array.positions.numpy(), estimate)
    print(f"Geometry: sounds {scale:.2f} times its stated size, with distances then {1000 * difference:.0f} mm off.")
    usable = [name for name, kept in zip(names, estimate.evidence.usable, strict=True) if kept]
    moves = [{usable[mic]: usable[other] for mic, other in enumerate(order) if mic != other} for order in orders]
    faults = []
    if moves[0]:
        pairs = ", or ".join(f"{min(moved)} and {max(moved)}" for moved in moves)
        which = f"{pairs} seem to be swapped" if len(moves[0]) == 2 else "seem to be out of order"
        lists = " or ".join(",".join(str(moved.get(name, name)) for name in names) for moved in moves)
        faults.append(f"channels {which}: give --channels {lists}, and test a known direction with torchiva locate")
    if not is_to_scale:
        faults.append(f"the geometry fits poorly: multiply the positions by about {scale:.2g}, or check their unit")
    elif not is_alike:
        faults.append("the geometry fits poorly: see what the recording suggests with torchiva calibrate")
    return faults
