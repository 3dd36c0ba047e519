"""Selects and decodes the images of an audit."""

import logging
from collections.abc import Iterator

import numpy as np

from salt_common.data.augmentation import RANDOM_VALUES_PER_IMAGE, augment_images
from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError

log = logging.getLogger(__name__)

_MIN_IMAGE_COUNT = 32
_MIN_TEST_COUNT = 8
_TEST_FRACTION = 0.25


def check_image_count(dataset: Dataset) -> None:
    """Raise InputError if `dataset` is too small for an audit."""
    image_count = len(dataset.train) + len(dataset.validation) + len(dataset.test)
    if image_count < _MIN_IMAGE_COUNT:
        raise InputError(f"{dataset.name} has {image_count} images. Give --data at least {_MIN_IMAGE_COUNT}.")


def load_audit_images(
    dataset: Dataset, preprocessing: Preprocessing, query_count: int, test_count: int, rng: np.random.Generator
) -> tuple[DataSplit, DataSplit]:
    """Return `query_count` random images for the device, and up to `test_count` others, at the model's input size.

    If the data set has too few images, the device's are followed by augmented views of them.

    Raises:
        InputError: Either part has no readable image.
    """
    for warning in dataset.warnings:
        log.warning("%s", warning)
    query_pool = _list_samples(dataset.train, dataset.validation)
    test_pool = _list_samples(dataset.test)
    if min(len(query_pool), len(test_pool)) < _MIN_TEST_COUNT:
        samples = [*query_pool, *test_pool]
        samples = [samples[index] for index in rng.permutation(len(samples))]
        split_index = min(round(_TEST_FRACTION * len(samples)), test_count)
        test_pool = samples[:split_index]
        query_pool = samples[split_index:]

    def decode_samples(pool: list[tuple], count: int) -> DataSplit:
        samples = [pool[index] for index in rng.permutation(len(pool))]
        fitted = preprocessing.fit_white_levels(image for image, _ in samples[:count])
        decoded = [sample for _, sample in zip(range(count), _decode_readable(samples, fitted), strict=False)]
        if not decoded:
            raise InputError(f"{dataset.name} has too few readable images. Replace the files that were skipped.")
        return DataSplit(np.stack([pixels for pixels, _ in decoded]), np.array([label for _, label in decoded]))

    query_images = decode_samples(query_pool, query_count)
    return _extend_with_views(query_images, query_count, rng), decode_samples(test_pool, test_count)


def _list_samples(*splits: DataSplit) -> list[tuple]:
    return [sample for split in splits for sample in zip(split.images, split.labels, strict=True)]


def _decode_readable(samples: list[tuple], preprocessing: Preprocessing) -> Iterator[tuple[np.ndarray, int]]:
    for image, label in samples:
        try:
            yield preprocessing.resize_and_crop(image), label
        except InputError as error:
            log.warning("Skipped an image: %s", error)


def _extend_with_views(split: DataSplit, count: int, rng: np.random.Generator) -> DataSplit:
    view_count = count - len(split)
    if not view_count:
        return split
    extended = split[np.arange(count) % len(split)]
    random_values = rng.random((view_count, RANDOM_VALUES_PER_IMAGE))
    flip_mask = rng.random(view_count) < 0.5
    extended.images[len(split) :] = augment_images(extended.images[len(split) :], random_values, flip_mask=flip_mask)
    return extended
