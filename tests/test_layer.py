"""The modules as layers of somebody else's model."""

import copy

import pytest
import torch
from support import BOARD, LINE, RATE, error, gain, plane_wave, voices

from torchiva import AuxIVA, Extractor, InformedIVA, Localizer, MicArray, Separator
from torchiva.metrics import si_sdr

WIDE = MicArray.circular(4, 0.4)


def two_talkers(array, seconds=2.0, azimuths=(60, 130)):
    """The mixture (mic, time), and the first talker at the first microphone."""
    first, second = (plane_wave(v, array.positions, a) for v, a in zip(voices(seconds), azimuths, strict=True))
    return first + second + 0.01 * torch.randn_like(first), first[0]


def learned(array=BOARD):
    return MicArray(torch.nn.Parameter(array.positions[:, :2].float()))


@pytest.mark.parametrize("follow", [False, True])
@torch.no_grad()
def test_items_with_their_own_positions_equal_their_own_runs(follow):
    arrays = [BOARD, LINE, WIDE]
    clips = torch.stack([two_talkers(array, 1)[0] for array in arrays])
    positions, azimuths = torch.stack([array.positions for array in arrays]), torch.tensor([60.0, 300, 130])
    together = Extractor(LINE)(clips, azimuths, follow=follow, positions=positions)
    for array, clip, azimuth, speech in zip(arrays, clips, azimuths, together, strict=True):
        assert error(speech, Extractor(array)(clip, azimuth, follow=follow)) < 1e-3


@torch.no_grad()
def test_talkers_are_found_with_each_item_s_positions():
    turned = MicArray(BOARD.positions.roll(1, 0))
    clips = torch.stack([two_talkers(array)[0] for array in (BOARD, turned)])
    positions = torch.stack([BOARD.positions, turned.positions])
    located = Localizer(LINE).locate(clips, 2, positions=positions)
    assert (located.sort().values - torch.tensor([60, 130])).abs().max() < 4
    assert (Extractor(LINE).analyze(clips, 55, positions=positions).azimuth - 60).abs().max() <= 2
    assert error(Separator(LINE)(clips, 1, positions=positions).speech[1], Separator(turned)(clips[1], 1).speech) < 1e-3


@pytest.mark.parametrize(
    ("module", "positions", "message"),
    [
        (Extractor, torch.zeros(2, 3, 3), r"positions of shape \(\.\.\., 4, 2 or 3\)"),
        (Extractor, BOARD.positions.expand(3, -1, -1), r"positions with the batch shape \(2,\)"),
        (Extractor, 1000 * BOARD.positions, "must be in metres"),
        (lambda _: Separator(None), BOARD.positions, "make it with one"),
    ],
)
def test_bad_positions_are_named(module, positions, message):
    with pytest.raises(ValueError, match=message):
        module(BOARD)(torch.randn(2, 4, 900), 2, positions=positions)


@pytest.mark.parametrize("array", [BOARD, WIDE])
def test_the_gradient_of_positions_is_the_true_one(array):
    clip, extractor = two_talkers(array, 0.3)[0].double(), Extractor(array).double().requires_grad_(False)

    def energy(positions):
        return extractor(clip[None], 60, elevation=0, positions=positions).square().mean()

    assert torch.autograd.gradcheck(
        energy, array.positions[None].clone().requires_grad_(), eps=1e-9, rtol=1e-2, fast_mode=True
    )


@pytest.mark.parametrize("module", [Extractor, Localizer, Separator])
def test_a_parameter_in_an_array_trains_with_the_module(module):
    array, clip = learned(), two_talkers(BOARD, 1)[0]
    layer, fixed = module(array), module(BOARD)
    call = {Extractor: lambda m: m(clip, 60), Localizer: lambda m: m(clip), Separator: lambda m: m(clip, 1).speech}
    assert sum(parameter is array.learned for parameter in layer.parameters()) == 1
    output = call[module](layer)
    assert error(output, call[module](fixed)) < 1e-3
    output.square().sum().backward()
    torch.optim.Adam(layer.parameters(), 1e-3).step()
    assert (layer.array.positions - BOARD.positions)[:, :2].abs().max() == pytest.approx(1e-3, rel=0.01)


def test_learned_positions_are_copied_moved_and_stored():
    extractor, clip = Extractor(learned()), two_talkers(BOARD, 0.3)[0]
    twin, restored = copy.deepcopy(extractor), Extractor(learned())
    twin.positions.data[0] += 0.01
    assert error(extractor.array.positions, BOARD.positions) < 1e-6
    restored.load_state_dict(twin.state_dict(), assign=True)
    restored.load_state_dict(Extractor(BOARD).state_dict())  # which has no positions
    assert error(restored(clip, 60), Extractor(MicArray(twin.array.positions))(clip, 60)) < 1e-3
    assert not restored.stream(60).push(clip).requires_grad
    assert restored.double().array.learned.dtype == torch.float64
    assert restored.to("meta")(clip.to("meta"), 60).is_meta and restored.array.learned.is_meta


