"""What users stored with version 0.2.0 still opens. That version wrote the files in `released/`, from tiny networks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import LINE, error

from torchiva import Extractor, InformedIVA, Localizer, MicArray, Separator
from torchiva.cli.demo import CLIP
from torchiva.io.audio import read_audio
from torchiva.networks.mask import MaskNetwork
from torchiva.weights import load_network

FOLDER = Path(__file__).with_name("released")
CLIPPED = read_audio(CLIP)[0][:4, 16_000:28_000]
EXPECTED = load_file(FOLDER / "outputs.safetensors")  # every fourth sample


def through(stream):
    return torch.cat([stream.push(CLIPPED), stream.flush()])


def informed():
    return InformedIVA(LINE, weights=FOLDER / "localizer.safetensors", hard=False, threshold=0)


def untrained(**settings):
    return MaskNetwork((4, 4, 4, 4), 2, **settings)


def test_weights_of_format_1_give_the_same_output():
    extractor = Extractor(LINE, weights=FOLDER / "pilot.safetensors")
    assert error(extractor(CLIPPED, 60)[::4], EXPECTED["pilot"]) < 1e-3
    assert error(through(extractor.stream(60, weights=FOLDER / "stream.safetensors"))[::4], EXPECTED["stream"]) < 1e-3
    assert error(informed()(CLIPPED, 60)[::4], EXPECTED["localizer"]) < 1e-3


def test_they_survive_being_saved_again(tmp_path):
    Extractor(LINE, weights=FOLDER / "pilot.safetensors").save(tmp_path / "again.safetensors")
    again = Extractor(LINE, weights=tmp_path / "again.safetensors")
    assert error(again(CLIPPED, 60)[::4], EXPECTED["pilot"]) < 1e-3


def test_state_dicts_in_a_checkpoint_load_strictly():
    checkpoint = torch.load(FOLDER / "checkpoint.pt", weights_only=False)
    extractor, separator, live = (
        Extractor(LINE, weights=untrained()),
        Separator(LINE, weights=untrained()),
        untrained(live=True),
    )
    modules = {"Extractor": extractor, "Separator": separator, "stream": live, "InformedIVA": informed()}
    for name, module in (modules | {"Localizer": Localizer(LINE), "blind": Separator(None)}).items():
        torch.nn.ModuleDict({"front": module}).load_state_dict({f"front.{k}": v for k, v in checkpoint[name].items()})
    for each in (extractor, separator.extractor):
        assert error(each(CLIPPED, 60)[::4], EXPECTED["pilot"]) < 1e-3
    assert error(through(extractor.stream(60, weights=live))[::4], EXPECTED["stream"]) < 1e-3
    assert len(separator.localizer.locate(read_audio(CLIP)[0][:4])) == 2


def test_a_pickled_array_works():
    array, noise = torch.load(FOLDER / "checkpoint.pt", weights_only=False)["array"], torch.randn(6, 4000)
    assert torch.equal(Extractor(array)(noise, 60), Extractor(MicArray.preset("respeaker-usb"))(noise, 60))


def test_they_are_not_taken_to_dereverberate():
    assert not load_network(FOLDER / "pilot.safetensors").direct
    with pytest.raises(ValueError, match="keep the room's reverberation"):
        Extractor(LINE, weights=FOLDER / "pilot.safetensors", dereverb=True)
