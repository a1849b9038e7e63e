"""Live extraction: samples in, samples out."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map, tree_unflatten

from torchiva.core.checks import check_size
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_waveform
from torchiva.networks.mask import MaskNetwork
from torchiva.streaming.adaptation import Adaptation
from torchiva.streaming.direction import Direction
from torchiva.streaming.steering import Steerer
from torchiva.streaming.step import Step, StepState

MIN_LATENCY, DEFAULT_LATENCY, MAX_LATENCY = 0.004, 0.032, 2.0  # seconds
MAX_SIZE = 16**2 * 48_000  # microphones squared, times the sample rate, that one core keeps up with


class StreamState(dict[str, Any]):
    """All that a stream remembers, as tensors and numbers by name. It is never changed in place."""

    def detach(self) -> StreamState:
        """The same state, cut from the autograd graph, for truncated backpropagation."""
        return StreamState({name: part.detach() if isinstance(part, Tensor) else part for name, part in self.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as a plain mapping, which `torch.load` accepts."""
        return OrderedDict, (), None, None, iter(self.items())


class Stream:
    """What `Extractor.stream` returns. The parts from `push` and `flush`, joined, line up with the input.

    The first chunk sets the batch shape, precision and device.

    Attributes:
        latency: The most samples that are ever held back.
        stated: The direction as it was last given.

    >>> from torchiva import Extractor
    >>> stream = Extractor(MicArray.linear(4, 0.08)).stream(60)
    >>> [len(part) for part in (stream.push(torch.randn(4, 300)), stream.push(torch.randn(4, 300)), stream.flush())]
    [0, 88, 512]
    """

    def __init__(
        self,
        network: MaskNetwork,
        array: MicArray,
        sample_rate: int,
        azimuth: float | Tensor,
        elevation: float | Tensor | None,
        latency: float,
        follow: bool = False,
    ) -> None:
        if not MIN_LATENCY <= latency <= MAX_LATENCY:
            raise ValueError(f"expected a latency of {MIN_LATENCY} to {MAX_LATENCY} seconds, but got {latency}")
        if network.priors is None:
            raise ValueError("a stream needs a network that was made for streams, with live=True")
        if array.is_ambisonic:
            raise ValueError("a stream cannot take ambisonics: extract it as a clip or a file")
        check_size(len(array), sample_rate, MAX_SIZE, "a stream")
        self.network, self.array, self.sample_rate, self.follow = network, array, sample_rate, follow
        self.latency = int(latency * sample_rate + 1e-6)
        self.stated, self._batch, self._received = Direction.unknown(array), torch.Size(), 0
        self._state: StepState | None = None
        self._parameters = list(network.parameters())
        self.aim(azimuth, elevation)

    def aim(self, azimuth: float | Tensor, elevation: float | Tensor | None = None) -> None:
        """Turn to a new direction. Small turns follow a moving talker, and a large one starts afresh.

        With no `elevation`, the stream keeps the one that it was given, or goes on searching.
        """
        self.stated = self.stated.turned(self.array, azimuth, elevation, self._batch if self._state else None)
        if self._state:
            self._direction = self.stated.flat(self._state.history, self._batch)

    def push(self, chunk: Tensor, same_length: bool = False) -> Tensor:
        """Take the next samples (..., channel, time), and return those (..., time) that are now finished.

        If the chunk is refused, the stream is as it was.

        Args:
            same_length: Return as many samples as were given, as an audio callback must. They are `latency` late.
        """
        flat, batch = flatten_waveform(chunk, self.array, self.sample_rate)[0], chunk.shape[:-2]
        if self._state is None:
            self._state = self._start(flat, batch)
        held = self._state.history
        if (self._batch, held.dtype, held.device) != (batch, flat.dtype, flat.device):
            raise ValueError(
                f"this stream has the batch shape {tuple(self._batch)}, in {held.dtype} on {held.device}, "
                f"but got {tuple(batch)}, in {flat.dtype} on {flat.device}"
            )
        return self._run(flat, self._state, same_length).to(chunk.dtype)

    def flush(self) -> Tensor:
        """Return the samples (..., time) that are still held back. The next `push` starts a new stream."""
        if self._state is None:
            return torch.empty(*self.stated.azimuth.shape, 0, device=self.network.head.weight.device)
        history = self._state.history
        rest, self._state = self._run(history.new_zeros(*history.shape[:2], self.latency), self._state), None
        return rest

    def step_for(self, like: Tensor, longest: int | None = None) -> Step:
        """The pure step that this stream runs, on pieces with the precision and device of `like`."""
        positions, steerer = self.array.centred(like.new_empty(1)), None
        if self.stated.searching or self.follow:
            steerer = Steerer(positions, self.array.grid, self.sample_rate, self.follow)
        return Step(Adaptation(self.network, positions, self.sample_rate, steerer=steerer), self.latency, longest)

    @property
    def presence(self) -> Tensor:
        """(...), the probability that the target spoke in the last half second."""
        if self._state is None:
            return torch.zeros(self.stated.azimuth.shape)
        return self._state.presence.reshape(self._batch)

    @property
    def azimuth(self) -> Tensor:
        """(...), where the stream is aimed now, in degrees from 0 to 360."""
        return self._angles()[..., 0] % 360

    @property
    def elevation(self) -> Tensor:
        """(...), in degrees, as given or as found so far."""
        return self._angles()[..., 1]

    @property
    def usable(self) -> Tensor:
        """(..., mic), false for the channels that are left out now."""
        if self._state is None:
            return torch.ones(*self.stated.azimuth.shape, len(self.array), dtype=torch.bool)
        return self._state.learned.monitor.choice.usable.reshape(*self._batch, -1).clone()

    @property
    def polarity(self) -> Tensor:
        """(..., mic), -1 for the channels that are reversed, and are being corrected."""
        if self._state is None:
            return self.usable.float()
        return self._state.learned.monitor.record.sign.reshape(*self._batch, -1).clone()

    @property
    def state(self) -> StreamState | None:
        """None until the first chunk. It can be kept, saved, put back, or replaced by its `detach()`."""
        if self._state is None:
            return None
        parts = {keystr(path)[1:]: part for path, part in tree_flatten_with_path(self._state)[0]}
        return StreamState(parts, batch=tuple(self._batch), received=self._received)

    @state.setter
    def state(self, state: Mapping[str, Any] | None) -> None:
        self._state = None
        if state is None:
            return
        fresh, layout = tree_flatten_with_path(self._start(state["history"], torch.Size(state["batch"])))
        parts = [state.get(keystr(path)[1:]) for path, _ in fresh]
        if any(part is None or part.shape != own.shape for part, (_, own) in zip(parts, fresh, strict=True)):
            raise ValueError("the state is from a stream with another array, rate, latency or way of aiming")
        self._state, self._received = tree_unflatten(parts, layout), state["received"]

    def _angles(self) -> Tensor:
        if self._state is None:
            return self.stated.angles
        return self._state.angles(self._direction).reshape(*self._batch, 2)

    def _start(self, like: Tensor, batch: torch.Size) -> StepState:
        self._direction, self._step = self.stated.flat(like, batch), self.step_for(like)
        self._batch, self._received = batch, 0
        return self._step.start(batch.numel())

    def _run(self, flat: Tensor, state: StepState, same_length: bool = False) -> Tensor:
        inputs = flat, state.history, state.kernels, self._direction, self._step.adaptation.positions, *self._parameters
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            if state.history.is_inference():
                state = tree_map(torch.clone, state)
            output, self._state = self._step.run(flat, self._direction, state, self._received)
        else:
            with torch.inference_mode():  # which makes each operator quicker
                output, self._state = self._step.run(flat, self._direction, state, self._received)
        early = 0 if same_length else max(0, self.latency - self._received)
        self._received += flat.shape[-1]
        output = output[:, early:].clone()  # an ordinary tensor again
        return output.view(self._batch + output.shape[1:])
