"""Every talker of a recording, with no direction given."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchiva.core.checks import Lengths, check_sample_rate, check_waveform, flatten_batch, require_finite
from torchiva.core.spans import Audio
from torchiva.core.stft import mask_stft
from torchiva.extraction.extractor import Extractor
from torchiva.geometry.array import MicArray
from torchiva.geometry.estimation import GeometryError, estimate_positions
from torchiva.geometry.inputs import flatten_waveform, item_arrays
from torchiva.geometry.steering import angles_of
from torchiva.localization.detections import Localizing
from torchiva.localization.localizer import Localizer
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.steered import BLOCK
from torchiva.separation.blind import separate_blindly
from torchiva.separation.voices import TalkerTrack


class Separated(NamedTuple):
    """`speech` (..., talker, time) and `azimuth` (..., talker) in degrees, which is NaN with no geometry.

    Items of a batch that have fewer talkers are filled with silence and NaN.
    """

    speech: Tensor
    azimuth: Tensor


class Conversation(NamedTuple):
    """What `Separator.analyze` found. Frames are those of `Separator.stft`.

    Attributes:
        speech: (..., talker, time), silent between each one's turns.
        azimuth: (..., talker), in degrees. For somebody who walks, it is the mean.
        elevation: (..., talker), in degrees.
        path: (..., talker, frame), the azimuth over time.
        speaking: (..., talker, frame), true during their turns.
    """

    speech: Tensor
    azimuth: Tensor
    elevation: Tensor
    path: Tensor
    speaking: Tensor


class Separator(nn.Module):
    """Finds the talkers, and extracts each one around their turns. A loss on the speech reaches both networks.

    With no `array`, each recording's own is estimated. Where that fails, it is separated blindly, which is far weaker
    and needs `n_sources`. Directions are then NaN, as an estimated array may be turned any way.

    Args:
        weights: Those of `Extractor`.
        localizer_weights: Those of `Localizer`.
        dereverb: Whether to give each talker's direct sound, without the room.
    """

    def __init__(
        self,
        array: MicArray | None,
        sample_rate: int = 16000,
        weights: str | PathLike[str] | MaskNetwork | None = None,
        localizer_weights: str | PathLike[str] | Localizing | None = None,
        dereverb: bool = False,
    ) -> None:
        super().__init__()
        self.estimates_array, self.sample_rate = array is None, check_sample_rate(sample_rate)
        self.stft = mask_stft(self.sample_rate)
        self.extractor = Extractor(array or _UNKNOWN, sample_rate, weights, dereverb)
        self.localizer = Localizer(array or _UNKNOWN, sample_rate, localizer_weights)
        self.register_load_state_dict_pre_hook(_upgrade_format_1)

    @property
    def array(self) -> MicArray | None:
        return None if self.estimates_array else self.extractor.array

    def forward(
        self, waveform: Tensor, n_sources: int | None = None, lengths: Lengths = None, positions: Tensor | None = None
    ) -> Separated:
        """Separate `waveform` (..., channel, time), of any length. Without `n_sources`, the talkers are counted.

        `positions` (..., mic, 2 or 3) give each item its own array.
        """
        return Separated(*self.analyze(waveform, n_sources, lengths, positions)[:2])

    def analyze(
        self, waveform: Tensor, n_sources: int | None = None, lengths: Lengths = None, positions: Tensor | None = None
    ) -> Conversation:
        """As calling the module, with who spoke when and from where."""
        arrays: Sequence[MicArray | None] = [None]
        if self.array is None and positions is not None:
            raise ValueError("this Separator estimates each recording's array: make it with one to give positions")
        if self.array is None:
            flat, ends = flatten_batch(check_waveform(waveform, 2), 2, lengths)
            require_finite(flat, "the waveform")
        else:
            flat, ends = flatten_waveform(waveform, self.array, self.sample_rate, lengths)
            arrays = item_arrays(self.array, positions, waveform.shape[:-2])
        samples, frames = flat.shape[-1], self.stft.frame_count(flat.shape[-1])
        sizes = [samples] * len(flat) if ends is None else ends.tolist()
        items = [
            self._rows(item[:, :size], array, n_sources, samples)
            for item, size, array in zip(flat, sizes, cycle(arrays))
        ]
        most, unknown = max(map(len, items), default=0), flat.new_full((), torch.nan)
        nobody = Conversation(
            flat.new_zeros(samples), unknown, unknown, unknown.expand(frames), unknown.expand(frames) > 0
        )
        rows = [nobody, *(row for item in items for row in [*item, *[nobody] * (most - len(item))])]
        speech, *rest = (
            torch.stack(parts)[1:].view(*waveform.shape[:-2], most, *parts[0].shape)
            for parts in zip(*rows, strict=True)
        )
        return Conversation(speech.to(waveform.dtype), *rest)

    def save(self, path: str | PathLike[str], localizer_path: str | PathLike[str]) -> None:
        """Write both networks as they are now, for `weights=` and `localizer_weights=`."""
        self.extractor.save(path)
        self.localizer.save(localizer_path)

    def _rows(
        self, recording: Tensor, array: MicArray | None, n_sources: int | None, samples: int
    ) -> Sequence[Conversation]:
        """Each talker of one `recording` (mic, time), filled up to `samples`."""
        audio = Audio.of(recording)
        frames = torch.arange(self.stft.frame_count(samples), device=recording.device)
        unknown = recording.new_full(frames.shape, torch.nan)
        if array is None:
            try:
                array = MicArray(estimate_positions(audio, self.sample_rate).positions)
            except GeometryError as error:
                if n_sources is None:
                    raise ValueError(f"{error}, so the talkers cannot be counted: give their number") from error
                voices = pad(separate_blindly(recording, self.sample_rate, n_sources), (0, samples - audio.samples))
                return [Conversation(voice, unknown[0], unknown[0], unknown, frames >= 0) for voice in voices]
        extractor, rows = self.extractor.on(array), []
        for talker in self.localizer.on(array).talkers(audio, n_sources):
            track = TalkerTrack(extractor, audio, talker)
            speech = pad(torch.cat([*track]), (0, samples - audio.samples))
            speaking = torch.zeros_like(frames, dtype=torch.bool)
            for start, stop in track.turns:
                speaking[start // self.stft.hop : -(-stop // self.stft.hop)] = True
            path = angles_of(talker.path)[0][(frames // BLOCK).clamp_max(len(talker.path) - 1)]
            directions = (*talker.angles, path) if self.array else (unknown[0], unknown[0], unknown)
            rows.append(Conversation(speech, *directions, speaking))
        return rows


_UNKNOWN = MicArray.linear(2, 0.1)  # stands in until a recording's own array has been estimated


def _upgrade_format_1(separator: Separator, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """With no array, such a state dict is empty."""
    if separator.array is None and not any(
        name.startswith((f"{prefix}extractor.", f"{prefix}localizer.")) for name in state
    ):
        state.update(separator.state_dict(prefix=prefix))
