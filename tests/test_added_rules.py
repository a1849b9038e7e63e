"""ISS, IP2, OverIVA, FIVE, ILRMA, learned source models and WPE, each against a peer or its equations."""

import numpy as np
import pyroomacoustics as pra
import pytest
import scipy.linalg
import torch
from nara_wpe.wpe import wpe_v8
from ssspy.bss._update_spatial_model import update_by_ip2
from ssspy.bss.ilrma import GaussILRMA
from ssspy.bss.iva import AuxLaplaceIVA
from ssspy.utils.select_pair import combination_pair_selector
from support import LINE, RATE, error, plane_wave, sparse_mixture

from torchiva import FIVE, NMF, STFT, WPE, AuxIVA, Online
from torchiva.metrics import si_sdr
from torchiva.simulation import Room
from torchiva.simulation.scenes import convolve

X, SOURCES = sparse_mixture()
TRANSFORM = STFT(512, 128)


def laplace_covariances(filters, x):
    weights = 1 / np.linalg.norm(np.einsum("fsm,mft->sft", filters, x), axis=1)
    return np.einsum("st,mft,nft->fsmn", weights, x, x.conj()) / x.shape[-1]


def test_iss_equals_ssspy(device):
    expected = AuxLaplaceIVA(spatial_algorithm="ISS")(X.numpy(), n_iter=15)
    assert error(AuxIVA(15, update="iss")(X.to(device)), torch.from_numpy(expected)) < 1e-8


def test_ip2_equals_ssspy(device):
    filters = np.tile(np.eye(3, dtype=complex), (9, 1, 1))
    for _ in range(6):
        filters = update_by_ip2(
            filters, laplace_covariances(filters, X.numpy()), pair_selector=combination_pair_selector
        )
    expected = np.einsum("fs,fsm,mft->sft", np.linalg.inv(filters)[:, 0], filters, X.numpy())
    assert error(AuxIVA(6, update="ip2")(X.to(device)), torch.from_numpy(expected)) < 1e-8


def test_overiva_equals_pyroomacoustics(device):
    expected = pra.bss.auxiva(X.numpy().T.copy(), n_src=2, n_iter=10).T
    y = AuxIVA(10, n_sources=2)(X.to(device)).cpu()
    rescaled = y * (y.conj() * X[0]).sum(-1, True) / y.abs().square().sum(-1, True)  # the peer scales each source alone
    assert error(rescaled, torch.from_numpy(expected)) < 1e-8


def test_five_reaches_what_an_eigensolver_does(device):
    x, filters = X.numpy(), np.tile(np.eye(1, 3, dtype=complex), (9, 1, 1))
    mixture = np.einsum("mft,nft->fmn", x, x.conj()) / x.shape[-1]
    for _ in range(40):
        pairs = zip(laplace_covariances(filters, x)[:, 0], mixture, strict=True)
        filters = np.array([scipy.linalg.eigh(*pair)[1][:, :1].conj().T for pair in pairs])
    expected = (mixture @ filters.conj().swapaxes(1, 2))[None, :, 0] * np.einsum("fsm,mft->sft", filters, x)
    assert error(FIVE(40)(X.to(device)), torch.from_numpy(expected)) < 1e-4


def test_ilrma_separates_as_well_as_ssspy(scene, device):
    stft = STFT(2048, 512)
    x = stft(scene.mixture[:2].double())
    peer = GaussILRMA(2, record_loss=False, rng=np.random.default_rng(0))(x.numpy(), n_iter=30)
    outputs = AuxIVA(30, source_model=NMF())(x.to(device)).cpu(), torch.from_numpy(peer)
    ours, theirs = (si_sdr(stft.inverse(y, 10 * RATE)[:, None], scene.images[:, 0]).amax(0).mean() for y in outputs)
    assert ours > max(6, theirs - 1)


