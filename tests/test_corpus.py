"""`torchiva batch` and `extract_corpus`."""

import csv
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch
from support import BOARD, LINE, LINE_SPEC, RATE, error, run, write

from torchiva import Extractor, extract_corpus
from torchiva.corpus.ledger import holding
from torchiva.corpus.manifest import read_manifest
from torchiva.corpus.plan import plan_jobs
from torchiva.extraction import changes
from torchiva.extraction.jobs import Job
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr

DEFAULTS = Job((), Path("unnamed"), None, array=LINE)


@pytest.fixture
def corpus(tmp_path, scene):
    """Five good files of unequal length and rate, two of them with one name."""
    for index, name in enumerate(("a/take.wav", "b/take.wav", "=sum(1).wav", "long.wav")):
        write(tmp_path / "in" / name, scene.mixture[:, index * RATE :][:, : RATE + 5000 * index])
    write(tmp_path / "in/slow.flac", torch.fft.irfft(torch.fft.rfft(scene.mixture[:, :32_000]), 16_000), 8000, "PCM_24")
    return tmp_path / "in"


def batch_arguments(source, out):
    return ["batch", str(source), "-o", str(out), "--array", LINE_SPEC, "--azimuth", "60"]


def report(out):
    with (out / "report.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def stamps(out):
    return {
        path.relative_to(out).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns) for path in out.rglob("*.wav")
    }


def assert_equals_extract(corpus, out):
    for source in (path for path in corpus.rglob("*") if path.is_file()):
        single = out.parent / "single.wav"
        assert run("extract", source, "-o", single, "--array", LINE_SPEC, "--azimuth", 60) == 0
        assert error(read_audio(out / source.relative_to(corpus).with_suffix(".wav"))[0], read_audio(single)[0]) < 1e-3


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_outputs_equal_extract(corpus, tmp_path, monkeypatch, batch_size, device):
    monkeypatch.setattr(changes, "MOST_SAMPLES", int(4 * 1.9 * RATE))
    extract_corpus(corpus, tmp_path / "out", LINE, 60, batch_size=batch_size, device=str(device))
    assert_equals_extract(corpus, tmp_path / "out")
    assert all(row["status"] == "ok" and abs(float(row["azimuth_found"]) - 60) < 4 for row in report(tmp_path / "out"))


