"""Measures of extraction quality. Signals are (..., time), and results are (...)."""

from __future__ import annotations

from torch import Tensor

TINY = 1e-30  # keeps silence and perfect estimates finite


def _energy(signal: Tensor) -> Tensor:
    return signal.square().sum(-1) + TINY


def ratio_db(signal: Tensor, other: Tensor) -> Tensor:
    """The energy of `signal` over that of `other`, in dB."""
    return 10 * (_energy(signal).log10() - _energy(other).log10())


def si_sdr(estimate: Tensor, reference: Tensor) -> Tensor:
    """Scale-invariant signal-to-distortion ratio in dB (Le Roux et al., 2019). Silence scores -300."""
    if estimate.shape[-1] != reference.shape[-1]:
        raise ValueError(f"expected signals of one length, but got {estimate.shape[-1]} and {reference.shape[-1]}")
    scaled = reference * ((estimate * reference).sum(-1) / _energy(reference))[..., None]
    return 10 * (scaled.square().sum(-1) / _energy(estimate - scaled)).clamp(TINY, 1 / TINY).log10()


def sir_gain(target_in: Tensor, interference_in: Tensor, target_out: Tensor, interference_out: Tensor) -> Tensor:
    """Rise in signal-to-interference ratio, in dB (thesis 5.1).

    The inputs are the two parts of the mixture at the reference microphone. The outputs are those parts after the
    same filters.
    """
    return ratio_db(target_out, interference_out) - ratio_db(target_in, interference_in)


def distortion_index(target_in: Tensor, target_out: Tensor) -> Tensor:
    """The energy by which the filters change the target, over the target's own (thesis 5.2). 0 is no change."""
    return _energy(target_in - target_out) / _energy(target_in)
