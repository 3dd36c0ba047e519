"""The key names, label encodings and memory mapping of data sets in NumPy files."""

import numpy as np
import pytest

from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from tests.support.commands import create_noise_images

IMAGES = create_noise_images(4, 0)
LABELS = np.array([0, 2, 1, 0])


def load_arrays(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("keys", "split_name"),
    [
        ("images labels", "train"),
        ("X y", "train"),
        ("arr_0 arr_1", "train"),
        ("train_images train_labels", "train"),
        ("train_set_x train_set_y", "train"),
        ("trainX trainY", "train"),
        ("X_valid Y_valid", "validation"),
        ("xtest ytest", "test"),
    ],
)
def test_usual_key_names_are_recognized(tmp_path, keys, split_name):
    split = getattr(load_arrays(tmp_path, **dict(zip(keys.split(), (IMAGES, LABELS), strict=True))), split_name)
    np.testing.assert_array_equal(split.images, IMAGES)
    np.testing.assert_array_equal(split.labels, LABELS)


@pytest.mark.parametrize(
    "labels",
    [np.eye(3)[LABELS], np.eye(3, dtype=bool)[LABELS], np.eye(3)[LABELS] * 0.9 + 0.1 / 3, LABELS[None], LABELS + 1],
)
def test_label_encodings_load_identically(tmp_path, labels):
    dataset = load_arrays(tmp_path, x_train=IMAGES, y_train=labels, class_names=["a", "b", "c"])
    assert [dataset.classes[label] for label in dataset.train.labels] == ["a", "c", "b", "a"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "labels": np.ones((4, 3))}, "row 0 is not one-hot"),
        ({"images": IMAGES, "data": IMAGES, "labels": LABELS}, "each of images, data"),
        ({"scans": IMAGES, "labels": LABELS}, "Its arrays are: scans, labels"),
        ({"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": list("abca")}, "Use one kind"),
    ],
)
def test_ambiguous_arrays_are_rejected(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        load_arrays(tmp_path, **arrays)


def test_unlabeled_split_is_skipped_and_reported(tmp_path):
    dataset = load_arrays(tmp_path, x_train=IMAGES, y_train=LABELS, x_test=IMAGES)
    assert len(dataset.test) == 0
    assert "x_test" in dataset.warnings[0]


def test_twelve_bit_splits_share_one_white_level(tmp_path):
    pixels = np.rint(IMAGES / 255 * 4095).astype(np.uint16)
    dataset = load_arrays(tmp_path, x_train=pixels, y_train=LABELS, x_test=np.full_like(pixels, 160), y_test=LABELS)
    np.testing.assert_array_equal(dataset.train.images, IMAGES)
    assert np.unique(dataset.test.images).tolist() == [10]


@pytest.mark.parametrize("order", ["C", "F"])
def test_uncompressed_pixels_are_memory_mapped(tmp_path, order):
    pixels = np.asarray(IMAGES, order=order)
    np.save(tmp_path / "x_train.npy", pixels)
    np.save(tmp_path / "y_train.npy", LABELS)
    for dataset in (load_dataset(tmp_path), load_arrays(tmp_path, y_train=LABELS, x_train=pixels)):
        images = dataset.select(["2", "1", "0"]).train.images
        assert isinstance(images.base, np.memmap)
        np.testing.assert_array_equal(images, IMAGES)


def test_damaged_pixel_of_a_mapped_array_is_detected(tmp_path):
    path = tmp_path / "data.npz"
    images = create_noise_images(4, 0, side=64)
    np.savez(path, x_train=images, y_train=LABELS)
    path.write_bytes(path.read_bytes().replace(images[3, 9].tobytes(), images[0, 0].tobytes()))
    with pytest.raises(InputError, match="damaged"):
        load_dataset(path)


@pytest.mark.parametrize(("mean", "std"), [(0.45, 0.225), (0.1307, 0.3081)])
def test_standardized_pixels_are_refused(tmp_path, mean, std):
    pixels = np.linspace(0, 1, 64).reshape(4, 4, 4)
    with pytest.raises(InputError, match="before normalization"):
        load_arrays(tmp_path, x=(pixels - mean) / std, y=LABELS)


def test_split_with_withheld_labels_is_skipped(tmp_path):
    dataset = load_arrays(tmp_path, x_train=IMAGES, y_train=LABELS, x_test=IMAGES, y_test=np.full(4, -1))
    assert (dataset.classes, len(dataset.test)) == (("0", "1", "2"), 0)
    assert "every label in y_test is -1" in dataset.warnings[0]
