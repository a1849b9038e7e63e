"""An array as text."""

from __future__ import annotations

from torchiva.geometry.array import MicArray

HALF_HEIGHT = 6  # rows; a character is about half as wide as it is tall


def draw_array(array: MicArray, names: list[int]) -> str:
    """The array from above, as text, with each microphone's channel and the angle convention."""
    points = (array.positions - array.positions.mean(0))[:, :2]
    extent = max(float(points.abs().max()), 1e-3)
    half_width = 2 * HALF_HEIGHT + 3
    rows = [[" "] * (2 * half_width + 1) for _ in range(2 * HALF_HEIGHT + 1)]
    for row in rows:
        row[half_width] = ":"
    rows[HALF_HEIGHT] = ["."] * (2 * half_width + 1)
    for (x, y), name in zip((points / extent * HALF_HEIGHT).tolist(), map(str, names), strict=True):
        column = half_width + round(2 * x)
        rows[HALF_HEIGHT - round(y)][column : column + len(name)] = name
    lines = [f"{'':9}{''.join(row)}" for row in rows]
    lines[HALF_HEIGHT] = f"180 (-x) {lines[HALF_HEIGHT][9:]} 0 (+x)"
    top, bottom = (f"{'':9}{label:^{2 * half_width + 1}}" for label in ("90 (+y)", "270 (-y)"))
    legend = f"Seen from above, {2000 * extent:.0f} mm across. Numbers inside are channels, and outside are azimuths."
    return "\n".join(line.rstrip() for line in (top, *lines, bottom, "", legend))
