"""Tracks and turns, talkers who walk, and long recordings."""

import csv
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BOARD, BOARD_SPEC, RATE, error, gain, heard, run, through, voices, write

from torchiva import Extractor, Separator
from torchiva.core.spans import Audio, cross_fade
from torchiva.extraction.changes import still_parts
from torchiva.io.audio import read_audio
from torchiva.io.rttm import read_rttm
from torchiva.localization.tracks import TALKER, find_tracks
from torchiva.metrics import ratio_db, si_sdr

SECONDS = 16
SEATS = [(30, 1.3, 15), (150, 1.6, 12), (260, 1.1, 20)]
TURNS = [[(0.5, 4), (11.5, 15)], [(3, 7.5)], [(8.5, 10), (13, 13.4)]]  # the last is one word, over another's


def during(turns, seconds=SECONDS, after=0.0):
    time = torch.arange(int(seconds * RATE)) / RATE
    return torch.stack([(time >= start) & (time < end + after) for start, end in turns]).any(0)


@pytest.fixture(scope="module")
def images():
    speech = voices(SECONDS)
    speech = torch.stack([speech[0], speech[1], speech[1].roll(-2 * RATE)]) * torch.stack([*map(during, TURNS)])
    return heard(speech, BOARD, SEATS)


def separate(tmp_path, mixture, *options):
    source = write(tmp_path / "my talk.wav", mixture)
    assert run("separate", source, "-o", tmp_path / "out", *options) == 0
    tracks = {path.stem.removeprefix("my talk_"): read_audio(path)[0][0] for path in (tmp_path / "out").glob("*.wav")}
    return tracks, read_rttm(tmp_path / "out/my talk.rttm", "my talk")


def test_each_person_gets_a_clean_track_and_their_turns(images, tmp_path):
    tracks, turns = separate(tmp_path, images.sum(0), "--array", BOARD_SPEC, "--plot", tmp_path / "who.svg")
    names = sorted(tracks, key=lambda name: int(name[2:]))
    assert [int(name[2:]) for name in names] == pytest.approx([30, 150, 260], abs=3) and set(turns) == set(names)
    for name, image, truth in zip(names, images, TURNS, strict=True):
        np.testing.assert_allclose(turns[name], truth, atol=0.35)
        assert ratio_db(image[0], tracks[name] - image[0]) > 11
        assert not tracks[name][~during([(start - 0.6, end) for start, end in truth], after=0.8)].any()
    word = during(TURNS[2][1:])
    assert abs(ratio_db(tracks[names[2]][word], images[2, 0, word])) < 2
    assert b"<svg" in (tmp_path / "who.svg").read_bytes()

    with torch.no_grad():
        both = Separator(BOARD).analyze(images.sum(0).expand(2, -1, -1), lengths=[SECONDS * RATE, 2 * RATE])
    order = both.azimuth[0].argsort()
    assert error(both.speech[0, order], torch.stack([tracks[name] for name in names])) < 1e-2
    assert both.speaking[0, order][:, [31, 110, 290]].tolist() == [
        [True, True, False],
        [False, True, False],
        [False, False, True],
    ]
    assert both.azimuth[1].isnan().tolist() == [False, True, True] and not both.speech[1, :, 2 * RATE :].any()


def test_seats_can_be_named(images, tmp_path, capsys):
    tracks, _ = separate(tmp_path, images.sum(0), "--array", BOARD_SPEC, "--azimuth", 142, 90, -95)
    assert set(tracks) == {"az142", "az265"} and "nobody was heard for az90" in capsys.readouterr().err
    assert si_sdr(tracks["az142"], images[1, 0]) > 11 and si_sdr(tracks["az265"], images[2, 0]) > 11


