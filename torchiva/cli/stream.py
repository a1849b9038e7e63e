"""`torchiva stream`."""

from __future__ import annotations

import sys
from argparse import Namespace
from itertools import compress

import torch

from torchiva.cli.common import warn
from torchiva.extraction.extractor import Extractor
from torchiva.geometry.spec import parse_array
from torchiva.io.clip import check_channels
from torchiva.io.pcm import PcmFormat

READ_BYTES = 1 << 16


@torch.inference_mode()
def run(args: Namespace) -> int:
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise ValueError(
            "this reads and writes raw samples: use it as arecord -t raw ... | torchiva stream ... | aplay ..."
        )
    array = parse_array(args.array)
    if array.is_ambisonic:
        raise ValueError("a stream cannot take ambisonics: use torchiva extract")
    count = args.input_channels or array.channel_count
    channels = check_channels(args.channels, len(array)) if args.channels else array.channels_in(count)
    if channels is None or max(channels) >= count:
        raise ValueError(
            f"cannot take {len(array)} microphones from {count} channels: see --channels and --input-channels"
        )
    if args.input_channels is None and count != len(array):
        warn(
            f"reading {count} channels, as {args.array} records: for its microphones alone, give --input-channels "
            f"{len(array)}"
        )
    torch.set_num_threads(1)  # the steps are too small to share
    extractor, pcm = (
        Extractor(array.microphones_only(), args.rate, dereverb=args.dereverb),
        PcmFormat(args.format, count),
    )
    stream = extractor.stream(args.azimuth, args.elevation, args.latency / 1000, args.weights, args.follow)
    stream.push(torch.zeros(len(array), args.rate // 4))  # loads the kernels before any sound is waiting
    stream.state, waiting, started, warned = None, b"", False, False
    named: set[tuple[int, str]] = set()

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
        faults = dict.fromkeys(compress(channels, ~stream.usable), "is faulty, and is left out")
        faults |= dict.fromkeys(compress(channels, stream.polarity < 0), "has reversed polarity, which is corrected")
        warn(*(f"channel {channel + 1} {words}" for channel, words in faults.items() - named))
        named |= faults.items()
    write(stream.flush())
    if waiting:
        raise ValueError(f"the input ends in the middle of a sample: is it really {count} channels of {args.format}?")
    return 0
