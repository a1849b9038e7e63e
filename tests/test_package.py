"""The package's shape: what it imports, and which way."""

import ast
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest

import torchiva

PACKAGE = Path(torchiva.__file__).parent
# A module may reach its own row, and those above it.
LAYERS = [
    "core primitives metrics",
    "geometry io channels",
    "bss beamforming pilots",
    "networks weights",
    "localization extraction streaming",
    "separation exporting",
    "corpus simulation training plots",
    "cli __main__ __init__",
]
ROW = {name: row for row, names in enumerate(LAYERS) for name in names.split()}
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


@cache
def imports(module):
    """What its source imports. The package's own `__init__` imports nothing until it is asked."""
    tree, found = ast.parse(MODULES[module].read_text()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {f"{name}.__init__" if f"{name}.__init__" in MODULES else name for name in found} - {"torchiva.__init__"}


def reach(module):
    """All that it imports, directly or not."""
    seen, waiting = set(), [module]
    while waiting:
        fresh = imports(waiting.pop()) - seen
        seen |= fresh
        waiting += fresh & MODULES.keys()
    return seen


def folders(names):
    return {name.split(".")[1] for name in names & MODULES.keys()}


def test_imports_follow_the_layers():
    for module in MODULES:
        owner, reached = module.split(".")[1], reach(module)
        assert all(ROW[folder] <= ROW[owner] for folder in folders(reached)), module
        assert "pytorch_lightning" not in reached or owner == "training", module
        assert "onnx" not in reached or owner == "exporting" or module == "torchiva.cli.export", module
        assert "pyroomacoustics" not in reached or owner in ("simulation", "training"), module


@pytest.mark.parametrize(
    ("prefixes", "unknown"),
    [
        (("bss", "beamforming", "geometry.steering", "geometry.grid", "channels", "networks.mask"), {"io"}),
        (("pilots", "networks", "localization", "streaming"), {"bss"}),
        (("cli.extract", "cli.separate", "cli.locate", "cli.check", "cli.stream", "cli.calibrate"), {"corpus"}),
    ],
)
def test_what_parts_know_nothing_of(prefixes, unknown):
    for module in (name for name in MODULES if name.removeprefix("torchiva.").startswith(prefixes)):
        assert not folders(reach(module)) & unknown, module


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 5


def test_importing_is_light_and_silent():
    heavy = {"pytorch_lightning", "pyroomacoustics", "numba", "onnx", "sounddevice"}
    script = (
        "import sys, torchiva.geometry.steering; assert 'torchiva.io.array_files' not in sys.modules; "
        f"from torchiva import *; assert not {heavy} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_version():
    assert torchiva.__version__ == version("torchiva")
