"""Kaldi data folders, read and written back. Each file is a table with a key and a value on each line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from torchiva.corpus.listing import NEVER_RUN, Output, Results, output_names, outputs_of, turn_id
from torchiva.corpus.manifest import MAX_BYTES, read_number
from torchiva.extraction.jobs import Job, Mark
from torchiva.geometry.spec import parse_array
from torchiva.io.tables import read_text

REBUILT = ["wav.scp", "segments", "utt2spk", "spk2utt", "utt2dur", "reco2dur"]
CARRIED = re.compile(r"text([._]\w+)?|(utt|spk)2(?!num_frames|num_samples)\w+")  # what still holds for new audio
NOT_A_FILE = re.compile(r"\|.*|.*\||-|.*:\d+(\[.*\])?|\w+://.*")  # a command, standard input, an archive, an address
TO_THE_END = -1

Value = TypeVar("Value")
Tables = dict[str, dict[str, str]]


class KaldiFolder:
    """A job for each utterance. Any fault refuses the whole folder, naming the file and the line."""

    def __init__(self, path: Path, defaults: Job) -> None:
        self.path, self.has_segments = path, (path / "segments").exists()
        files = sorted(file.name for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        carried = [name for name in files if CARRIED.fullmatch(name) and name not in REBUILT]
        self.names = REBUILT + carried
        self.skipped = {
            path / name: "not carried over to the new audio"
            for name in files
            if name not in [*self.names, "reco2array"]
        }
        self.carried = {name: self._read(name, str) for name in carried}
        recordings = self._read("wav.scp", _audio_files)
        whole = {name: (name, 0.0, None) for name in recordings}
        segments = self._read("segments", partial(_segment, recordings)) if self.has_segments else whole
        self.speakers = self._speakers(list(segments))
        arrays = self._read("reco2array", cache(partial(parse_array, folder=path)), recordings)
        azimuths = self._read("utt2azimuth", partial(read_number, "azimuth"), segments)
        elevations = self._read("utt2elevation", partial(read_number, "elevation"), segments)
        self.jobs = [
            Job(
                recordings[recording],
                output,
                azimuths.get(name, defaults.azimuth),
                elevations.get(name, defaults.elevation),
                start,
                end,
                arrays.get(recording, defaults.array),
                {"utterance": name, "speaker": self.speakers[name]},
                mark=Mark(self.speakers[name], start, end) if self.has_segments else None,
                is_16_bit=True,
            )
            for (name, (recording, start, end)), output in zip(segments.items(), output_names([*segments]), strict=True)
        ]

    def render(self, results: Results) -> dict[str, bytes]:
        """Each output is a recording of its own. What failed is left out of every table."""
        tables: Tables = {name: {} for name in REBUILT}
        for (name, speaker), result in zip(self.speakers.items(), results, strict=True):
            for output in outputs_of(name, *result):
                _add(tables, output, name, speaker)
        utterances = defaultdict(list)
        for name, speaker in sorted(tables["utt2spk"].items()):
            utterances[speaker].append(name)
        tables["spk2utt"] = {speaker: " ".join(names) for speaker, names in utterances.items()}
        for name, table in self.carried.items():
            keys = tables["spk2utt" if name.startswith("spk2") else "utt2spk"]
            if kept := {key: value for key, value in table.items() if key in keys}:
                tables[name] = kept
        if not self.has_segments and not any(outcome.turns for _, outcome in results):
            del tables["segments"]
        return {name: _format(table) for name, table in tables.items()}

    def _speakers(self, utterances: list[str]) -> dict[str, str]:
        """With no utt2spk, each utterance is a speaker of its own, as in Kaldi."""
        if not (self.path / "utt2spk").exists():
            return {name: name for name in utterances}
        speakers = self._read("utt2spk", _speaker)
        if missing := next((name for name in utterances if name not in speakers), None):
            raise ValueError(f"{self.path / 'utt2spk'} gives no speaker for the utterance {missing}")
        return {name: speakers[name] for name in utterances}

    def _read(self, name: str, parse: Callable[[str], Value], keys: Container[str] | None = None) -> dict[str, Value]:
        """A table that is not there is empty. With `keys`, any other key is a fault."""
        path, table, place = self.path / name, {}, ""
        try:
            for number, line in enumerate(
                re.split(r"\r\n?|\n", read_text(path, MAX_BYTES)) if path.exists() else (), 1
            ):
                if not line.strip():
                    continue
                key, *value = line.split(maxsplit=1)
                place = f"line {number} ({key}): "
                if key in table:
                    raise ValueError("this key is there twice")
                if keys is not None and key not in keys:
                    raise ValueError("the corpus has nothing of this name")
                table[key] = parse("".join(value).strip())
            if path.exists() and not table:
                raise ValueError("it is empty: fill it, or remove it")
        except ValueError as error:
            raise ValueError(f"{path}: {place}{error}") from error
        return table


def _audio_files(value: str) -> tuple[Path, ...]:
    """One file or, as ESPnet lists them, one for each microphone. As in Kaldi, they lie from the working folder."""
    if not value:
        raise ValueError("expected a recording's name, a space, and its file")
    if NOT_A_FILE.fullmatch(value):
        raise ValueError(f"{value!r} is not a file. {NEVER_RUN}")
    several = tuple(map(Path, value.split()))
    return several if len(several) > 1 and several[0].is_file() else (Path(value),)


def _segment(recordings: Container[str], value: str) -> tuple[str, float, float | None]:
    if len(fields := value.split()) != 3:
        raise ValueError("expected an utterance, its recording, its start and its end, between spaces")
    recording, start, end = fields[0], read_number("start", fields[1]), read_number("end", fields[2])
    if recording not in recordings:
        raise ValueError(f"wav.scp has no recording {recording}")
    if start < 0 or (end <= start and end != TO_THE_END):
        raise ValueError(f"expected 0 <= start < end, in seconds, but got {start:g} and {end:g}")
    return recording, start, None if end == TO_THE_END else end


def _speaker(value: str) -> str:
    if len(value.split()) != 1:
        raise ValueError("expected an utterance, a space, and its speaker as one word")
    return value


def _add(tables: Tables, output: Output, name: str, speaker: str) -> None:
    """An utterance that is all of `output`, or each turn of a meeting's track."""
    utterances = {name: (0.0, output.seconds)}
    if output.speaker:
        name = speaker = output.speaker
        utterances = {turn_id(speaker, start, end): (start, end) for start, end in output.turns}
    tables["wav.scp"][name], tables["reco2dur"][name] = str(output.path), _seconds(output.seconds)
    for utterance, (start, end) in utterances.items():
        tables["segments"][utterance] = f"{name} {_seconds(start)} {_seconds(end)}"
        tables["utt2spk"][utterance], tables["utt2dur"][utterance] = speaker, _seconds(end - start)


def _seconds(value: float) -> str:
    """Exact to the sample at any rate."""
    return f"{value:.7f}".rstrip("0").rstrip(".")


def _format(table: dict[str, str]) -> bytes:
    """In the order of the C locale, which Kaldi requires."""
    return "".join(f"{key} {value}".rstrip() + "\n" for key, value in sorted(table.items())).encode()
