"""`torchiva export`."""

from __future__ import annotations

from argparse import Namespace
from importlib.util import find_spec

from torchiva.cli.live import open_stream


def run(args: Namespace) -> int:
    if args.output.suffix.lower() != ".onnx":
        raise ValueError(f"the output must be an .onnx file, but got {args.output}")
    if not find_spec("onnx"):
        raise ValueError("this needs the extra 'export': pip install onnx")
    from torchiva.exporting import export_stream

    export_stream(open_stream(args, 0, None), args.output, args.chunk)
    return 0
