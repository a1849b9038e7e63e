"""`torchiva batch` on Kaldi data folders, Lhotse cuts and whole meetings."""

import csv
import json
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import BOARD, BOARD_SPEC, LINE, LINE_SPEC, RATE, error, heard, run, voices, write

from torchiva import Localizer, extract_corpus
from torchiva.corpus.plan import plan_jobs
from torchiva.extraction.jobs import Job, Mark
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr
from torchiva.primitives import unfused

lhotse = pytest.importorskip("lhotse")

DEFAULTS = Job((), Path("unnamed"), None, array=BOARD)
SEATS = [(30, 1.3, 15), (150, 1.6, 12)]
UTTERANCES = {"ann-1": (0, 0.5, 3.0, "héllo  there"), "Bo-1": (1, 2.0, 5.0, "so | what"), "ann-2": (0, 5.5, 7.5, "")}
SEGMENTS = "".join(f"{name} talk {start} {end}\n" for name, (_, start, end, _) in UTTERANCES.items())


@pytest.fixture(scope="module")
def images():
    speech = torch.zeros(2, 8 * RATE)
    for talker, start, end, _ in UTTERANCES.values():
        speech[talker, int(start * RATE) : int(end * RATE)] = voices(8)[talker, : int((end - start) * RATE)]
    return heard(speech, BOARD, SEATS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def same_rounding():
    """As in `torchiva separate` on a short file."""
    with torch.inference_mode(), unfused():
        yield


def kaldi(**tables):
    Path("data").mkdir(exist_ok=True)
    for name, text in tables.items():
        Path("data", name.replace("_", ".")).write_bytes(text.encode())
    return Path("data")


def table(name):
    return dict(line.partition(" ")[::2] for line in Path("out", name).read_text(encoding="utf-8").splitlines())


def report():
    return list(csv.DictReader(Path("out/report.csv").read_text(encoding="utf-8").splitlines()))


def files():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.wav")}


def assert_is_its_speaker(samples, name, images):
    talker, start, end, _ = UTTERANCES[name]
    assert si_sdr(torch.from_numpy(samples[0]), images[talker, 0, int(start * RATE) : int(end * RATE)]) > 11


def meeting_cut(images):
    """One file for each microphone, listed out of order, and one more that is not of the array."""
    channels = [*images.sum(0), torch.zeros(8 * RATE)]
    paths = {number: str(write(Path(f"mic{number}.wav"), channels[number][None])) for number in (2, 4, 0, 1, 3)}
    sources = [lhotse.AudioSource("file", [number], path) for number, path in paths.items()]
    supervisions = [
        lhotse.SupervisionSegment(name, "talk", start, end - start, [0, 1, 2, 3], text, "en", name[:-2], "f", {"n": 1})
        for name, (_, start, end, text) in UTTERANCES.items()
    ]
    recording = lhotse.Recording("talk", sources, RATE, 8 * RATE, 8.0)
    return lhotse.MultiCut("all", 0, 8.0, [0, 1, 2, 3], supervisions, None, recording, {"array": BOARD_SPEC})


def cuts(*items, name="cuts.jsonl.gz"):
    lhotse.CutSet.from_cuts(items).to_file(name)
    return Path(name)


def test_a_kaldi_folder_comes_back_as_one(images, scene, monkeypatch):
    write(Path("my talk.wav"), images.sum(0))
    write(Path("line.wav"), scene.mixture[:, : 2 * RATE])
    data = kaldi(
        wav_scp="talk my talk.wav\nline line.wav\nlost lost.wav\n",
        segments=f"{SEGMENTS}cy-1 line 0.5 -1\ndee-1 lost 0 1\nann-3 talk 9 10\n",
        utt2spk="".join(f"{name} {name[:-2]}\n" for name in [*UTTERANCES, "cy-1", "dee-1", "ann-3"]),
        text="".join(f"{name} {text}\n" for name, (*_, text) in UTTERANCES.items()) + "cy-1 a\ndee-1 b\nann-3 c\n",
        spk2gender="ann f\nBo m\ncy m\ndee f\n",
        reco2array=f"line {LINE_SPEC}\n",
        utt2azimuth="cy-1 130\n",
        feats_scp="ann-1 old.ark:7\n",
    )
    talkers, listened = Localizer.talkers, []
    monkeypatch.setattr(Localizer, "talkers", lambda *args: listened.append(args[1].samples) or talkers(*args))
    assert run("batch", data, "-o", "out", "--array", BOARD_SPEC) == 1
    assert listened == [8 * RATE]

    for name in ("wav.scp", "segments", "text", "utt2spk", "utt2dur", "reco2dur"):
        assert list(table(name)) == ["Bo-1", "ann-1", "ann-2", "cy-1"]
    assert table("spk2utt") == {"Bo": "Bo-1", "ann": "ann-1 ann-2", "cy": "cy-1"}
    assert table("spk2gender") == {"Bo": "m", "ann": "f", "cy": "m"} and not Path("out/feats.scp").exists()
    assert table("utt2dur")["cy-1"] == "1.5"
    with wave.open(table("wav.scp")["Bo-1"]) as file:
        assert file.getparams()[:4] == (1, 2, RATE, 3 * RATE)
    assert [row["status"] for row in report()] == [*["ok"] * 4, "failed", "failed", "skipped"]
    assert [float(row["azimuth_found"]) for row in report()[:4]] == pytest.approx([30, 150, 30, 130], abs=4)

    recordings, supervisions, _ = lhotse.load_kaldi_data_dir("out", RATE)
    lhotse.validate_recordings_and_supervisions(recordings, supervisions, read_data=True)
    for name, (*_, text) in UTTERANCES.items():
        assert (supervisions[name].text, supervisions[name].speaker) == (text, name[:-2])
        assert_is_its_speaker(recordings[name].load_audio(), name, images)

    before, content = files(), Path("out/wav/ann-2.wav").read_bytes()
    Path("out/wav/ann-2.wav").unlink()
    extract_corpus(data / "wav.scp", "out", BOARD)
    assert [path.name for path, time in files().items() if before[path] != time] == ["ann-2.wav"]
    assert Path("out/wav/ann-2.wav").read_bytes() == content


def test_a_kaldi_folder_with_no_segments(scene):
    loud = scene.images[0, :, :RATE] * 1.5 / scene.images[0, 0, :RATE].abs().max()
    names = " ".join(str(write(Path(f"mic{number}.wav"), channel[None])) for number, channel in enumerate(loud))
    ((_, outcome),) = extract_corpus(kaldi(wav_scp=f"../a {names}\n", text="../a yes\n"), "out", LINE)
    assert table("wav.scp") == {"../a": str(Path("out/wav/.._a.wav").absolute())} and not Path("out/segments").exists()
    assert table("utt2spk") == table("spk2utt") == {"../a": "../a"} and table("text") == {"../a": "yes"}
    assert outcome.status == "doubtful" and "clipped to fit 16 bits" in outcome.reasons[0]
    assert si_sdr(read_audio(Path("out/wav/.._a.wav"))[0][0], loud[0].clamp(-1, 1)) > 20


def test_kaldi_tables_as_people_save_them():
    data = kaldi(wav_scp="\ufeffa\tb c.wav \r\n\r\n", segments=" u  a 0,5 1.50\r", utt2spk="u\ts")
    (job,) = plan_jobs(data, Path("out"), DEFAULTS).jobs
    assert (job.inputs, job.mark) == ((Path("b c.wav"),), Mark("s", 0.5, 1.5))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"wav_scp": "a a.wav\nb touch ran |\n"}, r"wav.scp: line 2 \(b\): 'touch ran \|' is not a file.*never run"),
        ({"wav_scp": "a wav.ark:12\n"}, "is not a file"),
        ({"wav_scp": "a a.wav\na b.wav\n"}, "line 2.*twice"),
        ({"wav_scp": "a,a.wav\n"}, "a space"),
        ({"segments": "u b 0 1\n"}, "no recording b"),
        ({"segments": "u a 0 1 0\n"}, "its start and its end"),
        ({"segments": "u a 2 1\n"}, "start < end"),
        ({"utt2spk": "b s\n"}, "no speaker for the utterance a"),
        ({"reco2array": "\n"}, "reco2array: it is empty"),
        ({"utt2azimuth": "a 400\n"}, "360"),
        ({"reco2array": "b ambix\n"}, r"reco2array: line 1 \(b\)"),
    ],
)
def test_doubtful_kaldi_folders_are_refused(tables, message):
    with pytest.raises(ValueError, match=message):
        extract_corpus(kaldi(**{"wav_scp": "a a.wav\n"} | tables), "out", BOARD)
    assert not Path("ran").exists() and not Path("out").exists()


