"""A loss that hears as a recogniser does: the distance between Whisper's encodings of two signals."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from torchiva.core.constants import kept
from torchiva.core.precision import full_precision
from torchiva.training.bank import SAMPLE_RATE

HOP = 320  # samples between the encoder's frames
LONGEST, MARGIN = 30 * SAMPLE_RATE, SAMPLE_RATE // 2  # samples that it can read, and of silence after a clip
LEVEL, DECADES = 0.05, 8  # the RMS at which it listens, and the range of its log-mel input
SAME = 1e-3  # the distance under which nothing is gained


class Recogniser:
    """A Whisper model (Radford et al., 2023), by its name on the Hugging Face hub or by its folder.

    It is no module, so it stays out of optimizers and checkpoints. It reads a clip's own length and not 30 s, which
    makes a step quick.
    """

    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        self.model = WhisperForConditionalGeneration.from_pretrained(name).requires_grad_(False).to(dtype)
        self.front = WhisperFeatureExtractor(self.model.config.num_mel_bins)
        self.mel_filters = kept(lambda like: torch.from_numpy(self.front.mel_filters).T.to(like))

    def distance(self, speech: Tensor, target: Tensor) -> Tensor:
        """The `encoding_distance` between two signals (batch, time) at 16 kHz."""
        with torch.no_grad():
            wanted = self.encode(target)
        return encoding_distance(self.encode(speech), wanted)

    def encode(self, waveform: Tensor) -> Tensor:
        """(batch, time) to (batch, frame, channel)."""
        encoder, frames = self.model.model.encoder.to(waveform.device), min(waveform.shape[1] + MARGIN, LONGEST) // HOP
        with full_precision(waveform):
            features = self.features(waveform, frames * HOP).to(self.model.dtype)
            hidden = gelu(encoder.conv2(gelu(encoder.conv1(features)))).mT + encoder.embed_positions.weight[:frames]
            for layer in encoder.layers:
                hidden = layer(hidden, None)
            return encoder.layer_norm(hidden)

    def features(self, waveform: Tensor, samples: int = LONGEST) -> Tensor:
        """(batch, time) at any level, to the log-mel input (batch, mel, frame) for this many `samples`."""
        levelled = LEVEL * waveform * (waveform.square().mean(1, keepdim=True) + 1e-18).rsqrt()
        padded = pad(levelled, (0, samples - waveform.shape[1]))
        window = torch.hann_window(self.front.n_fft, dtype=padded.dtype, device=padded.device)
        x = torch.stft(padded, len(window), self.front.hop_length, window=window, return_complex=True)
        mel = self.mel_filters(padded) @ torch.view_as_real(x[..., :-1]).square().sum(-1)
        level = mel.clamp_min(1e-10).log10()
        return level.maximum(level.amax((1, 2), keepdim=True) - DECADES) / 4 + 1


def encoding_distance(heard: Tensor, wanted: Tensor) -> Tensor:
    """The mean absolute difference (batch,) in dB between two encodings (batch, frame, channel)."""
    return 20 * ((heard - wanted).float().abs().mean((1, 2)) + SAME).log10()
