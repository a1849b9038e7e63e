"""Finding and counting the talkers, on any array."""

from __future__ import annotations

from itertools import cycle
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.core.checks import Lengths, check_size
from torchiva.core.spans import Audio
from torchiva.core.stft import mask_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.azimuths import azimuth_grid
from torchiva.geometry.inputs import flatten_waveform, item_arrays
from torchiva.geometry.module import ArrayModule
from torchiva.geometry.steering import angle_between, angles_of, unit_vector
from torchiva.localization.detections import Listener, Localizing, detect_throughout, map_throughout
from torchiva.localization.peaks import check_source_count
from torchiva.localization.talkers import Talker, choose_talkers, find_sources
from torchiva.localization.tracks import TALKER
from torchiva.localization.verification import verified
from torchiva.networks.localizer import LocalizerNetwork, bump
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.weights import localizer_network, save_network

RESOLUTION = 2.0  # degrees
SPREAD = 3.5  # degrees of azimuth over which a point of the grid is shared out
NOBODY = 1e-4  # the probability that is spread evenly, and so rules frames without speech


class Talkers(NamedTuple):
    """Each is (..., talker), the clearest first. Items of a batch that have fewer talkers are filled with NaN.

    Attributes:
        azimuth: In degrees. For somebody who walks, it is the mean.
        presence: The probability that this is a person.
        elevation: In degrees. A plane cannot tell above from below, and a line gives 0.
        seconds: How long they speak.
    """

    azimuth: Tensor
    presence: Tensor
    elevation: Tensor
    seconds: Tensor


