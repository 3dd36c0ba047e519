"""Augments training images, as a deterministic function of random values that the caller supplies."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

RANDOM_VALUES_PER_IMAGE = 6
"""The number of uniform random values that determine one image's augmentation."""

_MAX_SHIFTED_SIDE = 64


def augment_images(
    pixels: NDArray[np.uint8], random_values: NDArray[np.floating], *, flip_mask: NDArray[np.bool_]
) -> NDArray[np.uint8]:
    """Return an augmented copy of a batch.

    Small images are shifted by whole pixels, since resampling would blur them. Larger ones get a random resized crop
    and a change of brightness and contrast.

    Args:
        pixels: The images, as count × height × width × RGB.
        random_values: RANDOM_VALUES_PER_IMAGE values in [0, 1) for each image.
        flip_mask: Whether to flip each image horizontally.
    """
    if max(pixels.shape[1:3]) <= _MAX_SHIFTED_SIDE:
        augmented = _apply_random_shift(pixels, random_values)
    else:
        augmented = np.empty_like(pixels)
        for index, values in enumerate(random_values.tolist()):
            augmented[index] = _apply_random_crop_and_jitter(pixels[index], values)
    augmented[flip_mask] = augmented[flip_mask][:, :, ::-1]
    return augmented


def _apply_random_shift(pixels: NDArray[np.uint8], random_values: NDArray[np.floating]) -> NDArray[np.uint8]:
    _, height, width, _ = pixels.shape
    max_shift = max(min(height, width) // 16, 1)
    padded = np.pad(pixels, ((0, 0), (max_shift, max_shift), (max_shift, max_shift), (0, 0)), mode="reflect")
    offsets = (random_values[:, :2] * (2 * max_shift + 1)).astype(int).tolist()
    crops = [padded[index, top : top + height, left : left + width] for index, (top, left) in enumerate(offsets)]
    return np.stack(crops)


def _apply_random_crop_and_jitter(image: NDArray[np.uint8], random_values: list[float]) -> NDArray[np.uint8]:
    """Crop 50–100% of the area, change the aspect ratio by up to 4/3, and brightness and contrast by up to 20%."""
    height, width, _ = image.shape
    vertical_offset, horizontal_offset, area, aspect, brightness, contrast = random_values
    scale = math.sqrt(0.5 + area / 2)
    stretch = (4 / 3) ** (aspect - 0.5)
    crop_height = height * min(scale / stretch, 1)
    crop_width = width * min(scale * stretch, 1)
    top = vertical_offset * (height - crop_height)
    left = horizontal_offset * (width - crop_width)
    box = (left, top, min(left + crop_width, width), min(top + crop_height, height))
    crop = Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC, box)

    mean_level = image[::4, ::4].mean()
    levels = ((np.arange(256) - mean_level) * (0.8 + 0.4 * contrast) + mean_level) * (0.8 + 0.4 * brightness)
    lookup_table = np.clip(levels, 0, 255).round().astype(int).tolist()
    return np.asarray(crop.point(lookup_table * 3))
