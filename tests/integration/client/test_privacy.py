"""The defenses, checked on the requests that leave the device and against reference computations."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import kstest, norm

import salt_client
from salt_client.artifacts.torch_module import build_adapter_module
from salt_client.data.preparation import prepare_data_splits
from salt_client.defenses.norms import compute_feature_rms
from salt_client.defenses.prf import create_keyed_prf, generate_key
from salt_client.defenses.randomized_response import apply_randomized_response
from salt_client.training.losses import compute_distance_correlation
from salt_client.training.preparation import randomize_training_labels
from salt_common.data.dataset import DataSplit
from salt_common.data.loading import load_dataset
from salt_common.utils.progress import ignore_progress
from tests.support.commands import run_json

IMAGE = np.arange(64, dtype=np.uint8).reshape(8, 8)


@pytest.fixture(scope="module")
def noise_std(served_model):
    """A standard deviation equal to the RMS of the features."""
    return compute_feature_rms(served_model.description.feature_norm, served_model.description.feature_shape)


@pytest.fixture
def noisy_model(proxy, noise_std):
    with salt_client.connect(proxy.address, channel=salt_client.Channel(noise=noise_std)) as model:
        yield model


def find_nearest_rows(flat_features, candidates):
    """Return the index of the candidate with the highest cosine similarity, for each row."""
    return (flat_features @ torch.nn.functional.normalize(candidates.flatten(1)).numpy().T).argmax(axis=1)


def record_training(proxy, model, recipe, **options):
    """Return the result of a run, and the features that it sent."""
    proxy.clear()
    result = salt_client.train(model, classes=["3", "5"], recipe=recipe, **options)
    return result, proxy.get_features()


@pytest.mark.parametrize("codecs", [salt_client.EXACT, salt_client.COMPACT], ids=["fp32", "compact"])
def test_all_sent_features_are_clipped_and_noised(proxy, noisy_model, noise_std, fast_recipe, codecs):
    result, _ = record_training(proxy, noisy_model, replace(fast_recipe, codecs=codecs))
    with salt_client.connect(proxy.address) as clean_model:
        noisy_model.tail(torch.full((2, *noisy_model.feature_shape), 100.0))
        salt_client.Predictor(clean_model, result.adapter)(IMAGE)
        salt_client.evaluate(clean_model, "digits", result.adapter)
    flat_features = proxy.get_features()
    assert len(flat_features) > sum(result.images.values())
    assert (flat_features < -noise_std / 2).mean(axis=1).min() > 0.04  # the head's own output is never negative
    assert np.square(flat_features).mean(axis=1).max() < 2.6 * noise_std**2


@pytest.mark.parametrize("max_transmissions", [1, 3])
def test_transmissions_per_image_are_limited(proxy, noise_std, fast_recipe, max_transmissions):
    """With weak noise and an adapter that hardly changes, each row is nearest to the features of its own image."""
    digits = load_dataset("digits", ["3", "5"])
    dataset = replace(digits, train=digits.train[:60], test=digits.test[:12])
    recipe = replace(
        fast_recipe,
        epochs=20,
        max_transmissions=max_transmissions,
        augment=False,
        learning_rate=1e-5,
        check_gradients=False,
    )
    with salt_client.connect(proxy.address, channel=salt_client.Channel(noise=0.2 * noise_std)) as model:
        result = salt_client.train(model, dataset, recipe=replace(recipe, codecs=salt_client.EXACT))
        clean_features = model.head(model.preprocess([*dataset.train.images, *dataset.test.images]))
    distinct_rows = np.unique(proxy.get_features(), axis=0)
    transmission_counts = np.bincount(find_nearest_rows(distinct_rows, clean_features))
    assert result.adapter.transmission_stats.transmission_count == max_transmissions
    assert transmission_counts.min() >= 1
    assert transmission_counts.max() == max_transmissions + 1  # one transmission is without the adapter


def test_surrogate_pretraining_gains_accuracy_under_heavy_noise(address, noise_std, fast_recipe, monkeypatch):
    with salt_client.connect(address, channel=salt_client.Channel(noise=4 * noise_std)) as model:
        pretrained_result = salt_client.train(model, recipe=fast_recipe)
        monkeypatch.setattr("salt_client.training.fitting.pretrain_on_surrogate", lambda *_: None)
        unpretrained_result = salt_client.train(model, recipe=fast_recipe)
    assert pretrained_result.accuracy.adapted > unpretrained_result.accuracy.adapted + 0.02
    # One epoch, and the probes of gradient verification.
    assert 1 <= pretrained_result.training.samples / pretrained_result.images["train"] < 1.2


def test_noise_is_independent_of_seed(proxy, noisy_model, noise_std, fast_recipe):
    first, second = (
        record_training(proxy, noisy_model, replace(fast_recipe, codecs=salt_client.EXACT), seed=7)[1][:64]
        for _ in range(2)
    )
    assert (np.sort(first.ravel()) != np.sort(second.ravel())).mean() > 0.99
    assert (first - second).std(axis=1).min() > 1.3 * noise_std


@pytest.mark.parametrize("interruption_point", [("Fitting the readout", 1), ("Training", 6)])
def test_resumed_run_and_evaluation_send_no_new_features(proxy, noisy_model, fast_recipe, tmp_path, interruption_point):
    recipe = replace(fast_recipe, check_gradients=False)

    def interrupt(stage, completed_count, _):
        if stage == interruption_point[0] and completed_count >= interruption_point[1]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        salt_client.train(
            noisy_model, classes=["3", "5"], recipe=recipe, checkpoint=tmp_path / "run", progress=interrupt
        )
    interrupted = proxy.get_features()
    result, resumed = record_training(proxy, noisy_model, recipe, checkpoint=tmp_path / "run")
    assert salt_client.evaluate(noisy_model, "digits", result.adapter).accuracy == result.accuracy.adapted
    assert {row.tobytes() for row in (*interrupted, *proxy.get_features())} <= {row.tobytes() for row in resumed}


def test_predicting_an_image_again_sends_the_same_features(proxy, noisy_model, fast_recipe, tmp_path):
    result = salt_client.train(noisy_model, classes=["3", "5"], recipe=fast_recipe)
    result.save(tmp_path / "adapter")
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    proxy.clear()
    for _ in range(2):
        run_json("predict", "--server", proxy.address, "--adapter", tmp_path / "adapter", tmp_path / "image.png")
    np.testing.assert_array_equal(*proxy.get_batches())


def test_retry_sends_the_same_bytes(proxy, noisy_model):
    proxy.failure_count = 2
    noisy_model.tail(torch.rand(2, *noisy_model.feature_shape))
    tensors = proxy.get_tensors("features")
    assert tensors == [tensors[0]] * 3


def test_noise_is_gaussian_and_independent_between_features_that_differ_at_all():
    flat_features = np.zeros((2, 50_001), np.float32)
    flat_features[1, 0] = 1e-30
    (first, second), _ = (
        salt_client.Channel(noise=2).create_pipeline(1.0).apply(flat_features, create_keyed_prf(b"key"))
    )
    assert kstest(first / 2, "norm").pvalue > 0.001
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_clipping_and_its_gradient_match_autograd():
    flat_features = torch.randn(6, 20) * torch.tensor([0.1, 0.2, 0.3, 1, 2, 5])[:, None]
    gradient = torch.randn(6, 20)
    expected = flat_features.requires_grad_() * (3 / flat_features.norm(dim=1, keepdim=True)).clamp(max=1)
    expected.backward(gradient)
    pipeline = salt_client.Channel(noise=1e-9).create_pipeline(3)
    actual, backward = pipeline.apply(flat_features.detach().numpy(), create_keyed_prf(generate_key()))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-6)
    np.testing.assert_allclose(backward(gradient.numpy()), flat_features.grad, atol=1e-6)


@pytest.mark.parametrize(("noise", "clip_norm"), [(1, 21.3), (10, 1)])
def test_epsilon_is_that_of_a_gaussian_mechanism_at_twice_the_clip_norm(noise, clip_norm):
    guarantee = salt_client.Channel(noise=noise).compute_privacy_guarantee(clip_norm)
    ratio = 2 * clip_norm / noise
    low, high = (-guarantee.epsilon / ratio + sign * ratio / 2 for sign in (-1, 1))
    assert norm.cdf(high) - math.exp(guarantee.epsilon + norm.logcdf(low)) == pytest.approx(guarantee.delta, rel=0.01)
    assert salt_client.Channel(noise=noise, cap=False).compute_privacy_guarantee(clip_norm).epsilon is None


def test_binarization_gives_two_levels_and_r3elu_keeps_requested_fraction(proxy):
    features = torch.rand(3, 32, 8, 8)
    for channel in (salt_client.Channel(binarise=True), salt_client.Channel(random_relu=0.2)):
        with salt_client.connect(proxy.address, channel=channel, codecs=salt_client.EXACT) as model:
            model.tail(features)
    batches = proxy.get_batches()
    assert [len(np.unique(row)) for row in batches[0]] == [2, 2, 2]
    assert batches[1].min() == 0
    assert 0.08 < (batches[1] > 0).mean() < 0.22


def test_randomized_response_has_expected_distribution():
    labels = apply_randomized_response(np.full(40_000, 2), np.arange(40_000), 4, math.log(5), create_keyed_prf(b"key"))
    assert np.bincount(labels) / 40_000 == pytest.approx([1 / 8, 1 / 8, 5 / 8, 1 / 8], abs=0.01)


@pytest.mark.parametrize(("label_epsilon", "expected_accuracy"), [(None, 1), (math.log(9), 0.5)])
def test_gradients_reveal_only_the_randomized_labels(proxy, fast_recipe, label_epsilon, expected_accuracy):
    """The attacker pairs each logit gradient with its features, and infers the class of its minimum element."""
    digits = load_dataset("digits")
    dataset = replace(digits, train=digits.train[np.argsort(digits.train.labels, kind="stable")][::2], test=DataSplit())
    recipe = replace(
        fast_recipe, epochs=1, augment=False, pipeline_depth=1, learning_rate=1e-5, label_epsilon=label_epsilon
    )
    with salt_client.connect(proxy.address) as model:
        salt_client.train(model, dataset, recipe=replace(recipe, label_smoothing=0.0))
        clean_features = model.head(model.preprocess(dataset.train.images))
    inferred_labels = np.concatenate(proxy.get_batches("logits_gradient")).argmin(axis=1)
    proxy.requests[:] = [request for request in proxy.requests if getattr(request, "keep_graph", False)]
    true_labels = dataset.train.labels[find_nearest_rows(proxy.get_features(), clean_features)]
    assert (inferred_labels == true_labels).mean() == pytest.approx(expected_accuracy, abs=0.11)


def test_order_of_training_images_is_secret_with_randomized_labels(served_model):
    with prepare_data_splits(load_dataset("digits"), served_model.description.preprocessing, ignore_progress) as splits:
        indices = randomize_training_labels(splits, 1.0).train
    assert abs(np.corrcoef(indices, np.arange(len(indices)))[0, 1]) < 0.2


def test_decorrelation_lowers_what_it_penalizes(model, degraded_digits, fast_recipe):
    images = model.preprocess(degraded_digits.test.images[:128])

    def measure_correlation(weight):
        recipe = replace(fast_recipe, epochs=2, decorrelation=weight, fallback_to_baseline=False)
        adapter = build_adapter_module(salt_client.train(model, degraded_digits, recipe=recipe).adapter).cpu()
        return compute_distance_correlation(images, adapter(model.head(images))).item()

    assert compute_distance_correlation(images, 3 * images).item() == pytest.approx(1, abs=1e-3)
    assert measure_correlation(5.0) < measure_correlation(0.0) - 0.04
