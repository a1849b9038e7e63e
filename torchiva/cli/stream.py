"""`torchiva stream`."""

from __future__ import annotations

import sys
from argparse import Namespace

import torch

from torchiva.cli.common import warn
from torchiva.corpus.job import check_channels
from torchiva.extraction.extractor import Extractor
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.io.pcm import PcmFormat

READ_BYTES = 1 << 16


@torch.inference_mode()
def run(args: Namespace) -> int:
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise ValueError(
            "this reads and writes raw samples: use it as arecord -t raw ... | torchiva stream ... | aplay ..."
        )
    array = parse_array(args.array)
    count = args.input_channels or array.channel_count
    channels = check_channels(args.channels, len(array)) if args.channels else array.channels_in(count)
    if channels is None or max(channels) >= count:
        raise ValueError(
            f"cannot take {len(array)} microphones from {count} channels: see --channels and --input-channels"
        )
    torch.set_num_threads(1)  # the steps are too small to share
    extractor, pcm = Extractor(MicArray(array.positions), args.rate), PcmFormat(args.format, count)
    stream = extractor.stream(args.azimuth, args.elevation, args.latency / 1000, args.weights)
    stream.push(torch.zeros(len(array), args.rate // 4))  # loads the kernels before any sound is waiting
    stream.state, waiting, started, warned = None, b"", False, False

    def write(samples: torch.Tensor) -> None:
        nonlocal warned
        if not warned and pcm.would_clip(samples):
            warn("the output is clipped: lower the input, or use --format f32")
            warned = True
        sys.stdout.buffer.write(pcm.encode(samples))
        sys.stdout.buffer.flush()

    while data := sys.stdin.buffer.read1(READ_BYTES):  # type: ignore[union-attr]
        if not started and data.startswith((b"RIFF", b"RF64", b"fLaC")):
            raise ValueError("the input starts with a file header, but must be raw samples: give arecord -t raw")
        samples, waiting = pcm.decode(waiting + data)
        write(stream.push(samples[channels]))
        started = True
    write(stream.flush())
    if waiting:
        raise ValueError(f"the input ends in the middle of a sample: is it really {count} channels of {args.format}?")
    return 0