def test_two_processes(corpus, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={20_000 + os.getpid() % 10_000}", "-m", "torchiva"]
    result = subprocess.run(
        [*launcher, *batch_arguments(corpus, tmp_path / "out")],
        capture_output=True,
        text=True,
        check=True,
        cwd=tmp_path,
    )
    assert result.stdout.count("5 ok") == 1 and len(report(tmp_path / "out")) == 5
    assert_equals_extract(corpus, tmp_path / "out")


@pytest.mark.parametrize(
    "failure",
    [
        torch.OutOfMemoryError(),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    ],
)
def test_batches_shrink_when_memory_runs_out(corpus, tmp_path, monkeypatch, failure):
    voice, sizes = Extractor.voice, []

    def cramped(self, waveform, *args):
        sizes.append(len(waveform))
        if len(waveform) > 1:
            raise failure
        return voice(self, waveform, *args)

    monkeypatch.setattr(Extractor, "voice", cramped)
    extract_corpus(corpus, tmp_path / "out", LINE, 60, batch_size=4)
    assert 4 in sizes
    assert_equals_extract(corpus, tmp_path / "out")


def test_only_what_changed_is_redone(corpus, tmp_path):
    out, manifest = corpus / "out", corpus / "list.csv"
    manifest.write_text("path,azimuth\na/take.wav,60\nb/take.wav,60\nlong.wav,60\n")

    def redone(array=LINE, **settings):
        before = stamps(out)
        assert all(outcome.status != "failed" for _, outcome in extract_corpus(manifest, out, array, **settings))
        return {name for name, stamp in stamps(out).items() if before.get(name) != stamp}

    assert len(redone()) == 3
    first = report(out)
    assert redone() == set() and report(out) == first
    manifest.write_text("path,azimuth\na/take.wav,130\nb/take.wav,60\nlong.wav,60\n")
    write(corpus / "long.wav", read_audio(corpus / "a/take.wav")[0])
    assert redone() == {"a/take.wav", "long.wav"}
    assert len(redone(channels=[3, 2, 1, 0])) == 3
    assert len(plan_jobs(corpus, out, DEFAULTS)[0]) == 5  # outputs inside the input folder are not inputs


def test_a_killed_run_with_bad_files_resumes(corpus, tmp_path, scene, capsys):
    out = tmp_path / "out"
    for index in range(91):
        write(corpus / f"many/{index}.wav", scene.mixture[:, 1000 * index :][:, :3000])
    (corpus / "empty.wav").touch()
    (corpus / "truncated.wav").write_bytes((corpus / "long.wav").read_bytes()[:9000])
    write(corpus / "mono.wav", scene.mixture[:1, :RATE])
    write(corpus / "nan.wav", scene.mixture[:, :3000] / 0)

    process = subprocess.Popen([sys.executable, "-m", "torchiva", *batch_arguments(corpus, out), "--batch-size", "1"])
    while len(list(out.rglob("*.wav"))) < 10 and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()
    finished = stamps(out)
    (out / "many/.90.wav.12345.part").write_bytes(b"half")

    assert run(*batch_arguments(corpus, out)) == 1 and "4 failed" in capsys.readouterr().out
    assert 10 <= len(finished) < 96 and finished.items() <= stamps(out).items()
    assert len(stamps(out)) == 96 and not list(out.rglob("*.part"))
    assert all(read_audio(path)[0].shape == (1, 3000) for path in (out / "many").iterdir())
    reasons = [row["reason"] for row in report(out) if row["status"] == "failed"]
    assert all(
        words in reason
        for words, reason in zip(("is empty", "is mono", "holds NaN", "is truncated"), reasons, strict=True)
    )


def test_flac_outputs_are_written_and_resumed(corpus, tmp_path):
    (corpus / "list.csv").write_text("path,output\nlong.wav,one.flac\nlong.wav,one.wav\n")
    times = []
    for _ in range(2):
        assert run(*batch_arguments(corpus / "list.csv", tmp_path)) == 0
        times.append((tmp_path / "one.flac").stat().st_mtime_ns)
    assert times[0] == times[1] and error(*(read_audio(tmp_path / f"one.{kind}")[0] for kind in ("flac", "wav"))) < 1e-4


def test_other_peoples_files_are_left_alone(corpus, tmp_path):
    out = tmp_path / "out"
    mine = write(out / "long.wav", torch.zeros(1, 100)).read_bytes()
    assert run(*batch_arguments(corpus, out)) == 1
    assert (out / "long.wav").read_bytes() == mine
    rows = {row["path"].rsplit("/", 1)[1]: row for row in report(out)}
    assert "in the way" in rows["long.wav"]["reason"] and rows["=sum(1).wav"]["output"] == "'=sum(1).wav"
    (out / "report.csv").write_text("my notes")
    assert run(*batch_arguments(corpus, out)) == 1 and (out / "report.csv").read_text() == "my notes"
    assert run(*batch_arguments(corpus, corpus)) == 1


def test_a_full_disk_loses_nothing(corpus, tmp_path):
    out = tmp_path / "out"
    extract_corpus(corpus, out, LINE, 60)
    before, limits = stamps(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        results = extract_corpus(corpus, out, LINE, 130)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert all(outcome.status == "failed" and "full" in outcome.reasons[0] for _, outcome in results)
    assert stamps(out) == before and not list(out.rglob("*.part"))


def test_spans_names_and_doubts(tmp_path, scene):
    recording = (scene.images[1] + scene.noise)[:, : 5 * RATE]
    write(tmp_path / "talk.wav", recording)
    (tmp_path / "m.csv").write_text(
        "path,azimuth,start,end,output\ntalk.wav,130,1,3.5,\ntalk.wav,60,,,\ntalk.wav,130,3,99,x/end\n"
    )
    results = extract_corpus(tmp_path / "m.csv", tmp_path / "out", LINE)
    assert [row["output"] for row in report(tmp_path / "out")] == ["talk_az130_1-3.5.wav", "talk_az60.wav", "x/end.wav"]
    assert [outcome.status for _, outcome in results] == ["ok", "doubtful", "ok"]
    assert error(read_audio(results[0][0].output)[0][0], Extractor(LINE)(recording, 130)[RATE:56_000]) < 1e-3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "path,azimuth,start\na/b c.wav,60.5,1.5\n"),
        ("m.csv", "\ufeffMy corpus;;\r\n;;\r\n Path ;AZIMUTH (°);Start [s]\r\na\\b c.wav;60,5;1,5\r\n;;\r\n"),
        ("m.csv", 'note,start,azimuth,path,\n"x, y",0:00:01.5,"60,5°", a/b c.wav,\n'),
        ("m.tsv", "sep=\t\npath\tazimuth_deg\tstart_time\ra/b c.wav\t+60.5\t1.5 s\r"),
        ("m.jsonl", '\n{"Path": "a/b c.wav", "azimuth": "60.5", "start": 1.5, "end": null, "speaker": {"id": 1}}\r\n'),
    ],
)
def test_manifests_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (job,) = read_manifest(tmp_path / name, DEFAULTS)
    assert replace(job, columns={}) == replace(DEFAULTS, inputs=(tmp_path / "a/b c.wav",), azimuth=60.5, start=1.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,angle\na.wav,60", "no header row"),
        ("path,azimuth\n", "no recordings"),
        ("path,azimuth\na.wav,60,5", "line 2 has more cells"),
        ("path,azimuth\na.wav,60\nb.wav,", "line 3: the azimuth is missing"),
        ("path,azimuth\n,60", "line 2: the path is missing"),
        ("path,azimuth\na.wav,left", "line 2.*'left'"),
        ("path,azimuth\na.wav,6050", "line 2.*360"),
        ("path,azimuth,Azimuth\na.wav,1,2", "two azimuth columns"),
        ("path,azimuth (rad)\na.wav,1", "not understood"),
        ("path,azimuth,start_ms\na.wav,1,500", "not understood"),
        ("path,azimut\na.wav,60", "is the column 'azimut' the azimuth"),
        ("path,DOA\na.wav,60", "is the column 'DOA' the azimuth"),
        ("path,az,azimuth\na.wav,1,2", "two azimuth columns"),
        ("path,azimuth,channels\na.wav,60,2-5", "cannot pick channels"),
        ("path,azimuth,array\na.wav,60,round", "line 2: the array round is not"),
        ("path,azimuth,start,end,duration\na.wav,1,1,5,2", "not the end minus the start"),
        ("path,azimuth,start\na.wav,1,1:30", "H:MM:SS"),
        ("path;azimuth;start\na.wav;1;1.234", "decimal or thousands"),
        ("path,azimuth,start,end\na.wav,1,5,2", "start < end"),
        ("path,azimuth\na.wav,60\na.wav,60", "would all be written"),
        ("path,azimuth,output\na.wav,60,../b", "inside the output folder"),
        ("path,azimuth,output\nout/a.wav,60,a", "one of the inputs"),
    ],
)
def test_doubtful_manifests_are_refused(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        plan_jobs(tmp_path / "m.csv", tmp_path / "out", DEFAULTS)


def test_outputs_never_clash_or_leave_their_folder(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/m.csv").write_text("path\n../a.wav\n../a.flac\na.wav\n")
    outputs = [
        job.output.relative_to(tmp_path).as_posix()
        for job in plan_jobs(tmp_path / "lists/m.csv", tmp_path / "out", DEFAULTS)[0]
    ]
    assert outputs == ["out/a.wav", "out/a.flac.wav", "out/lists/a.wav"]


def test_a_folder_reads_what_extract_reads_and_lists_the_rest(tmp_path, scene):
    for name, container, subtype in (("a.sph", "NIST", "PCM_16"), ("b.au", "AU", "PCM_16"), ("c.take", "WAV", "FLOAT")):
        write(tmp_path / "in" / name, scene.mixture[:, :RATE], subtype=subtype, format=container)
    for name in ("capture.raw", "notes.txt"):
        (tmp_path / "in" / name).write_bytes(bytes(4000))
    assert run(*batch_arguments(tmp_path / "in", tmp_path / "out")) == 1
    statuses = {Path(row["path"]).name: row["status"] for row in report(tmp_path / "out")}
    assert statuses == {"a.sph": "ok", "b.au": "ok", "c.take": "ok", "capture.raw": "failed", "notes.txt": "skipped"}


def test_a_manifests_columns_are_used_or_passed_on(tmp_path, scene):
    write(tmp_path / "a.wav", scene.mixture[:, :30_000])
    write(tmp_path / "pair.wav", scene.mixture[:2, :30_000])
    (tmp_path / "m.csv").write_text(
        "path,az,start,duration,array,start_date,status,output\n"
        "a.wav,130,0.5,1,,2026-03-01,=1+1,cut\na.wav,60,,1.8,,,-3,whole\npair.wav,60,,,linear:2:0.08,,,pair\n"
    )
    extract_corpus(tmp_path / "m.csv", tmp_path / "out", LINE)
    rows = report(tmp_path / "out")
    assert [read_audio(tmp_path / "out" / row["output"])[0].shape[1] for row in rows] == [RATE, 30_000, 30_000]
    assert [float(row["azimuth_found"]) for row in rows] == pytest.approx([130, 60, 60], abs=4)
    assert rows[0]["start_date"] == "2026-03-01" and [row["status (manifest)"] for row in rows] == ["'=1+1", "-3", ""]


def test_a_second_corpus_in_one_folder_loses_nothing(tmp_path, scene):
    for day, names in (("monday", ["take"]), ("tuesday", ["take", "other"])):
        for name in names:
            write(tmp_path / day / f"{name}.wav", scene.mixture[:, : RATE * len(names)])
        extract_corpus(tmp_path / day, tmp_path / "out", LINE, 60)
    assert read_audio(tmp_path / "out/take.wav")[0].shape == (1, RATE)
    rows = [(Path(row["path"]).parent.name, row["output"], row["status"]) for row in report(tmp_path / "out")]
    assert rows == [("monday", "take.wav", "ok"), ("tuesday", "other.wav", "ok"), ("tuesday", "", "failed")]
    assert "result of another recording" in report(tmp_path / "out")[2]["reason"]


def test_a_second_run_waits_for_the_first(corpus, tmp_path):
    out = tmp_path / "out"
    with ThreadPoolExecutor() as pool:
        with holding(out):
            (scratch := out / ".long.wav.1.part").write_bytes(b"being written")
            second = pool.submit(extract_corpus, corpus, out, LINE, 60)
            assert wait([second], timeout=1).not_done and scratch.exists() and not stamps(out)
        assert len(second.result()) == 5


def test_outputs_of_version_0_2_are_redone_only_for_their_own_recording(corpus, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("long.wav", "slow.wav"):
        with soundfile.SoundFile(out / name, "w", RATE, 1) as file:
            file.comment = '{"torchiva": "0123", "status": "ok"}'
            file.write([0.0])
    (out / "report.csv").write_text(
        f"path,output,azimuth,status,reason,presence,azimuth_found\n{corpus / 'long.wav'},long.wav,60,ok,,1,60\n"
    )
    statuses = {job.output.name: outcome.status for job, outcome in extract_corpus(corpus, out, LINE, 60)}
    assert (statuses["long.wav"], statuses["slow.wav"]) == ("ok", "failed")


def test_short_segments_use_the_audio_around_them(tmp_path, lively):
    write(tmp_path / "in.wav", mixture := lively.mixture.repeat(1, 3)[:, : 26 * RATE])
    (tmp_path / "m.csv").write_text(
        "path,start,end\n" + "".join(f"in.wav,{start},{start + 0.5}\n" for start in (1, 2, 13, 25.5))
    )
    whole, target = Extractor(BOARD)(mixture, 60).detach(), lively.images[0, 0].repeat(3)
    for job, _ in extract_corpus(tmp_path / "m.csv", tmp_path / "out", BOARD, 60):
        span = slice(int(job.start * RATE), int(job.end * RATE))
        assert si_sdr(read_audio(job.output)[0][0], target[span]) > si_sdr(whole[span], target[span]) - 1