def test_another_corpus_tables_are_left_alone(scene):
    write(Path("a.wav"), scene.mixture[:, :4000])
    extract_corpus(kaldi(wav_scp="a a.wav\n", text="a first\n"), "out", LINE, 60)
    Path("data").rename("first")
    Path("data").mkdir()
    with pytest.raises(FileExistsError, match="not made from this corpus"):
        extract_corpus("first", "out", LINE, 60)
    assert table("text") == {"a": "first"}
    extract_corpus(kaldi(wav_scp="a a.wav\n"), "out", LINE, 60)
    assert not Path("out/text").exists()


def test_lhotse_cuts_come_back_as_cuts(images, same_rounding):
    cut = meeting_cut(images)
    cut.supervisions[1].alignment = {"word": [lhotse.supervision.AlignmentItem("so", 2.25, 0.5)]}
    assert run("batch", cuts(cut), "-o", "out") == 0
    result = lhotse.load_manifest("out/cuts.jsonl.gz")
    lhotse.validate(result, read_data=True)
    assert list(result.ids) == list(UTTERANCES)
    for each, original in zip(result, cut.supervisions, strict=True):
        (kept,) = each.supervisions
        assert kept == replace(original, recording_id=each.id, start=0, channel=0, alignment=kept.alignment)
        assert_is_its_speaker(each.load_audio(), each.id, images)
    assert result[1].supervisions[0].alignment["word"][0].start == 0.25
    assert result[1].custom == cut.custom

    marks = [f"SPEAKER x 1 {a} {b - a} <NA> <NA> {name[:-2]} <NA> <NA>\n" for name, (_, a, b, _) in UTTERANCES.items()]
    Path("marks.rttm").write_text("".join(marks))
    microphones = [f"mic{number}.wav" for number in range(4)]
    assert run("separate", *microphones, "-o", "apart", "--array", BOARD_SPEC, "--rttm", "marks.rttm") == 0
    track = read_audio(Path("apart/mic0_Bo.wav"))[0]
    assert error(torch.from_numpy(result[1].load_audio()), track[:, 2 * RATE : 5 * RATE]) < 1e-6


