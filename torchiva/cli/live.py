"""What `stream` and `export` share."""

from __future__ import annotations

from argparse import Namespace

from torchiva.cli.common import warn
from torchiva.extraction.extractor import Extractor
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.io.clip import check_channels
from torchiva.streaming.stream import Stream


def open_stream(args: Namespace, azimuth: float, elevation: float | None) -> Stream:
    """It takes all the channels that the device records."""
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
    extractor = Extractor(MicArray(array.positions, channels, count, array.front), args.rate, dereverb=args.dereverb)
    return extractor.stream(azimuth, elevation, args.latency / 1000, args.weights, args.follow)
