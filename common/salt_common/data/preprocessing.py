"""Converts an image to a model's input."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from salt_common.data.decoding import DecodedImage, decode_image
from salt_common.data.image_files import ImageSource
from salt_common.data.resizing import resize_and_crop, resize_and_crop_format_1
from salt_common.data.white_levels import MIN_WHITE_LEVEL, SAMPLE_TYPES, infer_white_level, measure_white_levels
from salt_common.errors import InputError
from salt_common.limits import MAX_INPUT_SIDE
from salt_common.utils.validation import check_range

TRANSFORMERS_VERSION = 3
MAX_PREPROCESSING_VERSION = 3
MODEL_SETTING_KEYS = {
    "input_size": "input_size",
    "mean": "mean",
    "std": "std",
    "crop": "crop_fraction",
    "interpolation": "interpolation",
    "crop_mode": "crop_mode",
}
"""The field name for the stored key of each setting that a model specifies. The server sends these to its clients."""

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
_CROP_MODES = ("center", "squash", "border")


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `input_size / crop_fraction`, crop the center, scale RGB to 0–1, and normalize.

    Attributes:
        input_size: The model's input shape, as (3, height, width).
        mean: The mean of each channel, on the scale of 0–1.
        std: The standard deviation of each channel, on the same scale.
        crop_fraction: The fraction of each resized side that the crop keeps. Above 1, the image is padded. Files and
            messages call it `crop`.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos".
        crop_mode: As in timm. "center" resizes to cover that size, "border" to fit within it, and "squash" to equal it.
        version: 2 reproduces the transforms of timm and torchvision, and 3 those of transformers. 1 is the
            approximation that adapters of format 1 were trained on, which has no `crop_mode` or `white_levels`.
        white_levels: For each high-depth sample type, the value that becomes 255. For a missing type it is inferred
            from each image alone.
        border_color: The padding of `crop_mode` "border", as 8-bit RGB. None is the color of `mean`.

    Raises:
        InputError: An attribute is out of range.
    """

    input_size: tuple[int, ...] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_fraction: Annotated[float, Field(alias="crop")] = 1.0
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    version: int = 2
    white_levels: dict[str, float] = field(default_factory=dict, hash=False)
    border_color: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        size = self.input_size
        if len(size) != 3 or size[0] != 3 or not all(type(side) is int and 0 < side <= MAX_INPUT_SIDE for side in size):
            raise InputError(
                f"input_size must be [3, height, width] with sides in [1, {MAX_INPUT_SIDE}], got {reprlib.repr(size)}."
            )
        if len(self.mean) != 3 or not all(map(math.isfinite, self.mean)):
            raise InputError(f"mean must be three finite numbers, for RGB in 0–1, got {reprlib.repr(self.mean)}.")
        if len(self.std) != 3:
            raise InputError(f"std must be three numbers, for RGB in 0–1, got {reprlib.repr(self.std)}.")
        for value in self.std:
            check_range("std", value, 0, 1000, open_low=True)
        check_range("crop", self.crop_fraction, 0.25, 2)
        if self.interpolation not in _INTERPOLATIONS:
            raise InputError(f"interpolation must be one of {', '.join(_INTERPOLATIONS)}, got {self.interpolation!r}.")
        if self.crop_mode not in _CROP_MODES:
            raise InputError(f"crop_mode must be one of {', '.join(_CROP_MODES)}, got {self.crop_mode!r}.")
        if not 1 <= self.version <= MAX_PREPROCESSING_VERSION:
            raise InputError(f"version must be in [1, {MAX_PREPROCESSING_VERSION}], got {self.version}. Upgrade SALT.")
        for sample_type, white_level in self.white_levels.items():
            if sample_type not in SAMPLE_TYPES or not MIN_WHITE_LEVEL <= white_level < math.inf:
                raise InputError(
                    f"white_levels must map {', '.join(SAMPLE_TYPES)} to positive numbers, "
                    f"got {sample_type!r}: {white_level}."
                )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Preprocessing":
        """Build from the `MODEL_SETTING_KEYS` of a JSON object. Raise InputError for an invalid value."""
        values = {name: settings[key] for key, name in MODEL_SETTING_KEYS.items() if key in settings}
        try:
            for name in values.keys() & {"input_size", "mean", "std"}:
                values[name] = tuple(values[name])
            return cls(**values)
        except TypeError as error:
            raise InputError("The preprocessing has a value of the wrong type. See docs/models.md.") from error

    def to_settings(self) -> dict[str, Any]:
        """Return the settings that a model specifies, by their `MODEL_SETTING_KEYS`."""
        return {key: getattr(self, name) for key, name in MODEL_SETTING_KEYS.items()}

    def to_version_1(self) -> "Preprocessing":
        """Return the preprocessing that format 1 derived from the same settings."""
        return replace(self, crop_fraction=min(self.crop_fraction, 1.0), crop_mode="center", version=1, white_levels={})

    def replace_normalization(self, mean: tuple[float, ...], std: tuple[float, ...]) -> "Preprocessing":
        """Return a copy with another `mean` and `std`, for which `resize_and_crop` gives the same pixels."""
        border_color = self._get_border_color() if self.crop_mode == "border" else None
        return replace(self, mean=mean, std=std, border_color=border_color)

    def fit_white_levels(self, images: Iterable[ImageSource]) -> "Preprocessing":
        """Return a copy that has a white level for each high-depth sample type in `images`. Existing levels stay."""
        if self.version == 1:
            return self
        return replace(self, white_levels=self.white_levels | measure_white_levels(images, self.white_levels))

    def resize_and_crop(self, image: ImageSource) -> NDArray[np.uint8]:
        """Decode `image`, and return it at the model's input size, as height × width × RGB.

        Raises:
            InputError: `image` is unreadable, or exceeds a size limit.
        """
        _, height, width = self.input_size
        if isinstance(image, np.ndarray) and self._is_resized_and_cropped(image):
            return image
        if self.version == 1:
            return self._resize_and_crop_version_1(image)
        with decode_image(image) as decoded:
            resized = resize_and_crop(
                decoded,
                (width, height),
                crop_fraction=self.crop_fraction,
                crop_mode=self.crop_mode,
                resample=Image.Resampling[self.interpolation.upper()],
                fill=self._get_border_color() if self.crop_mode == "border" else (0, 0, 0),
                white_level=self._get_white_level(decoded),
                matches_transformers=self.version == TRANSFORMERS_VERSION,
            )
        return np.asarray(resized)

    def normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Convert a batch from `resize_and_crop` to the model's input, as batch × RGB × height × width."""
        mean = np.array(self.mean, np.float32)[:, None, None]
        std = np.array(self.std, np.float32)[:, None, None]
        batch = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), dtype=np.float32)
        batch *= 1 / (255 * std)
        batch -= mean / std
        return batch

    def _is_resized_and_cropped(self, image: NDArray) -> bool:
        return self.crop_fraction == 1 and image.dtype == np.uint8 and image.shape == (*self.input_size[1:], 3)

    def _resize_and_crop_version_1(self, image: ImageSource) -> NDArray[np.uint8]:
        _, height, width = self.input_size
        draft_side = 2 * math.ceil(max(height, width) / self.crop_fraction)
        with decode_image(image, draft_side=draft_side, read_low_bytes=False, apply_profile=False) as decoded:
            resized = resize_and_crop_format_1(
                decoded,
                (width, height),
                crop_fraction=self.crop_fraction,
                resample=Image.Resampling[self.interpolation.upper()],
                white_level=self._get_white_level(decoded),
            )
        return np.asarray(resized)

    def _get_border_color(self) -> tuple[int, int, int]:
        red, green, blue = self.border_color or (round(255 * value) for value in self.mean)
        return red, green, blue

    def _get_white_level(self, image: DecodedImage) -> float:
        if image.sample_type is None:
            return 255
        if self.version > 1:
            peak = image.compute_peak_sample()
            white_level = self.white_levels.get(image.sample_type) or infer_white_level(peak)
            if peak > 2 * white_level:  # decode_image names the file
                raise ValueError(f"its samples reach {peak:g}, but white is {white_level:g} in the training images")
            return white_level
        if image.sample_type == "float32":
            return 1 if image.compute_max_sample() <= 1 else 255
        return 65535
