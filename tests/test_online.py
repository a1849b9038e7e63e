"""What a stream adds to a rule: chunks, causality, state, silence and change."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import RATE, error, gain, sparse_mixture

from torchiva import CIVA, IVA, SIVA, STFT, AuxIVA, AuxIVE, Online, pilots

X, SOURCES = sparse_mixture(frames=90)
PILOT = SOURCES.abs()[:1]
RULES = [AuxIVA(), AuxIVA(n_sources=2), AuxIVE(), IVA(), IVA(normalization="level"), SIVA(), CIVA()]


def push(online, frames, state=None, x=X):
    guide = {"pilot": PILOT[..., frames].to(x.device)}
    if type(online.rule) in (IVA, CIVA):
        guide = {"steering": torch.ones_like(x[..., 0].T)} if type(online.rule) is CIVA else {}
    return online(x[..., frames], state=state, **guide)


@given(st.sampled_from(RULES), st.integers(1, 7), st.lists(st.integers(0, 90), max_size=5))
def test_any_chunking_equals_one_pass(device, rule, block, cuts):
    online, state, parts, x = Online(rule, block=block), None, [], X.to(device)
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), 90], strict=True):
        part, state = push(online, slice(start, stop), state, x)
        parts.append(part)
    assert error(torch.cat(parts, -1), push(online, slice(None), x=x)[0]) < 1e-9


@pytest.mark.parametrize("rule", RULES)
def test_the_future_does_not_change_the_past(rule):
    online, changed = Online(rule, block=4), torch.cat([X[..., :50], 100 * X[..., 50:].flip(0)], -1)
    assert error(push(online, slice(None), x=changed)[0][..., :50], push(online, slice(None))[0][..., :50]) < 1e-12


@pytest.mark.parametrize("rule", RULES)
def test_a_state_survives_reuse_and_a_bad_chunk(rule):
    online = Online(rule, block=4)
    _, state = push(online, slice(30))
    expected, _ = push(online, slice(30, 60), state)
    with pytest.raises(ValueError, match="NaN"):
        push(online, slice(30, 60), state, X * torch.nan)
    assert torch.equal(push(online, slice(30, 60), state)[0], expected)


def test_a_detached_state_stops_gradients():
    online, x = Online(AuxIVE(), block=4), X.clone().requires_grad_()
    _, state = push(online, slice(30), x=x)
    for carried, reaches_back in ((state, True), (state.detach(), False)):
        (gradient,) = torch.autograd.grad(push(online, slice(30, 60), carried, x)[0].abs().sum(), x)
        assert bool(gradient[..., :30].any()) == reaches_back


@pytest.mark.parametrize("rule", RULES)
def test_five_minutes_of_silence_change_nothing(rule):
    online, x = Online(rule, block=30), X.to(torch.complex64)
    _, before = push(online, slice(60), x=x)
    guide = {"pilot": torch.zeros(1, 9, 18_750)} if len(before.waiting) > 1 else {}
    guide |= {"steering": torch.ones(9, 3)} if type(rule) is CIVA else {}
    silence, after = online(x.new_zeros(3, 9, 18_750), state=before, **guide)
    assert not silence.any()
    assert torch.equal(push(online, slice(60, 90), after, x)[0], push(online, slice(60, 90), before, x)[0])


def test_the_output_follows_a_pilot_that_changes_talker(scene):
    stft = STFT(512, 256)
    x, images = stft(scene.mixture), stft(scene.images[:, 0])
    half = x.shape[-1] // 2
    pilot = pilots.from_images(torch.ones(1), torch.cat([images[:1, :, :half], images[1:, :, half:]], -1))
    output = stft.inverse(Online(AuxIVE(), forget=0.96)(x, pilot)[0][0], 10 * RATE)
    for talker, span in enumerate((slice(RATE, 5 * RATE), slice(6 * RATE, 10 * RATE))):
        assert gain(output[span], scene.mixture[:, span], scene.images[talker, 0, span]) > 3
