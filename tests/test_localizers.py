"""The default localizer, the phase-map CNN and Informed IVA, with the shipped weights."""

import json

import pytest
import torch
from support import LINE, LINE_SPEC, RATE, error, gain, plane_wave, run, voices, write

from torchiva import InformedIVA, Localizer, MicArray, PhaseMapCNN
from torchiva.localization.peaks import peaks
from torchiva.weights import load_localizer, shipped_weights

CIRCLE = MicArray.circular(6, 0.05)


def test_talkers_are_counted_in_each_item(scene, device):
    batch = torch.stack([scene.mixture, scene.images[1] + scene.noise, scene.noise, 0 * scene.noise])[..., : 4 * RATE]
    found = Localizer(LINE).to(device).locate(batch.to(device)).sort().values.cpu()
    expected = torch.tensor([[60, 130], [130, torch.nan], [torch.nan] * 2, [torch.nan] * 2])
    torch.testing.assert_close(found, expected, atol=2, rtol=0, equal_nan=True)


def test_raised_talkers_across_the_wrap_and_lengths(device):
    places = zip(voices(3), (359, 100), (50, 25), strict=True)
    mixture = sum(plane_wave(voice, CIRCLE.positions, azimuth, RATE, rise) for voice, azimuth, rise in places)
    junk = 9 * plane_wave(torch.randn(2 * RATE), CIRCLE.positions, 220)
    padded = torch.cat([mixture + 0.02 * torch.randn_like(mixture), junk], 1).to(device)
    found = Localizer(CIRCLE).to(device).locate(padded, 2, 3 * RATE)
    assert sorted(((found + 180) % 360 - 180).tolist()) == pytest.approx([-1, 100], abs=2)


@pytest.mark.parametrize("samples", [0, 1, 1023])
def test_short_input(samples):
    localizer, waveform = Localizer(CIRCLE), torch.zeros(6, samples)
    assert localizer.locate(waveform).shape == (0,) and localizer.locate(waveform, 3).isfinite().all()
    assert localizer(waveform).sum(0).allclose(torch.ones(1))
    with pytest.raises(ValueError, match="1 to 12 sources"):
        localizer.locate(waveform, 0)


def test_the_locate_command(scene, tmp_path, capsys):
    source = write(tmp_path / "in.wav", scene.mixture[:, : 4 * RATE])
    assert run("locate", source, "--array", LINE_SPEC, "--json", "--plot", tmp_path / "over time.png") == 0
    assert sorted(talker["azimuth"] for talker in json.loads(capsys.readouterr().out)) == pytest.approx(
        [60, 130], abs=2
    )
    assert (tmp_path / "over time.png").read_bytes().startswith(b"\x89PNG")
    assert run("locate", source, "--array", LINE_SPEC, "--sources", "1") == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert run("locate", source, "--array", LINE_SPEC, "--plot", tmp_path / "plot.txt") == 1
    assert run("locate", write(tmp_path / "silent.wav", torch.zeros(4, 900)), "--array", LINE_SPEC) == 0
    printed = capsys.readouterr()
    assert "the recording is silent" in printed.err and printed.out == "No talker found.\n"


def test_the_cnn_has_the_published_size():
    assert sum(p.numel() for p in PhaseMapCNN(LINE.positions).parameters()) == pytest.approx(8.7e6, rel=0.01)
    assert PhaseMapCNN(CIRCLE.positions, widths=(4, 8), resolution=10)(torch.randn(2, 6, 257, 5) + 0j).shape == (
        2,
        36,
        5,
    )


def test_the_noise_trained_cnn_finds_speech(scene, device):
    network = load_localizer().to(device)
    posterior = network(network.stft(scene.mixture[:, : 2 * RATE].to(device)))
    assert sorted(peaks(posterior.mean(1), network.azimuths, 2).tolist()) == [60, 130]


@torch.no_grad()
def test_informed_iva_takes_the_talker_asked_for_causally(scene, device):
    module, mixture = InformedIVA(LINE).to(device), scene.mixture.to(device)
    outputs = module(mixture.expand(3, -1, -1), torch.tensor([60, 130, 300]), [10 * RATE, 10 * RATE, RATE])
    assert all(gain(outputs[talker], mixture, scene.images[talker, 0]) > 5 for talker in (0, 1))
    assert error(outputs[2, : RATE - 512], outputs[0, : RATE - 512]) < 1e-2 and not outputs[2, RATE:].any()


def test_a_waveform_loss_reaches_the_cnn_even_through_silence(scene, device):
    module = InformedIVA(LINE).to(device)
    waveform = torch.nn.functional.pad(scene.mixture[:, RATE : RATE + 4000], (1000, 0)).to(device).requires_grad_()
    module(waveform, 60).square().sum().backward()
    assert all(part.grad.isfinite().all() and part.grad.any() for part in (waveform, *module.parameters()))


def test_weights_tied_to_an_array_refuse_another():
    InformedIVA(MicArray(LINE.positions + 1))
    with pytest.raises(ValueError, match=r"fit only MicArray\(\[\[-0\.12.*but got MicArray\(\[\[-0\.075"):
        InformedIVA(MicArray.linear(4, 0.05), weights=shipped_weights("informed"))
    with pytest.raises(ValueError, match=r"16000 Hz.*48000 Hz"):
        Localizer(LINE, 48_000, shipped_weights("localizer"))
