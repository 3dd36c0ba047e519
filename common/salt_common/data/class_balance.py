"""Weights and accuracies that give every class the same importance, whatever its size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from salt_common.utils.typing import Indices


def compute_class_weights(labels: Indices) -> NDArray[np.float64]:
    """Return a weight for each class up to the largest label, inversely proportional to its count in `labels`."""
    counts = np.bincount(labels)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


def compute_sample_weights(labels: Indices) -> NDArray[np.float64]:
    """Return a weight for each label, with a mean of 1 and the same sum for every class that occurs."""
    return compute_class_weights(labels)[labels]


def compute_balanced_accuracy(is_correct: NDArray[np.bool_], labels: Indices) -> float:
    """Return the mean accuracy of the classes that occur in `labels`."""
    counts = np.bincount(labels)
    return float(np.mean(np.bincount(labels, is_correct)[counts > 0] / counts[counts > 0]))


def compute_class_accuracies(
    is_correct: NDArray[np.bool_], labels: Indices, classes: Sequence[str]
) -> dict[str, float | None]:
    """Map each class name to its accuracy, or to None if it does not occur in `labels`."""
    counts = np.bincount(labels, minlength=len(classes))
    return divide_class_counts(classes, np.bincount(labels[is_correct], minlength=len(classes)), counts)


def divide_class_counts(classes: Sequence[str], correct_counts: Indices, counts: Indices) -> dict[str, float | None]:
    """Map each class name to its correct count over its count, or to None if its count is 0."""
    return {
        name: correct_count / count if count else None
        for name, correct_count, count in zip(classes, correct_counts.tolist(), counts.tolist(), strict=True)
    }
