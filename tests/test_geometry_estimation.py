"""Finding the array from a recording, `torchiva calibrate`, and `torchiva check` on right geometries."""

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from support import BOARD, RATE, gain, heard, run, voices, write

from torchiva import Extractor, Localizer, MicArray, Separator
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr
from torchiva.simulation import Room
from torchiva.simulation.scenes import convolve

CUBE = MicArray([[x, y, z] for x in (-0.05, 0.05) for y in (-0.05, 0.05) for z in (-0.05, 0.05)])
PLACES = [(30, 1.4, 15), (130, 1.7, 10), (250, 1.2, 35), (310, 1.5, -15)]


def conversation(array, **settings):
    speaking = torch.arange(12 * RATE) // (RATE * 3 // 2) % 4 == torch.arange(4)[:, None]
    return heard(voices(12).repeat(2, 1) * speaking, array, PLACES, height=1.2, **settings).sum(0)


def misplacement(found, true):
    found, true = ((each.positions - each.positions.mean(0)).numpy() for each in (found, true))
    return np.sqrt(((found @ orthogonal_procrustes(found, true)[0] - true) ** 2).sum(1).mean())


@pytest.mark.parametrize(
    "array", [MicArray.linear(2, 0.03), MicArray.linear(4, 0.04), BOARD, MicArray.preset("uma-16"), CUBE], ids=len
)
def test_lines_planes_and_solids_are_found(array):
    found = MicArray.estimate(conversation(array), RATE)
    assert found.grid.rank == array.grid.rank and misplacement(found, array) < 0.005


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: torch.randn_like(x), "no sound reaches all"),
        (
            lambda x: torch.stack([channel.roll(70 * index) for index, channel in enumerate(x)]),
            "one clock|steady delays",
        ),
        (lambda x: torch.stack([x[0], x[1].roll(40)]), "one clock|steady delays"),
        (lambda x: torch.tensor([[1, 0.3], [0.4, 1]]) @ voices(5), "studio mix"),
        (lambda x: x[[0, 0]], "fewer than two channels"),
        (lambda x: 0 * x, "fewer than two channels|no sound"),
        (lambda x: x.repeat(5, 1), "20 channels, and the limit is 16"),
        (lambda x: x[None], r"shape \(channel, time\)"),
    ],
)
def test_it_knows_when_it_has_failed(lively, change, message):
    with pytest.raises(ValueError, match=message):
        MicArray.estimate(change(lively.mixture), RATE)


@pytest.mark.parametrize("spacing", [0.02, 0.15])
@torch.no_grad()
def test_stereo_from_a_laptop_or_a_phone(spacing):
    images = heard(voices(8), MicArray.linear(2, spacing), [(50, 1, 10), (125, 1.2, 10)], rt60=0.3)
    speech, azimuth = Separator(None)(images.sum(0))
    assert azimuth.isnan().tolist() == [True, True] and (si_sdr(speech[:, None], images[:, 0]).amax(0) > 7).all()


def test_extract_batch_and_locate_need_no_array(lively, tmp_path, capsys):
    source = write(tmp_path / "in/a.wav", lively.mixture[:, : 6 * RATE])
    assert run("extract", source, "-o", tmp_path / "a.wav") == run("batch", source.parent, "-o", tmp_path / "out") == 0
    for path in (tmp_path / "a.wav", tmp_path / "out/a.wav"):
        assert (
            max(
                gain(read_audio(path)[0][0], lively.mixture[:, : 6 * RATE], image[0, : 6 * RATE])
                for image in lively.images
            )
            > 10
        )
    capsys.readouterr()
    assert run("locate", source) == 0
    first, second = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines()[1:])
    assert abs((first - second + 180) % 360 - 180) == pytest.approx(110, abs=8)


