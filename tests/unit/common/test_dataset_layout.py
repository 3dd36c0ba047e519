"""Downloaded and ambiguous directory layouts, symbolic links and damaged .npz files."""

import os
import shutil
import struct
import zipfile

import numpy as np
import pytest

from salt_common.data.class_names import match_names
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from tests.support.commands import create_noise_images, write_images


def create_directories(root, names):
    """Write one distinct image to each of the space-separated directories."""
    for seed, name in enumerate(names.split()):
        write_images(root / name, create_noise_images(1, seed))


def get_class_names(dataset):
    """Return the class of each image, as one space-separated string for each of the three splits."""
    splits = (dataset.train, dataset.validation, dataset.test)
    return tuple(" ".join(sorted(dataset.classes[label] for label in split.labels)) for split in splits)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("A a A- B B- B+", ("A A- B B+ B- a", "", "")),
        ("sea_lion sea-lion", ("sea-lion sea_lion", "", "")),
        ("train/A train/a train/A- train/Dog test/a test/A- test/dog", ("A A- Dog a", "", "A- Dog a")),
        ("train/B train/C test/B-", ("B C", "", "B-")),
    ],
)
def test_similar_directory_names_are_distinct_classes(tmp_path, directories, expected):
    create_directories(tmp_path, directories)
    assert get_class_names(load_dataset(tmp_path)) == expected


def test_selected_class_is_matched_exactly_first(tmp_path):
    create_directories(tmp_path, "A a A- Dog")
    assert load_dataset(tmp_path, ["a", "A-", "dog"]).classes == ("a", "A-", "Dog")


def test_two_names_never_match_one_class():
    assert match_names(["B", "b", "B-", "Cat", "CAT"], ["B", "cat"]) == [0, None, None, None, None]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("cat dog test/cat test/dog", ("cat dog", "", "cat dog")),
        ("cat dog val/Cat Testing/dog", ("cat dog", "cat", "dog")),
        ("cat dog test/test/cat", ("cat dog", "", "cat")),
        ("cat dog test/cats", ("cat dog", "", "cats")),
        ("bus train test/bus test/train", ("bus train", "", "bus train")),
        ("train/a train/b test/a test/b b", ("a b", "", "a b")),
    ],
)
def test_split_directory_beside_classes_is_not_a_class(tmp_path, directories, expected):
    create_directories(tmp_path, directories)
    assert get_class_names(load_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    ("directories", "expected", "reported_name"),
    [
        ("x/y/train/a x/y/train/b x/y/test/a", ("a b", "", "a"), None),
        ("training_data/train/a training_data/train/b training_data/test/a", ("a b", "", "a"), None),
        ("train/images/a train/images/b test/images/a test/images/b", ("a b", "", "a b"), None),
        ("TrainSet/a TrainSet/b testset/a", ("a b", "", "a"), None),
        ("train/a train/b test/a/2023 test/a/2024", ("a b", "", "a a"), None),
        ("bus/images train/images", ("bus train", "", ""), None),
        ("data/2023 data/2024 text/2023 text/2024", ("data data text text", "", ""), "same subdirectories"),
        ("a/train a/test b/train b/test", ("a a b b", "", ""), "Merged the splits"),
        ("valid invalid blurry", ("blurry invalid valid", "", ""), None),
        ("mask no_mask unknown", ("mask no_mask unknown", "", ""), None),
        ("x x/a x/b", ("a b", "", ""), "1 images in"),
        ("images/a images/b masks/a masks/b", ("a b", "", ""), "masks"),
        ("a/images a/masks b/images b/masks", ("a b", "", ""), "a/masks"),
        ("train/a/images train/b/images val/images test/images", ("a b", "", ""), "val/images"),
        ("train/a train/b test/unknown", ("a b", "", ""), "test/unknown"),
        ("train/a train/b test/test", ("a b", "", ""), "test/test"),
        ("train/a train/b unlabeled", ("a b", "", ""), "unlabeled"),
        ("a b test", ("a b", "", ""), "test"),
        ("a b val/a test_images", ("a b", "a", ""), "test_images"),
        ("a b copy/copy/a copy/copy/b", ("a b", "", ""), "copy"),
        ("a b split/train/a split/train/b split/test/a", ("a b", "", ""), "split"),
        ("train/a train/b test/a x/train/a x/train/b x/test/a", ("a b", "", "a"), "x: "),
    ],
)
def test_downloaded_tree_loads_alike_from_disk_and_from_zip(tmp_path, directories, expected, reported_name):
    create_directories(tmp_path / "data", directories)
    for source in (tmp_path / "data", shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")):
        dataset = load_dataset(source)
        assert get_class_names(dataset) == expected
        assert set(dataset.classes) == set(" ".join(expected).split())
        assert any(reported_name in warning for warning in dataset.warnings) if reported_name else not dataset.warnings


def test_annotations_and_directories_without_images_are_not_classes(tmp_path):
    create_directories(tmp_path, "food/images/a food/images/b")
    for name in ("food/meta/train.txt", "food/images/a/0.xml", "food/images/b/0.xml", "food/images/logs/a.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ("a", "b")
    assert [warning.rpartition(" ")[2].removeprefix(str(tmp_path)) for warning in dataset.warnings] == [
        "meta.",
        "logs.",
        "/food/images/b/0.xml.",
    ]


def test_copy_of_the_whole_tree_is_skipped(tmp_path):
    create_directories(tmp_path, "Plants/a Plants/b")
    shutil.copytree(tmp_path / "Plants", tmp_path / "plant-set/Plants")
    dataset = load_dataset(tmp_path)
    assert get_class_names(dataset) == ("a b", "", "")
    assert "plant-set: it is a copy of" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train valid test", "no images in class directories"),
        ("train_images test_images", "no images in class directories"),
        ("train/images valid/images", "no images in class directories"),
        ("images masks", "no images in class directories"),
        ("dataset/a dataset/b samples", "dataset has class directories of its own"),
        ("v1/train/a v1/train/b v1/test/a v2/train/a v2/train/c v2/test/a", "v1 has class directories of its own"),
    ],
)
def test_tree_without_clear_classes_is_rejected(tmp_path, directories, message):
    create_directories(tmp_path, directories)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("link", "target"),
    [("a/up", ".."), ("a/up", "../.."), ("a/other", "../b"), ("a/other", "../b/2024"), ("all", "."), ("0", "b")],
)
def test_symbolic_link_adds_no_image_to_a_class(tmp_path, link, target):
    create_directories(tmp_path, "data/a data/b/2024 unrelated")
    (tmp_path / "data" / link).symlink_to(target)
    dataset = load_dataset(tmp_path / "data")
    assert dataset.classes == ("a", "b")
    assert get_class_names(dataset) == ("a b", "", "")


