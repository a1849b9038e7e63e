"""The package's shape: what it imports, and which way."""

import ast
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torchiva

ROOT = Path(__file__).parent.parent
# A module may import from its own row, and from those above it.
LAYERS = [
    "tables files array_table array_files constants geometry array_spec checks channels stft fir pcm primitives",
    "bss",
    "localization pilots metrics audio diagnosis weights",
    "refinement tracker live_filter stream extractor localizer separator dereverberation informed simulation",
    "corpus plots training",
    "cli __main__ __init__",
]
ROW = {name: row for row, names in enumerate(LAYERS) for name in names.split()}
NEVER = {"bss": {"files", "tables"}, "localization": {"bss"}, "pilots": {"bss"}, "metrics": {"bss"}}


def imports():
    for path in [*(ROOT / "torchiva").rglob("*.py"), *(ROOT / "training").glob("*.py")]:
        owner = Path(path.relative_to(ROOT).as_posix().removeprefix("torchiva/")).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                yield from ((owner, module.split(".")) for module in modules)


def test_imports_follow_the_layers():
    for owner, (package, *inner) in imports():
        if package == "torchiva" and inner:
            assert ROW[inner[0]] <= ROW[owner] and inner[0] not in NEVER.get(owner, ()), f"{owner} imports {inner[0]}"
        assert package != "pyroomacoustics" or owner == "simulation"
        assert package != "pytorch_lightning" or owner == "training"


def test_importing_is_light_and_silent():
    heavy = {"pytorch_lightning", "pyroomacoustics", "numba"}
    script = f"import sys; from torchiva import *; assert not {heavy} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_version():
    assert torchiva.__version__ == version("torchiva")
