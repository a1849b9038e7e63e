"""Keeping a call's working memory for the next call."""

from __future__ import annotations

import numpy as np

LARGEST_KEPT = 31 * 2**20  # bytes; glibc's thresholds follow freed blocks of up to 32 MiB


def keep_freed_memory() -> None:
    """Allocate and free one large block, which is never touched.

    glibc hands freed memory back to the system once there is twice as much as the largest block that it has seen
    freed (see `mallopt(3)`). Mapping it again takes a quarter of an extraction's time. After this it keeps 62 MiB.
    """
    np.empty(LARGEST_KEPT, np.uint8)
