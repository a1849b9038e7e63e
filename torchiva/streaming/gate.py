"""Turning a stream down while only other people speak.

It stays open in silence and in steady noise, since it can only open a block after the target's first word begins.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.branches import when

DEEPEST = 10 ** (-24 / 20)
ABSENT = (0.03, 0.2)  # between these presences, it opens
PAUSE = 10  # blocks of absence, after the half second that presence holds, before it may close
SPEECH = (2.5, 8.0)  # between these powers over the noise floor, a block is taken for somebody's speech
FLOOR_RISE = 1.03  # in each block: 1.3 dB a second
CLOSING, OPENING = 0.25, 3.0  # the most by which a block may change the gain, unless the target is heard


class Gate(NamedTuple):
    """Each is (batch,): its `gain`, the microphone's `noise_floor` (0 until a sound is heard), and `quiet` blocks."""

    gain: Tensor
    noise_floor: Tensor
    quiet: Tensor

    def updated(self, presence: Tensor, power: Tensor, audible: Tensor) -> Gate:
        """From the target's `presence` as a probability, and the block's `power`, if it is `audible`."""
        risen = (self.noise_floor * FLOOR_RISE).where(self.noise_floor > 0, torch.inf)
        noise_floor = power.minimum(risen).where(audible > 0, self.noise_floor)
        quiet = (self.quiet + 1) * (presence < 0.5)
        gain = when(quiet > PAUSE, _gain, (self.gain, presence, power, noise_floor), torch.ones_like(quiet))
        return Gate(gain, noise_floor, quiet)


def _gain(last: Tensor, presence: Tensor, power: Tensor, noise_floor: Tensor) -> Tensor:
    absent = 1 - _ramp(presence, *ABSENT)
    wanted = DEEPEST ** (absent * _ramp(power / (noise_floor + 1e-30), *SPEECH))
    return wanted.minimum(last * OPENING).maximum(last * CLOSING).maximum(DEEPEST**absent)


def _ramp(value: Tensor, low: float, high: float) -> Tensor:
    return ((value - low) / (high - low)).clamp(0, 1)
