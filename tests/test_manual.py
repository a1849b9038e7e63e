"""Every example in the README and the manual runs, as do those of version 0.2.0, and every link leads somewhere."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import RATE, run, write

from torchiva.training import cli as training

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = sorted(Path(__file__).with_name("released").glob("*.md"))
RUN_ELSEWHERE = ("make ", "python -m recipes")  # by .ci/run, and as benchmarks
BRIEFLY = ["rooms=2", "epochs=1", "steps_per_epoch=1", "validation_batches=1", "accumulate=1", "batch_size=1"]


@pytest.fixture
def folder(tmp_path, scene, monkeypatch, page):
    """The files that the examples name, and stand-ins for the sound card."""
    clip = scene.mixture[:, : 3 * RATE]
    for name in ("meeting.wav", "recordings/monday.wav", "recordings/tuesday.wav", "voices/a.wav"):
        write(tmp_path / name, clip)
    for number, channel in enumerate(clip, 1):
        write(tmp_path / f"mic{number}.wav", channel[None])
    write(tmp_path / "live.raw", clip[:, :RATE], subtype="PCM_16", format="RAW")
    for each in RELEASED if page in RELEASED else PAGES:
        for name, text in re.findall(r"This is `(\S+)`:\s+```(?:csv|text)\n(.*?)```", each.read_text(), re.DOTALL):
            (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def run_line(line):
    program, *words = shlex.split(line)
    if program == "torchiva":
        assert run(*words) == 0, line
    elif program == "torchiva-train":
        training.main([*words, *BRIEFLY])
    else:
        sound_card = "set -o pipefail; arecord() { cat live.raw; }; aplay() { cat > /dev/null; }"
        subprocess.run(["bash", "-c", f"{sound_card}; {line}"], check=True)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES + RELEASED if "```" in page.read_text()],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_examples(page, folder):
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "sh":
            for line in code.splitlines():
                if not line.startswith(RUN_ELSEWHERE):
                    run_line(line)
        elif "torchaudio" not in code or find_spec("torchaudio"):
            exec(compile(code, page.name, "exec"), names)


def test_links():
    for page in [*PAGES, ROOT / "checkpoints/README.md", *ROOT.glob("recipes/*/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / path).exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
