"""Many live streams at once, which come and go, as on a server."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchiva.core.branches import items
from torchiva.geometry.inputs import flatten_waveform
from torchiva.streaming.direction import Direction
from torchiva.streaming.step import StepState
from torchiva.streaming.stream import Stream

MOST_ON_A_CPU = 64  # streams in one step; more take memory, and are no quicker
SINGLE = torch.Size()


@dataclass
class _Member:
    """A stream's state is this `row` of the `state` of those with which it last ran."""

    stated: Direction
    direction: Tensor
    state: StepState
    row: int = 0
    received: int = 0


class StreamBatch:
    """Streams like `stream`, each under a name and with its own direction. Each gives the samples that it would alone.

    Those that are at the same place in their blocks, and are given equally many samples, share a step. `stream` itself
    is not run, and no gradients are kept.

    >>> from torchiva import Extractor, MicArray
    >>> batch = StreamBatch(Extractor(MicArray.linear(4, 0.08)).stream(0))
    >>> batch.join("hall", 60)
    >>> len(batch.push({"hall": torch.randn(4, 600)})["hall"]), len(batch.leave("hall"))
    (88, 512)
    """

    def __init__(self, stream: Stream) -> None:
        self.array, self.sample_rate, self.latency = stream.array, stream.sample_rate, stream.latency
        self._like, self._stated = stream.network.head.weight.detach().float(), stream.stated
        self._step = stream.step_for(self._like)
        self._fresh, self._members = self._step.start(1), dict[Hashable, _Member]()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._members

    def join(self, name: Hashable, azimuth: float, elevation: float | None = None) -> None:
        """Start a stream. With no `elevation`, it takes that of the batch's `stream`, or searches if that does."""
        if name in self._members:
            raise ValueError(f"there is a stream named {name!r} already")
        self._members[name] = _Member(*self._turned(self._stated, azimuth, elevation), self._fresh)

    def aim(self, name: Hashable, azimuth: float, elevation: float | None = None) -> None:
        """As `Stream.aim`."""
        member = self._member(name)
        member.stated, member.direction = self._turned(member.stated, azimuth, elevation)

    def push(self, chunks: Mapping[Hashable, Tensor], same_length: bool = False) -> dict[Hashable, Tensor]:
        """As `Stream.push`, for the chunks (channel, time) of any of the streams. The others wait.

        If a chunk is refused, the error names its stream, and all streams are as they were.
        """
        flats = {name: self._checked(name, chunk) for name, chunk in chunks.items()}
        alike: dict[tuple[int, int], list[Hashable]] = defaultdict(list)
        for name, member in self._members.items():
            if name in flats:
                alike[member.received % self._step.block, flats[name].shape[-1]].append(name)
        outputs, most = {}, MOST_ON_A_CPU if self._like.is_cpu else max(1, len(flats))
        for group in (names[first : first + most] for names in alike.values() for first in range(0, len(names), most)):
            samples = self._run([self._members[name] for name in group], torch.cat([flats[name] for name in group]))
            for name, row in zip(group, samples, strict=True):
                earlier = self._members[name].received - len(row)
                outputs[name] = row if same_length else row[max(0, self.latency - earlier) :]
        return {name: outputs[name].to(chunk) for name, chunk in chunks.items()}

    def leave(self, name: Hashable) -> Tensor:
        """End a stream, and return the samples (time,) that were still held back."""
        rest = self.push({name: self._like.new_zeros(len(self.array), self.latency)})[name]
        del self._members[name]
        return rest

    def presence(self, name: Hashable) -> float:
        """The probability that this stream's target spoke in the last half second."""
        member = self._member(name)
        return float(member.state.presence[member.row])

    def angles(self, name: Hashable) -> tuple[float, float]:
        """The azimuth and elevation at which this stream is aimed now, in degrees."""
        member = self._member(name)
        azimuth, elevation = member.state.angles(member.direction.expand(len(member.state.phase), -1))[member.row]
        return float(azimuth) % 360, float(elevation)

    def _member(self, name: Hashable) -> _Member:
        if name not in self._members:
            raise ValueError(f"there is no stream named {name!r}: it must join first")
        return self._members[name]

    def _turned(self, stated: Direction, azimuth: float, elevation: float | None) -> tuple[Direction, Tensor]:
        stated = stated.turned(self.array, azimuth, elevation, SINGLE)
        return stated, stated.flat(self._like, SINGLE)

    def _checked(self, name: Hashable, chunk: Tensor) -> Tensor:
        """(1, mic, time)."""
        self._member(name)
        try:
            flat = flatten_waveform(chunk, self.array, self.sample_rate)[0]
        except (TypeError, ValueError) as error:
            raise type(error)(f"stream {name!r}: {error}") from error
        if chunk.ndim != 2:
            raise ValueError(f"stream {name!r}: expected a chunk (channel, time), but got {tuple(chunk.shape)}")
        return flat.to(self._like)

    def _run(self, members: list[_Member], chunk: Tensor) -> Tensor:
        with torch.inference_mode():
            direction = torch.cat([member.direction for member in members])
            samples, state = self._step.run(chunk, direction, _gathered(members), members[0].received)
        for row, member in enumerate(members):
            member.state, member.row, member.received = state, row, member.received + chunk.shape[-1]
        return samples.clone()


def _gathered(members: list[_Member]) -> StepState:
    """Their states as one batch. Nothing is copied if they ran together last time too."""
    states = []
    for _, neighbours in groupby(members, lambda member: id(member.state)):
        (state, *_), rows = zip(*((member.state, member.row) for member in neighbours), strict=True)
        is_whole = rows == tuple(range(len(state.phase)))
        states.append(state if is_whole else items(state, torch.tensor(rows, device=state.phase.device)))
    return states[0] if len(states) == 1 else tree_map(lambda *parts: torch.cat(parts), *states)
