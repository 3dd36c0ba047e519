"""The bottleneck, pixel erasure, the adversary, channel pruning, label hiding and the Fisher bound."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import salt_client
from salt_client.auditing.observations import create_denoiser
from salt_client.coding.basis import fit_basis
from salt_client.coding.pixel_erasure import erase_pixels
from salt_client.defenses.channel_pruning import ChannelPruning
from salt_client.defenses.norms import compute_feature_rms
from salt_client.evaluation.fisher_information import estimate_fisher_information
from salt_client.nn.adversary import InversionAdversary
from salt_client.nn.remote_tail import RemoteTail
from salt_client.remote.label_hiding import LabelHidingBackend, compute_gradient_basis
from salt_client.remote.readout import SubsetReadout
from salt_client.training.pruning_selection import score_channels
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError


@pytest.fixture(scope="module")
def digits():
    """Images in order of class, as a directory gives them."""
    dataset = load_dataset("digits", ["3", "5", "8"])
    train = dataset.train[:90]
    return replace(dataset, train=train[np.argsort(train.labels, kind="stable")], test=dataset.test[:20])


@pytest.fixture(scope="module")
def recipe(fast_recipe):
    return replace(fast_recipe, epochs=1, width=8, augment=False, check_gradients=False)


def test_under_heavy_noise_only_the_bottleneck_carries_features(proxy, served_model, digits, recipe, tmp_path):
    model_info = served_model.description
    noise_std = 4 * compute_feature_rms(model_info.feature_norm, model_info.feature_shape)
    with salt_client.connect(proxy.address, channel=salt_client.Channel(noise=noise_std)) as model:
        result = salt_client.train(model, digits, recipe=recipe)
        result.save(tmp_path / "adapter")
        adapter = salt_client.load_adapter(tmp_path / "adapter")
        assert salt_client.evaluate(model, digits, adapter).accuracy == result.accuracy.adapted
        clean_features = model.head(model.preprocess(digits.train.images)).numpy()
    denoise = create_denoiser(adapter.transform)

    def sum_outside_bottleneck(features):
        return (features - denoise(features)).sum(axis=0).ravel()

    sent_features = proxy.get_features().reshape(-1, *model_info.feature_shape)
    correlation = np.corrcoef(sum_outside_bottleneck(sent_features), sum_outside_bottleneck(clean_features))[0, 1]
    assert abs(correlation) < 0.15
    assert result.accuracy.untrained > 0.6
    assert not any(getattr(request, "decoder", b"") for request in proxy.requests)
    assert adapter.setup_bytes == 0
    assert f"at least {result.guarantee.min_reconstruction_rmse:.2g}" in result.guarantee.statement


@pytest.mark.parametrize(("task_weight", "is_erased"), [(0.05, True), (5.0, False)])
def test_erasure_removes_a_pixel_direction_unless_the_tail_needs_it(task_weight, is_erased):
    generator = torch.Generator().manual_seed(0)
    features, gradients = torch.randn(2, 2000, 8, 1, 1, generator=generator)
    gradients[:, 0] *= task_weight
    basis = fit_basis([features], [gradients], 8, np.inf)
    erased_basis = erase_pixels(basis, basis.compute_coefficients(features), features[:, 0, 0])
    decoded = erased_basis.create_transform(0.01, torch.device("cpu")).reconstruct(features.numpy())
    errors = np.square(decoded - features.numpy()).mean(axis=0).ravel()
    assert errors[0] == pytest.approx(float(is_erased), abs=0.1)
    assert errors[1:].max() < 0.02


def test_adversary_descends_its_loss_while_the_features_ascend_it():
    torch.manual_seed(0)
    adversary = InversionAdversary((4, 4, 4), (3, 16, 16), 1.0, 2.0, lambda features: features)
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    features = torch.randn(4, 4, 4, 4, requires_grad=True)
    loss = adversary(features, pixels)
    loss.backward()
    with torch.no_grad():
        assert adversary(features - features.grad, pixels) > loss
        for parameter in adversary.parameters():
            parameter -= 0.01 * parameter.grad
        assert adversary(features, pixels) < loss


def test_pruned_channels_are_never_sent_and_an_adversary_keeps_the_adapter(proxy, digits, recipe, tmp_path):
    with salt_client.connect(proxy.address) as model:
        defended_recipe = replace(recipe, pruned_fraction=0.25, adversary_weight=1.0, codecs=salt_client.EXACT)
        result = salt_client.train(model, digits, recipe=defended_recipe)
        result.save(tmp_path / "adapter")
        salt_client.Predictor(model, tmp_path / "adapter")(digits.test.images[0])
    (pruning,) = result.adapter.channel.defenses
    is_sent = proxy.get_features().reshape(-1, *model.feature_shape).any(axis=(0, 2, 3))
    assert tuple(is_sent) == pruning.is_kept
    assert is_sent.mean() == 0.75
    assert "trained against an attacker" in result.decision


def test_pruning_scores_a_class_channel_above_a_brightness_channel():
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(50, 4, 4, 3), dtype=np.uint8)
    labels = np.arange(50) % 2
    maps = np.stack([pixels.mean(axis=3), rng.random((50, 4, 4)), labels[:, None, None] + np.zeros((4, 4))], axis=1)
    assert score_channels(maps.astype(np.float32), pixels, labels).argsort().tolist() == [0, 1, 2]


def test_pruning_masks_the_last_dimension_of_tokens_and_rejects_another_size():
    pruning = ChannelPruning((True, False), has_tokens=True)
    assert pruning.apply(np.ones((1, 4), np.float32), None)[0].tolist() == [[1, 0, 1, 0]]
    with pytest.raises(InputError, match="do not divide"):
        pruning.apply(np.ones((1, 3), np.float32), None)


def test_hidden_gradient_is_exact_with_enough_directions(address, digits):
    with salt_client.connect(address, codecs=salt_client.EXACT) as model:
        features = model.head(model.preprocess(digits.train.images[:4])).requires_grad_()
        readout = SubsetReadout(digits.classes, np.array([3, 5, 8]))
        backend = LabelHidingBackend(model.tail_client, compute_gradient_basis(readout, 10), direction_count=2)
        expected, actual = (
            torch.autograd.grad(tail(features)[:, [3, 5, 8]].log_softmax(1)[:, 1].sum(), features)[0]
            for tail in (model.tail, RemoteTail(backend))
        )
    torch.testing.assert_close(actual, expected, atol=1e-4 * float(expected.abs().max()), rtol=1e-3)


@pytest.mark.parametrize("hide_labels", [False, True])
def test_hiding_keeps_labels_out_of_the_gradients_and_the_order(proxy, digits, recipe, hide_labels):
    with salt_client.connect(proxy.address) as model:
        salt_client.train(model, digits, recipe=replace(recipe, hide_labels=hide_labels, batch_size=90))
        clean_features = model.head(model.preprocess(digits.train.images)).flatten(1)

    def find_labels(batch):
        return digits.train.labels[torch.cdist(torch.from_numpy(batch), clean_features).argmin(1)]

    readout_batch, training_batch, *_ = proxy.get_batches()
    gradients = proxy.get_batches("logits_gradient")[0][:, [3, 5, 8]]
    gradient_accuracy = (gradients.argmin(axis=1) == find_labels(training_batch)).mean()
    same_class_fraction = (np.diff(find_labels(readout_batch)) == 0).mean()
    if hide_labels:
        assert max(gradient_accuracy, same_class_fraction) < 0.5
    else:
        assert min(gradient_accuracy, same_class_fraction) > 0.85


def test_fisher_information_of_a_linear_map_is_its_mean_squared_gain_over_the_noise_variance():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((48, 200)).astype(np.float32)
    images = rng.random((32, 4, 4, 3), np.float32)
    information = estimate_fisher_information(lambda batch: batch.reshape(len(batch), -1) @ matrix, images, 2.0)
    assert information == pytest.approx(np.square(matrix).sum() / 48 / 4, rel=0.05)
