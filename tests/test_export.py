"""A stream as an ONNX file, and the exporter beneath it."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BOARD, BOARD_SPEC, LINE_SPEC, RATE, error, gain, plane_wave, run, voices
from torch.nn import functional

from torchiva import Extractor, MicArray
from torchiva.core.branches import when
from torchiva.exporting import export_stream
from torchiva.exporting.functions import export_function

EXAMPLE = Path(__file__).parent.parent / "examples/live_onnx.py"
OnnxStream = runpy.run_path(EXAMPLE)["Stream"]


def pushed(stream, waveform):
    return torch.cat([torch.from_numpy(stream.push(c.numpy())) for c in waveform.split(stream.settings["chunk"], -1)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "stream.onnx"
    assert run("export", "-o", path, "--array", BOARD_SPEC) == 0
    return path


def test_the_file_is_valid_and_describes_itself(model):
    onnx.checker.check_model(model, full_check=True)
    stream = OnnxStream(model, 60)
    settings, tensors = stream.settings, [*stream.session.get_inputs(), *stream.session.get_outputs()]
    assert [settings[name] for name in ("sample_rate", "chunk", "latency", "channel_count")] == [RATE, 256, 512, 4]
    assert list(settings["tensors"]) == [tensor.name for tensor in tensors]
    assert [tensor.shape for tensor in tensors[:4]] == [[4, 256], [2], *([size] for size in settings["state_sizes"])]


def test_it_equals_the_stream_through_silence_a_bad_chunk_and_a_turn(model, lively):
    exported, stream = OnnxStream(model, 60), Extractor(BOARD).stream(60)
    first, second = lively.mixture[:, : 4 * RATE].tensor_split([160 * 256], -1)
    output = pushed(exported, first)
    assert error(output, stream.push(first, same_length=True)) < 2e-3
    assert gain(output[512:], first[:, :-512], lively.images[0, 0, : first.shape[1] - 512]) > 6
    assert exported.presence == pytest.approx(float(stream.presence), abs=1e-3)
    assert exported.angles == pytest.approx([60, float(stream.elevation)], abs=0.1) and exported.angles[1] > 5

    silence = torch.zeros(4, 2 * RATE)
    stream.push(silence)
    silence[2, 1000] = torch.nan
    assert not pushed(exported, silence)[RATE:].any() and exported.presence < 0.01
    exported.direction[:], _ = (170, 15), stream.aim(170, 15)
    second = second[:, : 60 * 256]
    assert error(pushed(exported, second), stream.push(second, same_length=True)) < 2e-3
    assert np.isfinite(exported.learned).all()


def test_the_example_runs_without_torch(model, lively):
    clip = (lively.mixture[:, : 64 * 256] * 32768).round()
    blocked = "import runpy, sys; sys.modules.update(torch=None, torchiva=None, onnx=None)"
    script = f"{blocked}; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    data = clip.T.numpy().astype("<i2").tobytes()
    result = subprocess.run([sys.executable, "-c", script, model, "60"], input=data, capture_output=True, check=True)
    output = torch.tensor(np.frombuffer(result.stdout, "<i2")).float()
    assert error(output, Extractor(BOARD).stream(60).push(clip, same_length=True)) < 5e-3 and not result.stderr
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_channels_following_and_dereverberation_come_along(lively, tmp_path):
    options = "--follow", "--dereverb", "--input-channels", 5, "--channels", "5,4,3,2", "--chunk", 512
    assert run("export", "-o", tmp_path / "all.onnx", "--array", BOARD_SPEC, *options) == 0
    exported, stream = OnnxStream(tmp_path / "all.onnx", 50), Extractor(BOARD, dereverb=True).stream(50, follow=True)
    clip = lively.mixture[:, : 90 * 512] * torch.tensor([[1], [1], [-1], [1]])
    clip[0, RATE:] = 0
    output = pushed(exported, torch.cat([torch.ones_like(clip[:1]), clip.flip(0)]))
    assert error(output, stream.push(clip, same_length=True)) < 1e-2
    assert exported.usable.tolist() == [False, True, True, True]
    assert exported.angles[0] == pytest.approx(float(stream.azimuth), abs=0.5) and abs(exported.angles[0] - 50) > 2


def test_another_rate_array_and_latency(tmp_path):
    array, speech = MicArray.linear(6, 0.05), torch.fft.irfft(torch.fft.rfft(voices(1)), 44100)[:, : 40 * 1056]
    clip = sum(plane_wave(s, array.positions, a, 44100) for s, a in zip(speech, (50, 120), strict=True))
    clip, stream = clip + 0.01 * torch.randn_like(clip), Extractor(array, 44100).stream(-50, latency=0.008)
    export_stream(stream, tmp_path / "line.onnx", 1056)
    assert error(pushed(OnnxStream(tmp_path / "line.onnx", -50), clip), stream.push(clip, same_length=True)) < 1e-2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("a.onnx", ("--chunk", 500), "384, 512"), ("a.wav", (), "must be an .onnx"), ("no/a.onnx", (), "No such file")],
)
def test_bad_options_are_named_and_leave_no_file(tmp_path, capsys, name, options, message):
    assert run("export", "-o", tmp_path / name, "--array", LINE_SPEC, *options) == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def check(function, *shapes):
    """The exported function equals torch's, on other inputs than it was traced with."""

    def named(**inputs):
        return {f"out{index}": part for index, part in enumerate(function(*inputs.values()))}

    traced, inputs = ({f"in{index}": torch.randn(shape) for index, shape in enumerate(shapes)} for _ in range(2))
    session = onnxruntime.InferenceSession(export_function(named, **traced).SerializeToString())
    for sign in (1, -1):
        outputs = session.run(None, {name: (sign * tensor).numpy() for name, tensor in inputs.items()})
        for output, expected in zip(outputs, function(*(sign * each for each in inputs.values())), strict=True):
            torch.testing.assert_close(torch.from_numpy(output), expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def writes(x, y):
    copy = x.clone()
    row, before = copy[1], copy + 0
    copy[:, :2] = y[:, 2:4]
    copy.T[3].mul_(2)
    row += 1
    return copy, row, before, x.new_zeros(3, 40).add_(y)


def complex_numbers(x, y):
    z = torch.complex(x, y)
    results = z * z.conj().flip(1) + x, z @ z.mH, z / (z[:1] + 3), torch.fft.rfft(x, 48), z[:, 1:].sum(0) - 2j
    results += functional.pad(z, (1, 0), value=2), z.where(x > 0, 1) + 1
    return *map(torch.view_as_real, results), z.abs(), torch.fft.irfft(z[:, :21])


def branches(x, y):
    def inner(x):
        return when(x[:, 1] > 0, lambda x: (x.exp(), x), (x,), (x.sin(), x + y[:1]))

    return when(x[:, 0] * y[0, 0] > 0, inner, (x,), (x, x)) if len(x) == 1 else (*branches(x[:1], y), *inner(x[:1]))


FUNCTIONS = {
    "writes": writes,
    "complex": complex_numbers,
    "branches": branches,
    "elementwise": lambda x, y: (
        *(
            x.atan2(y * (y > 0)),
            x % 0.7,
            x.clamp(y - 1, y + 1),
            2**x,
            x.lerp(y, 0.3),
            (x / (y > 0)).nan_to_num(1, 2, 3),
        ),
        *(
            x.atan2(y),
            x.sinc(),
            x.hypot(y),
            functional.gelu(x),
            functional.softplus(x),
            x.masked_fill(y > 0, 2),
            (x > 0) ^ (y > 0),
        ),
    ),
    "reductions": lambda x, y: (
        *(x.sum(0), x.mean(), x.var(1), x.std(0), x.norm(dim=1), *x.max(1), x.argmin(), (x > 2).any(1), x.cumsum(1)),
        *(x.clamp_max(0).any(0), x.where(y > -1, 0).all(0)),
        *(x.softmax(1), x.logsumexp(0), *x.topk(3), x.argsort(0), x.where(y > 0, torch.nan).nanmedian(0).values),
    ),
    "indexing": lambda x, y: (
        *(x[torch.arange(3), y.argmax(1)], x[:, y[0].argsort()[:5] - 40], x.take_along_dim(y.argsort(0), 0), x.tril(1)),
        *(
            x.diagonal(2),
            x.unfold(1, 8, 16),
            x.roll(3, 1),
            x.repeat(2, 1, 2),
            functional.pad(x, (2, -1, 0, 1), value=3),
        ),
        x.scatter(1, y.argmax(1, True), 1.0),
    ),
    "layers": lambda x, y: (
        *(torch.einsum("ik,jk->ij", x, y), x @ y[0], functional.linear(x, y, y[:, 0]), functional.layer_norm(x, [40])),
        functional.conv1d(x[None], y[:, :9].reshape(3, 3, 3), padding=2, dilation=2),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators(name):
    check(FUNCTIONS[name], (3, 40), (3, 40))


REARRANGEMENTS = [
    lambda x: x.movedim(0, -1),
    lambda x: x.transpose(0, x.ndim // 2),
    lambda x: x.flatten(0, min(1, x.ndim - 1)),
    lambda x: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 else x[None],
    lambda x: x[..., x.shape[-1] // 3 :],
    lambda x: x.sum(0, keepdim=True) + x,
    lambda x: x[..., None] * x[..., None, :2],
    lambda x: torch.stack([x, -x], 1),
    lambda x: x.amax(-1, keepdim=True).expand(2, *x.shape[:-1], 3),
    lambda x: x.tanh() @ x[..., :3, :].mT.tanh() if x.ndim > 1 else x,
]


@given(st.lists(st.sampled_from(REARRANGEMENTS), min_size=2, max_size=5))
def test_axes_may_lie_in_any_order(steps):
    def function(x):
        return [x := step(x) for step in steps]

    check(function, (3, 1, 2, 36))


def test_a_read_on_the_host_is_refused():
    with pytest.raises(NotImplementedError, match="reads a tensor's values on the host"):
        export_function(lambda x: {"y": x if x.sum() > 0 else -x}, x=torch.ones(3))
