"""`torchiva extract`, `check` and `demo`."""

import re
import subprocess
import sys

import pytest
import soundfile
import torch
from support import LINE, LINE_SPEC, RATE, error, gain, run, write

from torchiva import Extractor
from torchiva.extraction import changes
from torchiva.io.audio import read_audio


@pytest.fixture(autouse=True)
def inside_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clip(scene):
    return scene.mixture[:, : 2 * RATE].clone()


def extract(*arguments, output="out.wav", array=LINE_SPEC, azimuth=60):
    return run("extract", *arguments, "-o", output, "--array", array, "--azimuth", azimuth)


def test_demo(tmp_path, capsys):
    assert run("demo", "--plot", "demo.svg") == 0 and b"<svg" in (tmp_path / "demo.svg").read_bytes()
    gains = [float(figure) for figure in re.findall(r"gain of (\S+) dB", capsys.readouterr().out)]
    assert len(gains) == 2 and min(gains) > 12
    assert len(list((tmp_path / "torchiva-demo").glob("*.wav"))) == 3


def test_extract_equals_the_module(tmp_path, clip, capsys, device):
    (tmp_path / "array.txt").write_text("-0.12 0\n-0.04 0\n0.04 0\n0.12 0\n")
    assert extract(write(tmp_path / "in.wav", clip), "--device", device, array="array.txt", azimuth=-60) == 0
    assert error(read_audio(tmp_path / "out.wav")[0][0], Extractor(LINE)(clip, 60)) < 1e-3
    printed = capsys.readouterr()
    assert re.search(r"talker found at (299|30[01]) degrees", printed.out) and not printed.err


@pytest.mark.parametrize(
    ("rate", "container", "subtype"),
    [(8000, "WAV", "PCM_16"), (16000, "RF64", "PCM_24"), (44100, "FLAC", "PCM_24"), (48000, "WAVEX", "FLOAT")],
)
def test_formats_and_rates(tmp_path, scene, clip, rate, container, subtype):
    mixture, target = (torch.fft.irfft(torch.fft.rfft(x), 2 * rate + 1) for x in (clip, scene.images[0, 0, : 2 * RATE]))
    assert extract(write(tmp_path / "in.audio", mixture, rate, subtype, format=container), output="a/b/out.flac") == 0
    output, output_rate = read_audio(tmp_path / "a/b/out.flac")
    assert (output_rate, output.shape) == (rate, (1, 2 * rate + 1)) and gain(output[0], mixture, target) > 8


def test_extract_draws_a_plot(tmp_path, clip):
    source = write(tmp_path / "in.wav", clip)
    assert extract(source, "--plot", "plot.bmp") == 1 and not (tmp_path / "out.wav").exists()
    assert extract(source, "--plot", "a/plot.png") == 0
    assert (tmp_path / "a/plot.png").read_bytes().startswith(b"\x89PNG")


def test_files_whose_headers_are_unusual(tmp_path, clip):
    wav = write(tmp_path / "a.wav", clip, subtype="PCM_16").read_bytes()
    flac = bytearray(write(tmp_path / "a.flac", read_audio(tmp_path / "a.wav")[0], subtype="PCM_24").read_bytes())
    flac[22:26] = bytes(4)
    chunk = b"bext" + (602).to_bytes(4, "little") + bytes(602)
    files = {
        "unknown length.flac": flac,
        "from a pipe.wav": wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:],
        "broadcast é.wav": b"RIFF" + (len(wav) + len(chunk) - 8).to_bytes(4, "little") + wav[8:12] + chunk + wav[12:],
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert error(read_audio(tmp_path / name)[0], read_audio(tmp_path / "a.wav")[0]) < 1e-6


def test_presets_channel_lists_and_mono_files(tmp_path, clip):
    write(tmp_path / "four.wav", clip)
    write(tmp_path / "six.wav", torch.cat([clip[:1] * 2, clip, clip[:1] * 0]))
    write(tmp_path / "shuffled.wav", clip[[2, 1, 0, 3]])
    monos = [write(tmp_path / f"{index}.wav", channel[None]) for index, channel in enumerate(clip)]
    outputs = []
    for arguments in (
        ["four.wav"],
        ["six.wav"],
        ["six.wav", "--channels", "2-5"],
        ["shuffled.wav", "--channels", "3-1,4"],
        monos,
    ):
        assert extract(*arguments, array="respeaker-usb") == 0
        outputs.append(read_audio(tmp_path / "out.wav")[0])
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_a_loud_output_is_never_clipped(tmp_path, clip, capsys):
    loud = write(tmp_path / "loud.wav", 40 * clip)
    assert extract(loud) == 0 and "full scale" in capsys.readouterr().err
    assert error(read_audio(tmp_path / "out.wav")[0][0], 40 * Extractor(LINE)(clip, 60)) < 1e-3
    assert extract(loud, output="out.flac") == 1 and "would clip" in capsys.readouterr().err
    assert not (tmp_path / "out.flac").exists()


def test_bad_channels_are_named(tmp_path, clip, capsys):
    clip[0], clip[3] = 0, clip[2]
    assert extract(write(tmp_path / "in.wav", clip)) == 0
    warnings = capsys.readouterr().err
    assert all(words in warnings for words in ("1 is dead", "4 is a copy of channel 3", "channel 2 is the reference"))