def test_what_locate_returns_can_be_extracted():
    mixture, target = two_talkers(BOARD)
    clips, localizer, extractor = torch.stack([mixture, 0 * mixture]), Localizer(BOARD), Extractor(BOARD)
    talkers = localizer.analyze(clips)
    assert talkers.azimuth.shape == (2, 2) and talkers.azimuth[1].isnan().all()
    speech = extractor(clips, talkers.azimuth, elevation=talkers.elevation)
    assert gain(speech[0, talkers.azimuth[0].argmin()], mixture, target) > 12 and not speech[1].any()
    speech.square().sum().backward()
    assert localizer.network.head.weight.grad.isfinite().all() and localizer.network.head.weight.grad.any()
    assert extractor(clips[1], localizer.locate(clips[1])).shape == (0, 2 * RATE)
    nobody = extractor.analyze(two_talkers(BOARD, 1, (0, 130))[0], torch.tensor(torch.nan))
    assert nobody.presence == 0 and not (nobody.speech.any() or nobody.filters.any() or nobody.pilot.any())


@pytest.mark.parametrize("module", [Extractor, Localizer, Separator, InformedIVA])
def test_a_new_module_is_in_training_mode(module):
    assert all(part.training for part in module(LINE).modules())


def test_the_mode_does_not_change_the_result():
    informed, clip = InformedIVA(LINE, hard=False), two_talkers(LINE, 0.5)[0]
    assert torch.equal(informed(clip, 60), informed.eval()(clip, 60))


def test_a_separator_saves_both_networks(tmp_path):
    separator, files = Separator(BOARD), (tmp_path / "extractor.safetensors", tmp_path / "localizer.safetensors")
    for module in (separator.extractor, separator.localizer):
        module.network.head.bias.data += 1
    separator.save(*files)
    torch.testing.assert_close(Separator(BOARD, RATE, *files).state_dict(), separator.state_dict())


def test_torch_func_gives_the_gradients_of_autograd():
    extractor, clip = Extractor(learned()), two_talkers(BOARD, 0.5)[0]
    parameters = dict(extractor.named_parameters())

    def loss(parameters):
        return torch.func.functional_call(extractor, parameters, (clip, 60)).square().mean()

    found = torch.func.grad(loss)({name: value.detach() for name, value in parameters.items()})
    loss(parameters).backward()
    assert all(error(found[name], parameters[name].grad) < 2e-2 for name in ("positions", "network.head.weight"))

    def power(x):
        return AuxIVA(2)(x).abs().square().sum()

    x = torch.randn(2, 5, 30, dtype=torch.complex64, requires_grad=True)
    assert error(torch.func.grad(power)(x), torch.autograd.grad(power(x), x)[0]) < 1e-3


def test_an_exported_program_is_saved_and_runs_on_other_input(tmp_path):
    extractor, clips = Extractor(BOARD), two_talkers(BOARD, 1)[0].chunk(2, -1)
    extractor.network.passes = 1  # which is quicker to trace
    program = torch.export.export(extractor, (clips[0].clone(), torch.tensor(60.0)))
    torch.export.save(program, tmp_path / "front.pt2")
    inputs = clips[1].clone(), torch.tensor(130.0)
    assert error(torch.export.load(tmp_path / "front.pt2").module()(*inputs), extractor(*inputs)) < 1e-3


def test_descent_recovers_most_of_what_positions_5_mm_wrong_lose():
    truth = MicArray.linear(3, 0.02)
    start = truth.positions[:, :2] + 0.005 * torch.tensor([[0.6, 0.8], [-1, 0], [-0.6, -0.8]])
    extractor = Extractor(MicArray(torch.nn.Parameter(start.float())))
    extractor.network.requires_grad_(False)

    def mean_gain(module, pairs, seconds):
        mixtures, targets = map(torch.stack, zip(*(two_talkers(truth, seconds, pair) for pair in pairs), strict=True))
        speech = module(mixtures, torch.tensor(pairs)[:, 0], elevation=0)
        return (si_sdr(speech, targets) - si_sdr(mixtures[:, 0], targets)).mean()

    unseen = [(50, 85), (130, 95)]
    with torch.no_grad():
        best, wrong = (mean_gain(module, unseen, 1) for module in (Extractor(truth), extractor))
    optimizer = torch.optim.Adam([extractor.positions], 7e-4)
    for azimuth in (40, 120, 80, 140, 60, 100) * 3:
        optimizer.zero_grad()
        (-mean_gain(extractor, [(azimuth, azimuth + (35 if azimuth < 90 else -35))], 1)).backward()
        torch.nn.utils.clip_grad_norm_(extractor.positions, 1)
        optimizer.step()
    recovered = mean_gain(extractor, unseen, 1)
    assert best - wrong > 3 and recovered - wrong > 0.6 * (best - wrong)
