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
from torchiva.corpus.listing import earlier_files, write_listing
from torchiva.corpus.plan import plan_jobs
from torchiva.corpus.processes import join_processes
from torchiva.corpus.report import read_report, write_report
from torchiva.corpus.tasks import Tally, group_jobs, pending_tasks
from torchiva.corpus.worker import Worker
from torchiva.extraction.jobs import Job, JobRunner
from torchiva.extraction.outcome import Outcome
from torchiva.geometry.array import MicArray
from torchiva.io.clip import check_channels
from torchiva.io.files import remove_scratch_files
from torchiva.localization.peaks import check_source_count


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
    separate: bool = False,
    n_sources: int | None = None,
) -> list[tuple[Job, Outcome]]:
    """Extract every recording of a folder or a manifest into `out`, and write `out/report.csv`.

    `source` may also be a Kaldi data folder or Lhotse cuts, and `out` then gets a corpus of the same kind.
    A file that fails does not stop the others. A second run redoes only what is missing or has changed. Under
    `torchrun`, the processes share the files, and each returns all the results.

    Args:
        array: For a folder, or for manifest rows that give none. By default each recording's own is estimated.
        azimuth: Likewise. By default each marked speaker's is found, or else the clearest talker is taken.
        channels: The channel (from 0) of each microphone, in place of the array's own map.
        dereverb: Whether to give the direct sound, without the room.
        follow: Whether to follow the talker, who then only starts at the azimuth.
        device: A GPU if there is one, by default.
        batch_size: Files in a batch. By default it suits their length and the device.
        separate: Whether to write a track for each talker of each recording, and who spoke when.
        n_sources: With `separate`, how many talkers each recording has. By default they are counted.
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"the batch size must be at least 1, but got {batch_size}")
    if separate and follow:
        raise ValueError("--separate follows those who walk by itself: leave out --follow")
    if n_sources is not None and not separate:
        raise ValueError("--sources counts the talkers to separate: give --separate too")
    n_sources = None if n_sources is None else check_source_count(n_sources)
    channels = None if channels is None else check_channels(channels, len(array or channels))
    folder = Path(out)
    jobs, skipped, listing = plan_jobs(Path(source), folder, Job((), folder, azimuth, elevation, array=array), separate)
    read_report(folder)
    if listing:
        earlier_files(folder, listing)
    with join_processes() as processes:
        runner = JobRunner(weights, device, dereverb, follow, processes.local_rank)
        network = hashlib.sha256(b"".join(p.numpy(force=True).tobytes() for p in runner.network.parameters()))
        settings = f"{__version__} {network.hexdigest()} {dereverb} {follow} {n_sources}"
        with holding(folder) if processes.rank == 0 else nullcontext():
            processes.merge({})  # so that none starts before the first holds the folder
            rows, share = read_report(folder), group_jobs(jobs)[processes.rank :: processes.size]
            remove_scratch_files(job.output for group in share for job in group.values())
            with tqdm(total=sum(map(len, share)), unit="file", disable=processes.rank > 0 or None) as progress:
                tally = Tally(Ledger(folder, rows, processes.rank), progress)
                tasks = [task for group in share for task in pending_tasks(group, channels, settings, tally)]
                Worker(runner, tally).process(tasks, batch_size, separate, n_sources)
            outcomes = processes.merge(tally.outcomes)
            results = [(job, outcomes[number]) for number, job in enumerate(jobs)]
            others = [(Job((path,), folder, None), Outcome("skipped", [reason])) for path, reason in skipped.items()]
            if processes.rank == 0:
                write_report(folder, results + others, rows)
                if listing:
                    write_listing(folder, listing, results)
    return results + others
