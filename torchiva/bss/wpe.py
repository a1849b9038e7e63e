"""Dereverberation by weighted prediction error."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torchiva.bss.block import check_spectrogram
from torchiva.core.checks import Lengths, flatten_batch, inside, require_finite
from torchiva.core.memory import keep_freed_memory
from torchiva.core.precision import full_precision
from torchiva.primitives import covariance, from_planes, inverse, matmul, to_planes, whitening
from torchiva.primitives.composites import delayed_covariance, filter_delayed, load_items, solve_definite
from torchiva.primitives.dispatch import suits_numba

FRAMES_PER_UNKNOWN = 4  # with fewer, the prediction would fit the speech itself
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
        keep_freed_memory()

    def forward(self, x: Tensor, lengths: Lengths = None) -> Tensor:
        """(..., channel, freq, frame) to the same shape. `lengths` (...) are in frames."""
        check_spectrogram(x, min_channels=1)
        flat, ends = flatten_batch(x, 3, lengths)
        batch, mics, _, frames = flat.shape
        planes = to_planes(flat)
        require_finite(planes, "the spectrogram")
        ends = torch.full((batch,), frames, device=x.device) if ends is None else ends
        valid = inside(ends, frames).to(planes.dtype)[:, None, None]
        used = inside(ends // (FRAMES_PER_UNKNOWN * mics), self.taps).repeat_interleave(mics, 1)[:, None]
        values = planes[:, 0].numel() * (1 if suits_numba(planes) else self.taps)
        step = max(1, (CPU_VALUES if x.is_cpu else GPU_VALUES) // max(1, values))
        with full_precision(planes):
            clean = torch.cat([self._bins(part, valid, used) for part in planes.split(step, 1)], 1)
        return from_planes(clean).reshape(x.shape)

    def _bins(self, planes: Tensor, valid: Tensor, used: Tensor) -> Tensor:
        """`used` (batch, 1, tap * mic) marks the unknowns that each item has the frames for."""
        eps, counts = torch.finfo(planes.dtype).eps, valid.sum(-1, keepdim=True).clamp_min(1)
        mics, lags = planes.shape[2] // 2, tuple(range(self.delay, self.delay + self.taps))
        mean = planes.square().sum((2, 3), keepdim=True) / counts
        scale = mean.where(mean > 1e-30, 1).sqrt()
        heard = planes / scale
        loading = planes.new_full((len(planes),), eps)
        # Any mix of the earlier frames predicts as well. A white one keeps 32-bit rounding small.
        mix = whitening(load_items(covariance(heard.detach(), valid)[0], 100 * loading, eps))
        white, back = filter_delayed(mix, heard, (0,)), inverse(mix)
        noise = self.floor / mics * matmul(mix, mix.mH)[..., None]
        pairs = (used[..., None] & used[..., None, :]).to(mix.dtype)
        clean = heard
        for _ in range(self.n_iter):
            weights = valid / clean.square().sum(2, keepdim=True).clamp_min(self.floor + 10 * eps)
            crossed = delayed_covariance(white, weights, (0, *lags))[:, :, mics:]
            present, past = crossed[..., :mics] * used[..., None], crossed[..., mics:] * pairs
            each_tap = past.view(*past.shape[:2], self.taps, mics, self.taps, mics).diagonal(dim1=2, dim2=4)
            each_tap += noise * weights.sum(-1)[..., None, None]
            filters = solve_definite(load_items(past, loading, eps), present)
            clean = heard - filter_delayed(matmul(back, filters.mH), white, lags)
        return clean * (valid * scale)
