"""The images, flips and class weights that `pretrain` trains with."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from salt_client.data.preparation import prepare_data_splits
from salt_common.data.dataset import Dataset, DataSplit, select_holdout_mask
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_common.utils.progress import ignore_progress
from salt_server.models import pretraining
from salt_server.models.pretraining import PretrainingConfig, pretrain
from tests.support.commands import create_noise_images, write_images

SMALL_PREPROCESSING = Preprocessing((3, 16, 16))


@pytest.fixture
def record_pretraining(monkeypatch, tmp_path):
    """Run one epoch, and return the images that were augmented for it and whether each was flipped."""

    def run_pretraining(data, **settings):
        batches = []
        original_augment_images = pretraining.augment_images

        def record_batch(pixels, random_values, *, flip_mask):
            batches.append((pixels, flip_mask))
            return original_augment_images(pixels, random_values, flip_mask=flip_mask)

        build_network = pretraining.build_network
        monkeypatch.setattr(pretraining, "augment_images", record_batch)
        monkeypatch.setattr(pretraining, "build_network", lambda _, count: build_network("small_resnet", count))
        pretrain(data, tmp_path / "model", PretrainingConfig(epochs=1, **settings))
        return tuple(np.concatenate(arrays) for arrays in zip(*batches, strict=True))

    return run_pretraining


def get_byte_strings(images):
    return {image.tobytes() for image in images}


def create_arrows(directions):
    """Return noisy, shifted 32-pixel triangles that point in each of `directions`, in quarter turns from the left."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[-16:16, -16:16] + 0.5
    left_arrow = (abs(rows) < (columns + 10) / 2) & (columns < 10)
    labels = np.arange(60) % len(directions)
    masks = [np.roll(np.rot90(left_arrow, directions[label]), rng.integers(-3, 4, 2), (0, 1)) for label in labels]
    pixels = (180 * np.stack(masks)[..., None] + rng.integers(0, 60, (60, 32, 32, 3))).astype(np.uint8)
    return Dataset("arrows", tuple(map(str, directions)), DataSplit(pixels, labels))


def test_holdout_fraction_covers_the_images_that_a_client_holds_out(record_pretraining):
    dataset = Dataset("noise", ("a", "b"), DataSplit(create_noise_images(100, 0, side=16), np.arange(100) % 2))
    pixels, _ = record_pretraining(dataset, holdout_fraction=0.1)
    with prepare_data_splits(dataset, SMALL_PREPROCESSING, ignore_progress) as splits:
        assert len(splits.validation) == 8
        assert get_byte_strings(pixels) == get_byte_strings(splits.images[splits.train])


def test_demo_model_trains_on_the_same_images_in_the_same_order(record_pretraining):
    digits = load_dataset(None).train
    expected = digits.images[~select_holdout_mask(digits.labels, 0.5)]
    pixels, is_flipped = record_pretraining(None, holdout_fraction=0.5)
    order = np.random.default_rng(0).permutation(len(expected))
    np.testing.assert_array_equal(pixels, [SMALL_PREPROCESSING.resize_and_crop(image) for image in expected[order]])
    assert not is_flipped.any()


@pytest.mark.parametrize(("directions", "expected"), [((0, 2), False), ((0, 1, 2, 3), False), ((1, 3), True)])
def test_images_are_flipped_only_if_that_preserves_their_class(record_pretraining, directions, expected):
    _, is_flipped = record_pretraining(create_arrows(directions))
    assert is_flipped.any() == expected


def test_unreadable_files_are_reported_and_skipped(record_pretraining, tmp_path, caplog):
    for seed, name in enumerate("ab"):
        write_images(tmp_path / "data" / name, create_noise_images(4, seed))
    (tmp_path / "data/a/0.png").write_bytes(b"not an image")
    (tmp_path / "data/b/clip.mov").touch()
    Image.open(tmp_path / "data/a/1.png").save(tmp_path / "data/b/duplicate.png")
    pixels, _ = record_pretraining(tmp_path / "data")
    assert len(pixels) == 6
    for name in ("0.png", "clip.mov", "duplicate.png"):
        assert name in caplog.text


def test_rare_class_is_weighted(tmp_path):
    """The images carry no information, so the model can only learn the class prior, which weighting makes even."""
    images = create_noise_images(1000, 0, side=4)
    train = DataSplit(images[:640], (np.arange(640) % 16 == 0).astype(np.int64))
    dataset = Dataset("noise", ("good", "rare"), train)
    rare_test = DataSplit(images[640:], np.ones(360, np.int64))
    assert pretrain(replace(dataset, test=rare_test), tmp_path / "model", PretrainingConfig(epochs=1)) > 0.1


@pytest.mark.parametrize(
    ("name", "value"), [("epochs", 0), ("holdout_fraction", -0.1), ("holdout_fraction", float("nan"))]
)
def test_invalid_setting_is_rejected(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* got {value}"):
        PretrainingConfig(**{name: value})
