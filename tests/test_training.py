import csv
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file
from support import LINE, LINE_SPEC, RATE, voices, write

from torchiva import Extractor, InformedIVA, Localizer, MicArray, Separator
from torchiva.core.stft import mask_stft
from torchiva.networks.localizer import LocalizerNetwork
from torchiva.networks.mask import MaskNetwork
from torchiva.simulation import Room
from torchiva.training import data
from torchiva.training.bank import RoomBank
from torchiva.training.cli import main
from torchiva.training.clip_task import ClipTraining
from torchiva.training.directions_task import DirectionsTraining
from torchiva.training.localizer_task import LocalizerTraining
from torchiva.training.phase_maps import PhaseMaps
from torchiva.training.recipe import Recipe
from torchiva.training.run import train
from torchiva.training.scenes import Example, Scenes
from torchiva.training.sources import synthetic_noise, synthetic_voice
from torchiva.training.stream_task import StreamTraining
from torchiva.weights import load_localizer, load_network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
WIDTHS = [8, 8, 8, 8]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("rooms")


@pytest.fixture
def recipe(tmp_path, cache):
    sizes = {"rooms": 3, "epochs": 2, "steps_per_epoch": 2, "validation_batches": 1, "passes": 2}
    return Recipe(
        out=str(tmp_path / "run"), cache=str(cache), seconds=[1, 1], widths=WIDTHS, accelerator="cpu", **sizes
    )


@pytest.fixture
def scenes(cache):
    bank = RoomBank(cache, 3, 0)
    bank.build()
    return Scenes(bank, synthetic_voice, synthetic_noise, 2, (1, 1.5), seed=0)


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    monkeypatch.setattr(data, "VALIDATION_SECONDS", (2.0, 2.0))


def last(weights):
    """The weights after the last step, whether or not they were the best."""
    return weights.parent / "last" / weights.name


def parameters(path):
    return torch.nn.utils.parameters_to_vector(load_network(path).parameters())


def test_batches_depend_only_on_their_index(scenes):
    from_workers = list(torch.utils.data.DataLoader(scenes, None, sampler=[5, 6], num_workers=2))
    for index, batch in zip((5, 6), from_workers, strict=True):
        torch.testing.assert_close(batch, scenes[index])
    assert not torch.equal(*scenes[5].mixture)
    assert all(scenes[index].mixture.isfinite().all() for index in range(30))


def test_a_waveform_loss_reaches_every_parameter(scenes, device):
    module = ClipTraining(MaskNetwork(), 0.01, 1).to(device)
    batch = type(scenes[0])(*(part.to(device) for part in scenes[0]))
    module(batch)[0].backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in module.parameters())

    extractor = Extractor(LINE, weights=module.network)
    module.zero_grad()
    with torch.no_grad():
        module.network.presence[-1].bias.fill_(-0.5)  # where the output fades, so that presence shapes the waveform
    extractor(torch.randn(4, RATE, device=device), 60).square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_a_short_run_lowers_the_loss(recipe, scenes):
    def loss(network):
        with torch.no_grad():
            return sum(ClipTraining(network, 1, 1)(scenes[i])[0] for i in range(500, 506))

    torch.manual_seed(recipe.seed)
    before = loss(MaskNetwork(WIDTHS, 2))
    weights = train(replace(recipe, epochs=1, steps_per_epoch=70, learning_rate=0.03))
    assert loss(load_network(weights)) < before - 6


@pytest.mark.parametrize("task, name", [(ClipTraining, "pilot"), (StreamTraining, "stream")])
def test_a_step_needs_no_values_on_the_host(task, name):
    """Which lets it be captured as a CUDA graph. Meta tensors have no values to be read."""
    samples, frames = 4000, mask_stft(RATE).frame_count(4000)
    shapes = (3, samples), (samples,), (3, 3), (), (), (samples,), (5, samples), (5, frames, 3), (5, frames)
    batch = Example(*(torch.empty(2, *shape, device="meta") for shape in shapes))
    module = task(load_network(kind=name, dereverb=True), 0.01, 1).to("meta")
    module.listen(lambda speech, target: (speech - target).abs().mean(1), 1)
    module(batch)[0].backward()
    assert all(parameter.grad.is_meta for parameter in module.parameters())


