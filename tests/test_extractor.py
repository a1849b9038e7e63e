"""The default extractor, with the shipped weights."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BOARD, LINE, RATE, error, gain, plane_wave, voices

from torchiva import Extractor, MicArray
from torchiva.metrics import ratio_db, si_sdr
from torchiva.weights import load_network


@pytest.fixture
def extractor(device):
    return Extractor(LINE, RATE).to(device).requires_grad_(False)


@pytest.fixture
def mixture(scene, device):
    return scene.mixture.to(device)


@pytest.fixture
def clip(mixture):
    return mixture[:, : 3 * RATE].clone()


def two_plane_waves(array, azimuths, seconds=3):
    images = torch.stack([plane_wave(v, array.positions, a) for v, a in zip(voices(seconds), azimuths, strict=True)])
    return images.sum(0) + 0.01 * torch.randn_like(images[0]), images[:, 0]


def with_gradient(extractor, waveform):
    waveform = waveform.clone().requires_grad_()
    output = extractor(waveform, 60)
    output.float().square().sum().backward()
    assert output.isfinite().all() and waveform.grad.isfinite().all()
    return output.detach()


@pytest.mark.parametrize(("talker", "azimuth"), [(0, 60), (1, 130)])
@pytest.mark.parametrize("louder", [0, 10])
def test_the_talker_asked_for_at_their_own_level(extractor, scene, device, talker, azimuth, louder):
    mixture = scene.mixture + (10 ** (louder / 20) - 1) * scene.images[1 - talker]
    result, target = extractor.analyze(mixture.to(device), azimuth), scene.images[talker, 0]
    assert ratio_db(target, result.speech.cpu() - target) > 14
    assert result.presence > 0.9 and abs(result.azimuth - azimuth) <= 2


@pytest.mark.parametrize(("talker", "azimuth"), [(0, 60), (1, 170)])
def test_in_a_reverberant_room(lively, device, talker, azimuth):
    output = Extractor(BOARD).to(device)(lively.mixture.to(device), azimuth)
    assert gain(output, lively.mixture, lively.images[talker, 0]) > 14


@pytest.mark.parametrize("stated", [52, 68])
def test_a_wrong_direction_is_corrected(extractor, scene, mixture, stated):
    result = extractor.analyze(mixture, stated)
    assert gain(result.speech, mixture, scene.images[0, 0]) > 15
    assert result.presence > 0.5 and abs(result.azimuth - 60) <= 2


def test_an_absent_talker_is_not_replaced_by_another(extractor, scene, device):
    other = (scene.images[1] + scene.noise).to(device)
    result = extractor.analyze(other, 60)
    assert result.presence < 0.2 and ratio_db(other[0], result.speech) > 15


def test_one_short_turn_in_a_long_clip_is_kept(extractor, scene, device):
    turn = torch.zeros(4, 30 * RATE)
    turn[:, 14 * RATE : 16 * RATE] = scene.images[0, :, : 2 * RATE]
    output = extractor((turn + (scene.images[1] + scene.noise).repeat(1, 3)).to(device), 60).cpu()
    assert ratio_db(turn[0], output - turn[0]) > 8


@pytest.mark.parametrize("azimuth", [0, 60, 90, 300, 359])
def test_one_convention(azimuth, device):
    mixture, targets = two_plane_waves(BOARD, (azimuth, azimuth + 120))
    results = (
        Extractor(BOARD)
        .to(device)
        .analyze(mixture.expand(2, -1, -1).to(device), torch.tensor([azimuth, azimuth - 360]))
    )
    assert gain(results.speech[0], mixture, targets[0]) > 12
    assert error(*results.speech) < 1e-3
    assert ((results.azimuth - azimuth + 180) % 360 - 180).abs().max() <= 2


def test_a_line_cannot_tell_front_from_back(extractor, clip):
    assert error(extractor(clip, 300), extractor(clip, 60)) < 1e-3
    assert abs(extractor.analyze(clip, 300).azimuth - 300) <= 2


@pytest.mark.parametrize("count", [2, 3, 16])
def test_other_microphone_counts(count, device):
    array = MicArray.linear(count, 0.05)
    mixture, targets = two_plane_waves(array, (50, 120))
    assert gain(Extractor(array).to(device)(mixture.to(device), 50), mixture, targets[0]) > 12


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_the_whole_band_at_any_rate(rate, device):
    speech = torch.fft.irfft(torch.fft.rfft(voices(3)), 3 * rate) * rate / RATE
    hiss = 0.1 * torch.randn_like(speech) * torch.nn.functional.avg_pool1d(speech.abs(), 801, 1, 400)
    target, other = (plane_wave(s, BOARD.positions, a, rate) for s, a in zip(speech + hiss, (60, 130), strict=True))
    output = Extractor(BOARD, rate).to(device)((target + other).to(device), 60).cpu()
    assert gain(output, target + other, target[0]) > 12
    top, top_target = (torch.fft.rfft(signal)[-rate // 4 :] for signal in (output, target[0]))
    assert error(top, top_target) < 0.7


def test_longer_frames_in_the_last_pass_gain_more_in_a_lively_room(lively, tmp_path):
    network, gains = load_network(), []
    for network.oversampling in (8, 16):
        Extractor(BOARD, weights=network).save(tmp_path / "saved.safetensors")
        result = Extractor(BOARD, weights=tmp_path / "saved.safetensors").analyze(lively.mixture, 60)
        assert len(result.filters) == 512 * network.oversampling + 1
        gains.append(si_sdr(result.speech, lively.images[0, 0]))
    assert gains[1] > gains[0]


def test_silence(extractor, scene, mixture):
    assert not with_gradient(extractor, torch.zeros_like(mixture[:, :RATE])).any()
    assert extractor.analyze(torch.zeros_like(mixture[:, :RATE]), 60).presence == 0
    output = with_gradient(extractor, torch.nn.functional.pad(mixture[:, : 3 * RATE], (RATE, 0)))
    assert not output[: RATE // 2].any() and si_sdr(output[RATE:].cpu(), scene.images[0, 0, : 3 * RATE]) > 12


@pytest.mark.parametrize("fault", ["dead", "offset only", "copy"])
def test_a_bad_channel_is_left_out(extractor, clip, device, fault):
    clip[2] = {"dead": 0, "offset only": 0.1, "copy": clip[1]}[fault]
    result = extractor.analyze(clip, 60)
    assert result.usable.tolist() == [True, True, False, True]
    assert error(result.speech, Extractor(MicArray(LINE.positions[[0, 1, 3]])).to(device)(clip[[0, 1, 3]], 60)) < 1e-2


def test_a_dead_reference_is_replaced(extractor, scene, mixture):
    mixture[0] = 0
    result = extractor.analyze(mixture, 60)
    assert result.reference == 1 and error(result.speech, scene.images[0, 1]) < 0.25


@pytest.mark.parametrize("level", [1e-6, 32768])
def test_level_does_not_matter(extractor, clip, level):
    assert error(extractor(clip * level, 60) / level, extractor(clip, 60)) < 1e-3


def test_one_source_passes_undamaged(extractor, device):
    for voice in voices(3):
        alone = plane_wave(voice, LINE.positions, 60).to(device)
        assert error(with_gradient(extractor, alone), alone[0]) < 0.05


@pytest.mark.parametrize("kind", ["empty band", "offset", "clipped", "quiet channel"])
def test_odd_signals(extractor, scene, clip, kind):
    odd = {
        "empty band": lambda: torch.fft.irfft(torch.fft.rfft(clip)[:, :9000], clip.shape[1]),
        "offset": lambda: clip + 0.3,
        "clipped": lambda: clip.clamp(-0.05, 0.05),
        "quiet channel": lambda: clip * clip.new_tensor([1, 1, 0.01, 1])[:, None],
    }[kind]()
    output = with_gradient(extractor, odd)
    assert output.norm() < 2 * odd[0].norm()
    assert gain(output, clip, scene.images[0, 0, : 3 * RATE]) > 5


@pytest.mark.parametrize("samples", [0, 1, 100, 1023, 16001])
def test_any_length(extractor, scene, mixture, samples):
    output = extractor.analyze(mixture[:, :samples], 60).speech
    assert output.shape == (samples,) and output.isfinite().all()
    assert samples < RATE or si_sdr(output.cpu(), scene.images[0, 0, :samples]) > 8


def test_a_silent_item_leaves_the_others_alone(extractor, clip):
    alone = clip[:, :RATE].double().requires_grad_()
    together = torch.stack([alone, 0 * alone]).detach().requires_grad_()
    single, batch = (extractor.double()(waveform, 60) for waveform in (alone, together))
    (single.square().sum() + batch.square().sum()).backward()
    assert error(batch[0], single) < 1e-6 and error(together.grad[0], alone.grad) < 1e-6


def test_lengths(extractor, mixture):
    lengths, azimuths = [RATE, 59_200, 10 * RATE], torch.tensor([60.0, 130, 60])
    padded = torch.stack([mixture] * 3)
    padded[0, :, RATE:], padded[1, :, 59_200:] = torch.nan, 0
    batch = extractor.analyze(padded, azimuths, lengths)
    for index, length in enumerate(lengths):
        single = extractor.analyze(mixture[:, :length], azimuths[index])
        assert error(batch.speech[index, :length], single.speech) < 1e-3 and not batch.speech[index, length:].any()
        assert batch.azimuth[index] == single.azimuth and abs(batch.presence[index] - single.presence) < 1e-3


@pytest.mark.parametrize("mode", ["bfloat16", "float16", "float64", "half module", "double module"])
def test_precision(extractor, scene, clip, device, mode):
    clip, target = clip[:, : 2 * RATE], scene.images[0, 0, : 2 * RATE]
    expected = gain(extractor(clip, 60), clip, target)
    if mode.endswith("module"):
        extractor = getattr(extractor, mode.split()[0])()
    with torch.autocast(device.type, torch.float16 if mode == "float16" else torch.bfloat16, enabled="16" in mode):
        waveform = clip.double() if mode == "float64" else clip
        output = extractor(waveform, 60)
        with_gradient(extractor, waveform[:, :2000])
    assert output.dtype == waveform.dtype and gain(output, clip, target) == pytest.approx(expected, abs=0.1)


def test_gradients_are_the_true_ones(extractor, clip):
    waveform = clip[:, 8000:12_000].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: extractor.double()(x, 60), waveform, eps=1e-8, rtol=1e-2, fast_mode=True)


def test_calls_repeat_and_the_output_is_a_linear_filtering(extractor, scene, mixture, device):
    result = extractor.analyze(mixture, 60)
    assert torch.equal(result.speech, extractor(mixture, 60))
    parts = extractor.apply_filters(result.filters, torch.cat([scene.images, scene.noise[None]]).to(device))
    assert error(parts.sum(0), result.speech) < 1e-4


def test_copies_state_dicts_and_leading_axes(extractor, clip):
    twin = copy.deepcopy(extractor)
    twin.load_state_dict(extractor.state_dict())
    outputs = twin(clip[:, :RATE].expand(2, 1, -1, -1), torch.tensor([[60], [130]]))
    assert outputs.shape == (2, 1, RATE) and error(outputs[1, 0], extractor(clip[:, :RATE], 130)) < 1e-3


def test_a_board_with_more_channels_than_microphones():
    extractor, six = Extractor(MicArray.preset("respeaker-usb")), torch.randn(6, 4000)
    assert torch.equal(extractor(six, 0), extractor(six[1:5], 0))


def test_no_value_is_needed_on_the_host():
    waveform = torch.empty(2, 4, RATE, device="meta")
    assert Extractor(LINE).to("meta").analyze(waveform, 60, torch.tensor([100, RATE])).speech.is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e(torch.zeros(900, 4), 60), r"\(\.\.\., 4, time\).*\(900, 4\): put time last"),
        (lambda e: e(torch.zeros(3, 900), 60), r"\(\.\.\., 4, time\).*\(3, 900\)"),
        (lambda e: e(torch.zeros(900), 60), r"\(\.\.\., 4, time\).*\(900,\)"),
        (lambda e: e(torch.zeros(4, 900, dtype=torch.int16), 60), "floating-point.*int16"),
        (lambda e: e(torch.zeros(4, 900).index_fill(1, torch.tensor(7), torch.nan), 60), "NaN or infinite"),
        (lambda e: e(torch.zeros(4, 900).index_fill(1, torch.tensor(7), torch.inf), 60), "NaN or infinite"),
        (lambda e: e(torch.zeros(4, 900), float("nan")), "azimuth holds NaN"),
        (lambda e: e(torch.zeros(2, 4, 900), torch.zeros(3)), r"azimuth with the batch shape \(2,\).*\(3,\)"),
        (lambda e: e(torch.zeros(4, 900), 60, elevation=120), "-90 to 90"),
        (lambda e: e.apply_filters(torch.zeros(4097, 4), torch.zeros(4, 900)), r"filters.*8193, 4\).*\(4097, 4\)"),
        (lambda e: Extractor(LINE, 16), "8000 to 192000 Hz"),
        (lambda e: Extractor([[0, 0], [0.1, 0]]), "expected a MicArray"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(Extractor(LINE))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_two_threads_give_what_one_does(scene, mode, two_threads, monkeypatch):
    monkeypatch.setattr("torchiva.extraction.extractor.CPU_SAMPLES", 1)
    extractor, clip, workers = Extractor(LINE), scene.mixture[:, :48000], set()
    extractor.network.register_forward_hook(lambda *_: workers.add((threading.get_ident(), torch.get_num_threads())))
    calls = (clip.unfold(-1, 8000, 8000).transpose(0, 1), 60), (clip, torch.linspace(40, 80, 48000))
    with mode():
        shared = [extractor(*call) for call in calls]
        assert len(workers) > 1 and {count for _, count in workers} == {1}
        with ThreadPoolExecutor() as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 2
        torch.set_num_threads(1)
        assert all(error(result, extractor(*call)) < 1e-3 for result, call in zip(shared, calls, strict=True))
