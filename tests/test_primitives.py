import multiprocessing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import error

from torchiva import AuxIVA
from torchiva.primitives import (
    apply_filters,
    covariance,
    from_planes,
    matmul,
    plain,
    power,
    solve,
    to_planes,
    unfused,
    whitening,
)
from torchiva.primitives.composites import (
    delayed_covariance,
    filter_delayed,
    least_squares,
    load_items,
    normalize,
    residual_convolution,
)


def complex_noise(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.complex64, device=device)


def both_forms(primitive, *args):
    with unfused():
        unfused_result = primitive(*args)
    return primitive(*args), unfused_result


@given(st.sampled_from([2, 3, 4]), st.integers(1, 6), st.integers(1, 70), st.sampled_from([1, 3, 7]))
def test_power_and_covariance_equal_their_definitions(device, mics, sources, frames, band_count):
    x, filters = complex_noise(2, mics, 7, frames, device=device), complex_noise(2, 7, sources, mics, device=device)
    band_of_bin = torch.arange(7, device=device) * band_count // 7
    bands, member = band_of_bin if band_count == 3 else None, torch.nn.functional.one_hot(band_of_bin).float()
    weights = torch.rand(2, sources, band_count, frames, device=device)
    y = torch.einsum("bfsm,bmft->bsft", filters, x)
    assert error(from_planes(apply_filters(filters, to_planes(x))), y) < 1e-5
    for actual in both_forms(power, filters, to_planes(x), bands, band_count):
        assert error(actual, torch.einsum("bsft,fg->bsgt", y.abs().square(), member)) < 1e-5
    for actual in both_forms(covariance, to_planes(x), weights, bands):
        assert error(actual, torch.einsum("bsft,bmft,bnft->sbfmn", weights[:, :, band_of_bin] + 0j, x, x.conj())) < 1e-5


@given(
    st.sampled_from([1, 2, 5]), st.integers(1, 40), st.lists(st.integers(0, 20), min_size=1, max_size=6, unique=True)
)
def test_delayed_frames_equal_their_definitions(device, mics, frames, lags):
    x, filters = (
        complex_noise(2, mics, 3, frames, device=device),
        complex_noise(2, 3, 5, len(lags) * mics, device=device),
    )
    z = torch.cat([torch.nn.functional.pad(x, (lag, 0))[..., :frames] for lag in lags], 1).transpose(1, 2)
    weights = torch.rand(2, 3, 1, frames, device=device)
    for actual in both_forms(delayed_covariance, to_planes(x), weights, tuple(lags)):
        torch.testing.assert_close(actual, (z * weights) @ z.mH, atol=1e-4, rtol=1e-4)
    for actual in both_forms(filter_delayed, filters, to_planes(x), tuple(lags)):
        torch.testing.assert_close(from_planes(actual).transpose(1, 2), filters @ z, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 40), st.booleans())
def test_small_matrices_fused_and_plain(size, width, bins, by_root):
    square, rows = complex_noise(3, 2, bins, size, size), complex_noise(3, 2, bins, 1, size)
    assert error(*both_forms(matmul, square.mH, complex_noise(3, 2, bins, size, width))) < 1e-5
    assert error(*both_forms(load_items, square, torch.rand(2), 0.5)) < 1e-5
    assert error(*both_forms(normalize, rows, 1j * rows.mH - rows.mH, by_root)) < 1e-5


@given(st.integers(1, 5), st.integers(1, 40), st.integers(0, 70))
def test_planes_of_a_transform_fused_and_plain(mics, bins, frames):
    assert torch.equal(*both_forms(to_planes, complex_noise(2, mics, frames, bins).mT))


@given(st.sampled_from([1, 2, 5]), st.sampled_from([1, 17, 530]), st.integers(1, 20))
def test_least_squares_equals_its_definition(device, mics, bins, frames):
    x, wanted = complex_noise(2, bins, mics, frames, device=device), complex_noise(2, bins, frames, device=device)
    weights = torch.rand(2, bins, frames, device=device)
    weighted, eye = x * weights[:, :, None], torch.eye(mics, device=device)
    trace = (weighted * x.conj()).sum((2, 3), keepdim=True)
    expected = torch.linalg.solve(weighted @ x.mH + (0.1 * trace + 0.2) * eye, weighted @ wanted[..., None].conj()).mH
    for filters, output in both_forms(least_squares, x.transpose(1, 2), wanted, weights, 0.1, 0.2):
        assert error(filters, expected) < 1e-5 and error(output, (expected @ x)[:, :, 0]) < 1e-5


