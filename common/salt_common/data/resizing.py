"""Resizes and crops a decoded image to a model's input size. Every size here is (width, height), as in Pillow."""

import math

import numpy as np
from PIL import Image

from salt_common.data.decoding import DecodedImage
from salt_common.data.fixed_point_resampling import FILTERS, resample_axis

Size = tuple[int, int]
Box = tuple[float, float, float, float]

_MAX_RESIZED_PIXELS = 1 << 22
_FORMAT_1_REDUCING_GAP = 3


def resize_and_crop(
    image: DecodedImage,
    size: Size,
    *,
    crop_fraction: float,
    crop_mode: str,
    resample: Image.Resampling,
    fill: tuple[int, ...],
    white_level: float,
    matches_transformers: bool,
) -> Image.Image:
    """Apply the evaluation transform of timm and torchvision, with their rounding of sizes and offsets.

    The image is resized to `size / crop_fraction` as `crop_mode` specifies, then cropped to `size` or padded with
    `fill`. A high-depth sample of `white_level` becomes 255. With `matches_transformers`, the crop's offset and the
    pixels are rounded as in that library.
    """
    target_size = (math.floor(size[0] / crop_fraction), math.floor(size[1] / crop_fraction))
    width, height = _compute_resized_size(image, target_size, crop_mode)
    left = _compute_crop_offset(width, size[0], matches_transformers)
    top = _compute_crop_offset(height, size[1], matches_transformers)
    region = (0, 0, width, height)
    if width * height > _MAX_RESIZED_PIXELS:
        # Computing only the crop bounds the memory for a very elongated image. It changes nothing but rounding.
        region = (max(left, 0), max(top, 0), min(left + size[0], width), min(top + size[1], height))
    box = (
        region[0] * image.width / width,
        region[1] * image.height / height,
        region[2] * image.width / width,
        region[3] * image.height / height,
    )
    if matches_transformers and resample in FILTERS and region == (0, 0, width, height):
        resized = _resize_fixed_point(image, (width, height), resample, white_level)
    else:
        resized = _resize_box(image, (region[2] - region[0], region[3] - region[1]), resample, box, white_level)
    output = Image.new("RGB", size, fill)
    output.paste(resized, (region[0] - left, region[1] - top))
    return output


def resize_and_crop_format_1(
    image: DecodedImage, size: Size, *, crop_fraction: float, resample: Image.Resampling, white_level: float
) -> Image.Image:
    """Resample a centered box with fractional coordinates, as `Image.resize` does with `reducing_gap=3`.

    Adapters and checkpoints of format 1 store digests of these pixels, so the result must not change by one bit.
    """
    width, height = size
    scale = crop_fraction * min(image.width / width, image.height / height)
    left = max(image.width - width * scale, 0) / 2
    top = max(image.height - height * scale, 0) / 2
    right = image.width - left
    bottom = image.height - top
    scale_x = (right - left) / width
    scale_y = (bottom - top) / height
    factor_x = int(scale_x / _FORMAT_1_REDUCING_GAP) or 1
    factor_y = int(scale_y / _FORMAT_1_REDUCING_GAP) or 1
    if resample == Image.Resampling.NEAREST or factor_x == factor_y == 1:
        return _resize_box(image, size, resample, (left, top, right, bottom), white_level)

    radius, _ = FILTERS[resample]
    margin = radius - 0.5
    x_start = max(int(left - margin * scale_x), 0)
    y_start = max(int(top - margin * scale_y), 0)
    x_stop = min(math.ceil(right + margin * scale_x), image.width)
    y_stop = min(math.ceil(bottom + margin * scale_y), image.height)
    reduced = Image.new("RGB", (math.ceil((x_stop - x_start) / factor_x), math.ceil((y_stop - y_start) / factor_y)))
    for start, stop in image.split_rows(y_start, y_stop, factor_y):
        strip = image.read_rgb(start, stop, white_level)
        strip = strip.reduce((factor_x, factor_y), (x_start, 0, x_stop, stop - start))
        reduced.paste(strip, (0, (start - y_start) // factor_y))
    box = (
        (left - x_start) / factor_x,
        (top - y_start) / factor_y,
        (right - x_start) / factor_x,
        (bottom - y_start) / factor_y,
    )
    return reduced.resize(size, resample, box)


def _compute_resized_size(image: DecodedImage, target_size: Size, crop_mode: str) -> Size:
    width, height = target_size
    if crop_mode == "squash":
        return target_size
    if crop_mode == "center" and width == height:  # torchvision's Resize, which truncates
        shorter_side = min(image.width, image.height)
        return int(width * image.width / shorter_side), int(height * image.height / shorter_side)
    ratio = (max if crop_mode == "border" else min)(image.width / width, image.height / height)
    return max(round(image.width / ratio), 1), max(round(image.height / ratio), 1)  # timm's ResizeKeepRatio


def _compute_crop_offset(length: int, output_length: int, round_down: bool) -> int:
    """Return the offset of a centered crop, which is negative where the output is padded."""
    offset = (length - output_length) / 2
    return int(offset) if round_down or offset < 0 else round(offset)


def _resize_fixed_point(image: DecodedImage, size: Size, resample: Image.Resampling, white_level: float) -> Image.Image:
    strips = [
        resample_axis(np.asarray(image.read_rgb(start, stop, white_level)), 1, size[0], resample)
        for start, stop in image.split_rows(0, image.height)
    ]
    return Image.fromarray(resample_axis(np.concatenate(strips), 0, size[1], resample))


def _resize_box(
    image: DecodedImage, size: Size, resample: Image.Resampling, box: Box, white_level: float
) -> Image.Image:
    """Resize the region `box` to `size`. Resampling is separable, so the horizontal pass runs strip by strip."""
    strips = image.split_rows(0, image.height)
    if len(strips) == 1:
        return image.read_rgb(0, image.height, white_level).resize(size, resample, box)
    left, top, right, bottom = box
    intermediate = Image.new("RGB", (size[0], image.height))
    for start, stop in strips:
        strip = image.read_rgb(start, stop, white_level)
        intermediate.paste(strip.resize((size[0], strip.height), resample, (left, 0, right, strip.height)), (0, start))
    return intermediate.resize(size, resample, (0, top, size[0], bottom))
