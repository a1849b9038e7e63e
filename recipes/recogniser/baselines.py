"""What else could stand in front of a recogniser. Each maps a scene to a waveform."""

import torch

from recipes.common import RATE
from torchiva import STFT, AuxIVA, MicArray
from torchiva.metrics import si_sdr
from torchiva.primitives import load_diagonal
from torchiva.simulation import Scene

TRANSFORM = STFT(2048, 512)


def covariance(x: torch.Tensor, mask: torch.Tensor | float = 1.0) -> torch.Tensor:
    return torch.einsum("mft,nft->fmn", x * mask, x.conj())


def beamformed(weights: torch.Tensor, x: torch.Tensor, scene: Scene) -> torch.Tensor:
    return TRANSFORM.inverse(torch.einsum("fm,mft->ft", weights.conj(), x), scene.mixture.shape[1]).float()


def steered_mpdr(scene: Scene, array: MicArray, azimuth: float) -> torch.Tensor:
    x = TRANSFORM(scene.mixture.double())
    steering = array.steering(TRANSFORM.frequencies(RATE, x), azimuth)
    weights = torch.linalg.solve(load_diagonal(covariance(x), 0.1 / len(array), 1e-20), steering)
    return beamformed(weights / torch.linalg.vecdot(steering, weights)[:, None], x, scene)


def blind_iva(scene: Scene, *_) -> torch.Tensor:
    """OverIVA, told the number of talkers. An oracle picks the better output."""
    y = AuxIVA(30, n_sources=len(scene.images))(TRANSFORM(scene.mixture))
    outputs = TRANSFORM.inverse(y, scene.mixture.shape[1])
    return outputs[si_sdr(outputs, scene.images[0, 0]).argmax()]


def oracle_mask_mvdr(scene: Scene, *_) -> torch.Tensor:
    """Souden's form, from the cells in which the target is truly the louder."""
    x, target = TRANSFORM(scene.mixture.double()), TRANSFORM(scene.images[0, 0])
    mask = (target.abs() > (x[0] - target).abs()).double().clamp(1e-4, 1 - 1e-4)
    ratio = torch.linalg.solve(load_diagonal(covariance(x, 1 - mask), 1e-7, 1e-20), covariance(x, mask))
    return beamformed(ratio[..., 0] / ratio.diagonal(dim1=1, dim2=2).sum(1, keepdim=True), x, scene)
