"""The rules and SRP-PHAT never make a GPU wait for the host, except to check their input."""

import pytest
import torch
from support import BOARD, LINE, error
from test_accelerators import CALLS, HostTraffic, NoHostData, prepared

from torchiva import SRPPHAT, WPE, AuxIVA, Online
from torchiva.primitives.composites import MOST_IN_BATCHED_SOLVE

X = torch.randn(4, 9, 200, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))


class Waits(HostTraffic):
    """Also notes the solves that are too large for CUDA's batched routine."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "solve" in op.overloadpacket.__name__ and args[0].shape[-1] > MOST_IN_BATCHED_SOLVE:
            self.found.append("large solve")
        return super().__torch_dispatch__(op, types, args, kwargs)


@pytest.fixture
def waits(monkeypatch):
    """Runs a call on real values, with the forms and branches that a GPU takes, and lists what it would wait for."""

    def run(call, **inputs):
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(torch.Tensor, "tolist", None)
        monkeypatch.setattr(torch.Tensor, "numpy", None)
        call(**inputs)
        with Waits() as traffic:
            call(**inputs)
        return traffic.found

    return run


def checks_for_nan(count):
    return ["_local_scalar_dense"] * count


@pytest.mark.parametrize("name", [name for name in CALLS if "Extractor" not in name])
def test_a_rule_reads_one_flag_for_each_input(waits, name):
    module, inputs = prepared(name, "cpu")
    assert waits(module, **inputs) == checks_for_nan(len(inputs))


def test_so_does_the_next_frame_of_a_stream(waits):
    online = Online(AuxIVA())
    assert waits(online, x=X[..., 5:6], state=online(X[..., :5])[1]) == checks_for_nan(1)


def test_default_wpe_solves_in_small_blocks(waits):
    expected = WPE()(X)
    assert waits(WPE(), x=X) == checks_for_nan(1)
    assert error(WPE()(X), expected) < 1e-3


@pytest.mark.parametrize("method", ["forward", "locate"])
@pytest.mark.parametrize("array", [BOARD, LINE], ids=["board", "line"])
def test_srp_reads_one_flag_and_copies_nothing(waits, array, method):
    call, nowhere = getattr(SRPPHAT(array), method), torch.empty(4, 4000, device="meta")
    call(nowhere)
    with NoHostData():
        assert call(nowhere).is_meta
    assert waits(call, waveform=torch.randn(4, 4000)) == checks_for_nan(1)