def test_time_marks_can_be_given(images, tmp_path, capsys):
    marks = {"../Ann": TURNS[0][:1], "bo": TURNS[1]}
    lines = [f"SPEAKER x 1 {a} {b - a} <NA> <NA> {name} <NA> <NA>" for name, spans in marks.items() for a, b in spans]
    (tmp_path / "marks.rttm").write_text("\n".join(lines))
    tracks, turns = separate(tmp_path, images.sum(0), "--array", BOARD_SPEC, "--rttm", tmp_path / "marks.rttm")
    assert turns == marks and si_sdr(tracks["bo"], images[1, 0]) > 11
    assert (
        si_sdr(tracks[".._Ann"][: 5 * RATE], images[0, 0, : 5 * RATE]) > 11 and not tracks[".._Ann"][5 * RATE :].any()
    )
    short = write(tmp_path / "short.wav", images.sum(0)[:, : 2 * RATE])
    assert run("separate", short, "-o", tmp_path, "--array", BOARD_SPEC, "--rttm", tmp_path / "marks.rttm") == 1
    assert "has a turn at 3 s, but the recording is 2 s long" in capsys.readouterr().err


def test_with_no_array_it_needs_no_count(images, tmp_path, capsys):
    tracks, turns = separate(tmp_path, images.sum(0))
    assert set(tracks) == set(turns) == {"source1", "source2", "source3"}
    assert (si_sdr(torch.stack([*tracks.values()])[:, None], images[:, 0]).amax(0) > 10).all()
    assert run("separate", tmp_path / "my talk.wav", "-o", tmp_path, "--azimuth", 30) == 1
    assert "means nothing without the array" in capsys.readouterr().err


@pytest.fixture(scope="module")
def walk():
    """The target walks from 60 to 140 degrees and pauses on the way, while another talks on at 10."""
    speech, path = voices(8), torch.linspace(60, 140, 8 * RATE)
    stops = torch.arange(60.0, 141, 2)
    shares = (1 - (path - stops[:, None]).abs() / 2).relu() * ~during([(3.5, 4.5)], 8)
    places = [*((azimuth, 1.5, 20) for azimuth in stops.tolist()), (10, 1.5, 12)]
    images = heard(torch.cat([speech[0] * shares, speech[1:]]), BOARD, places, levelled=False)
    return images.sum(0), images[:-1, 0].sum(0), path


@torch.no_grad()
def test_a_walker_is_followed_in_clips_files_and_streams(walk, tmp_path):
    (mixture, target, path), extractor = walk, Extractor(BOARD)
    followed = extractor(mixture, 60, follow=True)
    assert gain(followed, mixture, target) > max(8, gain(extractor(mixture, path), mixture, target) - 1)
    options = "--array", BOARD_SPEC, "--azimuth", 60, "--follow"
    assert run("extract", write(tmp_path / "in.wav", mixture), "-o", tmp_path / "out.wav", *options) == 0
    assert error(read_audio(tmp_path / "out.wav")[0][0], followed) < 1e-2
    stream = extractor.stream(60, follow=True)
    live = stream.push(mixture)
    assert abs(stream.azimuth - 140) < 8 and gain(torch.cat([live, stream.flush()]), mixture, target) > 4


@torch.no_grad()
def test_a_walker_keeps_one_track(walk):
    mixture, target, _ = walk
    result = Separator(BOARD).analyze(mixture)
    walker = result.azimuth.argmax()
    assert len(result.speech) == 2 and gain(result.speech[walker], mixture, target) > 8
    assert result.path[walker, [25, 225]].tolist() == pytest.approx([68, 132], abs=6)


@torch.no_grad()
def test_nobody_else_is_taken_up_during_a_pause():
    turns = torch.stack([during([(0, 2), (6, 8)], 8), during([(1, 6)], 8)])
    images, pause = heard(voices(8) * turns, BOARD, [(60, 1.5, 15), (90, 1.5, 15)]), slice(4 * RATE, 6 * RATE)
    mixture, extractor = images.sum(0), Extractor(BOARD)
    for output in (extractor(mixture, 60, follow=True), through(extractor.stream(60, follow=True), mixture)):
        assert ratio_db(mixture[0, pause], output[pause]) > 25
        assert si_sdr(output[-RATE:], images[0, 0, -RATE:]) > 8


