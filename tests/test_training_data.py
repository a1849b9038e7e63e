"""Training on a user's own files."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BOARD, BOARD_SPEC, LINE, LINE_SPEC, RATE, error, plane_wave, voices, write

from torchiva.networks.mask import MaskNetwork
from torchiva.training.data import SceneData
from torchiva.training.files import held_out
from torchiva.training.joint_task import JointTraining
from torchiva.training.mixtures import Excerpts, Pieces
from torchiva.training.pairs import read_pairs
from torchiva.training.recipe import Recipe
from torchiva.training.run import train
from torchiva.training.sources import FolderSource, resample
from torchiva.training.stream_task import StreamTraining
from torchiva.weights import localizer_network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
HEADER = "path,reference,azimuth"


@pytest.fixture
def recipe(tmp_path):
    sizes = {"epochs": 1, "steps_per_epoch": 12, "seconds": [1, 1], "widths": [8] * 4, "passes": 1, "rooms": 1}
    return Recipe(out=str(tmp_path / "run"), cache=str(tmp_path / "cache"), array=BOARD_SPEC, **sizes)


def record(folder, name, azimuth=60, array=BOARD, rate=RATE, spoil=lambda reference: reference):
    """Write 1.5 s of two talkers, and the first one alone. Returns the manifest's row."""
    angles = azimuth, azimuth + 90
    target, other = (0.03 * plane_wave(v, array.positions, a) for v, a in zip(voices(1.5), angles, strict=True))
    mixture, reference = (resample(each, 3 * rate // 2) for each in (target + other, target[:1]))
    write(folder / f"{name}.wav", mixture, rate)
    write(folder / f"{name}-alone.wav", spoil(reference), rate)
    return f"{name}.wav,{name}-alone.wav,{azimuth}"


def manifest(path, *lines):
    path.write_text("\n".join(lines))
    return str(path)


def test_a_run_on_ones_own_mixtures_improves_on_ones_own_validation_set(recipe, tmp_path, capsys):
    mixtures = manifest(tmp_path / "train.csv", HEADER, record(tmp_path, "a", 20), record(tmp_path, "b", 150))
    validation = manifest(tmp_path / "dev.csv", HEADER, record(tmp_path, "c", 80, rate=44_100))
    assert train(replace(recipe, mixtures=mixtures, validation=validation, learning_rate=0.03)).exists()
    assert "after epoch 1" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["checked"]  # no room was simulated


def test_excerpts_keep_mixture_and_reference_together(tmp_path):
    rows = (
        f"{record(tmp_path, 'a', rate=48_000)},{BOARD_SPEC},,",
        f"{record(tmp_path, 'b', 300, LINE)},{LINE_SPEC},0.5,1",
    )
    manifest(tmp_path / "a.csv", f"{HEADER},array,start,end", *rows)
    pairs = read_pairs(tmp_path / "a.csv", None, tmp_path)
    whole, segment = (Pieces(pairs)[index] for index in range(2))
    talker = plane_wave(voices(1.5)[0], BOARD.positions, 60)[:1]
    assert error(whole.target / whole.target.std(), talker / talker.std()) < 0.01
    assert segment.mixture.shape == (1, 4, RATE // 2) and segment.azimuth == 60  # as a line hears it
    excerpts = Excerpts(pairs, 3, [1, 1], seed=0)
    torch.testing.assert_close(excerpts[7], batch := excerpts[7])
    gains = (batch.mixture[:, 0] * batch.target).sum(1) / batch.target.square().sum(1)
    assert batch.mixture.shape == (3, 4, RATE) and (gains - 1).abs().max() < 0.15


def test_own_mixtures_train_a_stream_and_reach_the_localizer(tmp_path):
    manifest(tmp_path / "a.csv", HEADER, record(tmp_path, "a"))
    batch, localizer = (
        Excerpts(read_pairs(tmp_path / "a.csv", BOARD, tmp_path), 1, [1, 1], 0)[0],
        localizer_network(None),
    )
    assert StreamTraining(MaskNetwork([8] * 4, live=True), 1, 1)(batch)[0].isfinite()
    JointTraining(MaskNetwork([8] * 4, 1), 1, 1, localizer)(batch)[0].backward()
    assert localizer.head.weight.grad.any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda reference: reference.roll(40), "level and timing"),
        (lambda reference: 3 * reference, "gain of 0.3"),
        (lambda reference: reference / 3, "level and timing"),
        (lambda reference: reference[:, 1:], "23999 samples"),
        (lambda reference: reference.expand(2, -1), "2 channels"),
        (lambda reference: reference.index_fill(1, torch.tensor(9), torch.nan), "NaN"),
    ],
)
def test_a_bad_reference_is_named_before_the_run(recipe, tmp_path, spoil, message):
    mixtures = manifest(tmp_path / "a.csv", HEADER, record(tmp_path, "a"), record(tmp_path, "b"))
    SceneData(replace(recipe, mixtures=mixtures), None)  # a pass, which must not be remembered for the changed file
    record(tmp_path, "b", spoil=spoil)
    with pytest.raises(ValueError, match=rf"(?s)a\.csv.*b-alone\.wav.*{message}"):
        train(replace(recipe, mixtures=mixtures))
    assert not (tmp_path / "run").exists()


