"""Decodes and splits a data set for pretraining."""

import contextlib
import logging
from collections.abc import Iterable

import numpy as np

from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.decoding import decode_image
from salt_common.data.image_files import ImageSource
from salt_common.data.preprocessing import Preprocessing
from salt_common.data.splitting import SplitIndices, complete_splits, compute_digest, remove_duplicates
from salt_common.errors import InputError

log = logging.getLogger(__name__)

SMALL_INPUT_SIZE = (3, 16, 16)
_LARGE_INPUT_SIZE = (3, 32, 32)


def load_pretraining_data(dataset: Dataset, holdout_fraction: float) -> tuple[DataSplit, DataSplit]:
    """Return the training and test images at the network's input size, and log every image that is skipped.

    If `holdout_fraction` is above 0, the data set is split as a client splits it, with that validation fraction.

    Raises:
        InputError: Fewer than two classes have a readable training image.
    """
    images = [*dataset.train.images, *dataset.test.images]
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    train_count = len(dataset.train)
    preprocessing = Preprocessing(_select_input_size(images)).fit_white_levels(dataset.train.images)
    pixels = np.zeros((len(images), *preprocessing.input_size[1:], 3), np.uint8)
    is_readable = np.ones(len(images), np.bool_)
    warnings = list(dataset.warnings)
    for index, image in enumerate(images):
        try:
            pixels[index] = preprocessing.resize_and_crop(image)
        except InputError as error:
            is_readable[index] = False
            warnings.append(f"Skipped an image: {error}")

    def get_name(index: int) -> str:
        if not isinstance(images[index], np.ndarray):
            return str(images[index])
        return f"train image {index}" if index < train_count else f"test image {index - train_count}"

    readable_indices = np.flatnonzero(is_readable)
    is_train = readable_indices < train_count
    source = SplitIndices(readable_indices[is_train], readable_indices[:0], readable_indices[~is_train])
    splits = complete_splits(source, labels, holdout_fraction) if holdout_fraction else source
    digests = np.array([compute_digest(image) for image in pixels], np.uint64)
    splits, duplicates = remove_duplicates(splits, source, labels, digests, get_name)
    for warning in (*warnings, *duplicates):
        log.warning("%s", warning)
    if len(np.unique(labels[splits.train])) < 2:
        raise InputError(f"{dataset.name} has training images of fewer than two classes. Add another class.")
    decoded = DataSplit(pixels, labels)
    return decoded[splits.train], decoded[splits.test]


def _select_input_size(images: Iterable[ImageSource]) -> tuple[int, int, int]:
    """Return the network's input size, based on the size of the first readable image."""
    for source in images:
        with contextlib.suppress(InputError), decode_image(source) as image:
            is_small = max(image.width, image.height) <= SMALL_INPUT_SIZE[1]
            return SMALL_INPUT_SIZE if is_small else _LARGE_INPUT_SIZE
    return _LARGE_INPUT_SIZE
