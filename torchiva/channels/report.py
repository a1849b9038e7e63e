"""What is wrong with a recording's channels."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.channels.judge import copied_channels, dead_channels, reference_channel, usable_channels

CLIPPED_SHARE = 1e-3  # of samples that sit at a channel's peak


class ChannelHealth:
    """Gathers evidence piece by piece. Messages name `channels` (from 0), the recording's own, counting from 1."""

    def __init__(self, channels: list[int]) -> None:
        self.names = [channel + 1 for channel in channels]
        self.gram = torch.zeros(1, len(channels), len(channels), dtype=torch.float64)
        self.clipped, self.samples = torch.zeros(len(channels)), 0

    def add(self, recording: Tensor) -> None:
        """Take in (mic, time)."""
        centred = recording.double() - recording.double().mean(1, keepdim=True)
        self.gram += centred @ centred.T
        magnitude = recording.abs()
        at_peak = magnitude >= 0.9999 * magnitude.amax(1, keepdim=True).clamp_min(1e-2)
        self.clipped += (at_peak[:, 1:] & at_peak[:, :-1]).sum(1)
        self.samples += recording.shape[1]

    def usable(self) -> Tensor:
        return usable_channels(self.gram)[0]

    def require_direction(self) -> None:
        if self.usable().sum() < 2:
            raise ValueError(
                f"{'; '.join(self.faults())}: a direction cannot be told from the one channel that is left"
            )

    def faults(self) -> list[str]:
        if not self.gram.any():
            return ["the recording is silent"]
        found = []
        dead, copied = dead_channels(self.gram)[0], copied_channels(self.gram)[0]
        for index, name in enumerate(self.names):
            if dead[index]:
                found.append(f"channel {name} is dead")
            elif copied[index].any():
                found.append(f"channel {name} is a copy of channel {self.names[int(copied[index].int().argmax())]}")
            elif (share := float(self.clipped[index]) / self.samples) > CLIPPED_SHARE:
                found.append(f"channel {name} is clipped in {share:.1%} of its samples")
        if reference := int(reference_channel(self.gram)):
            found.append(f"channel {self.names[reference]} is the reference instead of channel {self.names[0]}")
        return found