@pytest.mark.parametrize("order", [[1, 2, 3, 0], [0, 3, 2, 1]])
def test_calibrate_fixes_the_turn_and_the_mirror_image(tmp_path, capsys, order):
    array = MicArray(BOARD.positions[order])
    source, known = write(tmp_path / "talk.wav", conversation(array)), []
    for azimuth, image in zip((20, 100), heard(voices(3), array, [(20, 1.2, 10), (100, 1.2, 10)]), strict=True):
        known += ["--talker", write(tmp_path / f"{azimuth}.wav", image), azimuth]
    assert run("calibrate", source, "-o", tmp_path / "array.csv", *known[:3]) == 0
    assert "It may be mirrored" in capsys.readouterr().out
    assert run("calibrate", source, "-o", tmp_path / "array.csv", *known) == 0
    found = MicArray.from_file(tmp_path / "array.csv")
    assert (found.positions - array.positions).abs().max() < 0.006 and "mirrored" not in capsys.readouterr().out
    assert Localizer(found).locate(read_audio(tmp_path / "100.wav")[0]).tolist() == pytest.approx([100], abs=4)
    assert run("calibrate", source, "-o", tmp_path / "array.csv", *known[:5], 30) == 1
    assert "do not fit each other" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("array", "settings"),
    [
        (MicArray.preset("chime-tablet"), {}),
        (MicArray.linear(4, 0.3), {}),
        (CUBE, {}),
        (MicArray.circular(4, 0.0875), {"rigid": True}),
    ],
    ids=["tablet", "long line", "cube", "rigid head"],
)
def test_check_does_not_blame_a_right_geometry(tmp_path, capsys, array, settings):
    np.savetxt(tmp_path / "array.txt", array.positions.numpy())
    mixture = heard(voices(8), array, [(100, 0.9, 70), (220, 1.8, 10)], **settings).sum(0)
    assert run("check", write(tmp_path / "in.wav", mixture), "--array", tmp_path / "array.txt") == 0
    assert "times its stated size" in capsys.readouterr().out


def test_check_prints_the_order_and_the_scale_that_mend_it(tmp_path, capsys):
    source = write(tmp_path / "in.wav", conversation(MicArray.preset("kinect"))[[1, 3, 0, 2]])
    assert run("check", source, "--array", "kinect") == 1
    assert "give --channels 3,1,4,2," in capsys.readouterr().out
    assert run("check", source, "--array", "kinect", "--channels", "3,1,4,2") == 0
    assert run("check", write(tmp_path / "in.wav", conversation(BOARD)), "--array", "circular:4:0.1") == 1
    assert "multiply the positions by about 0." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("array", "azimuths"), [(MicArray.circular(6, 1), (20, 130)), (MicArray.linear(5, 0.5), (55, 120))]
)
@torch.no_grad()
def test_talkers_near_a_wide_array(array, azimuths):
    images = heard(voices(8), array, [(azimuth, 2, 12) for azimuth in azimuths], rt60=0.3)
    for azimuth, image in zip(azimuths, images, strict=True):
        assert si_sdr(Extractor(array)(images.sum(0), azimuth + 3), image[0]) > 6


def ambisonic(sources, places):
    """W, Y, Z and X (source, 4, time), from the pressure and its gradient between microphones 4 mm apart."""
    probe = MicArray(
        0.002 * torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0], [0, -1, 0], [0, 0, -1], [-1, 0, 0.0]])
    )
    room = Room((6, 5, 3), 0.3, (3.1, 2.2, 1.2))
    responses = room.responses(probe, [room.place(*place) for place in places], RATE)
    spectra = torch.fft.rfft(convolve(sources[:, None], responses))
    hertz = torch.fft.rfftfreq(sources.shape[1], 1 / RATE)
    velocity = (spectra[:, 1:4] - spectra[:, 4:]) / (2j * np.pi * hertz.clamp_min(80) / 343 * 0.004)
    return 0.03 * torch.fft.irfft(torch.cat([spectra[:, :1], velocity], 1))


@torch.no_grad()
def test_ambisonics(tmp_path):
    images = ambisonic(voices(8), [(40, 1.5, 10), (-70, 1.5, 5)])
    mixture = images.sum(0) + 0.0005 * torch.randn(4, 8 * RATE)
    assert sorted(Localizer(MicArray.ambix()).locate(mixture).tolist()) == pytest.approx([40, 290], abs=6)
    for azimuth, image in zip((40, -70), images, strict=True):
        assert gain(expected := Extractor(MicArray.ambix())(mixture, azimuth), mixture, image[0]) > 10
    source = write(tmp_path / "in.wav", mixture)
    assert run("extract", source, "-o", tmp_path / "out.wav", "--array", "ambix", "--azimuth", -70) == 0
    assert si_sdr(read_audio(tmp_path / "out.wav")[0][0], expected) > 40
