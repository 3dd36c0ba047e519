"""Encodes images as data URIs that are small enough to embed in an HTML page."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_MAX_SIDE = 128
_MAX_PIXELATED_SIDE = 64


@dataclass(frozen=True)
class Thumbnail:
    """A data URI. If `is_pixelated`, the image is so small that a page enlarges it without smoothing."""

    uri: str
    is_pixelated: bool


def create_thumbnail(pixels: NDArray[np.uint8]) -> Thumbnail:
    """Return a thumbnail of at most 128 pixels a side, from `pixels` of height × width × RGB."""
    image = Image.fromarray(pixels)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    is_pixelated = max(image.size) <= _MAX_PIXELATED_SIDE
    image_format = "png" if is_pixelated else "jpeg"  # enlarging the image would also enlarge JPEG's artifacts
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=85)
    return Thumbnail(f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}", is_pixelated)
