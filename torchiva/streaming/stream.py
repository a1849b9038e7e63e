"""Live extraction: samples in, samples out."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_angle, flatten_waveform
from torchiva.networks.mask import MaskNetwork
from torchiva.streaming.adaptation import Tracker
from torchiva.streaming.live_filter import LiveFilter, StreamState

MIN_LATENCY, DEFAULT_LATENCY, MAX_LATENCY = 0.004, 0.032, 2.0  # seconds


class Stream:
    """What `Extractor.stream` returns. The parts from `push` and `flush`, joined, line up with the input.

    The first chunk sets the batch shape, precision and device.

    Attributes:
        latency: The most samples that are ever held back.
        state: None until the first chunk. It can be kept, put back, or replaced by its `detach()`.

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
        elevation: float | Tensor,
        latency: float,
    ) -> None:
        if not MIN_LATENCY <= latency <= MAX_LATENCY:
            raise ValueError(f"expected a latency of {MIN_LATENCY} to {MAX_LATENCY} seconds, but got {latency}")
        if network.trust is None:
            raise ValueError("a stream needs a network that was made for streams, with live=True")
        self.network, self.array, self.sample_rate = network, array, sample_rate
        self.latency = int(latency * sample_rate + 1e-6)
        self.state: StreamState | None = None
        self._live: LiveFilter | None = None
        self.aim(azimuth, elevation)

    def aim(self, azimuth: float | Tensor, elevation: float | Tensor = 0.0) -> None:
        """Turn to a new direction. Small turns follow a moving talker, and a large one starts afresh."""
        pair = torch.broadcast_tensors(*(torch.as_tensor(angle).cpu() for angle in (azimuth, elevation)))
        like = torch.empty(0, dtype=torch.float64)
        batch = pair[0].shape if self.state is None else torch.Size(self.state.batch)
        flatten_angle(pair[0], batch, like, "azimuth"), flatten_angle(pair[1], batch, like, "elevation")
        self._direction = self.array.in_front(pair[0].to(like)), pair[1]
        self._angles: Tensor | None = None

    def push(self, chunk: Tensor) -> Tensor:
        """Take the next samples (..., channel, time), and return those (..., time) that are now finished.

        If the chunk is refused, the stream is as it was.
        """
        flat, batch = flatten_waveform(chunk, self.array, None)[0], chunk.shape[:-2]
        if (state := self.state) and (state.batch, state.history.dtype, state.history.device) != (
            batch,
            flat.dtype,
            flat.device,
        ):
            raise ValueError(
                f"this stream has the batch shape {state.batch}, in {state.history.dtype} on {state.history.device}, "
                f"but got {tuple(batch)}, in {flat.dtype} on {flat.device}"
            )
        return self._run(flat, batch).to(chunk.dtype)

    def flush(self) -> Tensor:
        """Return the samples (..., time) that are still held back. The next `push` starts a new stream."""
        if self.state is None:
            return torch.empty(*self._direction[0].shape, 0, device=self.network.head.weight.device)
        history = self.state.history
        rest = self._run(history.new_zeros(*history.shape[:2], self.latency), torch.Size(self.state.batch))
        self.state = None
        return rest

    @property
    def presence(self) -> Tensor:
        """(...), the probability that the target spoke in the last half second."""
        if self.state is None:
            return torch.zeros(self._direction[0].shape)
        return self.state.known.presence.detach().sigmoid().reshape(self.state.batch)

    def _run(self, flat: Tensor, batch: torch.Size) -> Tensor:
        if self.state is None or self._angles is None:
            named = zip(self._direction, ("azimuth", "elevation"), strict=True)
            self._angles = torch.stack([flatten_angle(angle, batch, flat, name) for angle, name in named], 1)
        if self.state is None or self._live is None:
            self._live = LiveFilter(Tracker(self.network, self.array.centred(flat), self.sample_rate), self.latency)
        state = self.state or self._live.start()._replace(batch=tuple(batch))
        output, self.state = self._live.run(flat, self._angles, state)
        output = output[:, max(0, self.latency - state.received) :]
        return output.reshape(batch + output.shape[1:])
