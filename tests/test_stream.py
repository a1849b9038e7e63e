"""Live extraction, with the shipped weights."""

import copy
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BOARD, LINE, LINE_SPEC, RATE, error, gain, plane_wave, through, voices

from torchiva import Extractor, MicArray
from torchiva.metrics import ratio_db, si_sdr
from torchiva.weights import load_network, shipped_weights


@pytest.fixture
def extractor(device):
    return Extractor(LINE, RATE).to(device)


@pytest.fixture
def clip(scene, device):
    return scene.mixture[:, : 3 * RATE].to(device)


def tensors(state):
    return [leaf for leaf in state.values() if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize(("talker", "azimuth"), [(0, 60), (1, 130)])
def test_the_talker_asked_for_with_no_lag(extractor, scene, device, talker, azimuth):
    stream, target = extractor.stream(azimuth), scene.images[talker, 0]
    output = through(stream, scene.mixture.to(device))
    assert stream.latency == 512 and ratio_db(target, output - target) > 10
    assert not output.requires_grad


@pytest.mark.parametrize(("talker", "azimuth"), [(0, 60), (1, 170)])
def test_in_a_reverberant_room(lively, device, talker, azimuth):
    output = through(Extractor(BOARD).to(device).stream(azimuth), lively.mixture.to(device))
    assert gain(output, lively.mixture, lively.images[talker, 0]) > 8


@given(st.lists(st.sampled_from([0, 1, 160, 511, 1000, 2048, 5000]), min_size=1, max_size=8))
def test_any_chunking_gives_one_result_within_the_latency(scene, sizes):
    stream, waveform, parts = Extractor(LINE).stream(60), scene.mixture[:, RATE : RATE + sum(sizes)], []
    for chunk, received in zip(waveform.split(sizes, -1), np.cumsum(sizes), strict=True):
        parts.append(stream.push(chunk))
        assert sum(map(len, parts)) == max(0, received - stream.latency)
    torch.testing.assert_close(torch.cat([*parts, stream.flush()]), through(stream, waveform, 10**6), atol=1e-5, rtol=0)


def test_later_input_does_not_change_earlier_output(extractor, clip):
    changed, kept = torch.cat([clip[:, :20_000], torch.randn_like(clip)], 1), 20_000 - 512
    assert error(through(extractor.stream(60), changed)[:kept], through(extractor.stream(60), clip)[:kept]) < 1e-4


def test_more_latency_gives_more_gain(extractor, scene, clip):
    outputs = (through(extractor.stream(60, latency=seconds), clip) for seconds in (0.004, 0.032, 0.5))
    short, default, long = (gain(output, clip, scene.images[0, 0, : 3 * RATE]) for output in outputs)
    assert 4 < short < default + 0.1 and long > default + 2


def test_a_batch_equals_single_streams(extractor, clip):
    stream = extractor.stream(torch.tensor([[60.0, 130, 60]]))
    batch = through(stream, torch.stack([clip, clip, 0 * clip])[None])[0]
    assert not batch[2].any()
    for output, azimuth in zip(batch, (60, 130), strict=False):
        assert error(output, through(extractor.stream(azimuth), clip)) < 1e-3


@pytest.mark.parametrize("level", [1e-6, 32768])
def test_level_does_not_matter(extractor, clip, level):
    assert error(through(extractor.stream(60), clip * level) / level, through(extractor.stream(60), clip)) < 1e-3


@pytest.mark.parametrize("fault", ["dead", "copy", "dead reference", "dies halfway", "offset", "quiet channel"])
def test_faulty_channels(extractor, scene, device, fault):
    mixture = scene.mixture[:, : 5 * RATE].clone()
    channel = 0 if fault == "dead reference" else 2
    changes = {"copy": mixture[1], "offset": mixture[2] + 0.3, "quiet channel": mixture[2] / 100}
    mixture[channel, 2 * RATE * (fault == "dies halfway") :] = changes.get(fault, 0)
    output = through(extractor.stream(60), mixture.to(device))
    assert si_sdr(output[3 * RATE :], scene.images[0, int(channel == 0), 3 * RATE : 5 * RATE]) > 7


@pytest.mark.parametrize(("rate", "mics"), [(8000, 2), (44100, 4), (48000, 6), (16000, 16)])
def test_other_rates_and_arrays(rate, mics, device):
    array, speech = MicArray.linear(mics, 0.05), torch.fft.irfft(torch.fft.rfft(voices(3)), 3 * rate)
    target, other = (plane_wave(s, array.positions, a, rate) for s, a in zip(speech, (50, 120), strict=True))
    stream = Extractor(array, rate).to(device).stream(50)
    output = through(stream, (target + other + 0.01 * target.std() * torch.randn_like(target)).to(device))
    assert stream.latency <= 0.032 * rate and si_sdr(output[rate:], target[0, rate:]) > 10


def test_the_talker_returns_after_a_long_silence(extractor, scene, clip):
    """The stream benchmark waits the whole five minutes."""
    stream = extractor.stream(60)
    sizes = [part.numel() for part in tensors((stream.push(clip), stream.state)[1])]
    assert not stream.push(clip.new_zeros(4, 20 * RATE))[RATE:].any() and stream.presence < 0.01
    assert [part.numel() for part in tensors(stream.state)] == sizes
    assert all(part.isfinite().all() for part in tensors(stream.state))
    assert si_sdr(through(stream, clip)[512 : 512 + RATE], scene.images[0, 0, :RATE]) > 10


def test_the_first_word_after_noise_alone_comes_through(extractor, device):
    target = torch.nn.functional.pad(plane_wave(voices(1)[0], LINE.positions, 60), (2 * RATE, 0))
    output = through(extractor.stream(60), (target + 0.1 * torch.randn_like(target)).to(device))
    onset = int((target[0].abs() > 1).int().argmax())
    word = slice(onset, onset + RATE // 4)
    assert ratio_db(output[word], target[0, word]) > -4


def test_the_network_for_clips_is_refused(extractor):
    with pytest.raises(ValueError, match="made for streams"):
        extractor.stream(60, weights=extractor.network)


def test_presence_and_an_absent_talker(extractor, scene, device):
    stream, other = extractor.stream(60), (scene.images[1] + scene.noise)[:, : 3 * RATE].to(device)
    assert stream.presence == 0
    assert ratio_db(other[0, RATE:], stream.push(other)[RATE:]) > 15 and stream.presence < 0.2
    stream.push(scene.mixture[:, RATE : 2 * RATE].to(device))
    assert stream.presence > 0.8


def test_a_refused_chunk_changes_nothing(extractor, clip):
    stream = extractor.stream(60)
    first, state = stream.push(clip[:, :RATE]), stream.state
    for chunk, message in [(clip * torch.nan, "NaN"), (clip[None], "batch shape"), (clip.double(), "float64")]:
        with pytest.raises(ValueError, match=message):
            stream.push(chunk)
    with pytest.raises(ValueError, match="batch shape"):
        stream.aim(torch.zeros(3))
    assert all(map(torch.equal, tensors(stream.state), tensors(state)))
    assert error(torch.cat([first.cpu(), through(stream, clip[:, RATE:])]), through(stream, clip)) < 1e-5


def test_state_can_be_restored_and_moved_to_another_stream(extractor, clip):
    stream, other = extractor.stream(60), extractor.stream(60)
    stream.push(clip[:, :RATE])
    kept, other.state = stream.state, copy.deepcopy(stream.state)
    expected = through(stream, clip[:, RATE:])
    stream.state = kept
    assert torch.equal(through(stream, clip[:, RATE:]), expected) and torch.equal(
        through(other, clip[:, RATE:]), expected
    )


def test_truncated_backpropagation(extractor, clip, device):
    network = load_network(kind="stream").to(device)
    stream = extractor.stream(60, weights=network)
    for chunk in torch.cat([0 * clip[:, :5000], clip[:, :15_000]], 1).split(10_000, 1):
        stream.push(chunk := chunk.clone().requires_grad_()).square().sum().backward()
        assert chunk.grad.isfinite().all() and chunk.grad.any()
        stream.state = stream.state.detach()
    assert all(p.grad.isfinite().all() and p.grad.any() for n, p in network.named_parameters() if "presence" not in n)


def test_re_aiming_gives_the_new_talker_within_a_second_and_no_click(extractor, scene, device):
    stream, mixture = extractor.stream(60), scene.mixture.to(device)
    before = stream.push(mixture[:, : 5 * RATE]).cpu()
    stream.aim(130)
    output, settled = torch.cat([before, through(stream, mixture[:, 5 * RATE :])]), slice(6 * RATE, 7 * RATE)
    assert si_sdr(output[settled], scene.images[1, 0, settled]) > 9
    turning = slice(5 * RATE - 600, 5 * RATE + 6000)
    assert output[turning].diff().abs().max() < 1.2 * scene.images[:, 0, turning].diff().abs().max()


def test_a_walking_talker_is_followed(extractor, device):
    speech, path = voices(6), torch.linspace(60, 90, 25)
    nearness = (1 - (torch.linspace(0, 24, 6 * RATE) - torch.arange(25)[:, None]).abs()).clamp_min(0)
    target = sum(plane_wave(speech[0], LINE.positions, float(a)) * w for a, w in zip(path, nearness, strict=True))
    mixture = target + plane_wave(speech[1], LINE.positions, 130) + 0.01 * torch.randn_like(target)
    stream, parts = extractor.stream(60), []
    for azimuth, chunk in zip(path, mixture.to(device).chunk(25, -1), strict=True):
        stream.aim(azimuth)
        parts.append(stream.push(chunk))
    assert si_sdr(torch.cat([*parts, stream.flush()])[4 * RATE :].cpu(), target[0, 4 * RATE :]) > 8


def test_misuse_is_named(extractor):
    with pytest.raises(ValueError, match=r"latency of 0\.004 to 2\.0 seconds"):
        extractor.stream(60, latency=32)
    with pytest.raises(ValueError, match="azimuth holds NaN"):
        extractor.stream(float("nan"))
    with pytest.raises(ValueError, match=r"for Extractor, not for Extractor\.stream"):
        extractor.stream(60, weights=shipped_weights())


def command(*options):
    words = [sys.executable, "-m", "torchiva", "stream", "--rate", str(RATE), "--azimuth", "60", *options]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_the_command_answers_as_samples_arrive(scene):
    clip = (scene.mixture[:, : 2 * RATE] * 32768).round()
    data = torch.cat([0 * clip[:1], clip]).T.numpy().astype("<i2").tobytes()
    with command("--array", LINE_SPEC, "--input-channels", "5", "--channels", "2-5") as process:
        process.stdin.write(data[:10_003])
        process.stdin.flush()
        first = process.stdout.raw.read(2 * (1000 - 512))
        rest, messages = process.communicate(data[10_003:])
    output = torch.tensor(np.frombuffer(first + rest, "<i2")).float()
    assert (process.returncode, messages) == (0, b"") and first
    assert error(output, through(Extractor(LINE).stream(60), clip)) < 2e-3


def test_the_command_says_how_it_reads_a_board_and_names_faulty_channels(lively):
    clip = (lively.mixture[:, :RATE] * 32768).round() * torch.tensor([[1], [1], [0], [1]])
    with command("--array", "respeaker-usb") as process:
        messages = process.communicate(torch.cat([clip[:1], clip, clip[:1]]).T.numpy().astype("<i2").tobytes())[1]
    assert b"reading 6 channels" in messages and b"--input-channels 4" in messages
    assert messages.count(b"channel 4 is faulty") == 1


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("closed pipe", 141)])
def test_the_command_ends_quietly(ending, status):
    with command("--array", LINE_SPEC) as process:
        process.stdin.write(bytes(8000))
        process.stdin.flush()
        process.stdout.read(10)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.close()
        assert (process.wait(), process.stderr.read()) == (status, b"")


@pytest.mark.parametrize(("data", "message"), [(b"RIFF" + bytes(60), b"-t raw"), (bytes(13), b"4 channels of s16")])
def test_the_command_names_bad_input(data, message):
    with command("--array", LINE_SPEC) as process:
        assert message in process.communicate(data)[1] and process.returncode == 1
