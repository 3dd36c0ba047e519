"""Labeled images in splits, and helpers for arrays of sample indices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from salt_common.data.class_names import normalize_class_name, require_names
from salt_common.data.image_files import FileSource
from salt_common.data.naming_conventions import SPLIT_NAMES
from salt_common.errors import InputError
from salt_common.utils.typing import Indices


@dataclass(frozen=True)
class DataSplit:
    """The samples of one split of a data set.

    Attributes:
        images: An array of paths or archive members, or of uint8 pixels.
        labels: Each image's index in the data set's classes.
    """

    images: NDArray = field(default_factory=lambda: np.empty(0, object))
    labels: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: NDArray) -> "DataSplit":
        return DataSplit(self.images[indices], self.labels[indices])


@dataclass(frozen=True)
class Dataset:
    """Labeled images in the splits that their source defines. Any split may be empty.

    Attributes:
        name: The source, for messages.
        classes: The class names, in label order.
        warnings: One message for each defect in the source that the reader worked around.
    """

    name: str
    classes: tuple[str, ...]
    train: DataSplit
    validation: DataSplit = field(default_factory=DataSplit)
    test: DataSplit = field(default_factory=DataSplit)
    warnings: tuple[str, ...] = ()

    def select(self, classes: Sequence[str]) -> "Dataset":
        """Return a copy with only the named `classes`, labeled in the order given.

        Raises:
            InputError: `classes` is empty, or has a name that the data set lacks.
        """
        class_indices = list(dict.fromkeys(require_names(classes, self.classes, self.name)))
        if not class_indices:
            raise InputError("No class was named. Give comma-separated names, such as cat,dog.")
        label_map = np.full(len(self.classes), -1)
        label_map[class_indices] = np.arange(len(class_indices))

        def select_samples(split: DataSplit) -> DataSplit:
            labels = label_map[split.labels]
            relabeled = DataSplit(split.images, labels)
            return relabeled if (labels >= 0).all() else relabeled[labels >= 0]  # indexing copies mapped pixels

        return replace(
            self,
            classes=tuple(self.classes[index] for index in class_indices),
            train=select_samples(self.train),
            validation=select_samples(self.validation),
            test=select_samples(self.test),
        )


def create_file_dataset(
    name: str, files_by_class: Mapping[tuple[str, str], Sequence[FileSource]], warnings: Iterable[str]
) -> Dataset:
    """Return a data set with sorted classes, from the files of each split name and class name, in the order given."""
    classes = sorted({key[1] for key in files_by_class}, key=lambda text: (normalize_class_name(text), text))
    label_by_class = {class_name: label for label, class_name in enumerate(classes)}

    def create_split(split_name: str) -> DataSplit:
        groups = {key[1]: files for key, files in files_by_class.items() if key[0] == split_name}
        images = np.fromiter((file for files in groups.values() for file in files), object)
        labels = np.array([label_by_class[class_name] for class_name in groups], np.int64)
        return DataSplit(images, np.repeat(labels, np.array([len(files) for files in groups.values()], np.int64)))

    train, validation, test = map(create_split, SPLIT_NAMES)
    return Dataset(name, tuple(classes), train, validation, test, tuple(warnings))


def select_holdout_mask(labels: Indices, fraction: float) -> NDArray[np.bool_]:
    """Return a mask of `fraction` of each class. Unless `fraction` is 0, that is at least one sample, but never all.

    The selection depends only on the class's size, and that of a smaller fraction is a subset of that of a larger one.
    So the images that `pretrain` holds out include those that a client later validates on.
    """
    holdout_mask = np.zeros(len(labels), np.bool_)
    if not fraction:
        return holdout_mask
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        holdout_count = min(max(round(fraction * len(indices)), 1), len(indices) - 1)
        order = np.argsort(np.random.PCG64(0).random_raw(len(indices)))
        holdout_mask[indices[order[:holdout_count]]] = True
    return holdout_mask


def split_into_batches(indices: Indices, batch_size: int) -> list[Indices]:
    """Split `indices` into consecutive batches of `batch_size`. The last batch may be smaller."""
    return np.split(indices, range(batch_size, len(indices), batch_size))


def map_in_batches(
    function: Callable[[NDArray], NDArray],
    inputs: NDArray,
    batch_size: int = 64,
    on_progress: Callable[[int, int], None] | None = None,
) -> NDArray:
    """Apply `function` to consecutive batches of `inputs`, and return the concatenated results.

    Args:
        function: Maps a batch to an array with one entry for each of its inputs.
        inputs: Sample indices or samples. If there are none, `function` is called once with the empty batch.
        batch_size: The maximum number of inputs in one call.
        on_progress: Receives the completed and the total number of inputs after each batch.
    """
    if not len(inputs):
        return function(inputs)
    for start in range(0, len(inputs), batch_size):
        batch_outputs = function(inputs[start : start + batch_size])
        if start == 0:  # np.concatenate would hold all outputs in memory twice
            outputs = np.empty((len(inputs), *batch_outputs.shape[1:]), batch_outputs.dtype)
        outputs[start : start + batch_size] = batch_outputs
        if on_progress:
            on_progress(start + len(batch_outputs), len(inputs))
    return outputs
