"""Every rule, in both loops, on speech and on awkward inputs."""

import copy

import pytest
import torch
from support import LINE, RATE, error, gain, plane_wave, voices

from torchiva import CIVA, FIVE, IVA, NMF, SIVA, STFT, AuxIVA, AuxIVE, MicArray, Online, pilots
from torchiva.metrics import distortion_index, sir_gain

TRANSFORM = STFT(512, 256)
RULES = {
    "AuxIVA": AuxIVA(10),
    "OverIVA": AuxIVA(10, n_sources=2),
    "IP2": AuxIVA(5, update="ip2"),
    "ISS": AuxIVA(10, update="iss"),
    "ILRMA": AuxIVA(10, source_model=NMF()),
    "AuxIVE": AuxIVE(10),
    "FIVE": FIVE(5),
    "IVA": IVA(60),
    "SIVA": SIVA(n_iter=30),
    "CIVA": CIVA(n_iter=30),
}


class Method:
    """A rule in one loop, guided towards 60 degrees in whichever way it takes."""

    def __init__(self, name, online, device):
        self.name, self.online, self.device = name, online, device
        self.module = Online(RULES[name], block=4) if online else RULES[name]

    def analyze(self, x, activity=None, channels=(0, 1, 2, 3), **settings):
        x = x.to(self.device)
        if self.name == "CIVA":
            steering = LINE.steering(TRANSFORM.frequencies(RATE, x), 60)
            settings["steering"] = steering[:, list(channels)]
        elif self.name != "IVA":
            activity = torch.ones(x.shape[-1]) if activity is None else activity
            sources = x.shape[-3] if self.name == "SIVA" else 1
            settings["pilot"] = pilots.from_activity(activity.to(self.device), x.detach(), sources)
        result = self.module.analyze(x, **settings)
        return result[0] if self.online else result

    def __call__(self, *args, **settings):
        return self.analyze(*args, **settings).sources

    def speech(self, waveform, *args, **settings):
        return TRANSFORM.inverse(self(TRANSFORM(waveform), *args, **settings), waveform.shape[-1]).cpu()


@pytest.fixture(
    params=[(name, online) for online in (False, True) for name in RULES if not (online and name in ("IP2", "ILRMA"))],
    ids=str,
)
def method(request, device):
    return Method(*request.param, device)


@pytest.fixture(scope="module")
def activity(scene):
    return pilots.oracle_activity(*TRANSFORM(scene.images[:, 0]))


@pytest.fixture
def clip(scene):
    return scene.mixture[:, : 2 * RATE].clone()


def best_gain(method, outputs, scene):
    """Blind IVA may put the target anywhere. Every guided rule must put it first."""
    return max(
        gain(output, scene.mixture, scene.images[0, 0]) for output in outputs[: 4 if method.name == "IVA" else 1]
    )


def with_gradient(method, waveform):
    waveform = waveform.clone().requires_grad_()
    output = method.speech(waveform)
    output.square().sum().backward()
    assert output.isfinite().all() and waveform.grad.isfinite().all()
    return output.detach()


def test_separates(method, scene, activity):
    rule = copy.copy(RULES[method.name])
    rule.n_iter = type(rule)().n_iter
    method.module = Online(rule) if method.online else rule
    channels = [0, 1] if method.name == "IVA" else [0, 1, 2, 3]  # with spare outputs, blind IVA splits each talker
    result = method.analyze(TRANSFORM(scene.mixture[channels]), activity)
    equation = "fsmt,imft->isft" if method.online else "fsm,imft->isft"
    filtered = TRANSFORM.inverse(
        torch.einsum(equation, result.filters.cpu(), TRANSFORM(scene.images[:, channels])), 10 * RATE
    )
    images, filtered = scene.images[:, 0, 4 * RATE :], filtered[..., 4 * RATE :]  # once the online loop has settled
    source = distortion_index(images[0], filtered[0]).argmin() if method.name == "IVA" else 0
    assert sir_gain(*images, *filtered[:, source]) > 5
    assert distortion_index(images[0], filtered[0, source]) < 0.3


def test_silence(method, clip):
    assert not with_gradient(method, torch.zeros(4, 4000)).any()
    clip[:, :RATE] = 0
    assert not with_gradient(method, clip)[:, : RATE - 512].any()


