"""What a file's header says of its length, beside what the file holds. libsndfile believes whichever is less."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

# Programs that write to a pipe cannot know the size, and claim none, or one of these or a little less.
PLACEHOLDERS, PLACEHOLDER_SLACK = (0x7F000008, 2**31, 2**32, 2**63, 2**64), 2**16
WRAP = 2**32
OGG_PAGE, OGG_END_FLAG = 65_307, 4  # the most bytes in a page, and the mark of a stream's last


class Container(NamedTuple):
    """A format made of chunks: where the first is, their `header` of a name and a size, and the samples' chunk."""

    start: int
    header: str
    samples: bytes
    alignment: int = 2
    counts_header: bool = False


CONTAINERS = {
    b"RIFF": Container(12, "<4sI", b"data"),
    b"RF64": Container(12, "<4sI", b"data"),
    b"RIFX": Container(12, ">4sI", b"data"),
    b"FORM": Container(12, ">4sI", b"SSND"),
    b"caff": Container(8, ">4sq", b"data", 1),
    b"riff": Container(40, "<4s12xQ", b"data", 8, True),
}


class Samples(NamedTuple):
    """Where a file's samples lie: `size` bytes from `offset`.

    Attributes:
        is_whole: Whether that is what the header says. If not, they run to the end of the file.
        block: For a little-endian WAV, the bytes in one sample of all channels. Otherwise 0.
        bits: For such a file, the bits in a sample.
    """

    offset: int
    size: int
    is_whole: bool
    block: int = 0
    bits: int = 0


def locate_samples(path: Path) -> Samples | None:
    """None for a compressed format. A file that is shorter than its header says is refused."""
    with path.open("rb") as file:
        head, length = file.read(1024), path.stat().st_size
        if head[:4] in CONTAINERS:
            found = _in_chunks(file, length, head[:4])
        elif head[:4] == b".snd" and len(head) >= 12:
            found = struct.unpack(">II", head[4:12])
        elif head[:7] == b"NIST_1A":
            fields = dict(re.findall(rb"(\w+) -(?:i|s\d+) (\d+)", head))
            count, channels, width = (
                int(fields.get(n, 0)) for n in (b"sample_count", b"channel_count", b"sample_n_bytes")
            )
            found = int(head[8:16]), count * channels * width * (b"shorten" not in head)
        else:
            if head[:4] == b"OggS" and not _ends_properly(file, length):
                raise ValueError(f"{path} is truncated: its Ogg stream has no last page")
            return None
        if found is None:
            return None
        offset, claimed, *layout = found
        present = length - offset
        is_placeholder = any(0 <= mark - claimed <= PLACEHOLDER_SLACK for mark in PLACEHOLDERS)
        if present + 1 < claimed and not is_placeholder:
            raise ValueError(f"{path} is truncated: its header gives {claimed} bytes, but {present} are there")
        if not 0 <= claimed <= present:
            return Samples(offset, present, False, *layout)
        if head[:4] not in CONTAINERS:
            return Samples(offset, present, True)
        while claimed <= present and not _only_chunks(file, offset + claimed, length, CONTAINERS[head[:4]]):
            claimed += WRAP  # a size that has wrapped round
        return Samples(offset, min(claimed, present), claimed == found[1], *layout)


def _in_chunks(file: BinaryIO, length: int, magic: bytes) -> tuple[int, ...] | None:
    """The samples' offset and claimed size, and a WAV's block and bits."""
    container, layout, long_size = CONTAINERS[magic], tuple[int, ...](), None
    position = container.start
    while chunk := _chunk(file, position, container):
        name, start, size = chunk
        body = file.read(16)
        if name == container.samples:
            return start, size if long_size is None else long_size, *layout
        if name == b"fmt " and magic in (b"RIFF", b"RF64"):
            layout = struct.unpack("<HH", body[12:].ljust(4))
        if name == b"ds64":
            long_size = int.from_bytes(body[8:16], "little")
        if not 0 <= size <= length:
            break
        position = start + size + -size % container.alignment
    return None


def _chunk(file: BinaryIO, position: int, container: Container) -> tuple[bytes, int, int] | None:
    """The name of the chunk at `position`, and its body's start and size."""
    file.seek(position)
    header = file.read(size := struct.calcsize(container.header))
    if len(header) < size:
        return None
    name, claimed = struct.unpack(container.header, header)
    return name, position + size, claimed - size * container.counts_header


def _only_chunks(file: BinaryIO, position: int, length: int, container: Container) -> bool:
    """Whether what follows the samples is nothing, or tags, and not more samples."""
    if length - position < 8:
        return True
    for start in {position, position + -position % container.alignment}:  # some writers leave the padding out
        name, body, size = _chunk(file, start, container) or (b"", 0, 0)
        if name[:3] in (b"ID3", b"TAG") or (re.fullmatch(rb"[\w ]{4}", name) and 0 <= size <= length - body + 1):
            return True
    return False


def _ends_properly(file: BinaryIO, length: int) -> bool:
    file.seek(max(0, length - OGG_PAGE))
    tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    return (
        len(page) > 26 and bool(page[5] & OGG_END_FLAG) and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
    )