@given(st.integers(1, 10), st.integers(1, 110), st.sampled_from([3, 16, 40]), st.integers(1, 9), st.booleans())
def test_a_convolution_fused_and_plain(bands, frames, channels, dilation, is_shared):
    hidden, weight = torch.randn(2, bands, frames, channels), torch.randn(channels, channels, 3, 3)
    offset = torch.randn(channels) if is_shared else torch.randn(2, bands, 1, channels)
    assert error(*both_forms(residual_convolution, hidden, weight, offset, dilation)) < 1e-5


@given(st.sampled_from([*range(1, 10), 40]), st.integers(1, 3), st.integers(1, 150))
def test_solve_with_a_zero_on_the_diagonal(device, size, width, count):
    matrices = (0.3 * complex_noise(count, size, size) / size).tril(-1) + torch.eye(size)
    matrices, columns = matrices.roll(1, 1).mT.to(device), complex_noise(count, size, width, device=device)
    for actual in both_forms(solve, matrices, columns):
        assert error(matrices @ actual, columns) < 1e-5


def test_a_singular_system_spoils_only_itself(device):
    matrices = torch.eye(3, dtype=torch.complex64, device=device) * torch.arange(3, device=device)[:, None, None]
    for actual in both_forms(solve, matrices, complex_noise(3, 1, device=device)):
        assert actual.isfinite().all(1).flatten().tolist() == [False, True, True]


def test_whitening(device):
    x = complex_noise(5, 4, 20, device=device)
    white = whitening(x @ x.mH) @ x
    assert error(white @ white.mH, torch.eye(4).expand(5, 4, 4) + 0j) < 1e-5
    x, cotangent = x.requires_grad_(), complex_noise(5, 4, 4, device=device)
    gradients = (torch.autograd.grad(form(x @ x.mH), x, cotangent)[0] for form in (whitening, plain.whitening))
    assert error(*gradients) < 1e-5


def test_threads_share_a_call(two_threads):
    planes, filters = to_planes(complex_noise(3, 4, 257, 500)), complex_noise(3, 257, 4, 4)
    assert error(*both_forms(power, filters, planes)) < 1e-5
    assert error(*both_forms(covariance, planes, torch.rand(3, 4, 1, 500))) < 1e-5
    assert error(*both_forms(filter_delayed, filters, planes, (2,))) < 1e-5
    hidden, x = torch.randn(3, 30, 200, 32), from_planes(planes)
    assert error(*both_forms(residual_convolution, hidden, torch.randn(32, 32, 3, 3), torch.randn(32), 2)) < 1e-5
    fits = both_forms(least_squares, x, complex_noise(3, 257, 500), torch.rand(3, 257, 500), 0.1, 0.2)
    assert all(error(*pair) < 1e-5 for pair in zip(*fits, strict=True))
    assert error(*both_forms(solve, complex_noise(301, 30, 30) + 20 * torch.eye(30), complex_noise(30, 2))) < 1e-5


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_loader_workers(two_threads):
    x, rule = complex_noise(1, 4, 257, 900), AuxIVA(2)
    expected = rule(x[0])
    loader = torch.utils.data.DataLoader(
        x, None, collate_fn=rule, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert error(next(iter(loader)), expected) < 1e-4


@pytest.mark.parametrize("bands", [None, [0, 0, 1, 1, 1]])
def test_gradients_equal_autograd_of_the_plain_forms(bands, device):
    bands, count = (None, 1) if bands is None else (torch.tensor(bands, device=device), 2)
    planes, square = torch.randn(2, 5, 6, 21), complex_noise(2, 5, 3, 3) + 3 * torch.eye(3)
    for primitive, inputs, settings in (
        (power, (complex_noise(2, 5, 2, 3), planes), (bands, count)),
        (covariance, (planes, torch.rand(2, 2, count, 21)), (bands,)),
        (solve, (square, complex_noise(2, 5, 3, 2)), ()),
        (matmul, (square, complex_noise(2, 5, 3, 2)), ()),
    ):
        inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
        output, expected = primitive(*inputs, *settings), getattr(plain, primitive.__name__)(*inputs, *settings)
        cotangent = torch.randn_like(output)
        gradients = (torch.autograd.grad(result, inputs, cotangent) for result in (output, expected))
        assert error(output, expected) < 1e-5 and all(error(*pair) < 1e-5 for pair in zip(*gradients, strict=True))