def test_each_supervision_is_one_utterance_however_the_cuts_lie(images):
    cut = meeting_cut(images)
    trimmed = [replace(cut.truncate(offset=s.start, duration=s.duration), id=s.id) for s in cut.supervisions]
    for layout in ([cut], trimmed, cut.cut_into_windows(2.5)):
        jobs = plan_jobs(cuts(*layout, name="cuts.jsonl"), Path("out"), DEFAULTS).jobs
        assert [job.mark for job in jobs if job.mark] == [
            (name[:-2], a, b) for name, (_, a, b, _) in UTTERANCES.items()
        ]


def test_a_cut_around_one_supervision_keeps_its_id_and_margins(images):
    cut = meeting_cut(images)
    cut.supervisions[2].azimuth = 30
    lost = replace(cut, id="lost", supervisions=[], channel=[0, 1])
    mine = replace(cut.truncate(offset=5.25, duration=2.5), id="mine", custom=dict(cut.custom))
    with lhotse.NumpyFilesWriter("arrays") as writer:
        mine.frames = writer.store_array("frames", np.arange(25), frame_shift=0.1, temporal_dim=0, start=5.25)
    source = cuts(mine, lost)
    (job, _), (_, failure) = extract_corpus(source, "out")
    (result,) = lhotse.load_manifest("out/cuts.jsonl.gz")
    assert (result.id, result.duration, result.supervisions[0].start, job.azimuth) == ("mine", 2.5, 0.25, 30)
    assert_is_its_speaker(result.truncate(offset=0.25, duration=2).load_audio(), "ann-2", images)
    lhotse.validate(result)
    assert result.load_frames().tolist() == list(range(25)) and "has 2 channels" in failure.reasons[0]


