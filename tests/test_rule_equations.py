"""Each rule against its equations, against a peer, and against autograd."""

import numpy as np
import pytest
import torch
import transcriptions as slow
from ssspy.bss.iva import AuxLaplaceIVA, NaturalGradLaplaceIVA
from support import error, sparse_mixture

from torchiva import CIVA, IVA, SIVA, AuxIVA, AuxIVE, Online
from torchiva.bss.civa import penalty_gradient

X, SOURCES = sparse_mixture()
PILOT = SOURCES.abs().norm(dim=1)
STEERING = torch.exp(1j * torch.linspace(0, 2, 9, dtype=torch.float64)[:, None] * torch.arange(3))
STEERED = {"steering": STEERING.numpy(), "start": slow.steered_start(STEERING.numpy())}

CASES = {
    "AuxIVA": (AuxIVA(8), slow.auxiva_step, None, {}),
    "AuxIVA gauss": (AuxIVA(4, source_model="gauss"), slow.auxiva_step, None, {"exponent": 1}),
    "AuxIVA piloted": (AuxIVA(8), slow.auxiva_step, PILOT, {}),
    "AuxIVE": (AuxIVE(8), slow.auxive_step, None, {}),
    "AuxIVE piloted": (AuxIVE(8), slow.auxive_step, PILOT[:1], {}),
    "IVA": (IVA(8), slow.gradient_step, None, {}),
    "IVA 3.25": (IVA(8, normalization="level"), slow.gradient_step, None, {"normalization": "level"}),
    "SIVA beta": (SIVA(n_iter=8, beta=0.35), slow.gradient_step, PILOT, {"mix": (0.65, 0.35)}),
    "SIVA gamma": (SIVA(n_iter=8, gamma=2), slow.gradient_step, PILOT, {"mix": (1, 4)}),
    "CIVA": (CIVA(n_iter=8), slow.gradient_step, None, STEERED),
}


def guides(pilot, settings, device):
    return {
        "pilot": None if pilot is None else pilot[:, None].to(device),
        "steering": STEERING.to(device) if "steering" in settings else None,
    }


@pytest.mark.parametrize("case", CASES)
def test_batch_rule_equals_its_equations(case, device):
    rule, step, pilot, settings = CASES[case]
    expected = slow.batch(step, X.numpy(), rule.n_iter, None if pilot is None else pilot.numpy(), **settings)
    assert error(rule(X.to(device), **guides(pilot, settings, device)), torch.from_numpy(expected)) < 1e-8


@pytest.mark.parametrize("block", [1, 5])
@pytest.mark.parametrize("case", CASES)
def test_online_rule_equals_its_equations(case, block, device):
    rule, step, pilot, settings = CASES[case]
    x, pilot = X[..., :70], None if pilot is None else pilot[:, :70]
    expected = slow.online(
        step, x.numpy(), 0.96, block, rule.source_count(3), None if pilot is None else pilot.numpy(), **settings
    )
    actual, _ = Online(rule, forget=0.96, block=block)(x.to(device), **guides(pilot, settings, device))
    assert error(actual, torch.from_numpy(expected)) < 1e-8


def test_auxiva_equals_ssspy(device):
    expected = AuxLaplaceIVA(spatial_algorithm="IP")(X.numpy(), n_iter=15)
    assert error(AuxIVA(15)(X.to(device)), torch.from_numpy(expected)) < 1e-8


@pytest.mark.parametrize("nonholonomic", [False, True])
def test_natural_gradient_equals_ssspy(nonholonomic, device):
    x = X / X.abs().square().mean().sqrt()
    expected = NaturalGradLaplaceIVA(step_size=0.1, is_holonomic=not nonholonomic)(x.numpy(), n_iter=30)
    actual = IVA(30, step_size=0.1, normalization="none", nonholonomic=nonholonomic)(x.to(device))
    assert error(actual, torch.from_numpy(expected)) < 1e-8


@pytest.mark.parametrize(("model", "n_iter"), [("laplace", 40), ("gauss", 8)])  # later, Gauss meets its floor
def test_auxiva_cost_never_rises(model, n_iter, device):
    costs = []

    class Watched(AuxIVA):
        def advance(self, filters, block):
            r = torch.einsum("fsm,fmt->sft", filters[0], torch.complex(*block.planes[0].chunk(2, 1))).norm(dim=1)
            contrast = 2 * r if model == "laplace" else 2 * filters.shape[1] * r.log()
            costs.append(float(contrast.mean(1).sum() - 2 * torch.linalg.slogdet(filters)[1].sum()))
            return super().advance(filters, block)

    Watched(n_iter, source_model=model)(sparse_mixture(bins=17, frames=600)[0].to(device))
    assert np.diff(costs).max() < 1e-9
    assert costs[-1] < costs[0] - 1


def test_penalty_gradient_equals_autograd():
    row = torch.randn(9, 3, dtype=torch.complex128, requires_grad=True)
    cosine = (row * STEERING).sum(1).real / (row.norm(dim=1) * STEERING.norm(dim=1))
    (cosine - 1).square().sum().backward()
    assert error(2 * penalty_gradient(row, STEERING), row.grad) < 1e-12


def small_inputs(device, bins=1):
    x = sparse_mixture(3, 3, 10)[0].to(device).requires_grad_()
    return x, (torch.rand(1, bins, 10, dtype=torch.float64, device=device) + 0.5).requires_grad_()


@pytest.mark.parametrize("bins", [1, 3])
@pytest.mark.parametrize("rule", [AuxIVA(2), AuxIVA(2, n_sources=2), AuxIVE(2), SIVA(n_iter=2)])
def test_batch_gradients(rule, bins, device):
    assert torch.autograd.gradcheck(rule, small_inputs(device, bins), fast_mode=True)


@pytest.mark.parametrize("rule", [AuxIVA(), AuxIVE(), SIVA()])
def test_online_gradients(rule, device):
    assert torch.autograd.gradcheck(lambda *both: Online(rule, block=2)(*both)[0], small_inputs(device), fast_mode=True)


def test_second_derivatives(device):
    assert torch.autograd.gradgradcheck(AuxIVE(2), small_inputs(device), fast_mode=True)
