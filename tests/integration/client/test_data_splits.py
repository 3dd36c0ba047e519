"""Selection of the images that are trained on, and of those that are evaluated."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import salt_client
from salt_client.data.preparation import prepare_data_splits
from salt_client.training import format_1
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.utils.progress import ignore_progress
from tests.support.commands import create_noise_images, run_command, write_images

PREPROCESSING = Preprocessing((3, 12, 12))


def write_digits(directory, digit, start, stop):
    digits = load_dataset("digits").train
    write_images(directory / str(digit), digits.images[digits.labels == digit][start:stop])


@pytest.fixture(scope="module")
def flat_directory(tmp_path_factory):
    """Ten images of each of three digits, with no test split."""
    directory = tmp_path_factory.mktemp("flat")
    for digit in range(3):
        write_digits(directory, digit, 0, 10)
    return directory


@pytest.fixture(scope="module")
def flat_result(address, fast_recipe, flat_directory):
    with salt_client.connect(address) as model:
        return salt_client.train(model, flat_directory, recipe=replace(fast_recipe, epochs=1))


def test_classes_missing_from_test_and_validation_get_images(tmp_path):
    image_counts = {"train/a": 10, "train/b": 10, "train/c": 10, "test/a": 3, "val/b": 4}
    for seed, (name, count) in enumerate(image_counts.items()):
        write_images(tmp_path / name, create_noise_images(count, seed))
    with prepare_data_splits(load_dataset(tmp_path), PREPROCESSING, ignore_progress) as splits:
        counts = [np.bincount(splits.labels[indices]) for indices in (splits.validation, splits.test)]
        assert [count.tolist() for count in counts] == [[1, 4, 1], [3, 2, 2]]
        assert len({*splits.train, *splits.validation, *splits.test}) == 37
        assert len(splits.train) == 24


@pytest.mark.parametrize("split_name", ["train", "test"])
def test_image_with_two_labels_is_reported_and_removed(tmp_path, split_name):
    for seed, name in enumerate(("train/a", "train/b", "test/a", "test/b")):
        write_images(tmp_path / name, create_noise_images(10, seed))
    original = tmp_path / split_name / "a/0.png"
    duplicate = shutil.copy(original, tmp_path / split_name / "b/duplicate.png")
    with prepare_data_splits(load_dataset(tmp_path), PREPROCESSING, ignore_progress) as splits:
        names = {splits.images.get_name(index) for index in (*splits.train, *splits.validation, *splits.test)}
    assert len(names) == 39
    assert not names & {str(original), str(duplicate)}
    assert splits.warnings == (f"Skipped one image with different labels: {original}, {duplicate}.",)


def test_evaluation_removes_image_with_two_labels(model, flat_directory, tmp_path):
    directory = shutil.copytree(flat_directory, tmp_path / "data")
    shutil.copy(directory / "0/0.png", directory / "1/duplicate.png")
    assert salt_client.evaluate(model, directory).samples == 29


def test_evaluation_excludes_trained_images_in_test_split(model, flat_directory, flat_result, tmp_path, caplog):
    shutil.copytree(flat_directory, tmp_path / "test")
    with caplog.at_level(logging.INFO, "salt_client"):
        evaluation = salt_client.evaluate(model, tmp_path, flat_result.adapter)
    assert evaluation.samples == flat_result.images["test"] == 6
    assert "the 24 images that the adapter was trained or validated on" in caplog.text


def test_evaluation_without_digests_scores_only_the_test_split(model, flat_directory, flat_result):
    export = replace(flat_result.adapter, training_digests=np.empty(0, np.uint64))
    evaluation = salt_client.evaluate(model, flat_directory, export)
    assert evaluation.samples == 6
    assert evaluation.per_class == flat_result.per_class


def test_evaluation_completes_a_partial_test_split(model, flat_directory, flat_result, tmp_path):
    shutil.copytree(flat_directory, tmp_path / "train")
    write_digits(tmp_path / "test", 0, 10, 15)
    assert salt_client.evaluate(model, tmp_path, flat_result.adapter).samples == 5 + 2 + 2


def test_eval_names_the_classes_that_it_does_not_cover(address, flat_result, tmp_path):
    write_digits(tmp_path / "data/test", 0, 10, 15)
    flat_result.save(tmp_path / "adapter")
    process = run_command(
        "salt-client", "eval", "--server", address, "--data", "data", "--adapter", "adapter", cwd=tmp_path
    )
    assert "covers 1 of 3 classes. No test images: 1, 2." in process.stdout
    assert "Balanced accuracy" in process.stdout


def test_format_1_run_resumes_on_the_splits_that_it_began_with(model, tmp_path):
    """Its test split lacks a class, for which a new run holds out training images."""
    digits = load_dataset("digits", ["0", "1", "2"])
    dataset = replace(digits, train=digits.train[np.arange(90)], test=digits.test[digits.test.labels == 0])
    recipe = replace(salt_client.DEFAULT, epochs=1, width=4, normalize_contrast=False)
    path = tmp_path / "checkpoint"
    new_result = salt_client.train(model, dataset, recipe=replace(recipe, transform=False), checkpoint=path)
    with safetensors.safe_open(path, "np") as file:
        document = json.loads(file.metadata()["salt"])
    # The hash that 291e64a stores for this data set.
    document["identity"]["data"] = "b11bda1a6e39ceefe47e356e8e73b82750376bd60aec5ce60a7f3cf981763a14"
    identity = {key: value for key, value in document["identity"].items() if key not in format_1.SIGNATURE_DEFAULTS}
    nonce_only = {"format": 1, "identity": identity, "nonce": ""}
    safetensors.numpy.save_file({}, path, {"salt": json.dumps(nonce_only)})
    for _ in range(2):  # the second time, from the file that the first rewrote
        result = salt_client.train(model, dataset, recipe=recipe, checkpoint=path)
        assert result.images["test"] == len(dataset.test) < new_result.images["test"]
        assert result.adapter.transform is None
