"""`Separator`, `torchiva separate`, and dereverberation ahead of extraction."""

import numpy as np
import pytest
import torch
from support import LINE, LINE_SPEC, RATE, error, gain, run, voices, write

from torchiva import Extractor, MicArray, Separator, dereverberate
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr
from torchiva.separation import blind
from torchiva.simulation import Room, render


@torch.no_grad()
def test_each_item_gives_its_own_talkers(scene, device):
    batch = torch.stack([scene.mixture, scene.images[1] + scene.noise])[..., : 5 * RATE]
    speech, azimuth = (part.cpu() for part in Separator(LINE).to(device)(batch.to(device)))
    order = azimuth[0].argsort()
    assert azimuth[0, order].tolist() == pytest.approx([60, 130], abs=2)
    assert (si_sdr(speech[0, order], scene.images[:, 0, : 5 * RATE]) > 15).all()
    assert azimuth[1, 0] == pytest.approx(130, abs=2) and azimuth[1, 1].isnan() and not speech[1, 1].any()


def test_silence_holds_no_talker():
    assert Separator(LINE)(torch.zeros(3, 4, 900)).speech.shape == (3, 0, 900)


def test_blind_separation_refuses_what_it_cannot_do(scene):
    with pytest.raises(ValueError, match=r"cannot be estimated.*give their number"):
        Separator(None)(torch.randn(4, RATE))
    with pytest.raises(ValueError, match="5 sources with only 4"):
        Separator(None)(torch.randn(4, RATE), 5)
    with pytest.raises(ValueError, match=r"\(\.\.\., channel, time\).*\(160000, 4\)"):
        Separator(None)(scene.mixture.T, 2)


@pytest.mark.parametrize("samples", [0, 1, 5000])
def test_blind_separation_of_short_and_silent_clips(scene, samples):
    clip = scene.mixture[:, RATE : RATE + samples]
    speech = Separator(None)(torch.stack([clip, 0 * clip]), 2).speech
    assert speech.shape == (2, 2, samples) and speech[0].norm() <= 2 * clip.norm() and not speech[1].any()


def test_the_command_names_outputs_by_direction(scene, tmp_path):
    source = write(tmp_path / "in.wav", mixture := scene.mixture[:, : 5 * RATE])
    assert run("separate", source, "-o", tmp_path / "out", "--array", LINE_SPEC) == 0
    found = {int(path.stem.removeprefix("in_az")): read_audio(path)[0][0] for path in (tmp_path / "out").glob("*.wav")}
    assert sorted(found) == pytest.approx([60, 130], abs=2)
    for azimuth, target in zip(sorted(found), scene.images[:, 0, : 5 * RATE], strict=True):
        assert gain(found[azimuth], mixture, target) > 15


def test_the_command_separates_a_studio_mix_blindly(scene, tmp_path, capsys, monkeypatch):
    speech = 0.03 * voices(6)
    source = write(tmp_path / "in.wav", torch.tensor([[1, 0.4], [0.5, 1]]) @ speech + 1e-4 * torch.randn_like(speech))
    assert run("separate", source, "-o", tmp_path, "--sources", 2, "--channels", "1-2") == 0
    assert "as in a studio mix, so it is separated blindly" in capsys.readouterr().err
    outputs = torch.cat([read_audio(tmp_path / f"in_source{number}.wav")[0] for number in (1, 2)])
    assert (si_sdr(outputs[:, None], speech).amax(0) > 8).all()
    monkeypatch.setattr(blind, "MOST_SAMPLES", 2 * RATE)
    for options, message in (([], "give --array"), (["--sources", 2], "up to 1 s")):
        assert run("separate", source, "-o", tmp_path / "none", *options) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "none").exists()


def test_blind_separation_in_a_room(scene):
    outputs = blind.separate_blindly(scene.mixture, RATE, 2)
    assert (si_sdr(outputs[:, None], scene.images[:, 0]).amax(0) > 8).all()


@pytest.fixture(scope="module")
def echoing():
    room, array = Room((6, 5, 3), 0.7, (2.8, 2, 1.3)), MicArray.circular(4, 0.05)
    rng = np.random.default_rng(0)
    responses = room.responses(array, [room.place(60, 2)], RATE, rng)
    heard, early = (render(0.01 * voices(5)[:1], responses[..., :taps], array, RATE, rng) for taps in (None, 180))
    return heard.mixture, early.images[0, 0]


def test_dereverb_on_the_command_line(echoing, tmp_path):
    (mixture, early), options = echoing, ["--array", "circular:4:0.05", "--azimuth", 60]
    source = write(tmp_path / "in/a.wav", mixture)
    assert run("extract", source, "-o", tmp_path / "a.wav", *options, "--dereverb") == 0
    output = read_audio(tmp_path / "a.wav")[0][0]
    assert error(output, Extractor(MicArray.circular(4, 0.05), dereverb=True)(mixture, 60)) < 1e-2
    assert gain(output, mixture, early) > 2
    write(tmp_path / "in/b.wav", mixture[:, : 2 * RATE])
    for flags in ([], ["--dereverb"]):  # the second run must not keep the first one's files
        assert run("batch", source.parent, "-o", tmp_path / "out", "--batch-size", 2, *options, *flags) == 0
    assert error(read_audio(tmp_path / "out/a.wav")[0][0], output) < 1e-2


def test_dereverberate_with_lengths(echoing, device):
    mixture = echoing[0].to(device)
    both = dereverberate(torch.stack([mixture, mixture]), RATE, [2 * RATE, 5 * RATE])
    assert error(both[0, :, : 2 * RATE], dereverberate(mixture[:, : 2 * RATE])) < 1e-2
    assert not both[0, :, 2 * RATE :].any()
