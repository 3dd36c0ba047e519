"""Encodes small images as text, for storage in the results file."""

import base64
import io

import numpy as np
from PIL import Image

from salt_common.utils.typing import Floats


def encode_strip(images: Floats) -> str:
    """Return NCHW images with values in [0, 1] as one base64 PNG, concatenated horizontally."""
    strip = np.concatenate(list(images), axis=2).transpose(1, 2, 0).squeeze()
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * strip).astype(np.uint8)).save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def decode_strip(text: str) -> np.ndarray:
    """Return the pixels of a strip that `encode_strip` wrote."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))
