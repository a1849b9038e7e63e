"""What else could take a talker out. Each maps a scene to a waveform."""

from functools import partial

import torch

from recipes.common import RATE
from recipes.extraction.scenes import Scene
from torchiva import STFT, AuxIVA, Extractor
from torchiva.metrics import si_sdr
from torchiva.primitives import load_diagonal

SHORT = STFT(2048, 512)
ORACLE_FRAMES = (128, 512, 1024)  # milliseconds


def covariance(x: torch.Tensor, mask: torch.Tensor | float = 1.0) -> torch.Tensor:
    return torch.einsum("mft,nft->fmn", x * mask, x.conj())


def souden(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """MVDR's output (freq, frame) at the first microphone, for the target's `mask`."""
    ratio = torch.linalg.solve(load_diagonal(covariance(x, 1 - mask), 1e-7, 1e-20), covariance(x, mask))
    weights = ratio[..., 0] / (ratio.diagonal(dim1=1, dim2=2).sum(1, keepdim=True) + 1e-20)
    return torch.einsum("fm,mft->ft", weights.conj(), x)


def steered_mpdr(scene: Scene) -> torch.Tensor:
    x = SHORT(scene.mixture.double())
    steering = scene.array.steering(SHORT.frequencies(RATE, x), scene.azimuth)
    weights = torch.linalg.solve(load_diagonal(covariance(x), 0.1 / len(x), 1e-20), steering)
    weights = weights / torch.linalg.vecdot(steering, weights)[:, None]
    return SHORT.inverse(torch.einsum("fm,mft->ft", weights.conj(), x), scene.mixture.shape[1]).float()


def blind_iva(scene: Scene) -> torch.Tensor:
    """OverIVA for two sources. An oracle picks the better output."""
    outputs = SHORT.inverse(AuxIVA(30, n_sources=2)(SHORT(scene.mixture)), scene.mixture.shape[1])
    return outputs[si_sdr(outputs, scene.image[0]).argmax()]


def oracle_mask_mvdr(scene: Scene, milliseconds: int) -> torch.Tensor:
    """From the cells in which the target is truly the louder."""
    stft = STFT(size := RATE * milliseconds // 1000, size // 4)
    x, target = stft(scene.mixture.double()), stft(scene.image[0])
    mask = (target.abs() > (x[0] - target).abs()).double().clamp(1e-4, 1 - 1e-4)
    return stft.inverse(souden(x, mask), scene.mixture.shape[1]).float()


ORACLES = {f"Oracle-mask MVDR, {ms:,} ms": partial(oracle_mask_mvdr, milliseconds=ms) for ms in ORACLE_FRAMES}


def extracted(scene: Scene, dereverb: bool = False) -> torch.Tensor:
    return Extractor(scene.array, dereverb=dereverb)(scene.mixture, scene.azimuth, follow=scene.follow)


def streamed(scene: Scene, dereverb: bool = False) -> torch.Tensor:
    stream = Extractor(scene.array, dereverb=dereverb).stream(scene.azimuth, follow=scene.follow)
    return torch.cat([stream.push(scene.mixture), stream.flush()])