def test_direct_sounds_are_judged_together(tmp_path):
    good, dry = record(tmp_path, "a"), record(tmp_path, "b", spoil=lambda reference: reference.roll(40))
    manifest(tmp_path / "one.csv", HEADER, good, good, dry)
    assert len(read_pairs(tmp_path / "one.csv", BOARD, tmp_path, direct=True)) == 3
    manifest(tmp_path / "most.csv", HEADER, good, dry, dry)
    with pytest.raises(ValueError, match="level and timing"):
        read_pairs(tmp_path / "most.csv", BOARD, tmp_path, direct=True)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER], "no rows"),
        (["path,azimuth", "a.wav,60"], "column named reference"),
        (["path,reference", "a.wav,a-alone.wav"], "column named azimuth"),
        ([HEADER, "a.wav,gone.wav,60"], "gone.wav: No such file"),
        ([HEADER, "a.wav,a-alone.wav,60"], "too few recordings"),
    ],
)
def test_a_bad_manifest_is_named(recipe, tmp_path, lines, message):
    record(tmp_path, "a")
    with pytest.raises(ValueError, match=message):
        train(replace(recipe, mixtures=manifest(tmp_path / "a.csv", *lines)))


def test_all_bad_sounds_are_named_before_the_run(recipe, tmp_path):
    for name, level in (("good", 0.03), ("cut", 0.03), ("silent", 0)):
        write(tmp_path / f"speech/{name}.flac", level * voices(1)[:1], subtype="PCM_16")
    (tmp_path / "speech/cut.flac").write_bytes((tmp_path / "speech/good.flac").read_bytes()[:-2000])
    with pytest.raises(ValueError, match=r"(?s)2 of 3.*cut\.flac.*silent\.flac is empty or silent"):
        train(replace(recipe, speech=str(tmp_path / "speech")))
    assert not (tmp_path / "run").exists()


def test_validation_shares_no_mixture_with_training(recipe, tmp_path):
    rows = [f"{record(tmp_path, name)},{times}" for name in "ab" for times in ("0,0.7", "0.7,1.4")]
    header = f"{HEADER},start,end"
    recipe = replace(recipe, mixtures=manifest(tmp_path / "all.csv", header, *rows))
    assert [[pair.inputs[0].stem for pair in part] for part in SceneData(recipe, None).pairs] == [["a"] * 2, ["b"] * 2]
    recipe = replace(recipe, validation=manifest(tmp_path / "dev.csv", header, rows[3]))
    with pytest.raises(ValueError, match=r"both use the same part of .*b\.wav"):
        SceneData(recipe, None)
    assert SceneData(replace(recipe, mixtures=manifest(tmp_path / "most.csv", header, *rows[:3])), None).pairs[1]


@given(st.integers(2, 100))
def test_some_files_are_held_out_and_most_are_not(count):
    assert 1 <= len(held_out(range(count))) <= max(1, count / 16)


@pytest.mark.parametrize("files", [1, 2])
def test_validation_shares_no_speech_with_training(tmp_path, files):
    low, high = (torch.sin(2 * torch.pi * hertz / RATE * torch.arange(RATE)) for hertz in (500, 3000))
    for index, part in enumerate(torch.cat([low, low, low, high]).tensor_split([3 * RATE][: files - 1])):
        write(tmp_path / f"{index}.wav", part[None])
    rng = np.random.default_rng(0)
    for source, share in zip(FolderSource.split([tmp_path], True), (0, 1), strict=True):
        power = torch.fft.rfft(torch.stack([source(RATE, rng) for _ in range(10)])).abs().square()
        assert float(power[:, 1500:].sum() / power.sum()) == pytest.approx(share, abs=0.01)


def test_measured_rooms_at_any_rate_reach_validation(recipe, tmp_path):
    for room, azimuths in (("hall", (10, 100)), ("office", (200, 290))):
        for azimuth in azimuths:
            write(tmp_path / f"rooms/{room}/{azimuth}.wav", torch.eye(600)[[300] * 4], 48_000)
    data = SceneData(replace(recipe, measured=str(tmp_path / "rooms"), direction_error=0), None)
    assert data.measured[0][0].places[0].taps.argmax(-1).tolist() == [[100] * 4]
    data.prepare_data()
    for scenes, own in ((data.training_scenes(), {10, 100}), (data.validation_scenes(), {200, 290})):
        azimuths = {float(replace(scenes, seconds=(0.5, 0.5))[index].azimuth) for index in range(8)}
        assert set() < azimuths & {10, 100, 200, 290} <= own
