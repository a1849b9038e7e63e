"""Whisper, with features that pass gradients back to the waveform."""

import torch
from torch.nn.functional import cross_entropy, gelu, pad
from torchmetrics.functional.text import word_error_rate
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging
from transformers.modeling_outputs import BaseModelOutput

from recipes.common import RATE

logging.set_verbosity_error()

ENGLISH = {"language": "en", "task": "transcribe"}
MAX_TOKENS, TOKENS_A_SECOND = 140, 5
PROMPT, IGNORED = 4, -100  # the tokens before the words, and the label of padding
HOP = 320  # samples between the encoder's frames


class Whisper:
    def __init__(self, name: str) -> None:
        self.processor = WhisperProcessor.from_pretrained(name, **ENGLISH)
        self.model = WhisperForConditionalGeneration.from_pretrained(name).requires_grad_(False)

    def features(self, waveform: torch.Tensor, samples: int = 30 * RATE) -> torch.Tensor:
        """(batch, time) at 16 kHz and any level, to the model's log-mel input for this many `samples`."""
        front = self.processor.feature_extractor
        padded = pad(0.05 * waveform / (waveform.std(1, keepdim=True) + 1e-9), (0, samples - waveform.shape[1]))
        window = torch.hann_window(front.n_fft, device=waveform.device)
        x = torch.stft(padded, front.n_fft, front.hop_length, window=window, return_complex=True)[..., :-1]
        mel = torch.from_numpy(front.mel_filters).to(padded).T @ torch.view_as_real(x).square().sum(-1)
        level = mel.clamp_min(1e-10).log10()
        return level.maximum(level.amax((1, 2), keepdim=True) - 8) / 4 + 1

    @torch.no_grad()
    def transcribe(self, waveform: torch.Tensor) -> list[str]:
        model = self.model.to(waveform.device)
        tokens = model.generate(self.features(waveform.float()).to(model.dtype), max_new_tokens=MAX_TOKENS, **ENGLISH)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)

    def words(self, waveform: torch.Tensor) -> list[str]:
        """Transcripts with case, punctuation and spelling made uniform."""
        return [*map(self.processor.tokenizer.normalize, self.transcribe(waveform))]


class Critic(Whisper):
    """Whisper as a loss. It reads a clip's own length and not 30 s, and runs in 16 bits, which makes a step quick."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.model.bfloat16()

    def losses(self, speech: torch.Tensor, clean: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How far `speech` (batch, time) is from what the model hears in `clean`.

        The first is the cross-entropy of its transcript of `clean`, in nats a token. The second is the difference
        between the encodings in dB, which says something about every frame and so is far less noisy.
        """
        self.model.to(speech.device)
        with torch.no_grad():
            wanted, most = self._encode(clean), round(TOKENS_A_SECOND * clean.shape[1] / RATE)
            said = self.model.generate(encoder_outputs=BaseModelOutput(wanted), max_new_tokens=most, **ENGLISH)
        texts = self.processor.batch_decode(said, skip_special_tokens=True)
        tokens = self.processor.tokenizer(texts, padding=True, return_tensors="pt").to(speech.device)
        heard = self._encode(speech)
        logits = self.model(encoder_outputs=(heard,), decoder_input_ids=tokens.input_ids[:, :-1]).logits
        labels = tokens.input_ids.where(tokens.attention_mask > 0, IGNORED)
        words = cross_entropy(logits[:, PROMPT - 1 :].flatten(0, 1).float(), labels[:, PROMPT:].flatten())
        return words, 20 * (heard - wanted).float().abs().mean((1, 2)).log10().mean()

    def _encode(self, waveform: torch.Tensor) -> torch.Tensor:
        encoder, frames = self.model.model.encoder, (waveform.shape[1] + RATE) // HOP
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(self.features(waveform, frames * HOP).bfloat16())))).mT
        hidden = hidden + encoder.embed_positions.weight[:frames]
        for layer in encoder.layers:
            hidden = layer(hidden, None)
        return encoder.layer_norm(hidden)


def word_errors(heard: list[str], references: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The errors and the words (clip,). A clip counts as at most all wrong."""
    words = torch.tensor([len(text.split()) for text in references])
    return torch.stack([*map(word_error_rate, heard, references)]).clamp_max(1) * words, words
