"""`Extractor(dereverb=True)`, whose passes end in the equalizer."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BOARD, RATE, error, gain, plane_wave, voices

from torchiva import Extractor, MicArray
from torchiva.metrics import si_sdr
from torchiva.networks import equalizer
from torchiva.networks.responses import BINS
from torchiva.training.sources import resample

# The delay in ms, the gain, the azimuth and the elevation of each arrival
ARRIVALS = [(0, 1, 60, 0), (4, 0.6, 60, -50), (7, 0.5, 150, 0), (11, 0.5, 290, 0), (16, 0.4, 20, 30), (23, 0.3, 230, 0)]


def reflected(voice, rate=RATE):
    """The microphones' signals, and the direct sound at the first."""
    waves = [
        level * plane_wave(voice.roll(delay * rate // 1000), BOARD.positions, azimuth, rate, elevation)
        for delay, level, azimuth, elevation in ARRIVALS
    ]
    return sum(waves) + 0.003 * torch.randn_like(waves[0]), waves[0][0]


@pytest.fixture
def extractor(device):
    return Extractor(BOARD, dereverb=True).to(device).requires_grad_(False)


@pytest.fixture
def clip(device):
    return reflected(voices(3)[0])[0].to(device)


def test_dry_speech_is_left_alone(extractor, device):
    alone = plane_wave(voices(4)[0], BOARD.positions, 60).to(device)
    assert error(extractor(alone + 0.003 * torch.randn_like(alone), 60), alone[0]) < 0.05


def test_the_equalizer_takes_out_early_reflections(extractor, device):
    (mixture, direct), masks_only = reflected(voices(5)[0]), copy.deepcopy(extractor)
    masks_only.network.equalizer = None
    whole, rough = (gain(each(mixture.to(device), 60), mixture, direct) for each in (extractor, masks_only))
    assert whole > 5 and whole > rough + 3


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_at_any_rate(rate, device):
    mixture, direct = reflected(resample(voices(4)[0], 4 * rate), rate)
    assert gain(Extractor(BOARD, rate, dereverb=True).to(device)(mixture.to(device), 60), mixture, direct) > 5


def test_it_follows_the_reference_microphone_when_the_first_is_dead(extractor, device):
    voice = voices(4)[0]
    mixture, direct = reflected(voice)[0], plane_wave(voice, BOARD.positions, 60)
    result = extractor.analyze((mixture * torch.tensor([0, 1, 1, 1])[:, None]).to(device), 60)
    assert result.reference == 1 and si_sdr(result.speech.cpu(), direct[1]) > si_sdr(mixture[1], direct[1]) + 4


def test_the_output_is_a_linear_filtering_at_any_level(extractor, clip):
    result = extractor.analyze(clip, 60)
    assert error(extractor.apply_filters(result.filters, clip), result.speech) < 1e-3
    assert error(extractor(clip * 1e-5, 60) * 1e5, result.speech) < 1e-2


def test_a_ragged_batch_equals_single_runs(extractor, clip):
    lengths = [3 * RATE, 21_000, 0]
    batch = extractor(torch.stack([clip] * 3), 60, lengths, elevation=0)
    for output, length in zip(batch, lengths[:2], strict=False):
        assert error(output[:length], extractor(clip[:, :length], 60, elevation=0)) < 1e-2
    assert not batch[1, 21_000:].any() and not batch[2].any()


@pytest.mark.parametrize("samples", [1, 100, 5000])
@pytest.mark.parametrize("level", [0, 1])
def test_short_and_silent_clips_have_finite_gradients(extractor, clip, samples, level):
    waveform = (level * clip[:, 8000 : 8000 + samples]).requires_grad_()
    output = extractor(waveform, 60)
    output.square().sum().backward()
    assert output.isfinite().all() and waveform.grad.isfinite().all()


def test_gradients_are_the_true_ones(extractor, clip):
    waveform = clip[:, 8000:12_000].double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: extractor.double()(x, 60, elevation=0), waveform, eps=1e-8, rtol=1e-2, fast_mode=True
    )


@pytest.mark.parametrize("mode", ["autocast", "half"])
def test_in_16_bits(extractor, clip, device, mode):
    expected = extractor(clip, 60)
    with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
        assert error((extractor.half() if mode == "half" else extractor)(clip, 60), expected) < 0.1


def test_a_wide_pair_and_sixteen_microphones():
    for array in (MicArray.linear(2, 0.3), MicArray.circular(16, 0.1)):
        alone = plane_wave(voices(2)[0], array.positions, 60)
        assert si_sdr(Extractor(array, dereverb=True)(alone + 0.003 * torch.randn_like(alone), 60), alone[0]) > 15


@given(st.integers(0, 2**31), st.integers(-30, 60))
def test_an_echo_passes_through_the_cells_and_its_mirror_comes_first(seed, milliseconds):
    """Apart from the last band, which fades out."""
    delay, kept = milliseconds + np.random.default_rng(seed).uniform(), slice(equalizer.WINDOW, BINS - equalizer.WINDOW)
    echo = torch.exp(-2j * torch.pi * torch.arange(BINS) * 4000 / BINS * delay / 1000)[None]
    cells, level = equalizer.to_cells(echo), torch.zeros(1, 1, 1)
    assert error(equalizer.from_cells(equalizer.around(cells), level)[:, kept], echo[:, kept]) < 0.05
    mirrored = equalizer.around(equalizer.to_cells(echo.conj()))
    assert (equalizer.mirrored(cells) - mirrored).abs().max() < 1e-4