@pytest.mark.parametrize("online", [False, True])
def test_a_module_as_the_source_model_is_trained(online, device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.emphasis = torch.nn.Parameter(torch.ones(9, 1))

        def forward(self, power):
            return (power * self.emphasis).sum(2, keepdim=True).rsqrt()

    learned, fixed = (Online(rule) if online else rule for rule in (AuxIVA(5, source_model=Model()), AuxIVA(5)))
    output, expected = (y[0] if online else y for y in (learned.to(device)(X.to(device)), fixed(X)))
    assert error(output, expected) < 1e-6
    (output - SOURCES.to(device)).abs().sum().backward()
    assert [bool(parameter.grad.all()) for parameter in learned.parameters()] == [True]


@pytest.mark.parametrize(
    "rule", [AuxIVA(2, update="iss"), AuxIVA(2, update="ip2"), AuxIVA(2, source_model=NMF()), FIVE(2), WPE(2, 1, 2)]
)
def test_gradients(rule, device):
    assert torch.autograd.gradcheck(rule, sparse_mixture(3, 3, 30)[0].to(device).requires_grad_(), fast_mode=True)


def bursts(seconds):
    """Noise in syllables, with no reverberation of its own."""
    generator = torch.Generator().manual_seed(1)
    syllables = torch.rand(8 * seconds, generator=generator) ** 4
    return torch.randn(seconds * RATE, generator=generator) * syllables.repeat_interleave(RATE // 8)


@pytest.fixture(scope="module")
def echoing():
    """A source in a lively room, and the first 20 ms of the same at the first microphone."""
    room = Room((6, 5, 3), 0.6, (2.8, 2, 1.3))
    taps, voice = room.responses(LINE, [room.place(60, 2)], RATE, np.random.default_rng(0))[0], bursts(5)
    heard = convolve(voice, taps)
    return heard + 1e-3 * heard.std() * torch.randn(heard.shape, generator=torch.Generator().manual_seed(0)), convolve(
        voice, taps[0, :450]
    )


def dereverberated(waveform, device="cpu", module=None):
    return TRANSFORM.inverse((module or WPE())(TRANSFORM(waveform.to(device))), waveform.shape[-1]).cpu()


def test_wpe_equals_nara_wpe(device):
    expected = wpe_v8(X.numpy().swapaxes(0, 1), taps=4, delay=2, iterations=3).swapaxes(0, 1)
    assert error(WPE(4, 2, 3, floor=0)(X.to(device)), torch.from_numpy(expected)) < 1e-8


def test_wpe_takes_out_late_reverberation_in_any_precision(echoing, device):
    heard, early = echoing
    expected = si_sdr(dereverberated(heard.double(), device)[0], early)
    assert expected > si_sdr(heard[0], early) + 3
    with torch.autocast(device.type, torch.bfloat16):
        assert abs(si_sdr(dereverberated(heard, device, WPE().half())[0], early) - expected) < 0.1


@pytest.mark.parametrize("level", [1e-6, 32768])
def test_wpe_at_any_level(echoing, level):
    assert error(dereverberated(echoing[0] * level) / level, dereverberated(echoing[0])) < 1e-3


@pytest.mark.parametrize("fault", ["dead", "copy"])
def test_wpe_with_a_bad_channel(echoing, fault):
    (heard, early), broken = echoing, echoing[0].clone()
    broken[2] = 0 if fault == "dead" else broken[1]
    assert si_sdr(dereverberated(broken)[0], early) > si_sdr(dereverberated(heard[[0, 1, 3]])[0], early) - 1


@pytest.mark.parametrize("kind", ["zeros", "silence first", "dry", "empty band", "offset", "clipped", "quiet channel"])
def test_wpe_on_odd_signals(echoing, kind):
    clip = echoing[0][:, : 2 * RATE]
    odd = {
        "zeros": lambda: 0 * clip,
        "silence first": lambda: torch.nn.functional.pad(clip, (RATE, 0)),
        "dry": lambda: plane_wave(bursts(2), LINE.positions, 60),
        "empty band": lambda: torch.fft.irfft(torch.fft.rfft(clip)[:, :6000], clip.shape[1]),
        "offset": lambda: clip + 3,
        "clipped": lambda: clip.clamp(-0.3, 0.3),
        "quiet channel": lambda: clip * torch.tensor([1, 1, 0.01, 1])[:, None],
    }[kind]().requires_grad_()
    output = dereverberated(odd)
    output.square().sum().backward()
    assert odd.grad.isfinite().all() and output.norm() <= 2 * odd.norm()
    assert kind != "dry" or error(output, odd) < 0.1


@pytest.mark.parametrize("samples", [0, 1, 100, 1023])
def test_wpe_leaves_a_clip_that_is_too_short_alone(echoing, samples):
    clip = echoing[0][:, RATE : RATE + samples]
    torch.testing.assert_close(dereverberated(clip), clip, atol=1e-5, rtol=0)


def test_wpe_lengths_silent_items_and_bad_input(echoing):
    x, lengths = TRANSFORM(echoing[0].double())[:, :20], [70, 400, 0]
    padded = torch.stack([x, x, x])
    padded[0, ..., 70:] = torch.nan
    for output, length in zip(WPE()(padded, lengths), lengths, strict=True):
        torch.testing.assert_close(output[..., :length], WPE()(x[..., :length]))
        assert not output[..., length:].any()
    with pytest.raises(ValueError, match="NaN"):
        WPE()(padded)
    assert WPE()(x[:1].to("meta")).shape == x[:1].shape