def test_a_cut_picks_channels_of_its_file():
    path = write(Path("a.wav"), torch.zeros(8, 100))
    job = replace(DEFAULTS, inputs=(path,), channels=(7, 2, 3, 4))
    assert job.clip(None).channels == [7, 2, 3, 4] and job.clip([3, 2, 1, 0]).channels == [4, 3, 2, 7]
    with pytest.raises(ValueError, match="do not fit the array"):
        replace(job, channels=(0,)).clip(None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cut: cut["recording"]["sources"][0].update(type="command", source="touch ran"), "'touch ran'.*never"),
        (lambda cut: cut["recording"]["sources"][0].update(type="url", source="pipe:touch ran"), "talk.*url source"),
        (lambda cut: cut["recording"].update(transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}]), "perturbed"),
        (lambda cut: cut["custom"].update(close=dict(cut["recording"])), "field close.*out of step"),
        (lambda cut: cut.update(type="MixedCut"), "no recording of its own"),
        (lambda cut: cut.update(channel=[7, 8]), "has the channels"),
        (lambda cut: cut.pop("type"), "not a cut"),
        (lambda cut: cut.pop("id"), "not a whole Lhotse cut"),
        (lambda cut: cut["supervisions"][1].update(start=float("inf")), "the start of Bo-1.*inf"),
        (lambda cut: cut.update(duration="8"), "the duration of all.*'8'"),
    ],
)
def test_doubtful_cuts_are_refused(images, change, message):
    change(fields := meeting_cut(images).to_dict())
    Path("cuts.jsonl").write_text(f"\n{json.dumps(fields)}\n")
    with pytest.raises(ValueError, match=f"cuts.jsonl: line 2: .*{message}"):
        extract_corpus("cuts.jsonl", "out")
    assert not Path("ran").exists()


def test_whole_meetings_are_separated_as_by_separate(images, same_rounding):
    source, options = write(Path("in/talk.wav"), images.sum(0)), ("--array", BOARD_SPEC)
    assert (
        run("separate", source, "-o", "apart", *options) == run("batch", "in", "-o", "out", "--separate", *options) == 0
    )
    assert {path.name for path in Path("out/talk").iterdir()} == {path.name for path in Path("apart").iterdir()}
    assert Path("out/talk/talk.rttm").read_text() == Path("apart/talk.rttm").read_text()
    assert len(before := files()) == 2
    assert max(error(read_audio(path)[0], read_audio(Path("apart", path.name))[0]) for path in before) < 1e-6
    assert run("batch", "in", "-o", "out", "--separate", *options) == 0 and files() == before
    assert run("batch", "in", "-o", "out", "--separate", "--sources", 1, *options) == 0 and len(files()) == 1

    next(iter(files())).unlink()
    Path("out/talk/talk.rttm").write_text("my own")
    assert run("batch", "in", "-o", "out", "--separate", *options) == 1
    assert Path("out/talk/talk.rttm").read_text() == "my own"
    assert run("batch", "in", "-o", "out", "--separate", "--azimuth", 30, *options) == 1


def test_separated_meetings_come_back_as_a_corpus(images):
    cut = meeting_cut(images)
    with pytest.raises(ValueError, match="leave out --separate"):
        extract_corpus(cuts(cut), "out", separate=True)
    extract_corpus(kaldi(wav_scp="all mic0.wav mic1.wav mic2.wav mic3.wav\n"), "out", BOARD, separate=True)
    assert [len(names.split()) for _, names in sorted(table("spk2utt").items(), reverse=True)] == [2, 1]
    turns = sorted(tuple(map(float, value.split()[1:])) for value in table("segments").values())
    np.testing.assert_allclose(turns, [each[1:3] for each in UTTERANCES.values()], atol=0.35)

    extract_corpus(cuts(cut.drop_supervisions().truncate(offset=5)), "cuts", separate=True)
    lhotse.validate(result := lhotse.load_manifest("cuts/cuts.jsonl.gz"), read_data=True)
    assert [(turn.start, turn.end) for each in result for turn in each.supervisions] == [
        pytest.approx((0.5, 2.5), abs=0.35)
    ]


def test_speakers_with_the_same_marks_are_doubted(scene):
    write(Path("a.wav"), scene.mixture[:, : 3 * RATE])
    results = extract_corpus(kaldi(wav_scp="a a.wav\n", segments="u a 0 3\nv a 0 2.9\n"), "out", LINE)
    assert all("may be swapped" in outcome.reasons[0] for _, outcome in results)
    assert sorted(outcome.azimuth for _, outcome in results) == pytest.approx([60, 130], abs=4)
