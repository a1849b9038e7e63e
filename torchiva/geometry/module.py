"""The base of the modules that are built for an array."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from torchiva.core.checks import check_sample_rate
from torchiva.core.memory import keep_freed_memory
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import check_array


class ArrayModule(nn.Module):
    """Holds an array and a sample rate.

    Attributes:
        positions: The `Parameter` that the array was made of, which is then one of this module's own. Otherwise None.
    """

    positions: Tensor | None

    def __init__(self, array: MicArray, sample_rate: int) -> None:
        super().__init__()
        self._array, self.sample_rate = check_array(array), check_sample_rate(sample_rate)
        self.register_parameter("positions", array.learned if isinstance(array.learned, nn.Parameter) else None)
        self.register_load_state_dict_pre_hook(_keep_positions)
        keep_freed_memory()

    @property
    def array(self) -> MicArray:
        """Loading, moving or transforming a module may replace its parameters, and the array goes with them."""
        return self._array if self.positions is None else self._array.at(self.positions)


def _keep_positions(module: ArrayModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The state dict of a module with a fixed array loads, and leaves learned positions where they are."""
    if module.positions is not None:
        state.setdefault(f"{prefix}positions", module.positions)
