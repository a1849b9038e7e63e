"""The corpus runner reads, copies and writes while it computes, and leaves nothing half done."""

import errno
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import LINE, LINE_SPEC, run, write

from torchiva import Extractor, extract_corpus
from torchiva.corpus import reading, worker
from torchiva.extraction.jobs import JobRunner
from torchiva.io.audio import Recording
from torchiva.io.clip import find_clip


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("failure", [ValueError("bad audio"), KeyboardInterrupt()])
def test_a_file_whose_later_piece_fails_is_not_written(scene, monkeypatch, failure):
    in_pieces = JobRunner.in_pieces

    def broken(*args):
        yield from in_pieces(*args)
        raise failure

    monkeypatch.setattr(JobRunner, "in_pieces", broken)
    write(Path("in/a.wav"), scene.mixture[:, :8000])
    assert run("batch", "in", "-o", "out", "--array", LINE_SPEC) == (1 if isinstance(failure, ValueError) else 130)
    assert not list(Path("out").glob("*.wav*"))


def test_a_write_that_fails_stops_its_pieces(scene, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "the disk is full")

    monkeypatch.setattr(JobRunner, "in_pieces", lambda *_: itertools.count())
    monkeypatch.setattr(worker, "write_output", full)
    write(Path("in/a.wav"), scene.mixture[:, :8000])
    assert extract_corpus("in", "out", LINE)[0][1].reasons == ["the disk is full"]


def test_reading_ahead_gives_the_same_samples(monkeypatch, device):
    monkeypatch.setattr(reading, "CHUNK", 4 * 7)
    clip, rng = find_clip([write(Path("a.wav"), torch.rand(4, 200))], None, None), np.random.default_rng(0)
    with ThreadPoolExecutor(2) as pool:
        ahead = reading.read_ahead(clip, pool, device)
        for start, stop in [(0, 200), *(sorted(rng.choice(201, 2, replace=False).tolist()) for _ in range(30))]:
            assert ahead.read(start, stop).cpu().equal(clip.read(start, stop))


@pytest.mark.parametrize("azimuth", [60, None])
def test_files_are_read_copied_and_written_while_another_is_computed(scene, monkeypatch, azimuth):
    """Each step of the other files is held back until the second is being computed, which waits for them all."""
    for name in "abc":
        write(Path(f"in/{name}.wav"), scene.mixture[:, :8000])
    computing, steps = threading.Event(), {}

    def meet(owner, name, call):
        original, done, calls = getattr(owner, name), steps.setdefault(name, threading.Event()), iter(range(99))

        def held(*args):
            if next(calls) == call and computing.wait(5):
                done.set()
            return original(*args)

        monkeypatch.setattr(owner, name, held)

    meet(Recording, "read", 2)
    meet(*((worker, "stack") if azimuth else (reading, "to_device")), 2)
    meet(worker, "write_output", 0)
    voice, calls, met = Extractor.voice, iter(range(99)), []

    def compute(*args):
        if next(calls) == 1:
            computing.set()
            met.extend(name for name, done in steps.items() if done.wait(5))
        return voice(*args)

    monkeypatch.setattr(Extractor, "voice", compute)
    extract_corpus("in", "out", LINE, azimuth, batch_size=1)
    assert met == list(steps)
