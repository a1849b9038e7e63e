"""The pure step, and the streams that share it in a batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BOARD, LINE, RATE, error, through

from torchiva import Extractor
from torchiva.core.branches import when, without_looking
from torchiva.core.replacement import replacing
from torchiva.networks.history import History
from torchiva.networks.steered import Cells, Steering
from torchiva.primitives import unfused, whitening
from torchiva.primitives.packed import solve_packed
from torchiva.streaming.batch import StreamBatch
from torchiva.streaming.flat import FlatStep


def test_same_length_is_the_same_samples_late(scene):
    clip, stream = scene.mixture[:, :RATE], Extractor(LINE).stream(60)
    chunks = clip.split([0, 1, 159, 700, RATE - 860], -1)
    parts = [stream.push(chunk, same_length=True) for chunk in chunks]
    assert [len(part) for part in parts] == [chunk.shape[-1] for chunk in chunks]
    assert error(torch.cat([*parts, stream.flush()])[stream.latency :], through(stream, clip)) < 1e-5


@pytest.mark.parametrize("fault", ["reversed", "hiss", "dead"])
def test_a_fault_is_found_soon_though_the_tests_were_resting(lively, fault):
    stream, (before, after, _) = Extractor(BOARD).stream(60, 15), lively.mixture.tensor_split([24_000, 56_000], -1)
    stream.push(before)
    assert stream.state["learned.monitor.choice.rest"] > 25 + stream.state["learned.monitor.waited"]
    faulty = {"reversed": -after[2], "hiss": after[2].std() * torch.randn_like(after[2]), "dead": 0 * after[2]}[fault]
    stream.push(after.index_copy(0, torch.tensor([2]), faulty[None]))
    assert (stream.polarity * stream.usable).tolist() == [1, 1, -(fault == "reversed"), 1]


def test_gradients_may_start_in_the_middle_of_a_stream(scene):
    stream, chunk = Extractor(LINE).stream(60), scene.mixture[:, 4000:8000].clone().requires_grad_()
    stream.push(scene.mixture[:, :4000]).mul_(2)
    stream.push(chunk)
    stream.push(scene.mixture[:, 8000:12_000])[-1000:].square().sum().backward()
    assert chunk.grad.isfinite().all() and chunk.grad.any()


@pytest.mark.parametrize("follow", [False, True])
def test_streams_that_join_and_leave_give_what_they_would_alone(lively, device, follow):
    extractor, size = Extractor(BOARD).to(device), 512
    clips = {name: lively.mixture[:, RATE * index :].clone().to(device) for index, name in enumerate("abcd")}
    clips["c"][1] = 0
    plans = {"a": (0, 30, 60, None), "b": (3, 42, 170, 15), "c": (6, 42, 60, None), "d": (7, 25, 170, None)}
    batch, alone = StreamBatch(extractor.stream(0, follow=follow)), {}
    outputs, expected = ({name: [] for name in plans} for _ in range(2))
    for tick in range(43):
        for name, (first, last, azimuth, elevation) in plans.items():
            if tick == first:
                batch.join(name, azimuth, elevation)
                alone[name] = extractor.stream(azimuth, elevation, follow=follow)
            if tick == last:
                stream = alone.pop(name)
                assert batch.presence(name) == pytest.approx(float(stream.presence), abs=1e-3)
                assert batch.angles(name) == pytest.approx((float(stream.azimuth), float(stream.elevation)), abs=0.1)
                outputs[name].append(batch.leave(name))
                expected[name].append(stream.flush())
        if tick == 20:
            batch.aim("b", 60), alone["b"].aim(60)
        chunks = {name: clips[name][:, tick * size :][:, :size] for name in alone if (name, tick) != ("a", 12)}
        for name, samples in batch.push(chunks).items():
            outputs[name].append(samples)
            expected[name].append(alone[name].push(chunks[name]))
    assert not batch and all(error(torch.cat(outputs[name]), torch.cat(expected[name])) < 1e-3 for name in plans)


def test_a_batch_names_the_stream_that_it_refuses_and_stays_as_it_was(scene):
    batch, chunk = StreamBatch(Extractor(LINE).stream(0)), scene.mixture[:, :2000]
    batch.join("good", 60), batch.join("bad", 130)
    for call, message in [
        (lambda: batch.push({"good": chunk, "bad": chunk * torch.nan}), "stream 'bad': .*NaN"),
        (lambda: batch.push({"good": chunk, "bad": chunk[None]}), r"stream 'bad': .*\(channel, time\)"),
        (lambda: batch.push({"good": chunk, "other": chunk}), "no stream named 'other'"),
        (lambda: batch.join("good", 0), "already"),
        (lambda: batch.join("other", 0, 100), "elevation"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    output = batch.push({"good": chunk}, same_length=True)["good"]
    assert len(batch) == 2 and error(output, Extractor(LINE).stream(60).push(chunk, same_length=True)) < 1e-5


@pytest.mark.parametrize("replacements", [{}, {when: without_looking}], ids=["skipping", "as on a GPU"])
def test_the_flat_step_is_pure_and_zeros_start_a_stream_at_any_time(lively, replacements):
    extractor, clip = Extractor(BOARD), lively.mixture[:, RATE : RATE + 14 * 768]
    step, direction = FlatStep(extractor.stream(0), 768), torch.tensor([[60, torch.nan], [170, 15]])
    (recent, learned), parts = (torch.zeros(2, size) for size in step.state_sizes), []
    with replacing(replacements):
        for index, chunk in enumerate(clip.split(768, -1)):
            if index == 3:
                recent[1], learned[1] = 0, 0
            before = torch.cat([recent, learned], 1)
            outputs = step(chunk.expand(2, -1, -1), direction, recent, learned)
            assert torch.equal(torch.cat([recent, learned], 1), before)
            recent, learned, parts = outputs.next_recent, outputs.next_learned, [*parts, outputs.speech]
    early, late = torch.cat(parts, 1)
    assert error(early, extractor.stream(60).push(clip, same_length=True)) < 1e-3
    assert error(late[3 * 768 :], extractor.stream(170, 15).push(clip[:, 3 * 768 :], same_length=True)) < 1e-3


@given(st.integers(1, 9), st.sampled_from([1, 63, 64, 130]))
def test_the_hermitian_kernels_equal_their_plain_forms(size, bins):
    roots, columns = torch.randn(2, bins, size, 3 * size, dtype=torch.complex64), torch.randn(2, size, 2, bins)
    matrices = roots @ roots.mH
    packed = (matrices.real + matrices.imag).movedim(1, -1)
    solution = torch.linalg.solve(matrices, torch.view_as_complex(columns.movedim(-1, 1).contiguous()))
    fused = solve_packed(packed, columns), whitening(matrices)
    with unfused():
        plain = solve_packed(packed, columns), whitening(matrices)
    assert error(plain[0], torch.view_as_real(solution).movedim(1, -1)) < 1e-4
    assert all(error(*pair) < 1e-4 for pair in zip(fused, plain, strict=True))


def test_the_steered_response_is_the_same_with_and_without_its_table():
    planes, weights, responses = torch.randn(2, 513, 8, 3), torch.rand(2, 512, 3), []
    for table, batch in [(True, 2), (True, 1), (False, 2), (False, 1)]:
        usable = torch.tensor([[True, False, True, True]] * batch)
        steering = Steering.of(BOARD.positions.float()[None], usable, BOARD.grid.points, 15.625, table)
        responses.append(Cells(planes, steering, History()).response(weights)[0])
    assert all(error(response, responses[0]) < 1e-5 for response in responses[1:])
