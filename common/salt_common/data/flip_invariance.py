"""Decides whether a horizontal flip preserves an image's class. It does not for text or arrows."""

import math

import numpy as np
from numpy.typing import NDArray

from salt_common.utils.typing import Indices

MIN_FLIP_ACCURACY_RATIO = 0.8
"""Flips are used only if a classifier keeps this fraction of its accuracy on flipped images."""

_MAX_IMAGE_COUNT = 4000
_MIN_STANDARD_ERRORS = 3


def is_flip_invariant(pixels: NDArray[np.uint8], labels: Indices) -> bool:
    """Test flip invariance without a trained model, by leave-one-out nearest-centroid classification.

    Args:
        pixels: Small images, as count × height × width × RGB.
        labels: One label for each image.

    Returns:
        Whether flipped queries keep MIN_FLIP_ACCURACY_RATIO of the accuracy above chance. False if the classifier is
        not significantly better than chance, since a harmful flip costs more than an omitted one.
    """
    indices = np.random.default_rng(0).permutation(len(labels))[:_MAX_IMAGE_COUNT]
    pixels = pixels[indices]
    labels = labels[indices]
    references = _normalize_images(pixels)
    class_sums = np.zeros((labels.max() + 1, references.shape[1]), np.float32)
    np.add.at(class_sums, labels, references)
    centroids = _normalize_rows(class_sums)
    leave_one_out_centroids = _normalize_rows(class_sums[labels] - references)

    def compute_accuracy(queries: NDArray[np.float32]) -> float:
        similarities = queries @ centroids.T
        similarities[np.arange(len(labels)), labels] = (queries * leave_one_out_centroids).sum(axis=1)
        return float((similarities.argmax(axis=1) == labels).mean())

    chance = float(np.square(np.bincount(labels) / len(labels)).sum())
    gain = compute_accuracy(references) - chance
    if gain <= _MIN_STANDARD_ERRORS * math.sqrt(chance * (1 - chance) / len(labels)):
        return False
    return compute_accuracy(_normalize_images(pixels[:, :, ::-1])) - chance >= MIN_FLIP_ACCURACY_RATIO * gain


def _normalize_images(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return one vector of zero mean and unit norm for each image, at half its resolution."""
    count, height, width, _ = pixels.shape
    blocks = pixels[:, : height // 2 * 2, : width // 2 * 2].reshape(count, height // 2, 2, width // 2, 2, 3)
    vectors = blocks.mean(axis=(2, 4), dtype=np.float32).reshape(count, -1)
    return _normalize_rows(vectors - vectors.mean(axis=1, keepdims=True))


def _normalize_rows(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
