"""Whole training runs through a real server."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

import salt_client
from salt_client.training.settings import TrainingSettings
from salt_common.data.augmentation import augment_images
from salt_common.data.dataset import DataSplit
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from salt_common.utils.documents import parse_document


def test_adapter_is_more_accurate_than_readout_and_original_model(training_result):
    assert (
        training_result.accuracy.original + 0.2
        < training_result.accuracy.untrained
        < training_result.accuracy.adapted - 0.1
    )
    assert training_result.adapter.readout.kind == "linear"
    assert 1 < training_result.training.samples / (5 * training_result.images["train"]) < 1.1  # with the probes
    assert training_result.confusion.trace() / training_result.confusion.sum() == training_result.accuracy.adapted


def test_weights_do_not_depend_on_test_images(address, degraded_digits, fast_recipe, training_result):
    _, first_indices = np.unique(degraded_digits.test.labels, return_index=True)  # one image of each class
    test_split = degraded_digits.test[first_indices]
    dataset = replace(degraded_digits, test=DataSplit(255 - test_split.images, test_split.labels))
    with salt_client.connect(address, channel=salt_client.Channel(0.25)) as model:
        result = salt_client.train(model, dataset, recipe=fast_recipe)
    np.testing.assert_equal(result.adapter.weights, training_result.adapter.weights)


def test_weights_depend_on_seed(model, fast_recipe):
    digits = load_dataset("digits", ["3", "5"])
    dataset = replace(digits, train=digits.train[:20], test=digits.test[:10])
    recipe = replace(fast_recipe, epochs=1, fallback_to_baseline=False)
    first, second = (salt_client.train(model, dataset, recipe=recipe, seed=seed).adapter for seed in (0, 1))
    assert not np.array_equal(first.weights["body.0.weight"], second.weights["body.0.weight"])


def test_contrast_is_normalized_only_for_low_contrast_images(model, fast_recipe, tmp_path):
    digits = load_dataset("digits")
    train, test = (DataSplit(100 + split.images // 6, split.labels) for split in (digits.train, digits.test))
    low_contrast_digits = replace(digits, train=train, test=test)
    recipe = replace(fast_recipe, epochs=1, learning_rate=1e-9, normalize_contrast=True)
    result = salt_client.train(model, classes=["3", "5"], recipe=recipe)
    assert result.adapter.preprocessing == model.description.preprocessing

    result = salt_client.train(model, low_contrast_digits, recipe=recipe)
    assert result.accuracy.adapted > max(result.accuracy.untrained, result.accuracy.original) + 0.03
    result.save(tmp_path / "adapter")
    evaluation = salt_client.evaluate(model, low_contrast_digits, salt_client.load_adapter(tmp_path / "adapter"))
    assert evaluation.accuracy == result.accuracy.adapted


def test_harmful_adapter_is_not_kept(model, fast_recipe):
    recipe = replace(fast_recipe, form="insertion", epochs=1, learning_rate=1e-9)
    result = salt_client.train(model, classes=["3", "5", "8"], recipe=recipe)
    assert result.adapter.architecture is None
    assert result.adapter.readout.kind == "selection"
    assert result.accuracy.adapted == result.accuracy.untrained >= result.accuracy.original > 0.9


def test_paper_recipe_sends_fp32_and_stops_early(model, caplog):
    caplog.set_level(logging.INFO, "salt_client.training")
    recipe = replace(salt_client.PAPER, patience=1, learning_rate=0.05)
    digits = load_dataset("digits", ["3", "5"])
    shuffled = np.random.default_rng(0).permutation(digits.train.labels)  # so that it must overfit
    result = salt_client.train(model, replace(digits, train=replace(digits.train, labels=shuffled)), recipe=recipe)
    losses = [epoch.validation_loss for epoch in result.history]
    assert len(losses) < 100
    assert losses[-1] > losses[-2] == min(losses)
    assert result.adapter.readout.classes == model.classes
    for byte_count in (result.training.bytes_up, result.training.bytes_down):
        assert byte_count / result.training.samples == pytest.approx(4 * 32 * 8 * 8, rel=0.01)

    *epoch_records, last_record = (record for record in caplog.records if record.name == "salt_client.training")
    assert [record.epoch for record in epoch_records] == list(range(1, len(losses) + 1))
    assert f"validation loss {losses[-1]:.3f}" in epoch_records[-1].getMessage()
    assert last_record.getMessage().startswith(f"Early stopping after epoch {len(losses)}:")
    assert f"within {recipe.loss_tolerance:g} of its minimum since epoch {len(losses) - 1}," in last_record.getMessage()


def test_adapter_stores_resolved_settings(training_result, tmp_path):
    training_result.save(tmp_path / "adapter")
    settings = parse_document(TrainingSettings, salt_client.load_adapter(tmp_path / "adapter").training)
    assert (settings.epochs, settings.batch_size, settings.drop_rate) == (5, 32, 0.25)
    assert not settings.subset_readout
    assert settings.learning_rate > 0


def test_paper_recipe_rejects_classes_that_the_model_lacks(model, degraded_digits):
    with pytest.raises(InputError, match="--recipe default"):
        salt_client.train(model, replace(degraded_digits, classes=tuple("abcdefghij")), recipe=salt_client.PAPER)


def test_five_images_per_class_suffice_with_custom_class_names(model, fast_recipe):
    digits = load_dataset("digits", ["0", "1", "4"])
    indices = np.concatenate(
        [np.flatnonzero(digits.train.labels == label)[:count] for label, count in enumerate((5, 5, 40))]
    )
    result = salt_client.train(
        model, replace(digits, classes=("o", "i", "a"), train=digits.train[indices]), recipe=fast_recipe
    )
    assert result.accuracy.original is None
    assert result.accuracy.adapted > 0.85


@pytest.mark.parametrize(("digits", "expected_fraction"), [("2357", 0), ("01", 0.5)])
def test_training_flips_images_only_if_that_preserves_their_class(
    model, fast_recipe, monkeypatch, digits, expected_fraction
):
    is_flipped = []

    def record_flips(pixels, random_values, *, flip_mask):
        augmented = augment_images(pixels, random_values, flip_mask=flip_mask)
        unflipped = augment_images(pixels, random_values, flip_mask=np.zeros_like(flip_mask))
        is_flipped.extend(map(np.array_equal, augmented, unflipped[:, :, ::-1]))
        return augmented

    monkeypatch.setattr("salt_client.training.feature_cache.augment_images", record_flips)
    result = salt_client.train(
        model, classes=list(digits), recipe=replace(fast_recipe, epochs=1, check_gradients=False)
    )
    assert len(is_flipped) == result.training.samples
    assert np.mean(is_flipped) == pytest.approx(expected_fraction, rel=0.2)


@pytest.mark.parametrize("shape", [(8, 5, 7), (13, 24)])
def test_default_adapter_starts_as_the_identity(shape):
    features = torch.randn(3, *shape)
    assert torch.equal(salt_client.ResidualAdapter(shape)(features), features)
    assert salt_client.InsertionAdapter(shape, body="paper")(features).shape == features.shape


def test_paper_architecture_has_its_published_parameter_count():
    adapter = salt_client.ResidualAdapter((128, 8, 8), body="paper")
    assert sum(parameter.numel() for parameter in adapter.parameters()) // 1000 == 312
