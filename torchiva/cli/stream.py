"""`torchiva stream`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import compress

import torch
from torch import Tensor
from tqdm import tqdm

from torchiva.cli.common import warn
from torchiva.cli.live import open_stream
from torchiva.io.pcm import PcmFormat
from torchiva.io.sound_card import capturing, playing
from torchiva.streaming.stream import Stream

READ_BYTES = 1 << 16


class Status(tqdm):
    """A line on a terminal that shows presence and direction, and warnings that are each given once."""

    def __init__(self) -> None:
        layout = "Presence |{bar:20}| {n:.2f}  {desc}"
        # The size is given, since a serial console reports none.
        super().__init__(total=1, bar_format=layout, leave=False, disable=None, miniters=0, ncols=79, nrows=24)
        self.given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self.given:
            self.given.add(message)
            with self.external_write_mode(sys.stderr):
                warn(message)

    def show(self, stream: Stream) -> None:
        for channel in compress(stream.array.channels, (~stream.usable).tolist()):
            self.warn(f"channel {channel + 1} is faulty, and is left out")
        for channel in compress(stream.array.channels, (stream.polarity < 0).tolist()):
            self.warn(f"channel {channel + 1} has reversed polarity, which is corrected")
        if not self.disable:
            self.n = float(stream.presence)
            self.set_description_str(f"azimuth {stream.azimuth:3.0f}  elevation {stream.elevation:3.0f}", False)
            self.update(0)


@torch.inference_mode()
def run(args: Namespace) -> int:
    if (args.capture is None and sys.stdin.isatty()) or (args.play is None and sys.stdout.isatty()):
        raise ValueError(
            "this reads and writes raw samples: use it as arecord -t raw ... | torchiva stream ... | aplay ..., or "
            "give --capture and --play"
        )
    torch.set_num_threads(1)  # the steps are too small to share
    stream = open_stream(args, args.azimuth, args.elevation)
    count, is_played = stream.array.channel_count, args.play is not None
    stream.push(torch.zeros(count, args.rate // 4))  # loads the kernels before any sound is waiting
    stream.state, pcm = None, PcmFormat(args.format, count)
    with ExitStack() as stack:
        status = stack.enter_context(Status())
        write = stack.enter_context(playing(args.play, args.rate, status.warn)) if is_played else _writer(pcm)
        chunks = _piped(pcm, args.format)
        if args.capture is not None:
            chunks = stack.enter_context(capturing(args.capture, args.rate, count, status.warn))
        try:
            for chunk in chunks:
                speech = stream.push(_sound(chunk, status), same_length=is_played)
                if (is_played or pcm.used) and (speech.abs() > 1).any():
                    status.warn("the output is clipped: lower the input" + ", or use --format f32" * (not is_played))
                write(speech)
                status.show(stream)
        except EOFError as error:
            write(stream.flush())
            raise ValueError(str(error)) from error
        write(stream.flush())
    return 0


def _sound(chunk: Tensor, status: Status) -> Tensor:
    if chunk.isfinite().all():
        return chunk
    status.warn("the input holds NaN or infinite samples: each chunk that does is taken as silence")
    return torch.zeros_like(chunk)


def _piped(pcm: PcmFormat, encoding: str) -> Iterator[Tensor]:
    """The chunks (channel, time) on standard input, as soon as they arrive."""
    waiting, is_first = b"", True
    while data := sys.stdin.buffer.read1(READ_BYTES):  # type: ignore[union-attr]
        if is_first and data.startswith((b"RIFF", b"RF64", b"fLaC")):
            raise ValueError("the input starts with a file header, but must be raw samples: give arecord -t raw")
        (samples, waiting), is_first = pcm.decode(waiting + data), False
        yield samples
    if waiting:
        raise EOFError(f"the input ends in the middle of a sample: is it really {pcm.channels} channels of {encoding}?")


def _writer(pcm: PcmFormat) -> Callable[[Tensor], None]:
    def write(samples: Tensor) -> None:
        sys.stdout.buffer.write(pcm.encode(samples))
        sys.stdout.buffer.flush()

    return write
