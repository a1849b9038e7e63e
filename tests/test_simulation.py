"""Simulation, and the metrics that score it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LINE, RATE

from torchiva import SRPPHAT, STFT
from torchiva.metrics import distortion_index, ratio_db, si_sdr, sir_gain
from torchiva.simulation import Room, diffuse_noise, random_array, random_room, render


@given(st.integers(0, 10_000), st.integers(2, 16))
def test_random_rooms_hold_their_arrays_and_repeat(seed, count):
    def draw():
        rng = np.random.default_rng(seed)
        array, room = random_array(count, rng), random_room(rng, (0.1, 0.2))
        return room.responses(array, [room.place(30, 0.8)], 8000, rng)

    responses = draw()
    assert responses.shape[:2] == (1, count) and responses.isfinite().all()
    assert torch.equal(responses, draw())


def test_sources_are_where_they_were_placed(scene):
    assert SRPPHAT(LINE).locate(scene.images).flatten().tolist() == [60, 130]


def test_a_diffuse_tail_decays_at_the_stated_rate():
    room = Room((6, 5, 3), 0.6)
    response = room.responses(LINE, [room.place(60, 2)], RATE, np.random.default_rng(0))
    band = STFT(320, 160)(response)[..., 15:26, :]
    assert float(ratio_db(band[..., 10:20].abs().flatten(), band[..., 30:40].abs().flatten())) == pytest.approx(
        20, abs=2
    )


def test_diffuse_noise_has_the_coherence_of_an_isotropic_field():
    noise = diffuse_noise(LINE, 20 * RATE, RATE, np.random.default_rng(0))
    x = STFT(256, 128)(noise)
    coherence = (x[0] * x[1].conj()).mean(1).real / x[0].abs().square().mean(1)
    np.testing.assert_allclose(coherence, np.sinc(2 * np.fft.rfftfreq(256, 1 / RATE) * 0.08 / 343), atol=0.08)
    assert float(noise.std()) == pytest.approx(1, abs=0.03)


def test_levels():
    scene = render(
        torch.randn(2, RATE), torch.randn(2, 4, 9), LINE, RATE, np.random.default_rng(0), sir=6, diffuse_snr=20
    )
    assert float(ratio_db(*scene.images[:, 0])) == pytest.approx(6, abs=0.05)
    assert float(ratio_db(scene.images[:, 0].sum(0), scene.noise[0])) == pytest.approx(20, abs=0.3)


def test_impossible_rooms_are_refused():
    with pytest.raises(ValueError, match="outside the room"):
        Room((3, 3, 3), 0.3).responses(LINE, [np.array([4.0, 1, 1])], RATE)
    with pytest.raises(ValueError, match="too large"):
        Room((30, 30, 10), 0.05).responses(LINE, [np.ones(3)], RATE)


def test_metrics():
    target, other = torch.eye(2)
    assert float(si_sdr(3 * (target + 0.1 * other), target)) == pytest.approx(20)
    assert float(sir_gain(target, 2 * other, 0.5 * target, 0.1 * other)) == pytest.approx(20)
    assert float(distortion_index(target, 0.5 * target)) == pytest.approx(0.25)
    assert si_sdr(0 * target, 0 * target).isfinite()
