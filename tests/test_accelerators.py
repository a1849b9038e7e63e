"""What a GPU needs, as far as it can be shown without one, and on one where there is one."""

import copy
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import BOARD, LINE, RATE, error
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchiva import CIVA, FIVE, NMF, SIVA, WPE, AuxIVA, AuxIVE, Extractor, MicArray, Online
from torchiva.core.branches import when, without_looking
from torchiva.core.replacement import replacing
from torchiva.primitives import unfused
from torchiva.streaming.flat import FlatStep

X, PILOT, STEERING = (2, 4, 17, 40), (2, 1, 1, 40), (17, 4)
CALLS = {
    "AuxIVA": (AuxIVA(2), {"x": X}),
    "IP2": (AuxIVA(1, n_sources=2, update="ip2"), {"x": X}),
    "ILRMA": (AuxIVA(2, source_model=NMF(), update="iss"), {"x": X}),
    "AuxIVE": (AuxIVE(2), {"x": X, "pilot": PILOT}),
    "FIVE": (FIVE(1), {"x": X}),
    "CIVA": (CIVA(n_iter=2), {"x": X, "steering": STEERING}),
    "WPE": (WPE(2, n_iter=1), {"x": X}),
    "online AuxIVE": (Online(AuxIVE(), block=20), {"x": X, "pilot": PILOT}),
    "online SIVA": (Online(SIVA(), block=20), {"x": X, "pilot": PILOT}),
    "Extractor": (Extractor(MicArray.preset("respeaker-usb")), {"waveform": (2, 6, RATE // 2), "azimuth": (2,)}),
    "dereverberating Extractor": (Extractor(BOARD, dereverb=True), {"waveform": (2, 4, RATE // 2), "azimuth": (2,)}),
}


def prepared(name, device):
    module, shapes = CALLS[name]
    dtypes = {"x": torch.complex64, "steering": torch.complex64}
    inputs = {key: torch.randn(shape, dtype=dtypes.get(key)).to(device) for key, shape in shapes.items()}
    return copy.deepcopy(module).to(device), inputs


def first(result):
    return result[0] if isinstance(result, tuple) else result


class NoHostData(TorchFunctionMode):
    """Fails on any copy from the host. Meta tensors themselves fail on any copy to it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, result = function.__name__, function(*args, **(kwargs or {}))
        indices = args[1] if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple) else args[1:2]
        assert name not in ("tensor", "as_tensor", "new_tensor"), name
        assert not (name.endswith("item__") and any(isinstance(index, list) for index in indices)), name
        assert not any(isinstance(value, torch.Tensor) and value.is_cpu for value in (*args, result)), name
        return result


@pytest.mark.parametrize("name", CALLS)
def test_nothing_moves_to_or_from_the_host_after_the_first_call(name):
    module, inputs = prepared(name, "meta")
    inputs["lengths"] = torch.empty(2, dtype=torch.long, device="meta")
    module(**inputs)
    with NoHostData():
        assert first(module(**inputs)).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_a_cuda_graph_replays_the_call(name):
    module, inputs = prepared(name, "cuda")
    expected, graph = first(module(**inputs)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = first(module(**inputs))
    graph.replay()
    assert error(output, expected) < 1e-3


class HostTraffic(TorchDispatchMode):
    """Notes the operators that would read a GPU's values on the host, or copy the host's to it."""

    MOVING = ("lift_fresh", "_linalg_check_errors", "index_put", "index_put_")

    def __init__(self):
        super().__init__()
        self.count, self.found = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, self.count = op.overloadpacket.__name__, self.count + 1
        is_shaped_by_values = torch.Tag.dynamic_output_shape in op.tags
        if name == "index":
            is_shaped_by_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        if is_shaped_by_values or torch.Tag.data_dependent_output in op.tags or name in self.MOVING:
            self.found.append(name)
        return op(*args, **(kwargs or {}))


def flat_step(follow, device):
    step = FlatStep(Extractor(BOARD).to(device).stream(0, follow=follow), 1536)
    inputs = torch.randn(2, 4, 1536), torch.tensor([[60, torch.nan], [170, 15]])
    inputs += tuple(torch.zeros(2, size) for size in step.state_sizes)
    return step, [tensor.to(device) for tensor in inputs]


@pytest.mark.parametrize("follow", [False, True])
def test_a_stream_step_moves_nothing_to_or_from_the_host(follow, monkeypatch):
    """On real values, with the forms and branches that a GPU takes. A CPU looks at flags, and that is seen."""
    step, inputs = flat_step(follow, "cpu")
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: [each.item() for each in tensor])  # so that it shows
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    with unfused():
        step(*inputs)
        with HostTraffic() as looking:
            step(*inputs)
        with replacing({when: without_looking}):
            step(*inputs)
            with HostTraffic() as traffic:
                step(*inputs)
    assert traffic.found == [] and traffic.count > 1000 and looking.found


def test_a_stream_step_makes_no_tensor_on_the_host():
    piece, direction = torch.empty(2, 4, 1536, device="meta"), torch.empty(2, 3, device="meta")
    step = Extractor(BOARD).to("meta").stream(0, follow=True).step_for(piece)
    state = step.run(piece, direction, step.start(2), 0)[1]
    with NoHostData():
        assert step.run(piece, direction, state, 0)[0].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_a_cuda_graph_replays_a_stream_step():
    (step, (samples, direction, *state)), graph = flat_step(True, "cuda"), torch.cuda.CUDAGraph()
    expected = step(samples, direction, *step(samples, direction, *state)[-2:]).speech
    with torch.cuda.graph(graph):
        outputs = step(samples, direction, *state)
        for old, new in zip(state, outputs[-2:], strict=True):
            old.copy_(new)
    graph.replay()
    graph.replay()
    assert error(outputs.speech, expected) < 1e-3


@pytest.mark.parametrize("name", ["AuxIVE", "online SIVA", "dereverberating Extractor"])
def test_under_torch_compile(name, device):
    module, inputs = prepared(name, device)
    signal = next(iter(inputs.values())).requires_grad_()
    outputs = [first(call(**inputs)) for call in (torch.compile(module, backend="eager", fullgraph=True), module)]
    gradients = [torch.autograd.grad(output.abs().square().sum(), signal)[0] for output in outputs]
    assert error(*outputs) < 1e-3 and error(*gradients) < 2e-2


@torch.no_grad()
def test_one_compiled_graph_serves_changing_lengths():
    extractor, graphs = Extractor(LINE), []
    extractor.network.passes = 2
    compiled = torch.compile(extractor, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for samples in (20_000, 41_111):
        torch._dynamo.maybe_mark_dynamic(waveform := torch.randn(4, samples), 1)
        assert error(compiled(waveform, 60), extractor(waveform, 60)) < 1e-3
    assert len(graphs) == 1


def test_inside_a_model_under_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Extractor(LINE))
        for _ in range(2):  # an unused parameter would fail the second step
            model(torch.randn(4, 4000), 60).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("mode", ["interpret", "compile", *["run"] * torch.cuda.is_available()])
def test_triton_kernels(mode, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("triton_check.py")
    result = subprocess.run(
        [sys.executable, script, mode], env=environment, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (0, "15 calls passed\n"), result.stderr