def test_twelve_people_keep_their_tracks_for_an_hour():
    rng, blocks = np.random.default_rng(0), 37_500
    seats = 0.95 * np.stack([np.cos(turns := np.radians(np.arange(12) * 30)), np.sin(turns), 0 * turns], 1)
    speaker = rng.integers(12, size=blocks // 30).repeat(30)
    shifts = rng.normal(0, 0.025, (blocks // 30, 3)).repeat(30, 0) + rng.normal(0, 0.015, (blocks, 3))
    strength = rng.uniform(0.6, 1, blocks) * (np.arange(blocks) % 30 < 22)
    tracks = [
        track
        for track in find_tracks((seats[speaker] + shifts * [1, 1, 0])[:, None], strength[:, None])
        if track.strength > TALKER
    ]
    assert len(tracks) == 12 and all(len(set(speaker[track.joined("blocks")])) == 1 for track in tracks)


@pytest.mark.parametrize(
    ("start", "place", "strength", "blocks"),
    [(0, 35, 0.6, 4), (0, 5, 0.4, 4), (12, 45, 1, 20)],
    ids=["a word", "a faint word on their path", "after a slow walk"],
)
def test_what_a_walker_says_while_standing_stays_in_their_track(start, place, strength, blocks):
    azimuths, strengths = np.zeros(300), np.zeros(300)
    azimuths[:30], strengths[:30] = np.linspace(start, 18, 30), 1
    azimuths[200 : 200 + blocks], strengths[200 : 200 + blocks] = place, strength
    places = 0.9 * np.stack([np.cos(np.radians(azimuths)), np.sin(np.radians(azimuths)), 0 * azimuths], 1)
    (track,) = find_tracks(places[:, None], strengths[:, None])
    assert track.walks


def test_a_long_recording_is_cut_where_its_scene_changes():
    speech = voices(40)
    rival = speech[1].roll(9000) * (torch.arange(40 * RATE) // (23 * RATE) == torch.arange(2)[:, None])
    mixture = heard(torch.cat([speech[:1], rival]), BOARD, SEATS).sum(0)
    (_, cut), _ = still_parts(Audio.of(mixture), 4, RATE)
    assert abs(cut / RATE - 23) < 0.15


def test_a_cut_that_must_be_made_falls_where_somebody_shifts_a_little():
    speech, (azimuth, *place) = voices(75), SEATS[1]
    rival = speech[1].roll(9000) * ((torch.arange(75 * RATE) >= 55 * RATE) == torch.tensor([[False], [True]]))
    mixture = heard(torch.cat([speech[:1], rival]), BOARD, [*SEATS[:2], (azimuth + 5, *place)]).sum(0)
    (_, cut), _ = still_parts(Audio.of(mixture), 4, RATE)
    assert abs(cut / RATE - 55) < 1


def test_it_is_not_cut_where_somebody_only_pauses():
    speech = voices(56)
    speech[1] *= torch.arange(56 * RATE) % (9 * RATE) < 6 * RATE
    assert [*still_parts(Audio.of(heard(speech, BOARD, SEATS[:2]).sum(0)), 4, RATE)] == [(0, 56 * RATE)]


@given(st.lists(st.tuples(st.integers(-3, 9), st.integers(8, 30)), max_size=5))
def test_cross_fading_parts_of_one_signal_gives_that_signal(layout):
    signal, parts, stop, expected = torch.randn(300), [], 3, torch.zeros(300)
    for gap, size in layout:
        start, stop = stop + gap, stop + gap + size
        parts.append((start, signal[start:stop]))
        expected[start:stop] = signal[start:stop]
    assert torch.cat([*cross_fade(parts, 300, signal)]).allclose(expected, atol=1e-6)


def test_what_was_turned_down_is_reported(tmp_path, capsys):
    moved = voices(32)[0] * (torch.arange(32 * RATE) >= 12 * RATE).ne(torch.tensor([[True], [False]]))
    source, options = (
        write(tmp_path / "in/a.wav", heard(moved, BOARD, SEATS[:2]).sum(0)),
        ("--array", BOARD_SPEC, "--azimuth", 30),
    )
    assert run("extract", source, "-o", tmp_path / "a.wav", *options) == 0
    assert re.search(r"(19|20) s are turned down.*: from (11.9|12.0|12.1) to 32.0 s", capsys.readouterr().err)
    assert run("batch", source.parent, "-o", tmp_path / "out", *options) == 0
    (row,) = csv.DictReader((tmp_path / "out/report.csv").read_text().splitlines())
    assert row["status"] == "doubtful" and row["turned_down"] in [f"{start} to 32.0 s" for start in (11.9, 12.0, 12.1)]
