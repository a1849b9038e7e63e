"""`torchiva batch`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections import Counter

from torchiva.corpus import report
from torchiva.corpus.runner import extract_corpus
from torchiva.geometry.spec import parse_array

FAILURES_SHOWN = 10
SETTINGS = ("elevation", "channels", "weights", "dereverb", "follow", "device", "batch_size", "separate", "n_sources")


def run(args: Namespace) -> int:
    settings = {name: getattr(args, name) for name in SETTINGS}
    results = extract_corpus(args.input, args.output, args.array and parse_array(args.array), args.azimuth, **settings)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return 0  # torchrun stops every process when one fails, and the first still has to report
    failures = [(job, outcome) for job, outcome in results if outcome.status == "failed"]
    for job, outcome in failures[:FAILURES_SHOWN]:
        reason, name = outcome.reasons[0], job.columns["utterance"] if job.mark else str(job.inputs[0])
        print(f"torchiva: failed: {reason if name in reason else f'{name}: {reason}'}", file=sys.stderr)
    counts = Counter(outcome.status for _, outcome in results)
    skipped = f", {counts['skipped']} skipped" * bool(counts["skipped"])
    totals = ", ".join(f"{counts[status]} {status}" for status in ("ok", "doubtful", "failed"))
    print(f"{totals}{skipped}: see {args.output / report.NAME}")
    return 1 if failures else 0