@pytest.mark.parametrize("fault", ["dead", "copy"])
def test_a_bad_channel_costs_no_more_than_its_absence(method, scene, activity, fault):
    broken = scene.mixture
    broken[2] = 0 if fault == "dead" else broken[1]
    without = method.speech(broken[[0, 1, 3]], activity, channels=(0, 1, 3))
    assert best_gain(method, method.speech(broken, activity), scene) > best_gain(method, without, scene) - 1


def test_a_dead_reference_is_replaced(method, scene, activity):
    broken = scene.mixture
    broken[0] = 0
    result = method.analyze(TRANSFORM(broken), activity)
    assert result.reference.flatten()[-1] == 1
    without = method(TRANSFORM(broken[1:]), activity, channels=(1, 2, 3))
    assert error(result.sources[0, :, 8:], without[0, :, 8:]) < 0.3


@pytest.mark.parametrize("level", [1e-6, 32768])
def test_level_does_not_matter(method, clip, activity, level):
    x = TRANSFORM(clip)
    assert error(method(x * level, activity[: x.shape[-1]]) / level, method(x, activity[: x.shape[-1]])) < 1e-3


@pytest.mark.parametrize("kind", ["one source", "empty band", "offset", "clipped", "quiet channel"])
def test_odd_signals_stay_finite_and_no_louder(method, clip, kind):
    odd = {
        "one source": lambda: plane_wave(voices(2)[0], LINE.positions, 60),
        "empty band": lambda: torch.fft.irfft(torch.fft.rfft(clip)[:, :6000], clip.shape[1]),
        "offset": lambda: clip + 0.3,
        "clipped": lambda: clip.clamp(-0.02, 0.02),
        "quiet channel": lambda: clip * torch.tensor([1, 1, 0.01, 1])[:, None],
    }[kind]()
    output = with_gradient(method, odd)
    assert output.norm(dim=1).max() < 2 * odd[0].norm()


def test_one_source_passes_undamaged(method):
    source = TRANSFORM(voices(2)[0])
    x = LINE.steering(TRANSFORM.frequencies(RATE, source), 60).T[..., None] * source
    outputs = method(x)
    if method.name in ("AuxIVE", "FIVE") or (method.name in ("AuxIVA", "IP2", "ILRMA") and not method.online):
        assert error(outputs[0], source) < 0.05
    else:  # these rules leave part of a lone source in their spare outputs
        assert error(outputs.sum(0), source) < 0.05
        assert method.name == "IVA" or error(outputs[0], source) < 0.35


@pytest.mark.parametrize("samples", [0, 1, 100, 1023])
def test_short_input(method, scene, samples):
    output = method.speech(scene.mixture[:, RATE : RATE + samples])
    assert output.shape[-1] == samples and output.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_input_is_refused(method, clip, bad):
    clip[1, 777] = bad
    with pytest.raises(ValueError, match="NaN or infinite"):
        method.speech(clip)


def test_a_silent_item_or_pilot_leaves_the_others_alone(method, clip, activity):
    x = TRANSFORM(clip[:, :RATE].double())
    active = activity[: x.shape[-1]]
    alone, together = x.clone().requires_grad_(), torch.stack([x, 0 * x, x]).requires_grad_()
    single, batch = method(alone, active), method(together, torch.stack([active, active, 0 * active]))
    (single.abs().square().sum() + torch.view_as_real(batch).square().sum()).backward()
    assert error(batch[0], single) < 1e-6 and error(together.grad[0], alone.grad) < 1e-5
    assert together.grad.isfinite().all()


def test_lengths(method, scene, activity):
    x, lengths = TRANSFORM(scene.mixture.double())[..., :240], [63, 232, 240]
    padded = torch.stack([x, x, x])
    padded[0, ..., 63:], padded[1, ..., 232:] = 1e3, 0
    outputs = method(padded, activity[:240], lengths=torch.tensor(lengths))
    for output, length in zip(outputs, lengths, strict=True):
        assert error(output[..., :length], method(x[..., :length], activity[:length])) < 1e-6
        assert not output[..., length:].any()


