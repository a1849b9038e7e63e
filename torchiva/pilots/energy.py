"""Pilots `P_i = p_i b_i` (thesis 4.1): an activity times a frame's magnitude."""

from __future__ import annotations

import torch
from torch import Tensor


def from_activity(activity: Tensor, x: Tensor, n_sources: int = 1, all_microphones: bool = True) -> Tensor:
    """Pilots (..., n_sources, 1, frame) from the target's `activity` (..., frame) and the mixture.

    The other sources share `1 - activity` equally (thesis 4.6).

    Args:
        activity: From 0 to 1, or true and false: voice activity, time marks, or a localizer's posterior.
        x: The mixture, (..., channel, freq, frame).
        all_microphones: Whether the magnitude is the mean over microphones (4.9), or the first one's (4.4, 4.8).
    """
    if activity.shape[-1:] != x.shape[-1:]:
        raise ValueError(f"expected an activity of shape (..., {x.shape[-1]}), but got {tuple(activity.shape)}")
    heard = x if all_microphones else x[..., :1, :, :]
    magnitude = torch.linalg.vector_norm(heard, dim=(-3, -2)) / heard.shape[-3] ** 0.5
    target = activity.to(magnitude)
    shares = torch.stack([target, *[(1 - target) / max(n_sources - 1, 1)] * (n_sources - 1)], -2)
    return (shares * magnitude[..., None, :])[..., None, :]


def from_images(activity: Tensor, images: Tensor) -> Tensor:
    """Noiseless oracle pilots (..., source, 1, frame) (thesis 4.2).

    `images` (..., source, freq, frame) are the clean sources at the reference microphone, and `activity` is
    (..., source, frame).
    """
    return (activity * torch.linalg.vector_norm(images, dim=-2))[..., None, :]
