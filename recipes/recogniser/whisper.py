"""Whisper, with features that pass gradients back to the waveform."""

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

logging.set_verbosity_error()

MAX_TOKENS = 140


class Whisper:
    def __init__(self, name: str) -> None:
        self.processor = WhisperProcessor.from_pretrained(name, language="en", task="transcribe")
        self.model = WhisperForConditionalGeneration.from_pretrained(name).requires_grad_(False)

    def features(self, waveform: torch.Tensor) -> torch.Tensor:
        """(batch, time) at 16 kHz and any level, to the model's log-mel input."""
        front = self.processor.feature_extractor
        padded = torch.nn.functional.pad(
            0.05 * waveform / (waveform.std(1, keepdim=True) + 1e-9), (0, front.n_samples - waveform.shape[1])
        )
        window = torch.hann_window(front.n_fft, device=waveform.device)
        x = torch.stft(padded, front.n_fft, front.hop_length, window=window, return_complex=True)[..., :-1]
        mel = torch.from_numpy(front.mel_filters).to(padded).T @ torch.view_as_real(x).square().sum(-1)
        level = mel.clamp_min(1e-10).log10()
        return level.maximum(level.amax((1, 2), keepdim=True) - 8) / 4 + 1

    @torch.no_grad()
    def transcribe(self, waveform: torch.Tensor) -> list[str]:
        model = self.model.to(waveform.device)
        tokens = model.generate(
            self.features(waveform.float()), language="en", task="transcribe", max_new_tokens=MAX_TOKENS
        )
        return self.processor.batch_decode(tokens, skip_special_tokens=True)

    def words(self, waveform: torch.Tensor) -> list[str]:
        """Transcripts with case, punctuation and spelling made uniform."""
        return [*map(self.processor.tokenizer.normalize, self.transcribe(waveform))]

    def loss(self, waveform: torch.Tensor, texts: list[str]) -> torch.Tensor:
        tokens = self.processor.tokenizer(texts, padding=True, return_tensors="pt").to(waveform.device)
        return self.model(
            self.features(waveform), labels=tokens.input_ids.where(tokens.attention_mask > 0, -100)[:, 1:]
        ).loss
