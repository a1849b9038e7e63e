"""The product on other people's machines, and inside their models."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from support import BOARD, LINE, RATE, error, through
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchiva
from torchiva import SRPPHAT, STFT, AuxIVA, Extractor, InformedIVA, Localizer, MicArray, Separator
from torchiva.core.devices import choose_device
from torchiva.extraction import changes
from torchiva.networks import features
from torchiva.primitives import eigenvectors, matrices, plain, unfused


def test_with_nowhere_to_cache(tmp_path):
    shutil.copytree(Path(torchiva.__file__).parent, tmp_path / "torchiva", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "torchiva/primitives/__pycache__").touch()  # a file in its place, since permissions do not stop root
    kept = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    script = "import torch, torchiva.primitives as p; assert p.matmul(*[torch.ones(1, 2, 2) + 0j] * 2).sum() == 8"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=kept | {"HOME": os.devnull}, check=True)


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [part.untyped_storage().nbytes() for part in tree_leaves(result) if isinstance(part, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.parametrize("module", [SRPPHAT, Localizer])
def test_locating_makes_no_huge_tensor(module):
    with unfused(), LargestTensor() as largest:
        module(BOARD).locate(torch.randn(4, 4 * RATE), 1)
    assert largest.bytes <= 4 * plain.VALUES_AT_ONCE


def test_a_long_clip_keeps_little_for_the_backward_pass(scene, monkeypatch):
    monkeypatch.setattr(changes, "MOST_SAMPLES", 4 * 2 * RATE)
    waveform, kept = scene.mixture[:, : 6 * RATE].clone().requires_grad_(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        speech = Extractor(LINE)(waveform, 60)
    speech.square().sum().backward()
    assert (
        sum(kept.values()) < 3 * waveform.nbytes and waveform.grad.isfinite().all() and waveform.grad[:, ::RATE].all()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Extractor(MicArray.circular(64, 0.2), 192_000), "up to 18 microphones at 192000 Hz"),
        (lambda: Localizer(MicArray.circular(64, 0.2), 48_000), "up to 36 microphones at 48000 Hz"),
        (lambda: Extractor(MicArray.circular(32, 0.2)).stream(0), r"a stream takes up to \d+ microphones"),
        (lambda: Extractor(LINE).analyze(torch.zeros(4, 1).expand(4, 400 * RATE), 0), "up to 312 s.*call the module"),
    ],
)
def test_sizes_past_the_limits_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Model(pl.LightningModule):
    def __init__(self, array):
        super().__init__()
        self.save_hyperparameters()
        self.front = Separator(array)


def test_a_lightning_checkpoint_that_holds_an_array(tmp_path):
    trainer, model = pl.Trainer(logger=False), Model(MicArray.preset("playstation-eye"))
    model.front.localizer.network.head.bias.data += 1
    trainer.strategy.connect(model)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = Model.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.front.array.axis_azimuth == 270
    subprocess.run([sys.executable, "-c", "import torch, torchiva; torch.load('a.ckpt')"], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match=r"Lightning checkpoint.*save\(path\)"):
        Extractor(LINE, weights=tmp_path / "a.ckpt")


def test_a_saved_stream_goes_on_where_it_was(lively, tmp_path):
    first, second = (Extractor(BOARD).stream(60, follow=True) for _ in range(2))
    first.push(lively.mixture[:, :RATE])
    torch.save(first.state, tmp_path / "state.pt")
    second.state, rest = torch.load(tmp_path / "state.pt"), lively.mixture[:, RATE : 2 * RATE]
    assert torch.equal(first.push(rest), second.push(rest))
    with pytest.raises(ValueError, match="another array, rate, latency"):
        Extractor(BOARD).stream(60, latency=0.5, follow=True).state = first.state


@pytest.mark.parametrize("module", [Extractor, InformedIVA])
def test_a_module_built_on_the_meta_device_has_its_weights(lively, module):
    with torch.device("meta"):
        built = module(MicArray.circular(4, 0.05))
    clip = lively.mixture[:, :RATE]
    assert torch.equal(built(clip, 60), module(BOARD)(clip, 60))


def test_inside_a_hugging_face_model(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Plain(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.Linear(2, 2)
            self.post_init()

    class WithFront(Plain):
        def __init__(self, config):
            super().__init__(config)
            self.front = Extractor(LINE)
            self.post_init()

    expected, model = Extractor(LINE).state_dict(), WithFront(transformers.PretrainedConfig())
    torch.testing.assert_close(model.front.state_dict(), expected)
    model.save_pretrained(tmp_path / "with")
    Plain(transformers.PretrainedConfig()).save_pretrained(tmp_path / "without")
    for folder in ("with", "without"):
        torch.testing.assert_close(WithFront.from_pretrained(tmp_path / folder).front.state_dict(), expected)


class TensorFloat32(TorchDispatchMode):
    """Matrix products see 10 bits of mantissa while the process allows it, as on a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_product = operator.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = (*args[:-2], *map(self.shortened, args[-2:]))
        return operator(*args, **(kwargs or {}))

    def shortened(self, values):
        if values.is_complex():
            return torch.complex(self.shortened(values.real), self.shortened(values.imag))
        mantissa, exponent = torch.frexp(values.resolve_neg())
        return torch.ldexp((mantissa * 2**11).round() / 2**11, exponent)


@torch.no_grad()
def test_the_matrix_precision_that_lightning_recommends(lively):
    clip = lively.mixture[:, : 2 * RATE]

    def results():
        return (
            through(Extractor(BOARD).stream(60, 15), clip),
            AuxIVA(5)(STFT(512, 256)(clip)),
            Extractor(BOARD)(clip, 60),
        )

    with unfused():
        exact, before = results(), torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            with TensorFloat32():
                assert all(error(*pair) < 0.01 for pair in zip(results(), exact, strict=True))
            assert torch.get_float32_matmul_precision() == "high"
        finally:
            torch.set_float32_matmul_precision(before)


def test_a_failed_factorization_does_not_poison_a_stream(scene, monkeypatch):
    stream, parts = Extractor(LINE).stream(60), scene.mixture[:, : 3 * RATE].tensor_split([RATE, RATE + 1536], -1)
    outputs = [stream.push(parts[0])]
    with monkeypatch.context() as patch:
        patch.setattr(features, "whitening", lambda covariances: covariances * torch.nan)
        outputs.append(stream.push(parts[1]))
    output = torch.cat([*outputs, through(stream, parts[2])])
    assert error(output, through(stream, scene.mixture[:, : 3 * RATE])) < 0.15


def test_mps_gives_way_to_the_cpu_and_eigh_goes_in_parts(monkeypatch):
    assert choose_device("mps").type == "cpu"
    stack = (roots := torch.randn(3, 5, 2, 2, dtype=torch.complex64)) @ roots.mH
    monkeypatch.setattr(matrices, "MOST_IN_EIGH", 4)
    assert torch.equal(eigenvectors(stack), torch.linalg.eigh(stack).eigenvectors)
