"""Audio input never drops or misreads samples silently."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import RATE, write

from torchiva.io.audio import Recording, read_audio
from torchiva.io.pcm import ENCODINGS, PcmFormat
from torchiva.io.rttm import read_rttm, write_rttm

INTEGERS = np.random.default_rng(0).integers(-(2**14), 2**14, (3000, 4))
SOUND = torch.from_numpy(INTEGERS.T / 2**15).float()
TAGS = b"LIST" + struct.pack("<I", 12) + b"INFOISFT" + bytes(4)


def wav(samples, claimed, bits=16, slot=2, after=b""):
    layout = struct.pack("<IHHIIHH", 16, 1, 4, RATE, RATE * slot * 4, slot * 4, bits)
    size = struct.pack("<I", min(36 + claimed + len(after), 2**32 - 1))
    return b"RIFF" + size + b"WAVEfmt " + layout + b"data" + struct.pack("<I", claimed) + samples + after


def read(tmp_path, content, name="odd.wav"):
    (tmp_path / name).write_bytes(content)
    return read_audio(tmp_path / name)[0]


@pytest.mark.parametrize("claimed", [0, 8, 8000, 23_992, 0x7FFF0000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_header_that_gives_the_wrong_size(tmp_path, claimed):
    assert torch.equal(read(tmp_path, wav(INTEGERS.astype("<i2").tobytes() + b"\1", claimed)), SOUND)
    assert torch.equal(Recording([tmp_path / "odd.wav"]).read(2000, 2500), SOUND[:, 2000:2500])


def test_a_size_that_has_wrapped_at_4_gib(tmp_path):
    with (tmp_path / "huge.wav").open("wb") as file:  # sparse, so it takes no room
        file.write(wav(b"", 24_000))
        file.seek(44 + 2**32)
        file.write(INTEGERS.astype("<i2").tobytes() + TAGS)
    recording = Recording([tmp_path / "huge.wav"])
    assert recording.frames == 2**29 + 3000 and torch.equal(recording.read(2**29, recording.frames), SOUND)


@pytest.mark.parametrize("after", [TAGS, b"id3 " + struct.pack("<I", 300) + bytes(300), b"TAG" + bytes(125)])
def test_tags_are_not_taken_for_samples(tmp_path, after):
    assert torch.equal(read(tmp_path, wav(INTEGERS.astype("<i2").tobytes(), 24_000, after=after)), SOUND)


@pytest.mark.parametrize("slots", [INTEGERS << 8, (INTEGERS << 8) & 0xFFFFFF, INTEGERS << 16])
def test_24_bits_in_slots_of_32(tmp_path, slots):
    slots = slots + (slots.max() < 2**24) * (np.arange(3000)[:, None] % 2)  # real samples use the lowest bit
    assert torch.allclose(read(tmp_path, wav(slots.astype("<i4").tobytes(), 48_000, 24, 4)), SOUND, atol=1e-6)


@pytest.mark.parametrize(
    "container", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "NIST", "FLAC", "OGG", "OPUS"]
)
def test_whole_files_are_read_and_those_cut_short_are_refused(tmp_path, container):
    subtype = {"OGG": "VORBIS", "OPUS": "OPUS"}.get(container, "PCM_16")
    sound, path = SOUND.repeat(1, 20), tmp_path / "sound.raw"  # the name does not matter
    content = write(path, sound, subtype=subtype, format=container.replace("OPUS", "OGG")).read_bytes()
    whole = read_audio(path)[0]
    assert whole.shape == sound.shape and (subtype != "PCM_16" or torch.allclose(whole, sound, atol=1e-4))
    assert torch.allclose(
        Recording([path]).read(30_000, 31_000), whole[:, 30_000:31_000], atol=0.1 * (subtype == "OPUS")
    )
    with pytest.raises(ValueError, match="truncated"):
        read(tmp_path, content[: len(content) * 2 // 3])


def test_an_aiff_whose_recorder_was_killed_is_refused_with_the_amount(tmp_path):
    content = write(tmp_path / "a.aiff", SOUND, subtype="PCM_16").read_bytes()
    with pytest.raises(ValueError, match=r"holds about 240\d\d bytes of audio that its header leaves out"):
        read(tmp_path, content + INTEGERS.astype(">i2").tobytes())


def test_a_flac_of_unknown_length_is_read_at_any_place(tmp_path):
    content = bytearray(write(tmp_path / "a.flac", SOUND.repeat(1, 9), subtype="PCM_24").read_bytes())
    content[22:26] = bytes(4)
    assert read(tmp_path, content, "b.flac").shape == (4, 27_000)
    assert torch.equal(Recording([tmp_path / "b.flac"]).read(24_000, 27_000), SOUND)


def test_surround_ogg_from_another_encoder_and_m4a_are_named(tmp_path):
    path = write(tmp_path / "six.ogg", torch.cat([SOUND, SOUND[:2]]), subtype="VORBIS")
    assert len(read_audio(path)[0]) == 6
    page = bytearray(content := path.read_bytes().replace(b"ENCODER=libsndfile", b"encoder=Lavc61.19 "))
    start = content.index(b"OggS", 1)
    page[start + 22 : start + 26], checksum = bytes(4), 0
    for byte in page[start : content.index(b"OggS", start + 1)]:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = (checksum << 1 ^ 0x104C11DB7 * (checksum >> 31)) & 0xFFFFFFFF
    page[start + 22 : start + 26] = struct.pack("<I", checksum)
    with pytest.raises(ValueError, match="6 channels, which encoders reorder"):
        read(tmp_path, page, "other.ogg")
    with pytest.raises(ValueError, match="convert M4A"):
        read(tmp_path, b"\0\0\0\x20ftypM4A " + bytes(999), "a.m4a")


@given(st.sampled_from(list(ENCODINGS)), st.integers(0, 99))
def test_raw_samples_survive_a_round_trip(encoding, cut):
    data = PcmFormat(encoding, 1).encode(SOUND.T.flatten())
    first, rest = (pcm := PcmFormat(encoding, 4)).decode(data[:cut])
    assert torch.equal(torch.cat([first, pcm.decode(rest + data[cut:])[0]], 1), SOUND)


def test_both_layouts_of_24_bits():
    assert PcmFormat("s24-in-3", 1).decode(bytes([0, 0, 0xC0]))[0] == -0.5
    assert PcmFormat("s24-in-4", 1).decode(bytes([0, 0, 0xC0, 0, 0, 0, 0xC0, 0xFF]))[0].tolist() == [[-0.5, -0.5]]


def test_rttm_is_written_in_order_and_read_back(tmp_path):
    write_rttm(tmp_path / "a.rttm", "my talk", {"b": [(2, 3.5)], "a": [(0.25, 1)]})
    assert (tmp_path / "a.rttm").read_text().startswith("SPEAKER my_talk 1 0.250 0.750 <NA> <NA> a <NA> <NA>\n")
    assert read_rttm(tmp_path / "a.rttm", "renamed") == {"a": [(0.25, 1)], "b": [(2, 3.5)]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "\ufeff;; notes\r\nSPKR-INFO a 1 <NA> <NA> <NA> unknown x\r\nSPEAKER\ta 1 1,5  2 <NA> <NA> x <NA>\r\n\r\n",
            None,
        ),
        ("SPEAKER a 1 1.5 2 <NA> <NA> x <NA> <NA>\nSPEAKER b 1 0 9 <NA> <NA> y <NA> <NA>", None),
        ("SPEAKER b 1 0 9 <NA> <NA> y <NA> <NA>\nSPEAKER c 1 0 9 <NA> <NA> y <NA> <NA>", "none is named a"),
        ("SPEAKER a 1 1.5 2 <NA> <NA> x y <NA> <NA>", "line 1: expected SPEAKER"),
        ("SPEAKER a 1 1.5 -2 <NA> <NA> x <NA> <NA>", "line 1.*negative"),
        ("start,end,speaker", "line 1: expected SPEAKER"),
        ("", "no SPEAKER line"),
    ],
)
def test_rttm_as_people_save_it(tmp_path, text, expected):
    (tmp_path / "a.rttm").write_bytes(text.encode())
    if expected is None:
        assert read_rttm(tmp_path / "a.rttm", "a") == {"x": [(1.5, 3.5)]}
    else:
        with pytest.raises(ValueError, match=expected):
            read_rttm(tmp_path / "a.rttm", "a")
