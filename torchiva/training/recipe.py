"""The settings of a training run, read from YAML."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

BUILT_IN = Path(__file__).parent / "recipes"
KINDS = {
    "pilot": "pilot",
    "joint": "pilot",
    "directions": "directions",
    "stream": "stream",
    "localizer": "localizer",
    "informed": "localizer",
}  # of weights, by task
PATH_SETTINGS = (
    "out",
    "cache",
    "init",
    "localizer_init",
    "speech",
    "noise",
    "measured",
    "array",
    "mixtures",
    "validation",
    "recogniser",
)
RANGES = {
    "seed": (0, 2**32 - 1),
    "workers": (0, 1024),
    "dropout": (0, 0.95),
    "resolution": (0.5, 90),
    "highest_elevation": (0, 90),
    "direction_error": (0, 90),
}
LONGEST_CLIP = 30  # seconds
# The settings that would do nothing in a task
UNUSED = {
    "directions": ("mixtures", "validation", "dereverb", "recogniser"),
    "localizer": ("mixtures", "validation", "dereverb", "recogniser", "speech", "noise", "measured"),
    "informed": ("dereverb", "recogniser"),
}


@dataclass
class Recipe:
    """See docs/training.md for what each setting does."""

    task: str = "pilot"
    out: str = "runs/pilot"
    cache: str = "runs/rooms"
    seed: int = 0

    mixtures: str | None = None  # a manifest
    validation: str | None = None
    speech: Any = None  # a folder, or a list of them
    noise: Any = None
    measured: str | None = None
    array: str | None = None
    rooms: int = 1440
    longest_rt60: float = 0.9
    highest_elevation: float = 85.0
    direction_error: float = 12.0
    seconds: list[float] = field(default_factory=lambda: [3.0, 7.0])

    init: str | None = None
    localizer_init: str = "shipped"
    widths: list[int] = field(default_factory=lambda: [32, 48, 64, 96])
    passes: int = 3
    dereverb: bool = False
    recogniser: str | None = None
    recogniser_weight: float = 4.0
    resolution: float = 5.0
    dropout: float = 0.1

    epochs: int = 10
    steps_per_epoch: int = 500
    validation_batches: int = 48
    batch_size: int = 1
    accumulate: int = 1
    learning_rate: float = 1e-2

    accelerator: str = "auto"
    devices: int = 1
    workers: int = 0
    precision: str = "32-true"

    def __post_init__(self) -> None:
        if self.task not in KINDS:
            raise ValueError(f"task must be one of {', '.join(KINDS)}, but got {self.task}")
        counts = ("rooms", "passes", "epochs", "steps_per_epoch", "validation_batches", "batch_size", "accumulate")
        for name in (*counts, "devices", "learning_rate", "recogniser_weight"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive, but got {getattr(self, name)}")
        for name, (low, high) in RANGES.items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be from {low} to {high}, but got {getattr(self, name)}")
        if len(self.seconds) != 2 or not 0 < self.seconds[0] <= self.seconds[1] <= LONGEST_CLIP:
            raise ValueError(f"seconds must be [shortest, longest], up to {LONGEST_CLIP}, but got {self.seconds}")
        if len(self.widths) != (count := {"localizer": 2, "directions": 3}.get(self.kind, 4)) or min(self.widths) < 1:
            raise ValueError(f"widths must be {count} positive channel counts, but got {self.widths}")
        if not 0.12 < self.longest_rt60 <= 2:
            raise ValueError(f"longest_rt60 must be over 0.12 and at most 2 seconds, but got {self.longest_rt60}")
        self._check_data()

    def _check_data(self) -> None:
        for name in UNUSED.get(self.task, ()):
            if getattr(self, name):
                raise ValueError(f"the {self.task} task cannot use {name}: leave it out")
        if not self.simulates and (self.noise or self.measured or self.task == "joint"):
            raise ValueError("noise, measured and the joint task need simulated scenes beside mixtures: add speech=...")
        if self.kind == "localizer" and not self.array:
            raise ValueError("the phase-map CNN fits one array: add array=...")
        if self.measured and not self.array:
            raise ValueError("measured rooms need the array that they were measured with: add array=...")

    @property
    def kind(self) -> str:
        return KINDS[self.task]

    @property
    def simulates(self) -> bool:
        """Whether any training batches are simulated."""
        return bool(self.speech or not self.mixtures)

    def folders(self, name: str) -> list[Path]:
        """The paths of a setting that may hold none, one, or a list."""
        value = getattr(self, name) or []
        return [Path(str(each)) for each in (value if isinstance(value, list) else [value])]

    def shareable(self) -> dict[str, Any]:
        """The settings with folders cut to their last part, so exported weights give away no private paths."""
        names = {name: ", ".join(path.name for path in self.folders(name)) or None for name in PATH_SETTINGS}
        return asdict(self) | names


def read_recipe(name: str, overrides: list[str]) -> Recipe:
    """A built-in recipe or a YAML file, changed by `overrides` such as `epochs=3`."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}
    path = built_in.get(name, Path(name))
    if not path.is_file():
        raise ValueError(f"{name} is neither a YAML file nor a built-in recipe ({', '.join(built_in)})")
    for override in overrides:
        if "=" not in override:
            raise ValueError(f"expected a setting as name=value, but got {override}")
    try:
        given = OmegaConf.merge(OmegaConf.load(path), OmegaConf.from_dotlist(overrides))
        OmegaConf.to_container(given, throw_on_missing=True)
        return cast(Recipe, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Recipe), given)))
    except MissingMandatoryValue as error:
        raise ValueError(f"the {name} recipe needs {error.full_key}=...") from error
    except (OmegaConfBaseException, YAMLError, TypeError) as error:
        setting = getattr(error, "full_key", None)
        raise ValueError(
            f"{name}: {setting}: {str(error).splitlines()[0]}" if setting else f"{name}: {error}"
        ) from error
