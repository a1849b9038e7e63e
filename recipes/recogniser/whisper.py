"""Whisper's transcripts, and their errors."""

import torch
from torch.nn.functional import cross_entropy
from torchmetrics.functional.text import word_error_rate
from transformers import WhisperProcessor, logging
from transformers.modeling_outputs import BaseModelOutput

from recipes.common import RATE
from torchiva.training.recogniser import Recogniser, encoding_distance

logging.set_verbosity_error()

ENGLISH = {"language": "en", "task": "transcribe"}
MAX_TOKENS, TOKENS_A_SECOND = 140, 5
PROMPT, IGNORED = 4, -100  # the tokens before the words, and the label of padding


class Whisper(Recogniser):
    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(name, dtype)
        self.processor = WhisperProcessor.from_pretrained(name, **ENGLISH)

    @torch.no_grad()
    def transcribe(self, waveform: torch.Tensor) -> list[str]:
        model = self.model.to(waveform.device)
        tokens = model.generate(self.features(waveform.float()).to(model.dtype), max_new_tokens=MAX_TOKENS, **ENGLISH)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)

    def words(self, waveform: torch.Tensor) -> list[str]:
        """Transcripts with case, punctuation and spelling made uniform."""
        return [*map(self.processor.tokenizer.normalize, self.transcribe(waveform))]


class Critic(Whisper):
    """Whisper as a loss on words, beside that on encodings."""

    def __init__(self, name: str) -> None:
        super().__init__(name, torch.bfloat16)

    def losses(self, speech: torch.Tensor, clean: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How far `speech` (batch, time) is from what the model hears in `clean`.

        The first is the cross-entropy of its transcript of `clean`, in nats a token. The second is the difference
        between the encodings in dB, which says something about every frame and so is far less noisy.
        """
        self.model.to(speech.device)
        with torch.no_grad():
            wanted, most = self.encode(clean), round(TOKENS_A_SECOND * clean.shape[1] / RATE)
            said = self.model.generate(encoder_outputs=BaseModelOutput(wanted), max_new_tokens=most, **ENGLISH)
        texts = self.processor.batch_decode(said, skip_special_tokens=True)
        tokens = self.processor.tokenizer(texts, padding=True, return_tensors="pt").to(speech.device)
        heard = self.encode(speech)
        logits = self.model(encoder_outputs=(heard,), decoder_input_ids=tokens.input_ids[:, :-1]).logits
        labels = tokens.input_ids.where(tokens.attention_mask > 0, IGNORED)
        words = cross_entropy(logits[:, PROMPT - 1 :].flatten(0, 1).float(), labels[:, PROMPT:].flatten())
        return words, encoding_distance(heard, wanted).mean()


def word_errors(heard: list[str], references: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The errors and the words (clip,). A clip counts as at most all wrong."""
    words = torch.tensor([len(text.split()) for text in references])
    return torch.stack([*map(word_error_rate, heard, references)]).clamp_max(1) * words, words
