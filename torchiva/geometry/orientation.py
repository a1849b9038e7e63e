"""Turning an estimated array so that talkers in known directions are heard there."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchiva.geometry.array import MicArray

TOLERANCE = 20.0  # degrees, by which the talkers may disagree


def oriented(positions: np.ndarray, found: Sequence[float], stated: Sequence[float]) -> tuple[np.ndarray, str]:
    """Turn and mirror `positions` (mic, 3) about z, from the azimuths `found` to those `stated`.

    Returns the new positions, and a sentence on what is still unknown.
    """
    if not found:
        return positions, "It may be turned any way, or mirrored."
    heard, wanted = (np.exp(1j * np.radians(angles)) for angles in (found, stated))
    turns = [wanted / heard, wanted / heard.conj()]
    errors = [np.degrees(abs(np.angle(turn / turn.sum()))).max() for turn in turns]
    if min(errors) > TOLERANCE:
        raise ValueError(f"the talkers' azimuths do not fit each other: one is {min(errors):.0f} degrees off")
    is_settled = max(errors) > min(errors) + TOLERANCE
    is_mirrored = is_settled and errors[1] < errors[0]
    plane = positions[:, 0] + (-1j if is_mirrored else 1j) * positions[:, 1]
    plane = plane * np.exp(1j * np.angle(turns[int(is_mirrored)].sum()))
    doubt = "" if is_settled else "It may be mirrored: add a talker about 90 degrees from the first."
    if not is_settled and MicArray(positions).is_line:
        doubt = "Its ends may be exchanged: add a talker about 45 degrees from the first."
    return np.stack([plane.real, plane.imag, positions[:, 2]], 1), doubt
