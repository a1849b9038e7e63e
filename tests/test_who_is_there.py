"""The localizer network: only speech counts, one track for each person, at any elevation."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BOARD, BOARD_SPEC, LINE, LINE_SPEC, RATE, error, gain, heard, run, through, voices, write

from torchiva import Extractor, InformedIVA, Localizer, MicArray, Separator, pilots
from torchiva.core.spans import Audio
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angle_between, angles_of, unit_vector
from torchiva.io.audio import read_audio
from torchiva.localization import detections
from torchiva.localization.aiming import follow
from torchiva.localization.talkers import Talker
from torchiva.localization.verification import verified
from torchiva.networks.candidates import candidate_features
from torchiva.networks.history import History
from torchiva.networks.localizer import bump
from torchiva.networks.speech import Verdict
from torchiva.networks.steered import Cells, Steering
from torchiva.simulation import random_array
from torchiva.training.sources import synthetic_noise
from torchiva.weights import frozen_network, shipped_weights

TABLET = MicArray.preset("chime-tablet")
CUBE = MicArray([[x, y, z] for x in (-0.05, 0.05) for y in (-0.05, 0.05) for z in (-0.05, 0.05)])


@given(st.integers(0, 10_000), st.floats(0, 360), st.floats(-90, 90))
def test_a_bump_on_any_grid_is_detected_where_it_lies(seed, azimuth, elevation):
    rng = np.random.default_rng(seed)
    grid = DirectionGrid.of(random_array(int(rng.integers(2, 9)), rng).positions)
    slowness = grid.slowness(unit_vector(torch.tensor(azimuth), torch.tensor(elevation)))
    found, strength = detections.detect(0.8 * bump(grid.points, slowness).expand(3, -1), grid)
    assert (found[0, 0] - slowness).norm() < 0.035 and strength[0].tolist() == pytest.approx([0.8, 0, 0, 0], abs=0.1)
    assert grid.slowness(grid.unit_vector(slowness)).allclose(slowness, atol=1e-3)


@given(st.integers(1, 9))
def test_the_network_gives_the_same_in_blocks_as_at_once(cut):
    planes, network = torch.randn(1, 513, 8, 30), frozen_network(torch.device("cpu"))
    steering = Steering.of(BOARD.positions.float()[None], torch.ones(1, 4, dtype=torch.bool), BOARD.grid.points, 15.625)

    def logits(part, history):
        return network(Cells(part, steering, history), 2, history).live

    first = logits(planes[..., : 3 * cut], history := History())
    rest = logits(planes[..., 3 * cut :], History(tuple(history.kept)))
    assert error(torch.cat([first, rest], 1), logits(planes, History())) < 1e-4


@torch.no_grad()
def test_level_gains_rate_and_sections_do_not_matter(lively, monkeypatch):
    clip = lively.mixture[:, : 5 * RATE]
    expected = Localizer(BOARD).analyze(clip)
    assert sorted(expected.azimuth.tolist()) == pytest.approx([60, 170], abs=3)
    fast = torch.fft.irfft(torch.fft.rfft(clip), 5 * 44_100)
    monkeypatch.setattr(detections, "SECTION_BLOCKS", 20)
    for rate, changed in ((RATE, clip * 1e-6), (RATE, clip * torch.tensor([[1], [3], [0.2], [20]])), (44_100, fast)):
        assert Localizer(BOARD, rate).locate(changed).sort().values.allclose(expected.azimuth.sort().values, atol=1.5)


@pytest.mark.parametrize("seed", range(6))
def test_a_machine_is_nobody_and_displaces_nobody(seed):
    noise = synthetic_noise(4 * RATE, np.random.default_rng(900 + seed))
    machine, person = heard(
        torch.stack([noise, voices(4)[seed % 2]]), BOARD, [(200, 1.5, 10), (60, 1.5, 15)], seed=seed
    )
    assert not len(Localizer(BOARD).locate(machine))
    for count in (None, 1):
        assert Localizer(BOARD).locate(machine + person, count).tolist() == pytest.approx([60], abs=5)


@pytest.mark.parametrize("seed", range(3))
def test_somebody_who_is_always_talked_over_is_counted(seed):
    said, noise = voices(6).roll(seed * RATE, 1), synthetic_noise(6 * RATE, np.random.default_rng(910 + seed))
    sounds = torch.stack([said[0], said[0].roll(2 * RATE), said[1] / 2, noise / noise.std() * said.std() / 2])
    places = [(20, 1.4, 15), (110, 1.5, 15), (200, 1.8, 12), (290, 1.5, 5)]
    found = Localizer(BOARD).locate(heard(sounds, BOARD, places, rt60=0.5, seed=seed).sum(0))
    assert sorted(found.tolist()) == pytest.approx([20, 110, 200], abs=7)


@given(st.integers(0, 1000))
@settings(max_examples=5)
def test_what_the_verifier_sees_follows_the_order_of_the_sources(seed):
    generator = torch.Generator().manual_seed(seed)
    planes, activity = torch.randn(1, 513, 8, 9, generator=generator), torch.rand(3, 9, generator=generator)
    slowness = BOARD.grid.points[torch.randperm(len(BOARD.grid.points), generator=generator)[:3]]
    array, order = (BOARD.positions.float()[None], torch.ones(1, 4, dtype=torch.bool)), [2, 0, 1]
    features = candidate_features(planes, *array, slowness, activity, 15.625)
    assert error(candidate_features(planes, *array, slowness[order], activity[order], 15.625), features[order]) < 1e-4


def test_a_brief_source_must_be_surer_in_a_long_recording(lively):
    def verifier(features, activity):
        return Verdict(torch.full((len(features),), 2.0), None, None)

    def presence(seconds, blocks):
        activity, direction = 0.8 * (torch.arange(seconds * RATE // 1536) < blocks), torch.tensor([1.0, 0, 0])
        source = Talker(direction, direction.expand(len(activity), 3), activity, 0.8)
        audio = Audio.of(lively.mixture.repeat(1, 6)[:, : seconds * RATE])
        return verified(verifier, [source], audio, BOARD, RATE)[0].presence

    assert presence(5, blocks=3) == pytest.approx(0.88, abs=0.01)
    assert presence(60, blocks=3) < 0.6 and presence(60, blocks=50) > 0.85


def test_a_strong_reflection_is_no_second_talker():
    direct, mirrored = heard(voices(5)[[0, 0]], BOARD, [(40, 1.2, 10), (140, 2.2, 5)])
    assert Localizer(BOARD).locate(direct + 0.6 * mirrored.roll(47, 1)).tolist() == pytest.approx([40], abs=4)


@torch.no_grad()
def test_neighbours_get_a_track_each():
    turns = voices(6) * (torch.arange(6 * RATE) // (RATE * 3 // 2) % 2 == torch.arange(2)[:, None])
    images = heard(turns, BOARD, [(60, 1.6, 12), (78, 1.9, 10)])
    speech, azimuth = Separator(BOARD)(images.sum(0))
    assert sorted(azimuth.tolist()) == pytest.approx([60, 78], abs=3)
    assert all(
        gain(track, images.sum(0), image[0]) > 8 for track, image in zip(speech[azimuth.argsort()], images, strict=True)
    )


@pytest.mark.parametrize(("array", "elevation", "height"), [(TABLET, 70, 0.9), (BOARD, -60, 2.6), (CUBE, -75, 2.4)])
@torch.no_grad()
def test_a_steep_talker_is_found_and_extracted_as_if_told(array, elevation, height):
    images = heard(voices(5), array, [(100, 1, elevation), (250, 1.8, 0.3 * elevation)], height=height)
    mixture, extractor, reported = images.sum(0), Extractor(array), elevation if array is CUBE else abs(elevation)
    talkers = Localizer(array).analyze(mixture)
    assert len(talkers.azimuth) == 2 and (talkers.elevation - reported).abs().min() < 6
    searched, told = (extractor.analyze(mixture, 100, elevation=given) for given in (None, elevation))
    assert abs(searched.elevation - reported) < 8
    assert gain(searched.speech, mixture, images[0, 0]) > max(11, gain(told.speech, mixture, images[0, 0]) - 0.5)
    searched, told = (through(extractor.stream(100, given), mixture)[RATE:] for given in (None, elevation))
    assert (
        gain(searched, mixture[:, RATE:], images[0, 0, RATE:])
        > gain(told, mixture[:, RATE:], images[0, 0, RATE:]) - 1.5
    )


@torch.no_grad()
def test_two_at_one_azimuth_and_different_heights(tmp_path):
    images = heard(voices(5), TABLET, [(100, 1, 70), (100, 1.6, 20)])
    assert sorted(Localizer(TABLET).analyze(images.sum(0)).elevation.tolist()) == pytest.approx([20, 70], abs=9)
    assert (
        run("separate", write(tmp_path / "in.wav", images.sum(0)), "-o", tmp_path / "out", "--array", "chime-tablet")
        == 0
    )
    tracks = [read_audio(path)[0][0] for path in (tmp_path / "out").glob("*.wav")]
    assert len(tracks) == 2 and all(
        max(gain(track, images.sum(0), image[0]) for track in tracks) > 10 for image in images
    )


def test_aiming_keeps_the_elevation(lively):
    first, second = (Extractor(BOARD).stream(60, elevation=35) for _ in range(2))
    for stream in (first, second):
        stream.push(lively.mixture[:, :RATE])
    second.aim(60)
    assert torch.equal(*(stream.push(lively.mixture[:, RATE : 2 * RATE]) for stream in (first, second)))
    assert (second.azimuth, second.elevation) == (60, 35)


def test_locate_gives_elevation_and_talk_time(tmp_path, capsys):
    (image,) = heard(voices(6)[:1] * (torch.arange(6 * RATE) < 2.5 * RATE), BOARD, [(300, 1.2, 50)])
    assert run("locate", write(tmp_path / "in.wav", image), "--array", BOARD_SPEC, "--json") == 0
    (talker,) = json.loads(capsys.readouterr().out)
    assert talker == pytest.approx({"azimuth": 300, "elevation": 50, "presence": 1, "seconds": 2.4}, rel=0.2)


def test_the_phase_map_cnn_serves_locate(scene, tmp_path, capsys):
    source = write(tmp_path / "in.wav", scene.mixture[:, : 3 * RATE])
    assert run("locate", source, "--array", LINE_SPEC, "--json", "--weights", shipped_weights("localizer")) == 0
    assert sorted(each["azimuth"] for each in json.loads(capsys.readouterr().out)) == pytest.approx([60, 130], abs=3)
    assert Localizer(LINE, weights=shipped_weights("localizer"))(scene.mixture[:, :RATE]).shape == (91, 33)


def test_with_no_azimuth_the_clearest_talker_is_taken(lively, tmp_path, capsys):
    mixture = (lively.images[1] + lively.images[0] * (torch.arange(10 * RATE) < 2 * RATE) + lively.noise)[:, : 5 * RATE]
    source, options = write(tmp_path / "in/a.wav", mixture), ("--array", BOARD_SPEC)
    assert run("extract", source, "-o", tmp_path / "a.wav", *options) == 0
    assert re.search("found at 1(6[7-9]|7[0-3]) degrees", capsys.readouterr().out)
    assert run("batch", source.parent, "-o", tmp_path / "out", *options) == 0
    single, batch = (read_audio(path)[0][0] for path in (tmp_path / "a.wav", tmp_path / "out/a.wav"))
    assert error(single, batch) < 1e-3 and gain(single, mixture, lively.images[1, 0, : 5 * RATE]) > 8


@torch.no_grad()
def test_informed_iva_does_as_well_on_any_array_as_with_the_true_pilot():
    images = heard(voices(10), BOARD, [(60, 1.5, 15), (170, 1.5, 15)], rt60=0.16)
    system, mixtures, settled = InformedIVA(BOARD), images.sum(0).expand(2, -1, -1), slice(3 * RATE, None)
    x, power = system.stft(mixtures), system.stft(images[:, 0]).abs().square().sum(1)
    told, _ = system.separator(x, pilots.from_activity((power > power.flip(0)).float(), x, len(BOARD), True))
    found, true = (
        np.array([gain(outputs[k, settled], mixtures[k, :, settled], images[k, 0, settled]) for k in range(2)])
        for outputs in (system(mixtures, torch.tensor([60, 170])), system.stft.inverse(told[:, 0], 10 * RATE))
    )
    assert (found > true - 0.5).all() and found.max() > 4.5


def test_a_waveform_loss_on_the_separator_reaches_both_networks(lively):
    separator = Separator(BOARD)
    speech, azimuth = separator(lively.mixture[:, : 2 * RATE])
    (speech[azimuth.argsort()] - lively.images[:, 0, : 2 * RATE]).square().sum().backward()
    for name, parameter in separator.named_parameters():
        only_counts = "presence" in name or not parameter.requires_grad
        assert parameter.requires_grad != ("verifier" in name)
        assert only_counts or (parameter.grad.isfinite().all() and parameter.grad.any()), name


@given(st.floats(0, 360), st.floats(1.5, 3), st.integers(20, 50), st.integers(3, 12), st.floats(45, 80))
def test_a_walker_is_not_lost_in_a_pause_to_somebody_who_walks_behind(start, pace, quiet, pause, gap):
    azimuths = start + pace * torch.arange(80.0)[:, None] - torch.tensor([0, gap, 0, 0])
    strength = torch.tensor([0.9, 1, 0, 0]).repeat(80, 1)
    strength[quiet : quiet + pause, 0] = 0
    found = detections.Detections(BOARD.grid.slowness(unit_vector(azimuths, 0 * azimuths + 20))[None], strength[None])
    path = follow(found, torch.tensor([start]), None, BOARD.grid)
    assert angle_between(angles_of(path[0])[0], azimuths[:, 0])[5:-5].max() < 10


@pytest.mark.parametrize(("pace", "end"), [(1.0, 134), (0.0, 60)])
def test_a_walker_who_set_off_in_silence_is_found_but_a_seated_neighbour_is_not_taken(pace, end):
    azimuths = 85 + pace * torch.arange(50)
    slowness = BOARD.grid.slowness(unit_vector(azimuths, 0 * azimuths))[None, :, None].expand(-1, -1, 4, -1)
    found = detections.Detections(slowness, torch.tensor([1.0, 0, 0, 0]).expand(1, 50, 4))
    path = follow(found, torch.tensor([60.0]), torch.zeros(1), BOARD.grid)
    assert angles_of(path[0, -1])[0] == pytest.approx(end, abs=5)
