"""Contrast normalization of the head's input.

Low-contrast images leave many of the head's ReLUs inactive, and an adapter cannot recover what they discard.
"""

from dataclasses import dataclass

import numpy as np

from salt_client.data.preparation import DataSplits
from salt_client.evaluation.evaluator import subsample_evenly
from salt_common.data.preprocessing import Preprocessing

_TYPICAL_PIXEL_STD = 0.25  # of photographs, with pixels in [0, 1]
_MAX_GAIN = 6.0
_SAMPLE_COUNT = 256


@dataclass(frozen=True)
class Normalization:
    """The per-channel mean and standard deviation that replace those of the model's preprocessing."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def fit_contrast_normalization(
    splits: DataSplits, preprocessing: Preprocessing, min_gain: float
) -> Normalization | None:
    """Return the normalization that centers the training images and gives them typical contrast.

    Returns None if it would amplify the output of `preprocessing` by less than `min_gain`.
    """
    indices = subsample_evenly(splits.train, _SAMPLE_COUNT)
    moments = np.zeros((2, 3))
    for index in indices:
        pixels = splits.images[index[None]].reshape(-1, 3) / 255
        moments += pixels.mean(axis=0), np.square(pixels).mean(axis=0)
    mean, mean_square = moments / len(indices)
    pixel_std = np.sqrt(np.abs(mean_square - mean**2).mean() + 1e-9)
    gain = min(float(np.mean(preprocessing.std)), _TYPICAL_PIXEL_STD) / pixel_std
    if gain < min_gain:
        return None
    std = np.array(preprocessing.std) / min(gain, _MAX_GAIN)
    return Normalization(tuple(mean.tolist()), tuple(std.tolist()))
