import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchiva import STFT

TRANSFORMS = st.builds(lambda hop, hops: STFT(hop * hops, hop), st.integers(1, 40), st.integers(2, 4))


@given(TRANSFORMS, st.integers(0, 400))
def test_round_trip(device, stft, samples):
    waveform = torch.randn(2, 3, samples, dtype=torch.float64, device=device)
    spectrogram = stft(waveform)
    assert spectrogram.shape[-1] == stft.frame_count(samples)
    torch.testing.assert_close(stft.inverse(spectrogram, samples), waveform)


@given(TRANSFORMS, st.lists(st.integers(0, 90), min_size=1, max_size=8))
def test_any_chunking_equals_one_pass(device, stft, sizes):
    waveform = torch.randn(2, sum(sizes), dtype=torch.float64, device=device)
    frames, samples, heard, said = [], [], None, None
    for chunk in waveform.split(sizes, -1):
        spectrogram, heard = stft.analyze(chunk, heard)
        part, said = stft.synthesize(spectrogram, said)
        frames.append(spectrogram)
        samples.append(part)
    torch.testing.assert_close(torch.cat(frames, -1), stft(waveform)[..., : sum(sizes) // stft.hop])
    delayed = torch.cat(samples, -1)[:, stft.overlap :]
    torch.testing.assert_close(delayed, waveform[:, : delayed.shape[1]])


def test_equals_torch(device):
    waveform, window = torch.randn(4096, device=device), torch.hann_window(512, device=device)
    expected = torch.stft(waveform, 512, 256, window=window, pad_mode="constant", return_complex=True)
    torch.testing.assert_close(STFT(512, 256)(waveform), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("samples", [1023, 1024, 1025, 1279])
def test_filtering_does_not_inflate_the_tail(samples):
    stft = STFT(512, 256)
    scrambled = stft(torch.randn(samples)) * torch.randn(257, 1, dtype=torch.complex64).sgn()
    assert stft.inverse(scrambled, samples).abs().max() < 5


@pytest.mark.parametrize("sizes", [(512, 512), (512, 200), (512, 0)])
def test_bad_sizes(sizes):
    with pytest.raises(ValueError, match="whole hops"):
        STFT(*sizes)
