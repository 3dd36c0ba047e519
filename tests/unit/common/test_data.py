"""Loading data sets from class directories, .npz files and downloads."""

import hashlib
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from salt_common.data.class_names import match_names
from salt_common.data.dataset import map_in_batches, select_holdout_mask
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from tests.support.commands import create_noise_images, write_images


def get_label_names(dataset, split_name):
    return [dataset.classes[label] for label in getattr(dataset, split_name).labels]


def test_nested_directories_with_mixed_spelling_and_system_files_load(tmp_path):
    root = tmp_path / "photos"
    for directory in (
        "Train/Sea Lion",
        "Train/Sea Lion/2024",
        "Train/café",
        "Train/ant",
        "test/sea_lion",
        "test/cafe\u0301",
    ):
        write_images(root / directory, create_noise_images(1, 0))
    write_images(tmp_path / "__MACOSX/photos/Train/ant", create_noise_images(1, 0))
    for system_file_name in (".DS_Store", "._0.png", "Thumbs.db"):
        (root / "Train/ant" / system_file_name).write_bytes(b"x")
    dataset = load_dataset(tmp_path)
    assert get_label_names(dataset, "train") == ["Sea Lion", "Sea Lion", "ant", "café"]
    assert get_label_names(dataset, "test") == ["café", "Sea Lion"]
    assert dataset.warnings == ()


def test_class_may_be_called_train(tmp_path):
    for name in ("train", "bus"):
        write_images(tmp_path / name, create_noise_images(1, 0))
    assert get_label_names(load_dataset(tmp_path), "train") == ["bus", "train"]


@pytest.mark.parametrize(
    ("directories", "train", "test"),
    [
        ("seg_train/a seg_train/b seg_test/b", ["a", "b"], ["b"]),
        ("train/train/a train/train/b test/test/a", ["a", "b"], ["a"]),
        ("bus train/2023 train/2024", ["bus", "train", "train"], []),
        ("flask/1 test-tube/1", ["flask", "test-tube"], []),
    ],
)
def test_split_directories_are_distinguished_from_classes(tmp_path, directories, train, test):
    for directory in directories.split():
        write_images(tmp_path / directory, create_noise_images(1, 0))
    dataset = load_dataset(tmp_path)
    assert get_label_names(dataset, "train") == train
    assert get_label_names(dataset, "test") == test


def test_skipped_files_and_directories_are_reported(tmp_path):
    for directory in ("train/a", "train", "extra/a"):
        write_images(tmp_path / directory, create_noise_images(1, 0))
    (tmp_path / "train/a/clip.mov").touch()
    warnings = "\n".join(load_dataset(tmp_path).warnings)
    assert all(word in warnings for word in ("extra", "outside any class directory", "clip.mov"))


