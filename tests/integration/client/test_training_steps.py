"""The parts of a training step, and runs on unusual feature shapes and dtypes."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

import salt_client
from salt_client.training.early_stopping import EarlyStopping
from salt_client.training.losses import apply_cut_mix, sample_drop_rates
from salt_common.data.augmentation import RANDOM_VALUES_PER_IMAGE, augment_images
from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.models.model import Model
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import create_noise_images


@contextmanager
def connect_to_model(full_model, split):
    with (
        Server(prepare_model(full_model, split, device="cpu"), ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as model,
    ):
        yield model


@pytest.mark.parametrize("shape", [(3, 8, 6), (17, 5)], ids=["map", "tokens"])
def test_cut_mix_moves_the_same_fraction_of_features_and_targets(shape):
    features = torch.arange(4.0).view(4, *[1] * len(shape)).expand(4, *shape).clone()
    fractions = []
    for seed in range(20):
        mixed, targets = apply_cut_mix(features, torch.eye(4), np.random.default_rng(seed))
        source_fractions = torch.stack([(mixed == source).flatten(1).float().mean(1) for source in range(4)], dim=1)
        torch.testing.assert_close(targets, source_fractions)
        fractions.append(1 - float(targets[0, 0]))
    assert 0.3 < max(fractions) < 0.6
    assert features[0].count_nonzero() == 0


@pytest.mark.parametrize(("rate", "max_rate"), [(0, 0), (0.05, 0.1), (0.5, 0.6), (0.9, 0.95)])
def test_drop_rates_cover_the_range_and_favor_high_rates(rate, max_rate):
    rates = np.array(sample_drop_rates(rate, 10_000, np.random.default_rng(0)))
    assert 0 <= rates.min() <= 0.05 * max_rate
    assert 0.99 * max_rate <= rates.max() <= max_rate
    assert rates.mean() == pytest.approx(2 / 3 * max_rate, rel=0.02)


def test_small_images_are_shifted_by_whole_pixels():
    pixels = create_noise_images(3, 0, side=32)
    random_values = np.repeat([[0.0], [0.5], [0.99]], RANDOM_VALUES_PER_IMAGE, axis=1)
    augmented = augment_images(pixels, random_values, flip_mask=np.array([False, True, False]))
    np.testing.assert_array_equal(augmented[0, 2:, 2:], pixels[0, :-2, :-2])
    np.testing.assert_array_equal(augmented[1], pixels[1, :, ::-1])
    np.testing.assert_array_equal(augmented[2, :-2, :-2], pixels[2, 2:, 2:])


def test_large_images_are_cropped_and_change_brightness():
    ramp = np.broadcast_to(2 * np.arange(100, dtype=np.uint8)[None, :, None], (3, 80, 100, 3)).copy()
    random_values = np.full((3, RANDOM_VALUES_PER_IMAGE), 0.5)
    random_values[:, 2] = (1, 0, 1)  # area: whole, half, whole
    random_values[2, 4] = 0  # brightness: 80%
    uncropped, cropped, darker = augment_images(ramp, random_values, flip_mask=np.zeros(3, bool))
    np.testing.assert_array_equal(uncropped, ramp[0])
    assert np.ptp(cropped) == pytest.approx(198 * 0.5**0.5, abs=3)
    np.testing.assert_allclose(darker, 0.8 * ramp[0], atol=1)


def test_weights_of_the_best_epoch_are_saved(model, fast_recipe, monkeypatch):
    validation_losses = iter([1.0, 0.5, 0.55, 0.9, 0.8, 0.1])
    snapshots = []
    record_epoch = EarlyStopping.record_epoch

    def record_with_fixed_loss(early_stopping, metrics, modules):
        snapshots.append({name: array.copy() for name, array in modules.adapter.get_numpy_state().items()})
        record_epoch(early_stopping, replace(metrics, validation_loss=next(validation_losses)), modules)

    monkeypatch.setattr(EarlyStopping, "record_epoch", record_with_fixed_loss)
    digits = load_dataset("digits", ["3", "5"])
    recipe = replace(fast_recipe, epochs=6, patience=2, loss_tolerance=0.1, fallback_to_baseline=False)
    result = salt_client.train(model, replace(digits, train=digits.train[:40]), recipe=recipe)
    assert len(result.history) == 5
    np.testing.assert_equal(result.adapter.weights, snapshots[2])
    assert not np.array_equal(snapshots[2]["body.0.weight"], snapshots[4]["body.0.weight"])


def test_bfloat16_training_matches_float32(model, degraded_digits, fast_recipe, monkeypatch):
    dataset = degraded_digits.select(["3", "5", "8"])
    recipe = replace(fast_recipe, epochs=2, width=8, augment=False, fallback_to_baseline=False)
    expected = salt_client.train(model, dataset, recipe=replace(recipe, reduced_precision=False))
    monkeypatch.setattr("salt_client.training.factory.select_compute_dtype", lambda _: torch.bfloat16)
    actual = salt_client.train(model, dataset, recipe=recipe)
    actual_losses, expected_losses = ([epoch.training_loss for epoch in run.history] for run in (actual, expected))
    assert actual_losses != expected_losses
    assert actual_losses == pytest.approx(expected_losses, rel=0.03)
    assert actual_losses[-1] < actual_losses[0]
    assert {array.dtype for array in actual.adapter.weights.values()} == {np.dtype(np.float32)}


def create_vision_transformer(dataset):
    """Return a two-block ViT with 17 tokens of 16 channels, briefly trained on `dataset`."""
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(
        img_size=8, patch_size=2, num_classes=len(dataset.classes), embed_dim=16, depth=2, num_heads=2
    )
    preprocessing = Preprocessing((3, 8, 8))
    images = dataset.train[:96]
    inputs = torch.from_numpy(
        preprocessing.normalize(np.stack(list(map(preprocessing.resize_and_crop, images.images))))
    )
    torch.nn.init.normal_(network.pos_embed)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), torch.from_numpy(images.labels)).backward()
        optimizer.step()
    return Model("vit", network.eval().requires_grad_(False), preprocessing, dataset.classes)


def test_adapter_on_token_features_learns_inverted_images(fast_recipe, tmp_path):
    digits = load_dataset("digits", ["0", "1", "7"])
    train, test = (DataSplit(255 - split.images, split.labels) for split in (digits.train, digits.test))
    inverted = replace(digits, train=train, test=test)
    with connect_to_model(create_vision_transformer(digits), "pos_drop") as model:
        assert model.feature_shape == (17, 16)
        result = salt_client.train(
            model, inverted, recipe=replace(fast_recipe, augment=False, codecs=salt_client.EXACT)
        )
        result.save(tmp_path / "adapter")
        evaluation = salt_client.evaluate(model, inverted, salt_client.load_adapter(tmp_path / "adapter"))
    assert result.accuracy.adapted > result.accuracy.untrained + 0.1
    assert evaluation.accuracy == result.accuracy.adapted


def test_paper_recipe_trains_on_one_value_per_channel():
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 4),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 8, 1),
        torch.nn.Flatten(),
        torch.nn.Linear(8, 2),
    )
    full_model = Model("tiny", network.eval().requires_grad_(False), Preprocessing((3, 4, 4)), ("a", "b"))
    images = DataSplit(create_noise_images(13, 0, side=4), np.arange(13) % 2)
    dataset = Dataset("noise", ("a", "b"), images[:9], images[9:11], images[11:])
    with connect_to_model(full_model, "1") as model:
        assert model.feature_shape == (8, 1, 1)
        for batch_size in (8, 1):
            result = salt_client.train(
                model, dataset, recipe=replace(salt_client.PAPER, epochs=1, batch_size=batch_size)
            )
            assert result.training.samples == 9
            assert all(np.isfinite(array).all() for array in result.adapter.weights.values())
