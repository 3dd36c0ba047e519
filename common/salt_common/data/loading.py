"""Loads the data set that a DATA argument names."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from salt_common.data.dataset import Dataset, DataSplit, select_holdout_mask
from salt_common.data.sources import read_path
from salt_common.errors import InputError, summarize_error
from salt_common.utils.input_files import is_special_file
from salt_common.utils.paths import get_cache_directory

DataSource = str | Path | Dataset | None

_DIGITS_TEST_FRACTION = 0.25


def load_dataset(data: DataSource, classes: Sequence[str] | None = None) -> Dataset:
    """Load a data set. Image files are listed, but not decoded.

    Args:
        data: A directory, a .csv, .zip or .npz file, "cifar10", "cifar100", "digits" or a Dataset. An existing
            path takes precedence over a built-in name. None always selects the built-in digits.
        classes: If given, only these classes are kept, and they are labeled in this order.

    Raises:
        InputError: `data` does not exist or is invalid, or lacks one of `classes`.
        LimitError: A table, an archive or an array is too large.
    """
    if data is None:
        dataset = _load_digits()
    elif isinstance(data, Dataset):
        dataset = data
    else:
        dataset = _load_source(data)
    return dataset if classes is None else dataset.select(classes)


def _load_source(source: str | Path) -> Dataset:
    path = Path(source).expanduser()
    if path.is_dir() or path.is_file():
        return read_path(path)
    if source == "digits":
        return _load_digits()
    if source in ("cifar10", "cifar100"):
        return _load_cifar(str(source))
    if is_special_file(path):
        raise InputError(f"{source} is not a regular file or a directory. Give a directory, a .csv, .zip or .npz.")
    raise InputError(
        f"{source} does not exist. Give a directory, a .csv, .zip or .npz file, cifar10, cifar100 or digits."
    )


def _load_digits() -> Dataset:
    """Load Alpaydin and Kaynak's 1,797 handwritten digits of 8 × 8 pixels, which scikit-learn includes."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = DataSplit(np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target.astype(np.int64))
    test_mask = select_holdout_mask(samples.labels, _DIGITS_TEST_FRACTION)
    return Dataset("digits", tuple("0123456789"), samples[~test_mask], test=samples[test_mask])


def _load_cifar(name: str) -> Dataset:
    from torchvision import datasets

    dataset_class = getattr(datasets, name.upper())
    directory = get_cache_directory("data")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            train = dataset_class(directory, train=True, download=True)
            test = dataset_class(directory, train=False, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download {name}: {summarize_error(error)}.\n"
            f"Put its Python archive in {directory}, or give an .npz file."
        ) from error
    train_split = DataSplit(train.data, np.array(train.targets, np.int64))
    test_split = DataSplit(test.data, np.array(test.targets, np.int64))
    return Dataset(name, tuple(train.classes), train_split, test=test_split)