def test_an_absent_talker_is_reported(tmp_path, scene, capsys):
    assert extract(write(tmp_path / "in.wav", (scene.images[1] + scene.noise)[:, : 3 * RATE])) == 0
    printed = capsys.readouterr()
    assert "no talker found" in printed.out and "nobody seems to speak from 60" in printed.err


def test_a_long_recording_is_joined_without_seams(tmp_path, scene, monkeypatch):
    monkeypatch.setattr(changes, "MOST_SAMPLES", 4 * 3 * RATE)
    assert extract(write(tmp_path / "in.wav", scene.mixture[:, :-7])) == 0
    residue = read_audio(tmp_path / "out.wav")[0][0] - scene.images[0, 0, :-7]
    assert residue.unfold(0, RATE // 4, RATE // 8).std(1).max() < 0.3 * scene.images[0, 0].std()


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["missing.wav"], {}, "missing.wav: No such file"),
        (["empty.wav"], {}, "empty.wav is empty"),
        (["no samples.wav"], {}, "holds no audio"),
        (["text.wav"], {}, "not audio"),
        (["truncated.wav"], {}, "truncated"),
        (["truncated.flac"], {}, "truncated"),
        (["mono.wav"], {}, "mono"),
        (["nan.wav"], {}, "nan.wav holds NaN"),
        (["copies.wav"], {}, "one channel that is left"),
        (["slow.wav"], {}, "8000 to 192000 Hz"),
        (["."], {}, "directory"),
        (["in.wav", "slow.wav"], {}, "one rate and length"),
        (["in.wav"], {"array": "linear:3:0.08"}, "4 channels.*3 microphones"),
        (["in.wav"], {"array": "linear:4:80"}, "millimetres"),
        (["in.wav"], {"array": "text.wav"}, "no microphone positions"),
        (["in.wav"], {"azimuth": "nan"}, "expected degrees"),
        (["in.wav"], {"output": "in.wav"}, "also an input"),
        (["in.wav"], {"output": "link.wav"}, "also an input"),
        (["in.wav"], {"output": "out.mp3"}, r"\.wav or \.flac"),
        (["in.wav"], {"output": "in.wav/out.wav"}, "in.wav"),
        (["in.wav", "--channels", "0-3"], {}, "counted from 1"),
        (["in.wav", "--channels", "2-5"], {}, "no channel 5"),
        (["in.wav", "--channels", "1,1,2,3"], {}, "4 different channels"),
        (["in.wav", "--weights", "text.wav"], {}, "not a torchiva weights file"),
        (["in.wav", "--device", "abacus"], {}, "cannot use the device"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(tmp_path, clip, capsys, arguments, settings, message):
    clip = clip[:, :6000]
    for suffix in ("wav", "flac"):
        whole = write(tmp_path / f"in.{suffix}", clip, subtype="PCM_16").read_bytes()
        (tmp_path / f"truncated.{suffix}").write_bytes(whole[: len(whole) // 2])
    for name, content in {"empty": b"", "text": b"not a sound at all", "out": b"an earlier result"}.items():
        (tmp_path / f"{name}.wav").write_bytes(content)
    for name, samples in {
        "no samples": clip[:, :0],
        "mono": clip[:1],
        "nan": clip / 0,
        "copies": clip[[0] * 4],
    }.items():
        write(tmp_path / f"{name}.wav", samples)
    write(tmp_path / "slow.wav", clip, rate=100)
    (tmp_path / "link.wav").symlink_to("in.wav")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert extract(*arguments, **settings) in (1, 2)
    assert re.fullmatch(f"torchiva: error: .*{message}.*\n", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "array", "message"),
    [
        (lambda x: x, LINE_SPEC, "No faults found"),
        (lambda x: x[[0, 2, 1, 3]], LINE_SPEC, "2 and 3.* swapped"),
        (lambda x: x, "linear:4:0.025", "fits poorly"),
        (lambda x: x * torch.tensor([1, 1, 0, 1])[:, None], LINE_SPEC, "channel 3 is dead"),
        (lambda x: x[[0, 1, 2, 2]], LINE_SPEC, "channel 4 is a copy of channel 3"),
        (lambda x: torch.cat([x[:3], x[3:].clamp(-0.05, 0.05)]), LINE_SPEC, "channel 4 is clipped"),
    ],
)
def test_check(tmp_path, scene, capsys, change, array, message):
    status = run("check", write(tmp_path / "in.wav", change(scene.mixture)), "--array", array)
    printed = capsys.readouterr().out
    assert re.search(message, printed) and status == ("No faults" not in message)
    assert re.search(r"180 \(-x\) \.+1\.+2\.+3\.+4\.+ 0 \(\+x\)", printed)


def test_help_does_not_load_torch():
    script = "import sys, torchiva.cli.arguments as a; a.build_parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_wav_output_is_float(tmp_path, clip):
    assert extract(write(tmp_path / "in.wav", clip, subtype="PCM_16")) == 0
    assert soundfile.info(tmp_path / "out.wav").subtype == "FLOAT"
