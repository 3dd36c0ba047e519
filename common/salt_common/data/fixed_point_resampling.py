"""Resizes 8-bit pixels to the same bits as torch's antialiased `interpolate`, without torch.

transformers resizes with it. Its filters are Pillow's, but with 16-bit weights, so some pixels differ from Pillow's by
one level. That changes a model's logits by about 0.03.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_MAX_PRECISION_BITS = 22


def _evaluate_cubic(distances: NDArray) -> NDArray:
    inner = (1.5 * distances - 2.5) * distances * distances + 1
    outer = ((-0.5 * distances + 2.5) * distances - 4) * distances + 2
    return np.where(distances < 1, inner, outer)


FILTERS: dict[Image.Resampling, tuple[int, Callable[[NDArray], NDArray]]] = {
    Image.Resampling.BILINEAR: (1, lambda distances: 1 - distances),
    Image.Resampling.BICUBIC: (2, _evaluate_cubic),
    Image.Resampling.LANCZOS: (3, lambda distances: np.sinc(distances) * np.sinc(distances / 3)),
}
"""Each filter's radius, and its weight as a function of the distance within that radius."""


def resample_axis(pixels: NDArray[np.uint8], axis: int, length: int, resample: Image.Resampling) -> NDArray[np.uint8]:
    """Resize `axis` of a height × width × RGB array to `length`. `resample` is a key of `FILTERS`."""
    if pixels.shape[axis] == length:
        return pixels
    lines = np.ascontiguousarray(pixels.swapaxes(0, axis))
    indices, weights, precision_bits = _compute_taps(len(lines), length, resample)
    sums = np.full((length, *lines.shape[1:]), 1 << (precision_bits - 1), np.int32)
    for tap_indices, tap_weights in zip(indices.T, weights.T, strict=True):
        sums += lines[tap_indices] * tap_weights[:, None, None]
    return (sums >> precision_bits).clip(0, 255).astype(np.uint8).swapaxes(0, axis)


def _compute_taps(input_length: int, length: int, resample: Image.Resampling) -> tuple[NDArray, NDArray, int]:
    """Return each output's input indices and integer weights, and the number of fractional bits in the weights."""
    radius, evaluate_filter = FILTERS[resample]
    scale = input_length / length
    filter_scale = max(scale, 1.0)
    support = radius * filter_scale
    centers = scale * (np.arange(length)[:, None] + 0.5)
    indices = (centers - support + 0.5).astype(int).clip(min=0) + np.arange(2 * math.ceil(support))
    distances = np.abs(indices - centers + 0.5) / filter_scale
    weights = np.where((distances < radius) & (indices < input_length), evaluate_filter(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    precision_bits = max(bits for bits in range(_MAX_PRECISION_BITS + 1) if weights.max() * 2**bits + 0.5 < 2**15)
    integer_weights = (weights * 2**precision_bits + np.copysign(0.5, weights)).astype(np.int32)
    return indices.clip(max=input_length - 1), integer_weights, precision_bits
