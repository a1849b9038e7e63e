"""The few operations in which all the arithmetic is spent, each with a plain and a fused form.

A spectrogram is held as *planes*: real (batch, freq, 2 * mic, frame), with the real parts of all microphones and then
their imaginary parts. Filters are complex (batch, freq, source, mic), and each row `w^H` gives one output, `w^H x`.
`bands` is a (freq,) tensor that gives each bin's band, in rising order.
"""

from torchiva.primitives.composites import to_planes
from torchiva.primitives.dispatch import covariance, matmul, power, solve, unfused
from torchiva.primitives.matrices import eigenvectors, identity, inverse, load_diagonal, norm, whitening
from torchiva.primitives.planes import apply_filters, correlation, from_planes

__all__ = [
    "apply_filters",
    "correlation",
    "covariance",
    "eigenvectors",
    "from_planes",
    "identity",
    "inverse",
    "load_diagonal",
    "matmul",
    "norm",
    "power",
    "solve",
    "to_planes",
    "unfused",
    "whitening",
]
