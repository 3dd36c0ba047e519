"""Randomized response, which gives the training labels local differential privacy."""

import math

import numpy as np

from salt_client.defenses.prf import RandomSource, to_uniform
from salt_common.utils.typing import Indices


def apply_randomized_response(
    labels: Indices, digests: np.ndarray, class_count: int, epsilon: float, random_source: RandomSource
) -> Indices:
    """Return randomized labels, in which the true label is e^ε times as likely as each other one.

    Args:
        labels: The true class indices.
        digests: A digest of each image. It is the PRF's input, so every run gives an image the same label.
        class_count: The number of classes.
        epsilon: The privacy parameter ε.
        random_source: The device's PRF.
    """
    keep_values, offset_values = random_source(digests[:, None], f"label {float(epsilon)}", 2).T
    keep_probability = 1 / (1 + (class_count - 1) * math.exp(-epsilon))
    other_labels = (labels + 1 + offset_values % (class_count - 1)) % class_count
    return np.where(to_uniform(keep_values) <= keep_probability, labels, other_labels)