def test_resuming_is_exact(recipe, tmp_path):
    class Crash(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                raise RuntimeError("power cut")

    class Noisy(ClipTraining):
        def judge(self, speech, target):
            return (speech * torch.randn_like(speech)).mean() * np.random.rand() * random.random()

    with pytest.raises(RuntimeError, match="power cut"):
        train(recipe, [Crash()], Noisy)
    with pytest.raises(ValueError, match="another learning_rate"):
        train(replace(recipe, learning_rate=0.5))
    resumed, unbroken = (train(each, task=Noisy) for each in (recipe, replace(recipe, out=str(tmp_path / "unbroken"))))
    assert torch.equal(parameters(resumed), parameters(unbroken))
    assert torch.equal(parameters(last(resumed)), parameters(last(unbroken)))


def test_a_run_that_gets_worse_writes_its_best_weights(recipe):
    class Spoil(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.network.head.bias.data -= 20

    tuning = replace(recipe, init="shipped", widths=Recipe().widths, epochs=1, steps_per_epoch=1)
    with pytest.warns(UserWarning, match="no epoch beat the starting validation loss"):
        weights = train(tuning, [Spoil()])
    assert torch.equal(parameters(weights), parameters(None))
    assert (parameters(last(weights)) - parameters(None)).abs().max() > 19


def test_a_finished_run_is_extended_and_keeps_its_best_epoch(recipe, capsys):
    steps, after_epochs = [], []

    class Watched(ClipTraining):
        def forward(self, batch):
            loss, figures = super().forward(batch)
            return loss + (0 if self.training else [0, -200, -300, -100][self.global_step // 2]), figures

        def on_train_batch_start(self, *_):
            steps.append((self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"]))

        def on_train_epoch_end(self):
            after_epochs.append(torch.nn.utils.parameters_to_vector(self.parameters()).detach())

    weights = train(replace(recipe, epochs=1), task=Watched)
    weights.unlink()
    train(replace(recipe, epochs=3), task=Watched)
    assert [step for step, _ in steps] == list(range(6)) and steps[3][1] == steps[1][1]  # it warms up again
    assert torch.equal(parameters(weights), after_epochs[1]) and torch.equal(parameters(last(weights)), after_epochs[2])
    first, extended = re.findall(r"(\S+) at the start, and \S+ after epoch (\d)", capsys.readouterr().out)
    assert first[0] == extended[0] and (first[1], extended[1]) == ("1", "2")
    with pytest.raises(ValueError, match="another epochs"):
        train(recipe)


def test_tensorboard_gets_curves_and_audio(recipe):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = events.EventAccumulator(str(train(replace(recipe, epochs=1)).with_name("tensorboard"))).Reload()
    assert [event.step for event in board.Scalars("validation_loss")] == [0, 1]
    assert {"loss_step", "gain"} < set(board.Tags()["scalars"])
    assert [len(board.Audio(f"clip 1/{name}")) for name in ("mixture", "target", "output")] == [1, 1, 2]


def test_a_non_finite_step_is_dropped(recipe, tmp_path):
    class Poison(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == 1:
                batch.target[0, 9] = torch.nan

    assert parameters(last(train(recipe, [Poison()]))).isfinite().all()
    with (tmp_path / "run/logs/version_0/metrics.csv").open() as log:
        assert [float(row["skipped"]) for row in csv.DictReader(log) if row["skipped"]] == [1, 0]


def test_fine_tuning_on_ones_own_data_in_mixed_precision(recipe, tmp_path):
    room = Room((5, 4, 3), 0.2)
    for index, azimuth in enumerate((40, 120)):
        write(tmp_path / f"speech/{index}/a.flac", 0.05 * voices(2)[index, None], subtype="PCM_16")
        write(tmp_path / f"rooms/office/{azimuth}.wav", room.responses(LINE, [room.place(azimuth, 1)], RATE)[0])
    write(tmp_path / "noise/fan.wav", synthetic_noise(9000, np.random.default_rng(0))[None], rate=48_000)
    folders = {
        name: str(tmp_path / folder)
        for name, folder in (("speech", "speech"), ("noise", "noise"), ("measured", "rooms"))
    }
    own = replace(recipe, array=LINE_SPEC, init="shipped", widths=Recipe().widths, batch_size=2, epochs=1, **folders)
    weights = last(train(replace(own, precision="bf16-mixed")))
    assert 0 < (parameters(weights) - parameters(None)).abs().max() < 0.01
    assert str(tmp_path).encode() not in weights.read_bytes()


def test_the_causal_network_trains_from_the_one_for_clips(recipe):
    start = train(recipe)
    weights = train(replace(recipe, task="stream", init=str(start), out=f"{recipe.out}/stream", batch_size=2))
    before, after = load_network(start), load_network(last(weights), "stream")
    assert not any(map(torch.equal, before.parameters(), after.parameters()))
    assert Extractor(LINE).stream(60, weights=weights).push(torch.randn(4, 5000)).isfinite().all()


def test_the_localizer_learns_from_noise_and_is_tuned_with_the_extractor(recipe, scenes):
    def loss(network):
        with torch.no_grad():
            return sum(DirectionsTraining(network, 1, 1)(scenes[index])[0] for index in range(500, 503))

    torch.manual_seed(recipe.seed)
    before = loss(LocalizerNetwork((8, 16, 8)))
    sizes = {"epochs": 1, "steps_per_epoch": 150, "validation_batches": 6}
    start = train(replace(recipe, task="directions", widths=[8, 16, 8], learning_rate=0.02, **sizes))
    assert loss(Localizer(LINE, weights=start).network) < 0.8 * before
    tuned = last(train(replace(recipe, task="joint", localizer_init=str(start), epochs=1, out=f"{recipe.out}/joint")))
    separator = Separator(LINE, weights=tuned, localizer_weights=tuned.with_name("directions.safetensors"))
    assert not torch.equal(separator.localizer.network.head.weight, Localizer(LINE, weights=start).network.head.weight)


def test_training_towards_the_direct_sound_from_ogg_files(recipe, tmp_path):
    for index, voice in enumerate(voices(2)):
        write(tmp_path / f"{index}/a.ogg", 0.05 * voice[None], subtype="VORBIS")
    weights = train(replace(recipe, speech=[str(tmp_path / "0"), str(tmp_path / "1")], dereverb=True, epochs=1))
    assert Extractor(LINE, weights=weights, dereverb=True).network.direct


@pytest.mark.parametrize("task", ["pilot", "stream"])
def test_a_recogniser_steers_training(recipe, tmp_path, task):
    whisper = pytest.importorskip("transformers.models.whisper")
    from torchiva.training.recogniser import Recogniser

    sizes = {f"{part}coder_{name}": size for part in ("en", "de") for name, size in (("layers", 1), ("ffn_dim", 8))}
    model = whisper.WhisperForConditionalGeneration(whisper.WhisperConfig(d_model=12, **sizes))
    model.save_pretrained(tmp_path / "whisper")
    plain = replace(recipe, task=task, epochs=1)
    listening = replace(plain, recogniser=str(tmp_path / "whisper"), out=str(tmp_path / "listening"))
    without, steered = (load_file(last(train(each))) for each in (plain, listening))
    assert without.keys() == steered.keys() and not torch.equal(without["head.weight"], steered["head.weight"])

    voice, distance = voices(1)[:1], Recogniser(listening.recogniser, torch.float32).distance
    slightly, badly = (distance(voice + level * torch.randn_like(voice), voice) for level in (0.003, 1))
    assert distance(4 * voice, voice) < slightly < badly


def test_the_cnn_learns_ones_own_array_and_is_fine_tuned_through_the_separator(recipe):
    recipe = replace(recipe, task="localizer", array="linear:2:0.05", widths=[8, 16], resolution=30, longest_rt60=0.15)
    start = train(replace(recipe, epochs=1, steps_per_epoch=120, batch_size=3, learning_rate=0.03))
    network, array = load_localizer(start), MicArray.linear(2, 0.05)
    bank = RoomBank(Path(recipe.cache), recipe.rooms, 0, array, recipe.longest_rt60)
    assert LocalizerTraining(network, 1, 1)(PhaseMaps(bank, network, 9, seed=5)[0])[1]["accuracy"].mean() > 0.6
    tuned = train(
        replace(recipe, task="informed", epochs=1, init=str(start), out=f"{recipe.out}/informed", batch_size=2)
    )
    assert not torch.equal(InformedIVA(array, weights=last(tuned)).network.head.weight, network.head.weight)


def test_two_processes_equal_one_with_twice_the_steps_summed(recipe, tmp_path):
    recipe = replace(recipe, epochs=1, rooms=1)
    (tmp_path / "mine.yaml").write_text("\n".join(f"{k}: {v}" for k, v in vars(recipe).items() if v is not None))
    command = [f"{sys.prefix}/bin/torchiva-train", "mine.yaml", "devices=2", "out=two"]
    assert (
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.count("Weights:") == 1
    )
    torch.manual_seed(recipe.seed)
    start = torch.nn.utils.parameters_to_vector(MaskNetwork(WIDTHS, 2).parameters())
    one, two = (
        parameters(last(train(replace(recipe, accumulate=2)))),
        parameters(tmp_path / "two/last/pilot.safetensors"),
    )
    assert (one - two).norm() < 0.1 * (one - start).norm()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "noise, speech"),
        (["localizer", "array=null"], "array="),
        (["informed", "speech=null", "array=linear:4:0.05"], "fit only"),
        (["speech"], "needs speech="),
        (["speech", "speech=nowhere"], "no WAV, FLAC or Ogg files"),
        (["noise", "epoch=3"], "epoch"),
        (["noise", "epochs=many"], "epochs"),
        (["noise", "epochs=0"], "positive"),
        (["noise", "measured=rooms"], "array="),
        (["noise", "workers=-1"], "workers must be from 0"),
        (["noise", "learning_rate=.inf"], "positive"),
        (["noise", "seconds=[3,600]"], "up to 30"),
        (["noise", "precision=half"], "Precision 'half' is invalid"),
        (["noise", "accelerator=tpu"], "accelerator=tpu"),
        (["localizer", "speech=voices"], "cannot use speech"),
        (["mixtures", "mixtures=a.csv", "noise=fans"], "add speech="),
        (["mixtures", "mixtures=a.csv"], "a.csv"),
        (["joint", "speech=null", "localizer_init=mine"], "no weights file at mine"),
    ],
)
def test_bad_settings(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
