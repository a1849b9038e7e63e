"""A stream as one ONNX file, which describes itself."""

from __future__ import annotations

import json
from os import PathLike
from pathlib import Path

import onnx
import torch
from torch import Tensor

from torchiva import __version__
from torchiva.exporting.functions import export_function
from torchiva.io.files import atomic_path
from torchiva.streaming.flat import FlatStep
from torchiva.streaming.stream import Stream

DESCRIPTIONS = {
    "samples": "(channel, time): the next chunk, at any level. One that is not finite counts as silence.",
    "direction": "Azimuth and elevation in degrees. An elevation of NaN is searched for.",
    "recent": "State: zeros at the start, and then the last call's next_recent.",
    "learned": "State: zeros at the start, and then the last call's next_learned.",
    "speech": "(time,): the talker, as many samples as were given, latency samples late.",
    "presence": "The probability that the talker spoke in the last half second.",
    "angles": "The azimuth and elevation aimed at in the last block, in degrees.",
    "usable": "For each microphone, false while it is faulty and is left out.",
    "next_recent": "For the next call.",
    "next_learned": "For the next call.",
}


def export_stream(stream: Stream, path: str | PathLike[str], chunk: int | None = None) -> None:
    """Write a stream like this one, with its array, rate, weights, latency and way of aiming, as an ONNX file.

    Its direction and what it has learned are not kept: both are inputs of the file.

    Args:
        chunk: Samples in each call, as for `FlatStep`.
    """
    if stream.network.head.weight.dtype != torch.float32 or not stream.network.head.weight.is_cpu:
        raise ValueError("only a stream in float32 on the CPU can be exported")
    with atomic_path(Path(path)) as scratch, scratch.open("wb") as file:
        step = FlatStep(stream, chunk)

        def single(**inputs: Tensor) -> dict[str, Tensor]:
            outputs = step(**{name: tensor[None] for name, tensor in inputs.items()})
            return {name: tensor[0] for name, tensor in outputs._asdict().items()}

        samples = torch.zeros(stream.array.channel_count, step.chunk)
        recent, learned = map(torch.zeros, step.state_sizes)
        model = export_function(single, samples=samples, direction=torch.zeros(2), recent=recent, learned=learned)
        _describe(model, stream, step)
        file.write(model.SerializeToString())


def _describe(model: onnx.ModelProto, stream: Stream, step: FlatStep) -> None:
    model.producer_name, model.producer_version = "torchiva", __version__
    model.doc_string = "One talker from a microphone array, live. Each value in the metadata is JSON."
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.doc_string = DESCRIPTIONS[tensor.name]
    settings = {
        "sample_rate": stream.sample_rate,
        "chunk": step.chunk,
        "latency": stream.latency,
        "channel_count": stream.array.channel_count,
        "channels": stream.array.channels,
        "positions": stream.array.positions.tolist(),
        "state_sizes": step.state_sizes,
        "follow": stream.follow,
        "dereverb": stream.network.direct,
        "tensors": DESCRIPTIONS,
    }
    onnx.helper.set_model_props(model, {name: json.dumps(setting) for name, setting in settings.items()})
