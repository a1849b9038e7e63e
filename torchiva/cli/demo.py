"""`torchiva demo`. recipes/demo_clip makes its recording."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import torch

from torchiva import plots
from torchiva.extraction.extractor import Extractor
from torchiva.geometry.array import MicArray
from torchiva.io.audio import read_audio
from torchiva.io.writing import write_audio
from torchiva.metrics import si_sdr
from torchiva.primitives import unfused

CLIP = Path(__file__).with_name("demo.flac")  # four microphones, then each talker alone at the first
MICROPHONES, SPACING, AZIMUTHS = 4, 0.08, (60, 130)


def run(args: Namespace) -> int:
    if args.plot:
        plots.check_path(args.plot)
    channels, rate = read_audio(CLIP)
    mixture, talkers = channels.split(MICROPHONES)
    extractor = Extractor(MicArray.linear(MICROPHONES, SPACING), rate)
    print(f"Two synthetic voices in a simulated room, heard by {MICROPHONES} microphones {SPACING * 100:g} cm apart.")
    write_audio(args.output / "microphone.wav", [mixture[0]], rate, mixture.shape[1])
    print(f"{args.output / 'microphone.wav'}: both at once")
    for azimuth, talker in zip(AZIMUTHS, talkers, strict=True):
        with torch.inference_mode(), unfused():
            result = extractor.analyze(mixture, azimuth)
        path = args.output / f"talker_{azimuth}.wav"
        write_audio(path, [result.speech], rate, mixture.shape[1])
        before, after = float(si_sdr(mixture[0], talker)), float(si_sdr(result.speech, talker))
        print(f"{path}: SI-SDR {before:.1f} dB to {after:.1f} dB, a gain of {after - before:.1f} dB")
        if args.plot and azimuth == AZIMUTHS[0]:
            plots.extraction(args.plot, extractor.array, rate, mixture, result, azimuth)
    return 0
