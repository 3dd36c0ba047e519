"""Validation, splitting and caching of a user's images."""

import shutil

import numpy as np
import pytest

from salt_client.data.disk_cache import DiskCache
from salt_client.data.preparation import prepare_data_splits, prepare_test_split
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_common.utils.progress import ignore_progress
from tests.support.commands import create_noise_images, write_images

PREPROCESSING = Preprocessing((3, 12, 12))


def test_all_defects_are_reported_and_labels_stay_aligned(tmp_path, caplog):
    image_counts = {"train/b": 9, "train/c": 9, "train/d": 2, "train/a": 0, "test/c": 3}
    for seed, (directory, count) in enumerate(image_counts.items()):
        write_images(tmp_path / directory, create_noise_images(count, seed))
    (tmp_path / "train/b/broken.jpg").write_bytes(b"no image")
    shutil.copy(tmp_path / "test/c/0.png", tmp_path / "train/c/copy.png")
    with prepare_data_splits(load_dataset(tmp_path), PREPROCESSING, ignore_progress) as splits:
        assert splits.classes == ("b", "c", "d")
        assert [len(indices) for indices in (splits.train, splits.validation, splits.test)] == [15, 2, 6]
        for index in np.concatenate([splits.train, splits.validation, splits.test]):
            assert f"/{splits.classes[splits.labels[index]]}/" in splits.images.get_name(index)
    assert len(splits.warnings) == 4
    assert all(
        word in caplog.text for word in ("broken.jpg", "no images: a.", "'d' has only 2", "copy.png is the same")
    )


def test_flat_directory_is_split_three_ways_and_evaluation_uses_the_test_split(tmp_path):
    for seed, name in enumerate("ab"):
        write_images(tmp_path / name, create_noise_images(5, seed))
    with prepare_data_splits(load_dataset(tmp_path), PREPROCESSING, ignore_progress) as splits:
        assert [len(indices) for indices in (splits.train, splits.validation, splits.test)] == [6, 2, 2]
        training_digests = splits.images.digests[np.concatenate([splits.train, splits.validation])]
    with prepare_test_split(
        load_dataset(tmp_path), PREPROCESSING, training_digests, ignore_progress
    ) as evaluation_splits:
        assert evaluation_splits.test.tolist() == splits.test.tolist()


def test_single_class_is_rejected(tmp_path):
    write_images(tmp_path / "a", create_noise_images(9, 0))
    with (
        pytest.raises(InputError, match="two classes"),
        prepare_data_splits(load_dataset(tmp_path), PREPROCESSING, ignore_progress),
    ):
        pass


def test_disk_cache_recomputes_entries_beyond_its_capacity():
    computed_keys = []

    def compute_entries(keys):
        computed_keys.extend(keys.tolist())
        return np.repeat(keys[:, None], 4, axis=1).astype(np.float32)

    cache = DiskCache((4,), np.float32, capacity=3 * 16)
    for keys in ([5, 1, 7, 2], [2, 7, 5, 1]):
        assert cache.get(np.array(keys), compute_entries)[:, 3].tolist() == keys
    cache.close()
    assert computed_keys == [5, 1, 7, 2, 2]
