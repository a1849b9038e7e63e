"""Dereverberation by weighted prediction error."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchiva.bss.block import check_spectrogram
from torchiva.core.checks import Lengths, flatten_batch, inside, require_finite
from torchiva.core.precision import full_precision
from torchiva.primitives import apply_filters, correlation, from_planes, load_diagonal, solve, to_planes, whitening

FRAMES_PER_UNKNOWN = 4  # with fewer, the prediction would fit the speech itself
TURN = 1 - 1j
CPU_VALUES, GPU_VALUES = 2**19, 2**27  # in the delayed frames that are held at once


class WPE(nn.Module):
    """Takes out the late reverberation that earlier frames predict (Nakatani et al., 2010; Yoshioka et al., 2012).

    All channels come out, with the delays between them kept, so extraction can follow. The defaults suit frames of
    32 ms that overlap by three quarters.

    Args:
        taps: Earlier frames in the prediction. A clip with under 4 frames for each tap and channel uses fewer.
        delay: Frames back to the first of them. Reflections that come sooner are kept.
        n_iter: Passes over the clip.
        floor: The power of a white noise that the fit assumes, relative to each bin's mean. It keeps the prediction
            from eating into a clean, dry source. The published method has 0.

    >>> WPE()(torch.randn(3, 2, 65, 200, dtype=torch.complex64)).shape
    torch.Size([3, 2, 65, 200])
    """

    def __init__(self, taps: int = 10, delay: int = 3, n_iter: int = 3, floor: float = 1e-5) -> None:
        super().__init__()
        if min(taps, delay, n_iter) < 1:
            raise ValueError(f"taps, delay and n_iter must be at least 1, but got {taps}, {delay} and {n_iter}")
        if not 0 <= floor < 1:
            raise ValueError(f"expected a floor from 0 up to, but not including, 1, but got {floor}")
        self.taps, self.delay, self.n_iter, self.floor = taps, delay, n_iter, floor

    def forward(self, x: Tensor, lengths: Lengths = None) -> Tensor:
        """(..., channel, freq, frame) to the same shape. `lengths` (...) are in frames."""
        check_spectrogram(x, min_channels=1)
        flat, ends = flatten_batch(x, 3, lengths)
        batch, mics, _, frames = flat.shape
        planes = to_planes(flat)
        require_finite(planes, "the spectrogram")
        ends = torch.full((batch,), frames, device=x.device) if ends is None else ends
        valid = inside(ends, frames).to(planes.dtype)[:, None, None]
        used = inside(ends // (FRAMES_PER_UNKNOWN * mics), self.taps).flip(1).repeat(1, mics)[:, None]
        step = max(1, (CPU_VALUES if x.is_cpu else GPU_VALUES) // max(1, planes[:, 0].numel() * self.taps))
        with full_precision(planes):
            clean = torch.cat([self._bins(part, valid, used) for part in planes.split(step, 1)], 1)
        return from_planes(clean).reshape(x.shape)

    def _bins(self, planes: Tensor, valid: Tensor, used: Tensor) -> Tensor:
        """`used` (batch, 1, mic * tap) marks the unknowns that each item has the frames for."""
        eps, counts = torch.finfo(planes.dtype).eps, valid.sum(-1, keepdim=True).clamp_min(1)
        mean = planes.square().sum((2, 3), keepdim=True) / counts
        scale = mean.where(mean > 1e-30, 1).sqrt()
        heard = planes / scale
        # Any mix of the earlier frames predicts as well. A white one keeps 32-bit rounding small.
        white = whitening(load_diagonal(correlation(heard, heard).detach(), 100 * eps, eps))
        each_tap = torch.eye(self.taps, dtype=planes.dtype, device=planes.device)[:, None]
        noise = ((self.floor / white.shape[-1] * white @ white.mH)[..., None, :, None] * each_tap).flatten(-2)
        earlier, turned = (self._delayed(apply_filters(mix, heard)) for mix in (white, white * TURN))
        clean = heard
        for _ in range(self.n_iter):
            weights = valid / clean.square().sum(2, keepdim=True).clamp_min(self.floor + 10 * eps)
            weighted = turned * weights
            # The real part of TURN times a Hermitian matrix holds all of it, and takes half the arithmetic.
            both = (weighted.unflatten(2, (2, -1)) @ earlier.unflatten(2, (2, -1)).mT).sum(2)
            covariance = torch.complex(both + both.mT, both - both.mT) / 2
            covariance = covariance + noise.flatten(2, 3) * weights.sum(-1, keepdim=True)
            covariance = covariance * (used[..., None] & used[..., None, :])
            filters = solve(load_diagonal(covariance, eps, eps), correlation(weighted, heard) * used[..., None] / TURN)
            clean = heard - apply_filters(filters.mH, earlier)
        return clean * (valid * scale)

    def _delayed(self, planes: Tensor) -> Tensor:
        """(batch, freq, 2 * mic * tap, frame), the oldest tap first."""
        padded = pad(planes, (self.delay + self.taps - 1, 0))
        return padded.unfold(-1, planes.shape[-1], 1)[..., : self.taps, :].flatten(2, 3)
