"""Pilots: tensors (..., source, freq or 1, frame) that rise and fall with the source that a rule should take."""

from torchiva.pilots.activity import hard_activation, oracle_activity, region_activity, soft_activation, time_marks
from torchiva.pilots.energy import from_activity, from_images

__all__ = [
    "from_activity",
    "from_images",
    "hard_activation",
    "oracle_activity",
    "region_activity",
    "soft_activation",
    "time_marks",
]
