"""Converts the preprocessing that timm and transformers publish, and reads a vendor's file in any of their forms."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from salt_common.data.preprocessing import MODEL_SETTING_KEYS, TRANSFORMERS_VERSION, Preprocessing
from salt_common.errors import InputError, summarize_error

_PROCESSOR_KEYS = frozenset({"image_mean", "image_std", "do_resize", "do_normalize", "size", "crop_size"})
# These read an integer `size` as both sides. The others that crop read it as the shorter side.
_SQUARE_PROCESSORS = re.compile(r"(ViT|DeiT|Beit|EfficientNet|Siglip)(Image|Feature)")
_CONVNEXT_SQUASH_SIDE = 384
_LEVIT_RESIZE_FACTOR = 256 / 224


def apply_preprocessing_file(base: Preprocessing, document: Mapping[str, Any], path: Path) -> Preprocessing:
    """Return `base` with the settings of `document`: SALT's keys, timm's configuration or an image processor's.

    Raises:
        InputError: A key is unknown, or a value is invalid. `path` names the file in the message.
    """
    if document.keys() & _PROCESSOR_KEYS:
        if document.get("do_flip_channel_order"):
            raise InputError(f"{path} sets do_flip_channel_order. Give the model's directory as --model instead.")
        return convert_image_processor(document, path)
    timm_config = document.get("pretrained_cfg", document)
    if isinstance(timm_config, dict) and "crop_pct" in timm_config:
        return convert_timm_config(base.to_settings() | timm_config)
    unknown_keys = document.keys() - MODEL_SETTING_KEYS.keys()
    if unknown_keys:
        raise InputError(f"{path} has the unknown key {min(unknown_keys)!r}. Use {', '.join(MODEL_SETTING_KEYS)}.")
    return replace(Preprocessing.from_settings(base.to_settings() | dict(document)), version=base.version)


def convert_timm_config(config: Mapping[str, Any]) -> Preprocessing:
    """Convert timm's data configuration. Raise InputError if a value is invalid."""
    return Preprocessing.from_settings({**config, "crop": config["crop_pct"]})


def convert_image_processor(config: Mapping[str, Any], source: Path | str) -> Preprocessing:
    """Convert the content of a preprocessor_config.json. Raise InputError, which names `source`, if that fails."""
    try:
        (height, width), crop_fraction, crop_mode = _convert_geometry(config)
        mean, std = _convert_normalization(config)
        interpolation = Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower()
        return Preprocessing(
            (3, height, width), mean, std, crop_fraction, interpolation, crop_mode, TRANSFORMERS_VERSION
        )
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else summarize_error(error)
        raise InputError(
            f"Cannot convert the image processor of {source}: {reason}.\n"
            f"Give --preprocessing with the keys {', '.join(MODEL_SETTING_KEYS)}."
        ) from error


def compute_crop_fraction(side: int, resized_side: int) -> float:
    """Return the `crop_fraction` for which an image is resized to `resized_side`, and then cropped to `side`."""
    crop_fraction = side / resized_side
    # The resize truncates this quotient, which would lose one pixel.
    return math.nextafter(crop_fraction, 0) if side / crop_fraction < resized_side else crop_fraction


def _convert_geometry(config: Mapping[str, Any]) -> tuple[tuple[int, int], float, str]:
    """Return the input's height and width, the crop fraction and the crop mode."""
    processor_type = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    size = config["size"]
    crop_size = config.get("crop_size") if config.get("do_center_crop", True) else None
    is_shorter_side = (
        "shortest_edge" in size if isinstance(size, dict) else not _SQUARE_PROCESSORS.match(processor_type)
    )
    height, width = _parse_size(size)
    if config.get("crop_pct") and not crop_size:  # ConvNeXT's and ResNet's, whose `size` is that of the crop
        if height >= _CONVNEXT_SQUASH_SIDE:
            return (height, width), 1.0, "squash"
        return (height, width), config["crop_pct"], "center"
    if not crop_size:
        return (height, width), 1.0, "center" if is_shorter_side and isinstance(size, dict) else "squash"
    if config.get("crop_pct"):  # PoolFormer's
        height = int(height / config["crop_pct"])
    elif processor_type.startswith("Levit") and is_shorter_side:
        height = int(height * _LEVIT_RESIZE_FACTOR)
    crop_height, crop_width = _parse_size(crop_size)
    return (
        (crop_height, crop_width),
        compute_crop_fraction(crop_height, height),
        "center" if is_shorter_side else "squash",
    )


def _parse_size(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return (size["shortest_edge"],) * 2 if "shortest_edge" in size else (size["height"], size["width"])
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return height, width


def _convert_normalization(config: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the standard deviation on the scale of 0–1."""
    scale = round(255 * config.get("rescale_factor", 1 / 255), 9) if config.get("do_rescale", True) else 255
    mean = _parse_channels(0)
    std = _parse_channels(1)
    if config.get("do_normalize", True) and not config.get("do_flip_channel_order"):
        mean = _parse_channels(config["image_mean"])
        std = _parse_channels(config["image_std"])
    if config.get("include_top"):  # EfficientNet's divides by the standard deviation again
        std = tuple(value * factor for value, factor in zip(std, _parse_channels(config["image_std"]), strict=True))
    offset = 1 if config.get("rescale_offset") else 0
    return tuple((value + offset) / scale for value in mean), tuple(value / scale for value in std)


def _parse_channels(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values)) if isinstance(values, list | tuple) else (float(values),) * 3
