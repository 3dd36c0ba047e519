"""Data sets in .zip files."""

import io
import stat
import zipfile

import numpy as np
import pytest
from PIL import Image

from salt_client.data.preparation import prepare_data_splits
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError, LimitError, SaltError
from salt_common.utils.progress import ignore_progress
from tests.support.commands import create_noise_images

PREPROCESSING = Preprocessing((3, 12, 12))


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


PNG = encode_png(create_noise_images(1, 0, side=2)[0])


def write_archive(path, members, **entry_fields):
    """Write the contents by name. `entry_fields` replace those of the first entry in the central directory."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        for name, value in entry_fields.items():
            setattr(archive.infolist()[0], name, value)
    return path


def list_names(dataset):
    return [image.relative_path for image in dataset.train.images]


def test_archive_gives_the_splits_and_pixels_of_its_directory(tmp_path):
    images = create_noise_images(20, 0)
    members = {f"pets/{'ab'[index % 2]}/{index}.png": encode_png(pixels) for index, pixels in enumerate(images)}
    members["pets/a/deep/scan.png"] = encode_png(images[0, ..., 0].astype(np.uint16) * 16)
    members |= {"__MACOSX/pets/a/._0.png": b"x", "pets/a/._0.png": b"x", "pets/.DS_Store": b"x"}
    with zipfile.ZipFile(write_archive(tmp_path / "pets.zip", members)) as archive:
        archive.extractall(tmp_path / "extracted")
    results = []
    for dataset in map(load_dataset, (tmp_path / "pets.zip", tmp_path / "extracted")):
        preprocessing = PREPROCESSING.fit_white_levels(dataset.train.images)
        assert preprocessing.white_levels == {"uint16": 4095}
        with prepare_data_splits(dataset, preprocessing, ignore_progress) as splits:
            assert (splits.classes, splits.warnings) == (("a", "b"), ())
            results.append([splits.images.digests[part].tolist() for part in (splits.train, splits.test)])
    assert results[0] == results[1]


def test_member_names_stay_inside_the_archive(tmp_path):
    link = zipfile.ZipInfo("a/link.png")
    link.external_attr = stat.S_IFLNK << 16
    members = {"/a/1.png": PNG, ".\\b\\1.png": PNG, "../c/1.png": PNG, "a/../../2.png": PNG, link: "../../outside.png"}
    dataset = load_dataset(write_archive(tmp_path / "a.zip", members))
    assert list_names(dataset) == ["a/1.png", "b/1.png"]
    assert len(dataset.warnings) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]


def test_table_in_an_archive_cannot_name_a_file_on_disk(tmp_path):
    (tmp_path / "outside.png").write_bytes(PNG)
    table = f"1.png,a\n2.png,b\n3.png,b\n../outside.png,a\n{tmp_path}/outside.png,a"
    members = {"labels.csv": table} | dict.fromkeys(("1.png", "2.png", "3.png"), PNG)
    dataset = load_dataset(write_archive(tmp_path / "a.zip", members))
    assert list_names(dataset) == ["1.png", "2.png", "3.png"]
    assert dataset.warnings[0].count("outside.png") == 2


def test_utf8_name_without_its_flag_is_decoded(tmp_path):
    path = write_archive(tmp_path / "a.zip", {"cafXX/1.png": PNG, "tea/1.png": PNG})
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))
    assert load_dataset(path).classes == ("café", "tea")


@pytest.mark.parametrize(
    ("name", "entry_fields", "error_type", "message"),
    [
        ("a/1.png", {"file_size": (1 << 30) + 1}, LimitError, "over 100 times its size"),
        ("a/" * 65 + "1.png", {}, LimitError, "64 levels"),
        ("a/1.png", {"flag_bits": 1}, InputError, "encrypted"),
        ("a/1.png", {"compress_type": 9}, InputError, "compression method 9"),
        ("train.zip", {}, InputError, "no images, but has train.zip"),
    ],
)
def test_unsupported_archive_is_refused(tmp_path, name, entry_fields, error_type, message):
    with pytest.raises(error_type, match=message):
        load_dataset(write_archive(tmp_path / "a.zip", {name: PNG}, **entry_fields))


def test_central_directory_over_its_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("salt_common.data.archive.MAX_CENTRAL_DIRECTORY_BYTES", 1000)
    with pytest.raises(LimitError, match="list of files"):
        load_dataset(write_archive(tmp_path / "a.zip", {f"a/{index}.png": b"" for index in range(30)}))


@pytest.mark.parametrize(("declared_bytes", "message"), [((256 << 20) + 1, "256 MiB"), (10, "is damaged")])
def test_member_is_read_only_within_its_limit_and_its_declared_size(tmp_path, declared_bytes, message):
    dataset = load_dataset(write_archive(tmp_path / "a.zip", {"a/1.png": PNG}, file_size=declared_bytes))
    with pytest.raises(InputError, match=rf"a\.zip/a/1\.png .*{message}"):
        PREPROCESSING.resize_and_crop(dataset.train.images[0])


def test_archive_with_random_byte_errors_gives_the_same_pixels_or_an_error(tmp_path):
    path = write_archive(tmp_path / "a.zip", {"a/1.png": PNG, "b/1.png": PNG})
    expected = PREPROCESSING.resize_and_crop(load_dataset(path).train.images[0])
    original = path.read_bytes()
    rng = np.random.default_rng(0)
    error_count = 0
    for _ in range(200):
        content = bytearray(original)
        content[rng.integers(len(content))] ^= 1 << int(rng.integers(8))
        path.write_bytes(content)
        try:
            for image in load_dataset(path).train.images:
                np.testing.assert_array_equal(PREPROCESSING.resize_and_crop(image), expected)
        except SaltError:
            error_count += 1
    assert 50 < error_count < 200


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("a.xlsx", "CSV UTF-8"), ("a.tar.gz", "Extract it"), ("a.json", "not a .csv"), ("a.zip", "again")],
)
def test_unreadable_file_type_gets_a_remedy(tmp_path, name, remedy):
    (tmp_path / name).write_bytes(b"content")
    with pytest.raises(InputError, match=remedy):
        load_dataset(tmp_path / name)