def test_symbolic_links_to_external_directories_are_followed(tmp_path):
    create_directories(tmp_path, "data/a store/first store/second")
    (tmp_path / "data/a/more").symlink_to(tmp_path / "store/first")
    (tmp_path / "data/b").symlink_to(tmp_path / "store/second")
    assert get_class_names(load_dataset(tmp_path / "data")) == ("a a b", "", "")


def test_fifo_in_class_directory_is_skipped_and_reported(tmp_path):
    create_directories(tmp_path, "a b")
    os.mkfifo(tmp_path / "a/b.jpg")
    dataset = load_dataset(tmp_path)
    assert get_class_names(dataset) == ("a b", "", "")
    assert "b.jpg: it is not a regular file" in dataset.warnings[0]


def write_zeroed_member(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, bytes(len(content)) if name == "x_train.npy" else content)


def set_directory_field(path, offset, value):
    """Overwrite a 16-bit field of the first entry in the central directory."""
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, content.index(b"PK\x01\x02") + offset, value)
    path.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        pytest.param(write_zeroed_member, id="zeroed"),
        pytest.param(lambda path: set_directory_field(path, 10, 9), id="deflate64"),
        pytest.param(lambda path: set_directory_field(path, 10, zipfile.ZIP_BZIP2), id="bzip2"),
        pytest.param(lambda path: set_directory_field(path, 8, 1), id="encrypted"),
    ],
)
def test_damaged_npz_raises_input_error(tmp_path, corrupt_file):
    path = tmp_path / "data.npz"
    np.savez(path, x_train=create_noise_images(2, 0), y_train=[0, 1])
    corrupt_file(path)
    with pytest.raises(InputError, match=r"data\.npz is damaged"):
        load_dataset(path)


def test_npz_with_random_byte_errors_loads_or_raises_input_error(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x_train=create_noise_images(2, 0, side=2), y_train=[0, 1])
    original = np.frombuffer(path.read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    error_count = 0
    for _ in range(200):
        content = original.copy()
        content[rng.integers(len(content))] ^= 1 << int(rng.integers(8))
        path.write_bytes(content.tobytes())
        try:
            assert load_dataset(path).train.labels.tolist() == [0, 1]
        except InputError:
            error_count += 1
    assert 50 < error_count < 200


def test_npz_classes_with_one_name_stay_distinct(tmp_path):
    np.savez(
        tmp_path / "data.npz", x_train=create_noise_images(3, 0), y_train=[0, 1, 2], classes=["crane", "owl", "crane"]
    )
    assert load_dataset(tmp_path / "data.npz").classes == ("crane (0)", "owl", "crane (2)")


def test_directory_that_contains_its_siblings_names_is_not_a_class(tmp_path):
    create_directories(tmp_path, "cat dog holdout/cat holdout/dog")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ("cat", "dog")
    assert any("holdout" in warning for warning in dataset.warnings)


def test_versions_of_a_data_set_are_refused(tmp_path):
    create_directories(tmp_path, "color/cat color/dog grayscale/cat grayscale/dog")
    with pytest.raises(InputError, match="versions of one data set"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path / "color").classes == ("cat", "dog")


def test_unlabeled_test_directory_beside_a_wrapper_is_skipped(tmp_path):
    create_directories(tmp_path, "leaves/train/a leaves/train/b leaves/valid/a leaves/valid/b test/test")
    dataset = load_dataset(tmp_path)
    assert get_class_names(dataset) == ("a b", "a b", "")
    assert "its images are in no class directory" in dataset.warnings[0]


def test_masks_beside_their_images_are_skipped(tmp_path):
    for name in ("a/1.png", "a/1_mask.png", "a/1_mask_1.png", "b/face_mask.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    dataset = load_dataset(tmp_path)
    assert [image.name for image in dataset.train.images] == ["1.png", "face_mask.png"]
    assert "masks of other images" in dataset.warnings[0]