def test_directory_that_links_to_itself_is_read_once(tmp_path):
    for name in "ab":
        write_images(tmp_path / name, create_noise_images(1, 0))
    (tmp_path / "a/again").symlink_to(tmp_path / "a")
    assert get_label_names(load_dataset(tmp_path), "train") == ["a", "b"]


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no images"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x / 255 * 1.000001, lambda x: x.astype(np.int64), lambda x: x.transpose(0, 3, 1, 2)],
)
@pytest.mark.parametrize("labels", [[0, 2, 1], [[0], [2], [1]], [0.0, 2.0, 1.0], ["a", "c", "b"]])
def test_npz_layouts_load_identically(tmp_path, convert, labels):
    images = create_noise_images(3, 0)
    np.savez(tmp_path / "d.npz", x_train=convert(images), y_train=labels, classes=["a", "b", "c"])
    dataset = load_dataset(tmp_path / "d.npz", ["C", "a"])
    assert get_label_names(dataset, "train") == ["a", "c"]
    assert dataset.train.labels.tolist() == [1, 0]
    np.testing.assert_array_equal(dataset.train.images, images[:2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y_train": [0, 1]}, "3 train images and 2 labels"),
        ({"y_train": [0, 1, 5], "classes": ["a", "b"]}, "outside its 2 classes"),
        ({"y_train": [0, 0.5, 1]}, "whole numbers"),
        ({"x_train": np.full((3, 8, 8), -1.0)}, "from -1 to -1.*before normalization"),
        ({"x_train": np.zeros((3, 64))}, "height"),
        ({"classes": np.array([{}], object)}, "numeric and string arrays"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, overrides, message):
    np.savez(tmp_path / "d.npz", **{"x_train": create_noise_images(3, 0), "y_train": [0, 1, 0]} | overrides)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "d.npz")


@pytest.fixture
def file_server_url(tmp_path, monkeypatch):
    """Serve `tmp_path` over HTTP on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_cifar_is_downloaded_verified_and_extracted(monkeypatch, tmp_path, file_server_url):
    """torchvision's real downloader fetches a small archive, and checks it against that archive's MD5s."""
    images = create_noise_images(2, 0, side=32)
    batch = pickle.dumps({"data": images.transpose(0, 3, 1, 2).reshape(2, -1), "fine_labels": [1, 0]})
    members = {"train": batch, "test": batch, "meta": pickle.dumps({"fine_label_names": ["apple", "bee"]})}
    archive_path = tmp_path / "cifar.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        for name, content in members.items():
            (tmp_path / name).write_bytes(content)
            archive.add(tmp_path / name, f"cifar-100-python/{name}")
    dataset_class = torchvision.datasets.CIFAR100
    monkeypatch.setenv("SALT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(dataset_class, "url", f"{file_server_url}/{archive_path.name}")
    with pytest.raises(InputError, match=r"Cannot download cifar100: .*corrupted"):
        load_dataset("cifar100")

    monkeypatch.setattr(dataset_class, "tgz_md5", hashlib.md5(archive_path.read_bytes()).hexdigest())
    monkeypatch.setattr(dataset_class, "meta", dataset_class.meta | {"md5": hashlib.md5(members["meta"]).hexdigest()})
    for name in ("train", "test"):
        monkeypatch.setattr(dataset_class, f"{name}_list", [[name, hashlib.md5(batch).hexdigest()]])
    dataset = load_dataset("cifar100")
    assert get_label_names(dataset, "test") == ["bee", "apple"]
    np.testing.assert_array_equal(dataset.train.images, images)


def test_names_match_loosely_but_never_ambiguously():
    available = ["Sea Lion", "crane", "Crane", "1", "-1", "1 2", "12"]
    names = ["sea_lion", "SEALION", "sea-lion", "CRANE", "crane", "-1", "1_2", "12"]
    assert [match_names([name], available)[0] for name in names] == [0, 0, 0, None, 1, 4, 5, 6]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.floats(0.01, 0.5))
def test_holdout_masks_are_nested_and_never_take_a_whole_class(labels, fraction):
    labels = np.array(labels)
    small_mask = select_holdout_mask(labels, fraction)
    large_mask = select_holdout_mask(labels, 2 * fraction)
    assert large_mask[small_mask].all()
    assert set(labels[~large_mask]) == set(labels)
    assert set(labels[small_mask]) == {label for label in labels if (labels == label).sum() > 1}


def test_map_in_batches_concatenates_outputs_and_reports_progress():
    progress_calls = []
    outputs = map_in_batches(
        lambda batch: np.stack([batch, -batch], axis=1), np.arange(5), 2, lambda *counts: progress_calls.append(counts)
    )
    assert outputs.tolist() == [[index, -index] for index in range(5)]
    assert progress_calls == [(2, 5), (4, 5), (5, 5)]


def test_map_in_batches_accepts_no_inputs():
    assert map_in_batches(lambda batch: np.zeros((len(batch), 3)), np.arange(0)).shape == (0, 3)
