"""Live extraction: samples in, samples out."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from torchiva.core.checks import check_size
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_angle, flatten_waveform
from torchiva.networks.mask import MaskNetwork
from torchiva.streaming.adaptation import Adaptation
from torchiva.streaming.live_filter import LiveFilter, LiveState
from torchiva.streaming.steering import Steerer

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
        self._searching, self._stated = array.grid.rank > 1, (torch.zeros(()), torch.zeros(()))
        self._state: LiveState | None = None
        self._batch = torch.Size()
        self.aim(azimuth, elevation)

    def aim(self, azimuth: float | Tensor, elevation: float | Tensor | None = None) -> None:
        """Turn to a new direction. Small turns follow a moving talker, and a large one starts afresh.

        With no `elevation`, the stream keeps the one that it was given, or goes on searching.
        """
        rise = self._stated[1] if elevation is None else elevation
        pair = torch.broadcast_tensors(*(torch.as_tensor(angle).cpu() for angle in (azimuth, rise)))
        like, batch = torch.empty(0, dtype=torch.float64), pair[0].shape if self._state is None else self._batch
        flatten_angle(pair[0], batch, like, "azimuth"), flatten_angle(pair[1], batch, like, "elevation")
        self._stated = self.array.in_front(pair[0].to(like)), torch.as_tensor(rise).cpu()
        self._searching &= elevation is None
        self._angles: Tensor | None = None

    def push(self, chunk: Tensor) -> Tensor:
        """Take the next samples (..., channel, time), and return those (..., time) that are now finished.

        If the chunk is refused, the stream is as it was.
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
        return self._run(flat, self._state).to(chunk.dtype)

    def flush(self) -> Tensor:
        """Return the samples (..., time) that are still held back. The next `push` starts a new stream."""
        if self._state is None:
            return torch.empty(*self._stated[0].shape, 0, device=self.network.head.weight.device)
        history = self._state.history
        rest, self._state = self._run(history.new_zeros(*history.shape[:2], self.latency), self._state), None
        return rest

    @property
    def presence(self) -> Tensor:
        """(...), the probability that the target spoke in the last half second."""
        if self._state is None:
            return torch.zeros(self._stated[0].shape)
        return self._state.learned.presence.detach().sigmoid().reshape(self._batch)

    @property
    def azimuth(self) -> Tensor:
        """(...), where the stream is aimed now, in degrees from 0 to 360."""
        return self._aimed(0) % 360

    @property
    def elevation(self) -> Tensor:
        """(...), in degrees, as given or as found so far."""
        return self._aimed(1)

    @property
    def usable(self) -> Tensor:
        """(..., mic), false for the channels that are left out now."""
        if self._state is None:
            return torch.ones(*self._stated[0].shape, len(self.array), dtype=torch.bool)
        return self._state.learned.target.key[:, 2:].bool().reshape(*self._batch, -1)

    @property
    def polarity(self) -> Tensor:
        """(..., mic), -1 for the channels that are reversed, and are being corrected."""
        return (
            self.usable.float() if self._state is None else self._state.learned.monitor.sign.reshape(*self._batch, -1)
        )

    @property
    def state(self) -> StreamState | None:
        """None until the first chunk. It can be kept, saved, put back, or replaced by its `detach()`."""
        if self._state is None:
            return None
        parts = {keystr(path)[1:]: part for path, part in tree_flatten_with_path(self._state)[0]}
        return StreamState(parts, batch=tuple(self._batch))

    @state.setter
    def state(self, state: Mapping[str, Any] | None) -> None:
        if state is None:
            self._state = None
            return
        fresh, layout = tree_flatten_with_path(self._start(state["history"], torch.Size(state["batch"])))
        parts = [state.get(keystr(path)[1:]) for path, _ in fresh]
        pairs = zip(parts, fresh, strict=True)
        if any(part is None or getattr(part, "shape", 0) != getattr(own, "shape", 0) for part, (_, own) in pairs):
            self._state = None
            raise ValueError("the state is from a stream with another array, rate, latency or way of aiming")
        self._state = tree_unflatten(parts, layout)

    def _aimed(self, index: int) -> Tensor:
        if self._state is None or not self._state.learned.steerer or self._angles is None:
            stated = torch.broadcast_tensors(*self._stated)[index].float()
            return stated if self._state is None else stated.expand(self._batch)
        return self._state.learned.target.key[:, index].reshape(self._batch)

    def _start(self, like: Tensor, batch: torch.Size) -> LiveState:
        positions, angles = self.array.centred(like), self._flat_angles(like, batch)
        steerer = None
        if self._searching or self.follow:
            steerer = Steerer(positions, self.array.grid, self.sample_rate, self._searching, self.follow)
        self._live = LiveFilter(Adaptation(self.network, positions, self.sample_rate, steerer=steerer), self.latency)
        self._batch, self._angles = batch, angles
        return self._live.start(angles)

    def _flat_angles(self, like: Tensor, batch: torch.Size) -> Tensor:
        named = zip(self._stated, ("azimuth", "elevation"), strict=True)
        return torch.stack([flatten_angle(angle, batch, like, name) for angle, name in named], 1)

    def _run(self, flat: Tensor, state: LiveState) -> Tensor:
        if self._angles is None:
            self._angles = self._flat_angles(flat, self._batch)
            if steerer := self._live.adaptation.steerer:
                steerer.searching = self._searching
        output, self._state = self._live.run(flat, self._angles, state)
        output = output[:, max(0, self.latency - state.received) :]
        return output.reshape(self._batch + output.shape[1:])
