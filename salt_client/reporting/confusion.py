"""Reduces a confusion matrix to a table of readable size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from salt_common.utils.typing import Indices

MAX_CLASSES = 16


@dataclass(frozen=True)
class ConfusionTable:
    """Image counts by true class (rows) and predicted class.

    If `has_other_column`, each row ends with the count of predictions that are not in `classes`.
    """

    classes: list[str]
    rows: list[list[int]]
    has_other_column: bool


def build_confusion_table(confusion: Indices, classes: Sequence[str]) -> ConfusionTable:
    """Return the table for all `classes`, or for the most confused ones if there are more than `MAX_CLASSES`."""
    class_indices = list(range(len(classes))) if len(classes) <= MAX_CLASSES else _select_confused_classes(confusion)
    counts = confusion[class_indices][:, class_indices]
    other_counts = confusion[class_indices].sum(axis=1) - counts.sum(axis=1)
    has_other_column = bool(other_counts.any())
    if has_other_column:
        counts = np.column_stack([counts, other_counts])
    return ConfusionTable([classes[index] for index in class_indices], counts.tolist(), has_other_column)


def _select_confused_classes(confusion: Indices) -> list[int]:
    """Return the true and the predicted class of the most frequent errors, in descending order of frequency."""
    labels, predictions = np.nonzero(confusion)
    selected: list[int] = []
    for cell in np.argsort(-confusion[labels, predictions], kind="stable"):
        if labels[cell] == predictions[cell]:
            continue
        pair = (int(labels[cell]), int(predictions[cell]))
        new_indices = [index for index in pair if index < len(confusion) and index not in selected]
        if len(selected) + len(new_indices) > MAX_CLASSES:
            break
        selected += new_indices
    return selected
