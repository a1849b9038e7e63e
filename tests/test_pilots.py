"""Pilots, and the localizer that they can come from."""

import pytest
import torch
from support import LINE, RATE, error, gain, plane_wave, voices

from torchiva import SRPPHAT, STFT, AuxIVE, MicArray, pilots

CIRCLE = MicArray.circular(5, 0.05)


@pytest.mark.parametrize("azimuth", [0, 60, 90, 300, 359])
def test_one_convention(azimuth, device):
    for array, expected in ((CIRCLE, azimuth), (LINE, min(azimuth, 360 - azimuth))):
        waveform = plane_wave(torch.randn(4000), array.positions, azimuth).to(device)
        assert abs((float(SRPPHAT(array).locate(waveform)) - expected + 180) % 360 - 180) <= 2.5


def test_raised_talkers_and_a_line_along_y():
    waveform = sum(
        plane_wave(v, CIRCLE.positions, a, elevation=e) for v, a, e in zip(voices(3), (200, 250), (20, 50), strict=True)
    )
    assert sorted(SRPPHAT(CIRCLE).locate(waveform, 2).tolist()) == [200, 250]
    eye = MicArray.preset("playstation-eye")
    assert SRPPHAT(eye).locate(plane_wave(torch.randn(4000), eye.positions, 330)) == 330  # it faces +x


def test_lengths_hide_the_padding(device):
    first, junk = (plane_wave(torch.randn(n), CIRCLE.positions, a) for n, a in ((3000, 40), (9000, 200)))
    batch, localizer = torch.cat([first, junk], 1).expand(2, -1, -1).to(device), SRPPHAT(CIRCLE)
    assert localizer.locate(batch, lengths=[3000, 12000]).tolist() == [[40], [200]]


@pytest.mark.parametrize(("talker", "azimuth"), [(0, 60), (1, 130)])
def test_a_posterior_pilots_auxive(scene, talker, azimuth, device):
    stft, mixture = STFT(1024, 256), scene.mixture.to(device)
    localizer, x = SRPPHAT(LINE, RATE, stft), stft(mixture)
    posterior = localizer(mixture)
    assert error(posterior.sum(0), torch.ones(x.shape[-1])) < 1e-5
    activity = pilots.soft_activation(pilots.region_activity(posterior, localizer.azimuths.to(device), azimuth, 10))
    output = stft.inverse(AuxIVE()(x, pilots.from_activity(activity, x))[0], 10 * RATE)
    assert gain(output, mixture, scene.images[talker, 0]) > 6


def test_silence_has_a_flat_posterior_and_finite_gradients():
    silence = torch.zeros(5, 2000, requires_grad=True)
    posterior = SRPPHAT(CIRCLE)(silence)
    posterior[0].sum().backward()
    assert posterior.std() < 1e-6 and silence.grad.isfinite().all()


def test_a_region_wraps_round():
    posterior, azimuths = torch.tensor([[0.1], [0.2], [0.3], [0.4]]), torch.tensor([0.0, 5, 180, 355])
    assert pilots.region_activity(posterior, azimuths, torch.tensor([0.0, 170]))[:, 0].tolist() == pytest.approx(
        [0.7, 0.3]
    )


def test_activations_and_their_gradients():
    probability = torch.tensor([0.25, 0.5, 0.75], requires_grad=True)
    for activation, values, slopes in (
        (pilots.soft_activation, [0, 0.5, 0.75], [0, 1, 1]),
        (pilots.hard_activation, [0, 1, 1], [1, 1, 1]),
    ):
        assert activation(probability).tolist() == values
        assert torch.autograd.grad(activation(probability).sum(), probability)[0].tolist() == slopes


def test_oracle_activity():
    target, rest = torch.tensor([[1, 0.1, 0.001]]), torch.tensor([[0.5, 0.5, 0]])
    assert pilots.oracle_activity(target).tolist() == [1, 1, 0]
    assert pilots.oracle_activity(target, rest).tolist() == [1, 0, 0]


def test_pilot_energies():
    x = torch.tensor([[[3.0, 3], [4, 4]], [[0, 0], [0, 0]]]) + 0j
    single = pilots.from_activity(torch.tensor([True, False]), x, 3, all_microphones=False)
    assert single[:, 0].tolist() == [[5, 0], [0, 2.5], [0, 2.5]]
    assert pilots.from_activity(torch.ones(2), x).flatten().tolist() == pytest.approx([5 / 2**0.5] * 2)
    assert pilots.from_images(torch.tensor([[1, 0], [1, 1]]), x)[:, 0].tolist() == [[5, 0], [0, 0]]