class Localizer(ArrayModule):
    """A network says where there is speech in each frame, and its peaks are joined into one track for each person.

    A line cannot tell front from back, so it reports the half circle anticlockwise from its axis. Directions and the
    posterior are differentiable. A recording may have any length.

    Args:
        weights: A file from `torchiva-train directions` or `save`, or a network. That of a phase-map CNN fits too.

    Attributes:
        azimuths: (direction,), the posterior's directions in degrees.
        stft: The posterior's frames.
    """

    def __init__(
        self, array: MicArray, sample_rate: int = 16000, weights: str | PathLike[str] | Localizing | None = None
    ) -> None:
        super().__init__(array, sample_rate)
        check_size(len(array), self.sample_rate, subject="localization")
        self.network = localizer_network(weights)
        if isinstance(self.network, PhaseMapCNN):
            self.network.require(array, sample_rate)
        self.azimuths, self.stft = azimuth_grid(array, RESOLUTION), mask_stft(self.sample_rate)
        self.register_load_state_dict_pre_hook(_upgrade_format_1)

    def forward(self, waveform: Tensor, lengths: Lengths = None) -> Tensor:
        """The posterior (..., direction, frame) of `waveform` (..., channel, time). Each frame sums to 1."""
        weights = self.speech(waveform, lengths).square() + NOBODY / len(self.azimuths)
        return weights / weights.sum(-2, keepdim=True)

    def speech(self, waveform: Tensor, lengths: Lengths = None) -> Tensor:
        """The probability (..., direction, frame) that somebody speaks from each of `azimuths`, at any elevation."""
        frames, items = self.stft.frame_count(max(1, waveform.shape[-1])), self._items(waveform, lengths)
        maps = [self.speech_in(audio)[:, :frames] for audio in items]
        speech = torch.stack([pad(part, (0, frames - part.shape[1])) for part in maps])
        return speech.reshape(waveform.shape[:-2] + speech.shape[1:])

    def locate(
        self, waveform: Tensor, n_sources: int | None = None, lengths: Lengths = None, positions: Tensor | None = None
    ) -> Tensor:
        """The azimuths (..., talker) in degrees, the clearest first.

        Without `n_sources` the talkers are counted, up to 12. Items of a batch that have fewer are filled with NaN.
        `positions` (..., mic, 2 or 3) give each item its own array.
        """
        with torch.no_grad():
            return self.analyze(waveform, n_sources, lengths, positions).azimuth

    def analyze(
        self, waveform: Tensor, n_sources: int | None = None, lengths: Lengths = None, positions: Tensor | None = None
    ) -> Talkers:
        """As `locate`, with each talker's presence, elevation and talk time, and with gradients."""
        items, arrays = self._items(waveform, lengths), item_arrays(self.array, positions, waveform.shape[:-2])
        found = [self.on(array).talkers(audio, n_sources) for audio, array in zip(items, cycle(arrays))]
        most = max(map(len, found))
        table = waveform.new_full(
            (len(found), most, len(Talkers._fields)), torch.nan, dtype=torch.result_type(waveform, torch.ones(1))
        )
        for row, talkers in zip(range(len(found)), found, strict=True):
            for column, talker in enumerate(talkers):
                (azimuth, elevation), rest = talker.angles, table.new_tensor([talker.presence, talker.seconds])
                table[row, column] = torch.stack([azimuth, rest[0], elevation, rest[1]])
        return Talkers(*table.reshape(*waveform.shape[:-2], most, len(Talkers._fields)).unbind(-1))

    def talkers(
        self, audio: Audio, n_sources: int | None = None, least: float = TALKER, listener: Listener | None = None
    ) -> list[Talker]:
        """The people in one recording, with their paths and activity.

        Args:
            least: The presence from which a source counts, without `n_sources`.
            listener: Is told of each section that is read.
        """
        count = None if n_sources is None else check_source_count(n_sources)
        detections = detect_throughout(self.network, audio, self.array, self.sample_rate, listener)
        sources = find_sources(detections, self.array.grid)
        if isinstance(self.network, LocalizerNetwork):
            sources = verified(self.network.verifier, sources, audio, self.array, self.sample_rate)
        return choose_talkers(sources, detections, self.array.grid, count, least)

    def speech_in(self, audio: Audio) -> Tensor:
        """`speech` (direction, frame) for one recording."""
        sections = map_throughout(self.network, audio, self.array, self.sample_rate)
        return torch.cat([self._pooled(probability[0]) for probability, _ in sections]).T

    def on(self, array: MicArray) -> Localizer:
        """A localizer for another array, which shares this one's network."""
        return self if array is self._array else Localizer(array, self.sample_rate, self.network)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the network as it is now, for `weights=` and `--weights`."""
        save_network(self.network, path, "localizer" if isinstance(self.network, PhaseMapCNN) else "directions", {})

    def _pooled(self, probability: Tensor) -> Tensor:
        """From the grid's points to `azimuths`: a root sum of squares, in which a bump gives its height."""
        grid, azimuths = self.array.grid, self.azimuths.to(probability)
        points = grid.points_like(probability)
        gaps = angle_between(angles_of(grid.unit_vector(points))[0][:, None], azimuths)
        shares = (-(gaps / SPREAD).square() / 2).exp()
        ideal = bump(points, grid.slowness(unit_vector(azimuths, torch.full_like(azimuths, 15)))).square()
        return ((probability.square() @ shares) / (ideal * shares.T).sum(1) + 1e-12).sqrt().clamp_max(1)

    def _items(self, waveform: Tensor, lengths: Lengths) -> list[Audio]:
        flat, ends = flatten_waveform(waveform, self.array, self.sample_rate, lengths)
        if not len(flat):
            raise ValueError(f"the batch is empty: got a waveform of shape {tuple(waveform.shape)}")
        return [
            Audio.of(item[:, :end])
            for item, end in zip(flat, [None] * len(flat) if ends is None else ends.tolist(), strict=True)
        ]


def _upgrade_format_1(localizer: Localizer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Such a state dict holds the extractor's network, which a localizer has no use for. It keeps its own."""
    if f"{prefix}network.cells.weight" in state:
        for name in [name for name in state if name.startswith(f"{prefix}network.")]:
            del state[name]
        state.update(localizer.network.state_dict(prefix=f"{prefix}network."))
