"""Generates images that contain no user data, for measurements that must reveal nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def create_synthetic_images(count: int, size: Sequence[int]) -> NDArray[np.uint8]:
    """Return `count` RGB images of `size` (height, width): fixed noise with detail at every scale, as photos have."""
    height, width = size
    rng = np.random.default_rng(0)
    noise = np.zeros((count, 3, height, width), np.float32)
    for level in range(1, max(height, width, 2).bit_length()):
        side = 2**level
        luminance = rng.standard_normal((count, 1, side, side), np.float32)
        color = rng.standard_normal((count, 3, side, side), np.float32)
        grid = (luminance + 0.4 * color) / side**0.6
        noise += _create_resize_matrix(side, height) @ grid @ _create_resize_matrix(side, width).T
    return np.rint(255 * (0.5 + 0.3 * noise).clip(0, 1)).astype(np.uint8).transpose(0, 2, 3, 1)


def _create_resize_matrix(source_length: int, target_length: int) -> NDArray[np.float32]:
    """Return the weights of linear interpolation, with one row for each target pixel."""
    positions = ((np.arange(target_length) + 0.5) * source_length / target_length - 0.5).clip(0, source_length - 1)
    return (1 - np.abs(positions[:, None] - np.arange(source_length))).clip(min=0).astype(np.float32)
