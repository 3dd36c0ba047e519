"""Recognizes video frames of a scene that was already sent, whose fresh noise a server could average away."""

from collections import deque
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

T = TypeVar("T")

MAX_CACHED_FRAMES = 256
_GRID_SIDE = 16
_MAX_CELL_DIFFERENCE = 12  # of 255. Sensor noise averages out within a cell, and an object that enters it does not


class FrameCache(Generic[T]):
    """Maps the most recently matched frames to values. Frames match if the mean color of every grid cell is close."""

    def __init__(self) -> None:
        self._entries: deque[tuple[NDArray[np.int16], T]] = deque(maxlen=MAX_CACHED_FRAMES)

    def find_value(self, pixels: NDArray[np.uint8]) -> T | None:
        """Return the value of a stored frame that matches `pixels`, or None."""
        cells = _compute_cell_means(pixels)
        for index, (stored_cells, value) in enumerate(self._entries):
            if np.abs(cells - stored_cells).max() <= _MAX_CELL_DIFFERENCE:
                del self._entries[index]
                self._entries.appendleft((stored_cells, value))  # not `cells`, or a slow change would never be noticed
                return value
        return None

    def add_frame(self, pixels: NDArray[np.uint8], value: T) -> None:
        """Store `value` for `pixels`, and evict the least recently matched frame if the cache is full."""
        self._entries.appendleft((_compute_cell_means(pixels), value))


def _compute_cell_means(pixels: NDArray[np.uint8]) -> NDArray[np.int16]:
    row_count, column_count = (min(_GRID_SIDE, max(length // 2, 1)) for length in pixels.shape[:2])
    return np.asarray(Image.fromarray(pixels).resize((column_count, row_count), Image.Resampling.BOX), np.int16)
