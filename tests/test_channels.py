"""Faulty microphones, at any channel and moment, in clips, long files and streams. Sound arrays are left alone."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import butter, sosfilt
from support import BOARD, BOARD_SPEC, RATE, error, plane_wave, run, through, voices, write

from torchiva import Extractor, InformedIVA, Localizer, MicArray, Separator
from torchiva.channels.repair import repair
from torchiva.extraction import changes
from torchiva.io.audio import read_audio
from torchiva.metrics import ratio_db, si_sdr
from torchiva.simulation import Room, arrivals, render

SECONDS = 8
HALF = 3 * RATE  # when the faults that come "halfway" do
TIME = torch.arange(SECONDS * RATE) / RATE


def wind(level):
    rumble = sosfilt(butter(2, 150, fs=RATE, output="sos"), np.random.default_rng(0).standard_normal(len(TIME)))
    gusts = torch.from_numpy(rumble).float() * (1.1 + (3.7 * TIME).cos()) ** 2
    return 10 * level * gusts / gusts.std()


def knocks(level):
    return sum(150 * level * torch.randn(len(TIME)) * (-(TIME - at).abs() / 0.01).exp() for at in (0.8, 2.5, 4.4))


# How each fault changes a channel `x`, and the words that name it
FAULTS = {
    "dies halfway": (lambda x: x * (TIME < 3), r"is dead from (2\.9|3\.\d) to 8\.0 s"),
    "starts late": (lambda x: x * (TIME > 2), r"is dead from 0\.0 to 2\.\d s"),
    "drops out": (lambda x: x * ((TIME - 2).abs() > 0.07), r"is dead from (1\.9|2\.0) to 2\.\d s"),
    "quiet hiss": (lambda x: torch.randn_like(x) * x.std() / 30, "(shares no sound|is dead)"),
    "loud hiss": (lambda x: torch.randn_like(x) * x.std() * 3, "shares no sound"),
    "hiss halfway": (lambda x: x.where(TIME < 3, torch.randn_like(x) * x.std() / 3), r"shares no sound.* to 8\.0 s"),
    "reversed": (lambda x: -x, "has reversed polarity"),
    "reversed halfway": (lambda x: x.where(TIME < 3.5, -x), r"shares no sound.* to 8\.0 s"),
    "wind": (lambda x: x + wind(x.std()), "is swamped"),
    "knocks": (lambda x: x + knocks(x.std()), r"is swamped .* from 0\.[78] to"),
}


@pytest.fixture(scope="module")
def sound(lively):
    return lively.mixture[:, : len(TIME)], lively.images[0, :, : len(TIME)]


@pytest.fixture(scope="module")
def undamaged(sound):
    with torch.no_grad():
        return Extractor(BOARD)(sound[0], 60, elevation=15), through(Extractor(BOARD).stream(60, 15), sound[0])


def damage(mixture, fault, channel):
    damaged = mixture.clone()
    damaged[channel] = FAULTS[fault][0](mixture[channel])
    return damaged


def quality(output, image, span):
    """Against the microphone that fits best. The talker must be at their level."""
    best = max(image[:, span], key=lambda heard: si_sdr(output[span], heard))
    assert abs(output[span] @ best / (best @ best) - 1) < 0.4
    return si_sdr(output[span], best)


@pytest.mark.parametrize("channel", [0, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_survives_and_the_fault_is_named(sound, undamaged, fault, channel, tmp_path, capsys):
    source = write(tmp_path / "in.wav", damage(sound[0], fault, channel))
    assert (
        run("extract", source, "-o", tmp_path / "out.wav", "--array", BOARD_SPEC, "--azimuth", 60, "--elevation", 15)
        == 0
    )
    output, warnings = read_audio(tmp_path / "out.wav")[0][0], capsys.readouterr().err
    assert re.search(f"channel {channel + 1} {FAULTS[fault][1]}", warnings)
    assert set(re.findall(r"channel (\d) (?!is the reference)", warnings)) == {str(channel + 1)}
    for half in (slice(HALF), slice(HALF, None)):
        assert quality(output, sound[1], half) > quality(undamaged[0], sound[1], half) - 4


@pytest.mark.parametrize(("fault", "channel"), [(fault, 0) for fault in FAULTS] + [("wind", 3), ("reversed", 2)])
def test_a_stream_survives(sound, undamaged, fault, channel):
    output, settled = (
        through(Extractor(BOARD).stream(60, 15), damage(sound[0], fault, channel)),
        slice(int(6.5 * RATE), None),
    )
    assert quality(output, sound[1], settled) > quality(undamaged[1], sound[1], settled) - 4


@pytest.mark.parametrize("at", [0, 2.5])
def test_a_thump_over_quiet_speech(sound, undamaged, at):
    thump = torch.tensor([[0.8], [0.6], [-0.5], [0.7]]) * (-(TIME - at).relu() / 0.1).exp() * (at <= TIME)
    damaged, after = sound[0] + 25 * thump, slice(int((at + 1.5) * RATE), None)
    outputs = Extractor(BOARD)(damaged, 60, elevation=15).detach(), through(Extractor(BOARD).stream(60, 15), damaged)
    for output, expected in zip(outputs, undamaged, strict=True):
        assert quality(output, sound[1], after) > quality(expected, sound[1], after) - 4


def test_wind_on_two_microphones_at_once_costs_no_more_than_losing_them(sound):
    damaged = sound[0] + torch.stack([wind(0.04), 0 * TIME, wind(0.04).flip(0), 0 * TIME])
    result = Extractor(BOARD).analyze(damaged, 60, elevation=15)
    assert result.health.swamped.any(1).tolist() == [True, False, True, False]
    assert (
        quality(result.speech.detach(), sound[1], slice(None))
        > quality(
            Extractor(MicArray(BOARD.positions[1::2]))(sound[0][1::2], 60, elevation=15).detach(), sound[1], slice(None)
        )
        - 1
    )


def test_of_two_microphones_the_sound_half_is_separated_and_the_rest_is_not_lost(scene):
    pair, mixture = MicArray.linear(2, 0.08), scene.mixture[:2, : len(TIME)].clone()
    assert Extractor(pair).analyze(mixture * torch.tensor([[1], [-1]]), 60).health.sign.tolist() == [1, -1]
    mixture[0, HALF:] = 0
    result, first, second = Extractor(pair).analyze(mixture, 60), slice(HALF - 2000), slice(HALF + 2000, len(TIME))
    assert result.reference == 1 and si_sdr(result.speech[first], scene.images[0, 1, first]) > 9
    assert result.health.lone[-80:].all() and error(result.speech[second], mixture[1, second]) < 0.05


def test_the_level_holds_when_the_reference_moves(sound, monkeypatch):
    monkeypatch.setattr(changes, "MOST_SAMPLES", 4 * 2 * RATE)
    damaged = damage(sound[0], "dies halfway", 0) * torch.tensor([[1], [4], [4], [4]])
    outputs = Extractor(BOARD)(damaged, 60, elevation=15).detach(), through(Extractor(BOARD).stream(60, 15), damaged)
    for output in outputs:
        assert abs(ratio_db(output[-2 * RATE :], sound[1][0, -2 * RATE :])) < 3


@pytest.mark.parametrize("fault", ["reversed", "loud hiss", "wind"])
@torch.no_grad()
def test_the_other_modules_share_the_repair(sound, fault):
    damaged = damage(sound[0], fault, 0)
    assert sorted(Localizer(BOARD).locate(damaged).tolist()) == pytest.approx([60, 170], abs=6)
    for separator in (Separator(BOARD), Separator(None)):
        assert si_sdr(separator(damaged).speech[:, None], sound[1]).max() > 8
    informed = (si_sdr(InformedIVA(BOARD)(each, 60)[HALF:], sound[1][:, HALF:]).max() for each in (damaged, sound[0]))
    assert next(informed) > next(informed) - 2


@pytest.mark.parametrize(
    ("fault", "mics", "is_kept"),
    [("reversed", 4, True), ("wind", 3, True), ("wind", 4, False), ("drops out", 4, False)],
)
def test_gradients_and_filters_hold_through_a_repair(sound, fault, mics, is_kept):
    damaged = damage(sound[0][:mics], fault, 1).requires_grad_()
    extractor = Extractor(MicArray(BOARD.positions[:mics]))
    result = extractor.analyze(damaged, 60, elevation=15)
    result.speech.square().sum().backward()
    assert damaged.grad.isfinite().all() and damaged.grad.any(1).tolist() == [True, is_kept, True, True][:mics]
    assert error(extractor.apply_filters(result.filters, damaged), result.speech) < 1e-3


@pytest.mark.parametrize(("ppm", "is_named"), [(20, True), (-60, True), (0, False)])
def test_drifting_clocks_are_named(lively, tmp_path, capsys, ppm, is_named):
    mixture = lively.mixture.clone()
    fine = torch.fft.irfft(torch.fft.rfft(mixture[2:]), 32 * mixture.shape[1]) * 32
    mixture[2:] = fine[
        :, (torch.arange(mixture.shape[1]).double() * 32 * (1 + ppm * 1e-6)).round().long() % fine.shape[1]
    ]
    assert (
        run(
            "extract",
            write(tmp_path / "in.wav", mixture),
            "-o",
            tmp_path / "out.wav",
            "--array",
            BOARD_SPEC,
            "--azimuth",
            60,
        )
        == 0
    )
    named = re.findall(r"clock of channel (\d) drifts by about (\d+) ppm", capsys.readouterr().err)
    assert [channel for channel, _ in named] == ["3", "4"] * is_named
    assert all(abs(int(found) - abs(ppm)) <= 5 for _, found in named)


@given(st.integers(0, 10_000), st.sampled_from(["wide", "rigid", "directional", "noisy", "uneven gains"]))
def test_sound_arrays_are_left_alone(seed, kind):
    rng = np.random.default_rng(seed)
    array = MicArray.circular(int(rng.integers(2, 7)), {"wide": 0.9, "rigid": 0.09}.get(kind, 0.04))
    room = Room((6, 5, 3), rng.uniform(0.2, 0.6), (3, 2.5, 1))
    places = np.array([room.place(rng.uniform(0, 360), rng.uniform(1.1, 2)) for _ in range(2)])
    acoustics = arrivals.shoebox(np.array(room.size), np.array(room.centre), room.rt60, 0.06, rng)
    taps = torch.from_numpy(arrivals.responses(acoustics, array.positions.numpy(), places, RATE, rigid=kind == "rigid"))
    if kind == "directional":  # outward cardioids: the direct sound from behind is all but gone
        cosines = torch.nn.functional.normalize(torch.tensor(places - room.centre)) @ (array.positions / 0.04).T
        onset = int(taps.abs().amax((0, 1)).argmax()) + 60
        taps[..., :onset] *= (0.55 + 0.45 * cosines.float())[..., None]
    noise = -5 if kind == "noisy" else 30
    mixture = render(voices(3), taps, array, RATE, rng, diffuse_snr=noise, sensor_snr=noise + 3).mixture[None]
    mixture = mixture * (
        10 ** torch.tensor(rng.uniform(-1.5, 0, (len(array), 1))).float() if kind == "uneven gains" else 1
    )
    repaired = repair(mixture, array.centred(mixture), RATE)
    assert torch.equal(repaired.waveform, mixture / repaired.peak) and repaired.health.reference == 0
    assert not any(flags.any() for flags in repaired.health[:4])


def test_one_talker_broadside_in_free_air_makes_no_copies():
    line, speech = MicArray.linear(4, 0.08), voices(4)
    mixture = plane_wave(speech[0], line.positions, 90) + plane_wave(
        speech[1] * (TIME[: 4 * RATE] > 2), line.positions, 30
    )
    assert Extractor(line).analyze(mixture, 90).usable.all()
