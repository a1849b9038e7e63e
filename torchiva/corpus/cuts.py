"""Lhotse cuts, read and written back. Lhotse is imported only for them, and is never asked to open anything."""

from __future__ import annotations

import gzip
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from torchiva.corpus.columns import ANGLES
from torchiva.corpus.listing import NEVER_RUN, Output, Results, output_names, outputs_of, turn_id
from torchiva.corpus.manifest import read_number
from torchiva.extraction.jobs import Job, Mark
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array

if TYPE_CHECKING:
    from lhotse.cut.data import DataCut

LHOTSE_KEY = re.compile(rb'"type"\s*:\s*"\w*Cut"|"sources"\s*:|"recording_id"\s*:')
HEAD = 2**16  # bytes in which a file shows what it is
ROUNDING = 1e-3  # seconds by which a supervision may stick out of its cut


def holds_cuts(path: Path) -> bool:
    """Whether this is one of Lhotse's manifests, and not one with paths."""
    if not path.is_file():
        return False
    if path.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        return path.suffix == ".gz"
    with path.open("rb") as file:
        head = file.read(HEAD)
    return bool(LHOTSE_KEY.search(head)) and not re.search(rb'(?i)"path"\s*:', head.split(b'"custom"')[0])


class Cuts:
    """A job for each supervision, or for a cut that has none. Any fault refuses the whole file, naming the line."""

    def __init__(self, path: Path, defaults: Job) -> None:
        if not find_spec("lhotse"):
            raise ValueError(f"{path} needs Lhotse, which is the extra 'lhotse': pip install lhotse")
        self.path, self.names, self.skipped = path, [path.name], dict[Path, str]()
        try:
            found = _without_repeats([*self._read(defaults)])
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: {error}") from error
        self.cuts = [cut for cut, _ in found]
        outputs = output_names([cut.id for cut in self.cuts])
        self.jobs = [replace(job, output=output) for (_, job), output in zip(found, outputs, strict=True)]

    def render(self, results: Results) -> dict[str, bytes]:
        """A MonoCut for each output, in the order that they came."""
        pairs = zip(self.cuts, results, strict=True)
        cuts = (_on_output(cut, output) for cut, result in pairs for output in outputs_of(cut.id, *result))
        content = "".join(json.dumps(cut.to_dict(), ensure_ascii=False) + "\n" for cut in cuts).encode()
        return {self.path.name: gzip.compress(content, mtime=0) if self.path.suffix == ".gz" else content}

    def _read(self, defaults: Job) -> Iterator[tuple[DataCut, Job, bool]]:
        """Each utterance as a cut and a job, and whether the file had a cut for just that one."""
        arrays = cache(partial(parse_array, folder=self.path.parent))
        opened: Callable[..., IO[str]] = gzip.open if self.path.suffix == ".gz" else open
        with opened(self.path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        cut = _parse(line)
                        for each in _utterances(cut):
                            yield each, _job(each, defaults, arrays), each.id == cut.id
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from error
                except (TypeError, KeyError, AttributeError, AssertionError, RecursionError) as error:
                    raise ValueError(f"line {number}: this is not a whole Lhotse cut ({error!r})") from error


def _parse(line: str) -> DataCut:
    from lhotse import CutSet

    try:
        fields = json.loads(line)
    except ValueError as error:
        raise ValueError("expected one cut on each line, as CutSet.to_file writes a .jsonl or .jsonl.gz") from error
    if "type" not in fields:
        raise ValueError("this is not a cut: make cuts of recordings and supervisions with CutSet.from_manifests")
    if fields["type"] not in ("MultiCut", "MonoCut") or "recording" not in fields:
        raise ValueError(f"the {fields['type']} {fields['id']} has no recording of its own: save its audio first")
    for each, name in product([fields, *fields.get("supervisions", ())], ("start", "duration")):
        if not isinstance(each.get(name), int | float) or not math.isfinite(each[name]):
            raise ValueError(f"expected the {name} of {each['id']} as a number of seconds, but got {each.get(name)!r}")
    (cut,) = CutSet.from_dicts([fields])
    for source in cut.recording.sources:
        if source.type != "file":
            shown = repr(source.source) if source.type in ("command", "url") else "its audio"
            raise ValueError(f"the recording {cut.recording.id} has {shown} as a {source.type} source. {NEVER_RUN}")
    if cut.recording.transforms:
        raise ValueError(f"the cut {cut.id} is resampled or perturbed: do that to the output instead")
    return cut


def _utterances(cut: DataCut) -> list[DataCut]:
    """A cut around one supervision stays. Any other gives a cut for each of its supervisions, whole, with its id."""
    is_inside = all(each.start > -ROUNDING and each.end < cut.duration + ROUNDING for each in cut.supervisions)
    if len(cut.supervisions) <= 1 and is_inside:
        return [cut]
    return [
        replace(
            cut,
            id=each.id,
            start=round(cut.start + each.start, 8),
            duration=each.duration,
            supervisions=[replace(each, start=0)],
        )
        for each in cut.supervisions
    ]


def _without_repeats(found: list[tuple[DataCut, Job, bool]]) -> list[tuple[DataCut, Job]]:
    """A supervision stands in every cut that it overlaps, but is one utterance."""

    def supervisions(cut: DataCut) -> set[tuple[str, str]]:
        return {(cut.recording_id, each.id) for each in cut.supervisions}

    kept, taken = [], set().union(*(supervisions(cut) for cut, _, is_own in found if is_own))
    for cut, job, is_own in found:
        if is_own or not supervisions(cut) <= taken:
            kept.append((cut, job))
            taken |= supervisions(cut)
    if repeated := [name for name, count in Counter(cut.id for cut, _ in kept).items() if count > 1]:
        raise ValueError(f"several cuts or supervisions have the id {repeated[0]}: give each its own")
    return kept


def _job(cut: DataCut, defaults: Job, arrays: Callable[[str], MicArray]) -> Job:
    if cut.start < 0 or cut.duration <= 0:
        raise ValueError(f"{cut.id} has a negative start, or no duration")
    _require_in_step(cut)
    wanted = cut.channel if isinstance(cut.channel, list) else [cut.channel]
    sources = [source for source in cut.recording.sources if set(source.channels) & set(wanted)]
    held = [channel for source in sources for channel in source.channels]
    if not set(wanted) <= set(held):
        raise ValueError(f"{cut.id} has the channels {wanted}, but its recording has {cut.recording.channel_ids}")
    custom, mark, columns = cut.custom or {}, None, {"utterance": cut.id}
    for each in cut.supervisions:
        custom, start = custom | (each.custom or {}), max(0, cut.start + each.start)
        mark = Mark(str(each.id if each.speaker is None else each.speaker), start, start + each.duration)
        columns["speaker"] = mark.speaker
    given: dict[str, Any] = {name: read_number(name, custom[name]) for name in ANGLES if custom.get(name) is not None}
    return replace(
        defaults,
        inputs=tuple(Path(source.source) for source in sources),
        start=cut.start,
        end=cut.start + cut.duration,
        array=arrays(str(custom["array"])) if custom.get("array") else defaults.array,
        columns=columns,
        channels=None if wanted == held else tuple(map(held.index, wanted)),
        mark=mark,
        **given,
    )


def _require_in_step(cut: DataCut) -> None:
    """Lhotse reads a custom recording or temporal array on the old time axis, so none may start before the cut."""
    from lhotse import Recording
    from lhotse.array import TemporalArray

    for name, value in (cut.custom or {}).items():
        is_aligned = isinstance(value, Recording) and not cut.custom.get(f"{name}_unaligned")
        if (is_aligned or isinstance(value, TemporalArray)) and getattr(value, "start", 0) < cut.start - ROUNDING:
            raise ValueError(f"the field {name} starts before {cut.id} does, so it would fall out of step: drop it")


def _on_output(cut: DataCut, output: Output) -> DataCut:
    """The same cut on the new audio, whose time starts where the cut did. Features are those of the old, and go."""
    from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment

    name, supervisions = output.speaker or cut.id, []
    for each in cut.supervisions:
        start, alignment = max(0, each.start), _shifted_alignment(each.alignment, cut.start)
        timing = {"start": start, "duration": min(each.duration, output.seconds - start), "alignment": alignment}
        supervisions.append(
            replace(each, recording_id=name, channel=0, custom=_shifted(each.custom, cut.start), **timing)
        )
    for start, end in output.turns:
        supervisions.append(
            SupervisionSegment(turn_id(name, start, end), name, start, round(end - start, 8), speaker=name)
        )
    source = AudioSource("file", [0], str(output.path))
    recording = Recording(name, [source], output.sample_rate, output.frames, output.seconds)
    return MonoCut(name, 0, output.seconds, 0, supervisions, None, recording, _shifted(cut.custom, cut.start))


def _shifted_alignment(alignment: dict[str, list] | None, seconds: float) -> dict[str, list] | None:
    return alignment and {kind: [item.with_offset(-seconds) for item in items] for kind, items in alignment.items()}


def _shifted(custom: dict[str, Any] | None, seconds: float) -> dict[str, Any] | None:
    from lhotse.array import TemporalArray

    return custom and {
        name: replace(value, start=max(0, value.start - seconds)) if isinstance(value, TemporalArray) else value
        for name, value in custom.items()
    }
