"""What all update rules share, and the batch loop."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchiva.bss import source_models
from torchiva.bss.block import Block, Inputs, check_spectrogram, read_inputs
from torchiva.bss.scaling import mixing_vectors, restore_scale
from torchiva.channels.judge import judge
from torchiva.core.checks import Lengths, flatten_batch, inside
from torchiva.core.memory import keep_freed_memory
from torchiva.core.precision import full_precision
from torchiva.primitives import covariance, identity, inverse, matmul, whitening
from torchiva.primitives.composites import filter_delayed, load_items

WHITENING_LOADING = 3e-6  # of the trace; with less, rounding spreads a lone source over the spare outputs


class Separation(NamedTuple):
    """A rule's result.

    Attributes:
        sources: (..., source, freq, frame).
        filters: (..., freq, source, mic), such that `sources = einsum("...fsm,...mft->...sft", filters, x)`.
        reference: (...), the microphone whose scale was restored. It differs from the one asked for if that is dead.
    """

    sources: Tensor
    filters: Tensor
    reference: Tensor


class Rule(nn.Module):
    """An update rule. Calling it repeats `advance` on a whole clip; `Online` moves `advance` through time instead."""

    equivariant = False  # whether any invertible mix of the channels gives the same result, so they may be whitened
    loading = 1  # of the batch loop's covariances, in units of rounding error

    def __init__(self, n_iter: int, source_model: str | source_models.SourceModel, reference: int) -> None:
        super().__init__()
        if n_iter < 0 or reference < 0:
            raise ValueError(f"n_iter and reference cannot be negative, but got {n_iter} and {reference}")
        self.n_iter, self.reference = n_iter, reference
        self.source_model = source_models.resolve(source_model)
        keep_freed_memory()

    def advance(self, filters: Tensor, block: Block) -> Tensor:
        """One update of `filters` (batch, freq, source, mic)."""
        raise NotImplementedError

    def source_count(self, mics: int) -> int:
        return mics

    def check_guides(self, pilot: Tensor | None, steering: Tensor | None) -> None:
        """Refuse what this rule would ignore, and demand what it needs."""
        if steering is not None:
            raise ValueError(f"{type(self).__name__} takes no steering vectors: use CIVA")

    def initial_filters(self, usable: Tensor, steering: Tensor | None) -> Tensor:
        """Real or complex (batch, freq or 1, source, mic): one microphone each, the `usable` (batch, mic) first."""
        order = (~usable).int().argsort(stable=True)[:, None, : self.source_count(usable.shape[-1]), None]
        return order == torch.arange(usable.shape[-1], device=usable.device)

    def read(self, x: Tensor, pilot: Tensor | None, steering: Tensor | None, lengths: Lengths) -> Inputs:
        check_spectrogram(x)
        self.check_guides(pilot, steering)
        mics = x.shape[-3]
        if self.source_count(mics) > mics:
            raise ValueError(f"cannot separate {self.source_count(mics)} sources with only {mics} microphones")
        if self.reference >= mics:
            raise ValueError(f"reference is microphone {self.reference} (from 0), but there are only {mics}")
        return read_inputs(x, self.source_count(mics), pilot, steering, lengths)

    def forward(
        self, x: Tensor, pilot: Tensor | None = None, lengths: Lengths = None, steering: Tensor | None = None
    ) -> Tensor:
        """Separate `x` (..., channel, freq, frame) into (..., source, freq, frame).

        Args:
            pilot: (..., source, freq or 1, frame), magnitudes that rise and fall with each source.
            lengths: (...), in frames. Later frames are ignored, and come out as zeros.
            steering: (..., freq, mic) towards the first source, for `CIVA`.
        """
        return self.analyze(x, pilot, lengths, steering).sources

    def analyze(
        self, x: Tensor, pilot: Tensor | None = None, lengths: Lengths = None, steering: Tensor | None = None
    ) -> Separation:
        """As calling the module, but with the filters and the reference microphone too."""
        planes, ends, pilot, steering = self.read(x, pilot, steering, lengths)
        batch, frames = x.shape[:-3], x.shape[-1]
        with full_precision(planes):
            valid = planes.new_ones(len(planes), frames) if ends is None else inside(ends, frames).to(planes.dtype)
            share = (valid / valid.sum(-1, keepdim=True).clamp_min(1))[:, None, None]
            mixture = covariance(planes, share)[0]
            gram = mixture.detach()[:, offset_bins(mixture.shape[1]) :].sum(1)
            usable, reference, _ = judge(gram, self.reference)
            mean = (mixture.diagonal(dim1=-2, dim2=-1).real.mean(1) * usable).sum(-1) / usable.sum(-1)
            mean = mean.where(mean > 1e-30, 1)[:, None, None, None]

            # The rule sees `into @ x`. Whitening keeps 32-bit rounding small where microphones hear nearly the same.
            kept = usable[:, None, None].to(share.dtype)
            gains = kept * mean.rsqrt()
            if self.equivariant:
                levelled = mixture.detach() * (gains * gains.mT).detach()
                into = whitening(load_items(levelled, mean.new_full((len(mean),), WHITENING_LOADING), 1e-6))
                back = inverse(into)
            else:
                into = back = identity(mixture).expand_as(mixture)
            planes = filter_delayed(into * gains, planes, (0,))
            steering = None if steering is None else steering * usable[:, None]
            block = Block(
                planes,
                share,
                None if pilot is None else pilot / mean,
                steering,
                mean.new_full((len(mean),), self.loading * torch.finfo(share.dtype).eps),
            )
            filters = matmul(self.initial_filters(usable, steering).to(x.dtype).expand(-1, x.shape[-2], -1, -1), back)
            for done in range(self.n_iter):
                block.remaining = 1 - done / self.n_iter
                filters = self.advance(filters, block)
            mixing = matmul(back, mixing_vectors(filters, block.mixture))
            filters = restore_scale(matmul(filters, into) * kept, mixing, reference)
            del block, planes  # so that the output can take their memory
            sources = (filters @ flatten_batch(x, 3, ends)[0].transpose(1, 2)).transpose(1, 2)
        return Separation(*(part.reshape(batch + part.shape[1:]) for part in (sources, filters, reference)))


def offset_bins(bins: int) -> int:
    """How many of the lowest bins a dead channel's constant offset fills. They are left out in judging channels."""
    return min(2, bins // 8)
