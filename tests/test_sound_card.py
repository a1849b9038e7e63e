"""`torchiva stream` with a stand-in for `sounddevice` and its card."""

import io
import sys
from importlib.machinery import ModuleSpec

import numpy as np
import pytest
import torch
from support import LINE, LINE_SPEC, RATE, error, run

from torchiva import Extractor

COMMAND = "stream", "--array", LINE_SPEC, "--azimuth", 60, "--rate", RATE


class Card:
    """It records `recording` (mic, time), and then the user presses Ctrl-C. Its fifth read and write are late."""

    __spec__ = ModuleSpec("sounddevice", None)

    class PortAudioError(Exception):
        pass

    def __init__(self, recording):
        self.waiting, self.played, self.opened, self.reads, self.closed = recording.T.numpy(), [], [], 0, 0
        self.InputStream = self.OutputStream = self.open

    def open(self, samplerate, *, device, channels, dtype):
        if device == "busy":
            raise self.PortAudioError("Device unavailable")
        self.opened.append((samplerate, device, channels, dtype))
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed += 1

    def read(self, frames):
        if len(self.waiting) < frames:
            raise KeyboardInterrupt
        samples, self.waiting, self.reads = self.waiting[:frames].copy(), self.waiting[frames:], self.reads + 1
        return samples, self.reads == 5

    def write(self, samples):
        assert samples.dtype == np.float32 and samples.flags.c_contiguous
        self.played.append(torch.from_numpy(samples))
        return len(self.played) == 5


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def card(scene, monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", card := Card(scene.mixture[:, : 96 * 256].clone()))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    return card


def test_it_plays_the_talker_shows_presence_and_survives_a_bad_block(card, monkeypatch):
    heard = torch.tensor(card.waiting.T)
    card.waiting[40 * 256 + 7, 2], heard[:, 40 * 256 : 41 * 256] = np.nan, 0
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert run(*COMMAND, "--capture", "Array", "--play", 3) == 130
    assert card.opened == [(RATE, 3, 1, "float32"), (RATE, "Array", 4, "float32")] and card.closed == 2
    assert [len(part) for part in card.played] == [3 * 256] + [256] * 95
    assert error(torch.cat(card.played)[2 * 256 :], Extractor(LINE).stream(60).push(heard, same_length=True)) < 1e-4
    shown = terminal.getvalue()
    assert [shown.count(words) for words in ("NaN", "dropped samples", "ran out of samples")] == [1, 1, 1]
    assert "Presence |" in shown and "azimuth  60" in shown


def test_a_card_feeds_a_pipe(card, capsysbinary):
    expected = Extractor(LINE).stream(60).push(torch.tensor(card.waiting.T))
    assert run(*COMMAND, "--format", "f32", "--capture") == 130
    output, messages = capsysbinary.readouterr()
    assert card.opened == [(RATE, None, 4, "float32")] and b"Presence" not in messages
    assert error(torch.tensor(np.frombuffer(output, "<f4")), expected) < 1e-4


def test_a_card_that_will_not_open_is_named(card, capsys):
    assert run(*COMMAND, "--capture", "busy", "--play") == 1
    assert "cannot capture 4 channels at 16000 Hz: Device unavailable" in capsys.readouterr().err and card.closed == 1
