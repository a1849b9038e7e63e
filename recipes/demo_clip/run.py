"""Make the recording that `torchiva demo` ships, from two Piper voices. Needs `piper-tts` and `huggingface_hub`."""

import numpy as np
import soundfile
import torch
from huggingface_hub import hf_hub_download
from piper import PiperVoice
from scipy.signal import resample_poly

from torchiva import MicArray
from torchiva.cli.demo import AZIMUTHS, CLIP, MICROPHONES, SPACING
from torchiva.simulation import Room, render

RATE, SECONDS = 16_000, 7
LINES = {
    "ljspeech": "The ferry leaves the harbour at seven, so bring a warm coat, and meet me by the old stone lighthouse.",
    "john": "First measure the flour and the butter. Then stir in two eggs, and bake the whole thing for half an hour.",
}


def speak(name: str, text: str) -> torch.Tensor:
    model = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (model, f"{model}.json")))
    speech = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
    speech = resample_poly(speech / speech.std(), RATE, voice.config.sample_rate)
    return torch.from_numpy(np.pad(speech, (RATE // 5, RATE * SECONDS))[: RATE * SECONDS]).float()


if __name__ == "__main__":
    array, room = MicArray.linear(MICROPHONES, SPACING), Room((6.0, 4.6, 2.7), rt60=0.25, centre=(3.2, 1.6, 1.2))
    responses = room.responses(array, [room.place(azimuth, 1.4) for azimuth in AZIMUTHS], RATE)
    voices = torch.stack([speak(*line) for line in LINES.items()])
    scene = render(voices, responses, array, RATE, np.random.default_rng(0), sir=0)
    channels = torch.cat([scene.mixture, scene.images[:, 0]])
    soundfile.write(CLIP, (0.5 * channels / channels.abs().max()).T.numpy(), RATE, "PCM_16")
