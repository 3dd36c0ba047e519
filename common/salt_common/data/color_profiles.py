"""Converts an image from its embedded ICC profile to sRGB."""

import functools
import io
import logging

import numpy as np
from PIL import Image, ImageCms

from salt_common.errors import summarize_error

log = logging.getLogger(__name__)

_COLOR_SPACE_BY_MODE = {"RGB": "RGB", "L": "GRAY", "CMYK": "CMYK"}
_MAX_ROUNDING_ERROR = 1


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the colors of `image` as sRGB, in mode RGB. With no `profile`, they are assumed to be sRGB already."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    transform = _build_transform(profile, mode) if profile and isinstance(profile, bytes) else None
    if transform is None:
        return _convert_mode(image, "RGB")
    return transform.apply(_convert_mode(image, mode))


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@functools.lru_cache(maxsize=8)
def _build_transform(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform of `mode` to sRGB, or None if the profile is damaged, is for another mode, or is sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if profile.profile.xcolor_space.strip() != _COLOR_SPACE_BY_MODE[mode]:
            return None  # an editor changed the mode, and kept the profile
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        log.warning("An image has a damaged color profile (%s), so it is read as sRGB.", summarize_error(error))
        return None
    return None if _is_identity(transform, mode) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """Return whether `transform` only rounds, as those of the many variants of the sRGB profile do."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colors = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colors).convert(mode)
    errors = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(errors).max() <= _MAX_ROUNDING_ERROR)
