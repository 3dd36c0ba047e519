"""Converts arrays of labels and of pixels, in their usual encodings, to class indices and uint8 images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from salt_common.data.class_names import disambiguate_names
from salt_common.data.npy_files import MAX_ARRAY_BYTES
from salt_common.data.white_levels import infer_white_level
from salt_common.errors import InputError, LimitError
from salt_common.utils.typing import Indices

# Resampling leaves values slightly outside 0–255.
_MIN_PIXEL_VALUE = -25
_MAX_PIXEL_VALUE = 280
_MAX_HIGH_DEPTH_VALUE = 2 * 255  # as for files, a split may be up to twice as bright as the training images
_PROBABILITY_SUM_TOLERANCE = 0.01


def decode_labels(labels: NDArray, array_name: str) -> NDArray:
    """Return a vector, a column, a row or a one-hot matrix of labels as a vector. Raise InputError for any other."""
    if labels.dtype.kind not in "buifUS":
        raise InputError(f"{array_name} has dtype {labels.dtype}. Save integers or strings.")
    is_numeric = labels.dtype.kind not in "US"
    if labels.ndim == 2 and labels.shape[1] > 1 and is_numeric:
        # Label smoothing leaves one value above a half.
        is_one_hot = (np.abs(labels.sum(axis=1) - 1) <= _PROBABILITY_SUM_TOLERANCE) & (labels.max(axis=1) > 0.5)
        is_one_hot &= labels.min(axis=1) >= 0
        if is_one_hot.all():
            return labels.argmax(axis=1)
        if len(labels) > 1:
            raise InputError(
                f"{array_name} has shape {labels.shape}, but its row {is_one_hot.argmin()} is not one-hot. "
                "Give each image exactly one class."
            )
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim != 1:
        raise InputError(f"{array_name} has shape {labels.shape}. Save one class index or name for each image.")
    return labels


def encode_labels(
    label_arrays: Sequence[NDArray], classes: NDArray | None, name: str
) -> tuple[tuple[str, ...], Indices]:
    """Return the class names, and all labels as indices into them. String labels take precedence over `classes`.

    Raises:
        InputError: The labels are fractional, mix numbers and strings, or do not fit `classes`.
    """
    label_arrays = [labels for labels in label_arrays if len(labels)] or label_arrays
    labels = np.concatenate(label_arrays)
    has_string_labels = labels.dtype.kind in "US"
    if any((array.dtype.kind in "US") != has_string_labels for array in label_arrays):
        raise InputError(f"{name} has numbers as the labels of one split, and names for another. Use one kind.")
    if not has_string_labels:
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise InputError(f"The labels in {name} are not whole numbers. Save each image's class index or name.")
        labels = labels.astype(np.int64)
    if classes is None or has_string_labels:
        classes, labels = np.unique(labels, return_inverse=True)
    elif classes.ndim != 1:
        raise InputError(f"The class names in {name} have shape {classes.shape}. Save a list of names.")
    elif len(labels) and (labels.min(), labels.max()) == (1, len(classes)):
        labels = labels - 1  # MATLAB and R count from 1
    elif ((labels < 0) | (labels >= len(classes))).any():
        raise InputError(f"{name} has labels outside its {len(classes)} classes. Number them from 0.")
    names = tuple(item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in classes.tolist())
    return disambiguate_names(names), labels.astype(np.int64)


def infer_array_white_level(pixels: NDArray) -> float | None:
    """Return the white level of pixels with more than 8 bits, or None if they are within 0–255."""
    if pixels.dtype.kind not in "uif" or pixels.dtype.itemsize == 1 or not 0 < pixels.size <= MAX_ARRAY_BYTES:
        return None
    max_value = float(pixels.max())
    return infer_white_level(max_value) if _MAX_PIXEL_VALUE < max_value < np.inf else None


def convert_pixels(pixels: NDArray, white_level: float | None, array_name: str) -> NDArray[np.uint8]:
    """Convert a batch in either channel order to channels-last uint8. A uint8 batch is not copied.

    Other values are within 0–`white_level`, or if that is None, within 0–1 or 0–255.

    Raises:
        InputError: The shape, the dtype or the range is not that of images.
        LimitError: The converted batch would exceed MAX_ARRAY_BYTES.
    """
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3, 4) and pixels.shape[1] in (1, 3, 4):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.shape[3:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,), (4,)) or pixels.dtype.kind not in "buif":
        raise InputError(
            f"{array_name} is {pixels.dtype} of shape {pixels.shape}. Save uint8, as N × height × width × RGB."
        )
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8, copy=False)
    if pixels.size > MAX_ARRAY_BYTES:
        raise LimitError(f"{array_name} has over {MAX_ARRAY_BYTES >> 30} GiB of pixels to convert. Save it as uint8.")
    min_value = float(pixels.min())
    max_value = float(pixels.max())
    scale = 255 / (white_level or (1 if max_value < 2 else 255))
    limit = _MAX_HIGH_DEPTH_VALUE if white_level else _MAX_PIXEL_VALUE
    # Standardized pixels, such as -2.1 to 2.6, are within the tolerance of 0–255, but would decode as black.
    is_standardized = 2 <= max_value < -_MIN_PIXEL_VALUE and min_value < max_value * _MIN_PIXEL_VALUE / 255
    if is_standardized or not _MIN_PIXEL_VALUE <= scale * min_value <= scale * max_value <= limit:
        expected_range = f"0–{white_level:g}" if white_level else "0–1 and 0–255"
        raise InputError(
            f"{array_name} has values from {min_value:g} to {max_value:g}, outside {expected_range}. "
            "Save the pixels as they were before normalization."
        )
    converted = np.empty(pixels.shape, np.uint8)
    for index, image in enumerate(pixels):
        converted[index] = np.rint(image * np.float32(scale)).clip(0, 255)
    return converted