def test_precision(method, scene, activity):
    expected = best_gain(method, method.speech(scene.mixture, activity), scene)
    assert best_gain(method, method.speech(scene.mixture.double(), activity), scene) == pytest.approx(expected, abs=0.1)
    method.module = copy.deepcopy(method.module).half()
    with torch.autocast(method.device.type, torch.bfloat16):
        assert best_gain(method, method.speech(scene.mixture, activity), scene) == pytest.approx(expected, abs=0.1)
        with_gradient(method, scene.mixture[:, :4000])


def test_calls_repeat_and_filters_give_the_output(method, clip):
    x = TRANSFORM(clip).expand(2, 1, -1, -1, -1).to(method.device)
    result = method.analyze(x)
    assert torch.equal(result.sources, method(x))
    equation = "...fsmt,...mft->...sft" if method.online else "...fsm,...mft->...sft"
    assert error(torch.einsum(equation, result.filters, x), result.sources) < 1e-4


def test_no_value_is_needed_on_the_host(method):
    method.device = torch.device("meta")
    assert method(torch.empty(2, 4, 257, 9, dtype=torch.complex64), lengths=torch.tensor([5, 9])).is_meta


def test_fewer_sources_use_every_microphone(scene):
    assert (AuxIVA(3, n_sources=2).analyze(TRANSFORM(scene.mixture)).filters.abs().sum((0, 1)) > 0).all()


def test_another_reference(scene, activity):
    x = TRANSFORM(scene.mixture)
    output = TRANSFORM.inverse(AuxIVE(reference=3)(x, pilots.from_activity(activity, x))[0], 10 * RATE)
    assert error(output, scene.images[0, 3]) < 0.6 * error(output, scene.images[0, 0])


X = torch.ones(3, 9, 100, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AuxIVA(n_sources=4)(X), "4 sources with only 3 microphones"),
        (lambda: AuxIVA()(X.real), "complex64 or complex128.*float32"),
        (lambda: AuxIVA()(X.numpy()), "torch.Tensor.*ndarray"),
        (lambda: AuxIVA()(X[:1]), r"\(\.\.\., channel, freq, frame\).*\(1, 9, 100\)"),
        (lambda: AuxIVA()(X.permute(2, 1, 0)), r"channel, freq, frame.*\(100, 9, 3\)"),
        (lambda: AuxIVE()(X, pilot=torch.ones(100)), r"9 or 1, 100.*\(100,\)"),
        (lambda: AuxIVE()(X, pilot=torch.ones(2, 1, 100)), "at most 1 source"),
        (lambda: AuxIVE()(X, pilot=torch.ones(5, 1, 1, 100)), r"batch shape \(\).*\(5,\)"),
        (lambda: AuxIVE()(X, pilot=torch.full((1, 1, 100), torch.nan)), "pilot holds NaN"),
        (lambda: AuxIVE()(X, lengths=101), "from 0 to 100"),
        (lambda: AuxIVE()(X, lengths=torch.tensor(0.5)), "whole numbers"),
        (lambda: AuxIVE(reference=3)(X), "only 3"),
        (lambda: AuxIVA(source_model="cauchy"), "'laplace', 'gauss' or a callable"),
        (lambda: AuxIVA(source_model=torch.sum)(X), r"must keep the shape \(1, 3, 9, 100\)"),
        (lambda: AuxIVA(update="fast"), "'ip', 'ip2', 'iss'"),
        (lambda: AuxIVA(n_sources=2, update="iss")(X), "use ip or ip2"),
        (lambda: Online(AuxIVA(source_model=NMF()))(X), "cannot run online"),
        (lambda: Online(AuxIVA(update="ip2"))(X), "cannot run online"),
        (lambda: IVA()(X, pilot=torch.ones(1, 1, 100)), "use SIVA"),
        (lambda: SIVA()(X), "needs a pilot"),
        (lambda: SIVA(beta=0.5, gamma=1), "not both"),
        (lambda: CIVA()(X), "needs steering"),
        (lambda: CIVA()(X, steering=MicArray.linear(2, 0.1).steering(torch.arange(9.0), 0)), r"9, 3.*\(9, 2\)"),
        (lambda: Online(AuxIVA(), forget=1), "forget"),
        (lambda: Online(AuxIVA())(X, state=Online(AuxIVA())(X[:2])[1]), "another stream"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
