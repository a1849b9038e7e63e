"""Running the extractor on clips from files, on one device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchiva.corpus.job import Clip, Job
from torchiva.corpus.output import Piece
from torchiva.extraction.dereverberation import dereverberate
from torchiva.extraction.extractor import Extraction, Extractor
from torchiva.geometry.array import MicArray
from torchiva.weights import load_network


class Engine:
    """One array and one network, for recordings at any rate.

    Attributes:
        max_samples: The most padded samples in a batch. It falls whenever memory runs out.
    """

    def __init__(
        self, array: MicArray, weights: str | PathLike[str] | None, device: str | None, dereverb: bool, index: int = 0
    ) -> None:
        self.array, self.device, self.dereverb = array, choose_device(device, index), dereverb
        self.network = load_network(weights).to(self.device)
        self.max_samples = float("inf")

    def stream(self, job: Job, clip: Clip) -> Iterator[Piece]:
        """The clip a piece at a time, in bounded memory."""
        for recording in clip.pieces():
            yield from self.extract([job], [recording], clip.sample_rate)

    def extract(self, jobs: Sequence[Job], recordings: Sequence[Tensor], sample_rate: int) -> list[Piece]:
        """Recordings (mic, time) of any lengths, as one batch if memory allows."""
        samples = len(jobs) * max(recording.shape[1] for recording in recordings)
        if samples <= self.max_samples or len(jobs) == 1:
            try:
                return self._batch(jobs, recordings, sample_rate)
            except (RuntimeError, MemoryError) as error:
                if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                    raise
            if len(jobs) == 1:
                raise MemoryError(f"not enough memory on {self.device} for even one recording")
            self.max_samples = samples / 2
        halves = slice(len(jobs) // 2), slice(len(jobs) // 2, None)
        return [piece for half in halves for piece in self.extract(jobs[half], recordings[half], sample_rate)]

    @torch.inference_mode()
    def analyze(self, jobs: Sequence[Job], recordings: Sequence[Tensor], sample_rate: int) -> Extraction:
        """All that the extractor finds in one padded batch, on the device."""
        sizes = [recording.shape[1] for recording in recordings]
        lengths = torch.tensor(sizes) if len(set(sizes)) > 1 else None
        padded = pad_sequence([recording.T for recording in recordings], batch_first=True).mT.contiguous()
        padded = padded.to(self.device)
        if self.dereverb:
            padded = dereverberate(padded, sample_rate, lengths)
        azimuth, elevation = torch.tensor([(job.azimuth, job.elevation) for job in jobs]).T
        extractor = Extractor(MicArray(self.array.positions), sample_rate, self.network)
        return extractor.analyze(padded, azimuth, lengths, elevation)

    def _batch(self, jobs: Sequence[Job], recordings: Sequence[Tensor], sample_rate: int) -> list[Piece]:
        result = self.analyze(jobs, recordings, sample_rate)
        found = zip(recordings, result.speech.cpu(), result.presence.tolist(), result.azimuth.tolist(), strict=True)
        return [Piece(recording, speech[: recording.shape[1]], *figures) for recording, speech, *figures in found]


def choose_device(name: str | None, index: int = 0) -> torch.device:
    """The device of this `name`, or a GPU if there is one. Process `index` gets a GPU of its own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", index % max(1, torch.cuda.device_count()))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device
