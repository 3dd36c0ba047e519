"""The type of an image argument, and the file suffixes of images."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from salt_common.data.archive import ArchiveMember

FileSource = Path | ArchiveMember
ImageSource = str | FileSource | Image.Image | NDArray[np.uint8]

_IMAGE_SUFFIX = re.compile(r"jpe?g|jpe|jfif|mpo|a?png|webp|avif|hei[cf]|hif|tiff?|bmp|gif|p[bgpn]m|jp2", re.IGNORECASE)


def split_image_suffix(name: str) -> tuple[str, str]:
    """Return the stem of `name` and its suffix, or `name` and "" if that is not the suffix of a supported format."""
    stem, _, suffix = name.rpartition(".")
    return (stem, suffix) if stem and _IMAGE_SUFFIX.fullmatch(suffix) else (name, "")


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends with the suffix of a supported image format."""
    return bool(split_image_suffix(name)[1])


def is_image_file(file: FileSource) -> bool:
    """Return whether the suffix of `file` is that of a supported image format."""
    return has_image_suffix(file.name)
