"""Run a file from `torchiva export` live, with numpy and onnxruntime alone.

arecord -t raw -f S16_LE -r 16000 -c 4 | python live_onnx.py stream.onnx 60 | aplay -t raw -f S16_LE -r 16000
"""

import argparse
import json
import sys

import numpy as np
import onnxruntime


class Stream:
    def __init__(self, path, azimuth, elevation=np.nan):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the steps are too small to share
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # loads sooner
        options.log_severity_level = 3  # errors only
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.settings = {name: json.loads(text) for name, text in metadata.items()}
        self.direction = np.array([azimuth, elevation], np.float32)  # it may be changed at any time
        self.recent, self.learned = (np.zeros(size, np.float32) for size in self.settings["state_sizes"])

    def push(self, samples):
        """Float32 (channel, chunk) to (chunk,), `settings["latency"]` samples late."""
        inputs = {"samples": samples, "direction": self.direction, "recent": self.recent, "learned": self.learned}
        speech, self.presence, self.angles, self.usable, self.recent, self.learned = self.session.run(None, inputs)
        return speech


def main():
    parser = argparse.ArgumentParser(description="Raw 16-bit samples from standard input to standard output.")
    parser.add_argument("model")
    parser.add_argument("azimuth", type=float)
    parser.add_argument("elevation", type=float, nargs="?", default=np.nan, help="default: search for it")
    args = parser.parse_args()

    stream = Stream(args.model, args.azimuth, args.elevation)
    chunk, channels = stream.settings["chunk"], stream.settings["channel_count"]
    size = 2 * chunk * channels
    while data := sys.stdin.buffer.read(size):
        samples = np.frombuffer(data.ljust(size, b"\0"), "<i2").reshape(chunk, channels)
        speech = stream.push(samples.T.astype(np.float32))
        sys.stdout.buffer.write(speech.round().clip(-32768, 32767).astype("<i2").tobytes())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
