"""Extracting a whole corpus."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

from tqdm import tqdm

from torchiva import __version__
from torchiva.corpus.ledger import Ledger, holding
from torchiva.corpus.plan import plan_jobs
from torchiva.corpus.processes import join_processes
from torchiva.corpus.report import read_report, write_report
from torchiva.corpus.worker import Worker
from torchiva.extraction.jobs import Job, JobRunner
from torchiva.extraction.outcome import Outcome
from torchiva.geometry.array import MicArray
from torchiva.io.clip import check_channels
from torchiva.io.files import remove_scratch_files


def extract_corpus(
    source: str | PathLike[str],
    out: str | PathLike[str],
    array: MicArray | None = None,
    azimuth: float | None = None,
    *,
    elevation: float | None = None,
    channels: Sequence[int] | None = None,
    weights: str | PathLike[str] | None = None,
    dereverb: bool = False,
    follow: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
) -> list[tuple[Job, Outcome]]:
    """Extract every recording of a folder or a manifest into `out`, and write `out/report.csv`.

    A file that fails does not stop the others. A second run redoes only what is missing or has changed. Under
    `torchrun`, the processes share the files, and each returns all the results.

    Args:
        array: For a folder, or for manifest rows that give none. By default each recording's own is estimated.
        azimuth: Likewise. By default the clearest talker is taken.
        channels: The channel (from 0) of each microphone, in place of the array's own map.
        dereverb: Whether to give the direct sound, without the room.
        follow: Whether to follow the talker, who then only starts at the azimuth.
        device: A GPU if there is one, by default.
        batch_size: Files in a batch. By default it suits their length and the device.
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"the batch size must be at least 1, but got {batch_size}")
    channels = None if channels is None else check_channels(channels, len(array or channels))
    folder = Path(out)
    jobs, skipped = plan_jobs(Path(source), folder, Job((), folder, azimuth, elevation, array=array))
    read_report(folder)
    with join_processes() as processes:
        runner = JobRunner(weights, device, dereverb, follow, processes.local_rank)
        network = hashlib.sha256(b"".join(p.numpy(force=True).tobytes() for p in runner.network.parameters()))
        settings = f"{__version__} {network.hexdigest()} {dereverb} {follow}"
        with holding(folder) if processes.rank == 0 else nullcontext():
            processes.merge({})  # so that none starts before the first holds the folder
            rows, share = read_report(folder), dict(list(enumerate(jobs))[processes.rank :: processes.size])
            remove_scratch_files(job.output for job in share.values())
            with tqdm(total=len(share), unit="file", disable=processes.rank > 0 or None) as progress:
                worker = Worker(runner, Ledger(folder, rows, processes.rank), channels, settings, progress)
                outcomes = processes.merge(worker.process(share, batch_size))
            results = [(job, outcomes[number]) for number, job in enumerate(jobs)]
            results += [(Job((path,), folder, None), Outcome("skipped", ["not audio"])) for path in skipped]
            if processes.rank == 0:
                write_report(folder, results, rows)
    return results
