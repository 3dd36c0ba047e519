"""A user adds a defense with one class and one registration. Its effect is checked on the requests that are sent."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import salt_client
from salt_client import EXACT, Channel, Defense, register_defense
from salt_client.defenses.base import DEFENSES
from salt_client.defenses.prf import create_keyed_prf
from salt_common.errors import InputError
from tests.support.recording import record_traffic

RECIPE = salt_client.Recipe(epochs=1, width=8, normalize_contrast=False, check_gradients=False, codecs=EXACT)
FEATURES = torch.rand(3, 32, 8, 8, generator=torch.Generator().manual_seed(0))


@register_defense("random_mask")
@dataclass(frozen=True)
class RandomMask(Defense):
    """Keeps each of the first `prefix_length` elements with probability 1/2, and zeroes all others."""

    prefix_length: int
    gain: float = 1.0

    is_randomized = True

    def apply(self, features, random_source):
        element_count = features.shape[1]
        mask = (random_source.sample_uniform(element_count) < 0.5) & (np.arange(element_count) < self.prefix_length)
        return self.gain * mask * features, lambda gradient: self.gain * mask * gradient


CHANNEL = Channel(defenses=(RandomMask(1024),))


def assert_masked(flat_features):
    assert not flat_features[:, 1024:].any()
    kept_fractions = (flat_features[:, :1024] != 0).mean(axis=1)
    assert 0.1 < kept_fractions.min() <= kept_fractions.max() < 0.6


def send_features(proxy, channel):
    """Return `FEATURES` as they leave the device through `channel`."""
    proxy.clear()
    with salt_client.connect(proxy.address, channel=channel, codecs=EXACT) as model:
        model.tail(FEATURES)
    return proxy.get_features()


@pytest.fixture(scope="module")
def dataset(degraded_digits):
    digits = degraded_digits.select(["0", "1"])
    return replace(digits, train=digits.train[:60], test=digits.test[:12])


@pytest.fixture(scope="module")
def recorded_training(address, dataset, tmp_path_factory):
    """The directory of an adapter that was trained with the defense, and all features that its training sent."""
    directory = tmp_path_factory.mktemp("custom-defense") / "adapter"
    with record_traffic(address) as proxy, salt_client.connect(proxy.address, channel=CHANNEL) as model:
        salt_client.train(model, dataset, recipe=RECIPE).save(directory)
        return directory, proxy.get_features()


@pytest.fixture
def adapter_directory(recorded_training):
    return recorded_training[0]


@pytest.fixture
def register_temporarily():
    """Return a class decorator that registers a defense until the test ends."""
    yield register_defense("temporary")
    DEFENSES.unregister("temporary")


def test_defense_applies_to_training(recorded_training):
    _, flat_features = recorded_training
    assert len(flat_features) > 72
    assert_masked(flat_features)


def test_defense_applies_to_custom_loop_and_its_gradient(proxy):
    features = FEATURES.clone().requires_grad_()
    with salt_client.connect(proxy.address, channel=CHANNEL, codecs=EXACT) as model:
        model.tail(features).square().sum().backward()
    assert_masked(proxy.get_features())
    assert_masked(features.grad.flatten(1).numpy())
    assert not features.grad.flatten(1).numpy()[proxy.get_features() == 0].any()


def test_defense_is_stored_and_restored(adapter_directory):
    stored_channel = json.loads((adapter_directory / "adapter.json").read_text())["channel"]
    assert stored_channel["defenses"] == [{"name": "random_mask", "parameters": {"prefix_length": 1024, "gain": 1.0}}]
    assert salt_client.load_adapter(adapter_directory).channel == CHANNEL
    assert "random_mask(prefix_length=1024, gain=1.0)" in str(CHANNEL)


@pytest.mark.parametrize("operation", ["predict", "datagram", "evaluate", "audit"])
def test_stored_defense_applies_without_being_requested(operation, proxy, adapter_directory, dataset):
    adapter = salt_client.load_adapter(adapter_directory)
    with salt_client.connect(proxy.address, datagram=operation == "datagram", deadline=1) as model:
        if operation == "evaluate":
            salt_client.evaluate(model, dataset, adapter)
        elif operation == "audit":
            salt_client.audit(model, dataset, adapter, steps=1)
        else:
            salt_client.Predictor(model, adapter)(dataset.test.images[0])
    assert len(proxy.datagram_features) == (operation == "datagram")
    # After its first batch, the audit adds Gaussian noise on top of the defense.
    assert_masked(proxy.get_batches()[0] if operation == "audit" else proxy.get_features())


def test_requested_defense_applies_with_adapter_that_was_trained_without(proxy, training_result, dataset):
    with salt_client.connect(proxy.address, channel=CHANNEL) as model:
        salt_client.Predictor(model, training_result.adapter)(dataset.test.images[0])
    assert_masked(proxy.get_features())


def test_clipping_and_noise_follow_defense(proxy):
    flat_features = send_features(proxy, Channel(noise=1, defenses=(RandomMask(1024, gain=1000),)))
    assert 0.9 < flat_features[:, 1024:].std() < 1.1
    assert flat_features.std() < 1.6


def test_defense_settings_get_independent_noise(proxy):
    """Where both settings zero the features, equal noise would cancel. A gain of 1 is restored as 1.0."""
    defenses = [RandomMask(8, gain=1), RandomMask(16, gain=1), RandomMask(8, gain=1.0)]
    first, second, repeated = (send_features(proxy, Channel(noise=1, defenses=(defense,))) for defense in defenses)
    assert (first - second)[:, 16:].std() > 1.3
    np.testing.assert_array_equal(first, repeated)


def test_adapter_with_unregistered_defense_is_refused(adapter_directory):
    DEFENSES.unregister("random_mask")
    try:
        with pytest.raises(InputError, match="'random_mask' is not registered"):
            salt_client.load_adapter(adapter_directory)
    finally:
        register_defense("random_mask")(RandomMask)


def test_conflicting_parameters_are_refused(address, adapter_directory):
    with (
        salt_client.connect(address, channel=Channel(defenses=(RandomMask(8),))) as model,
        pytest.raises(InputError, match=r"RandomMask\.merge"),
    ):
        salt_client.Predictor(model, salt_client.load_adapter(adapter_directory))


def test_checkpoint_resumes_only_with_same_defense(proxy, dataset, tmp_path):
    def interrupt(*_):
        if proxy.get_tensors("features"):
            raise KeyboardInterrupt

    def train(channel, **options):
        proxy.clear()
        with salt_client.connect(proxy.address, channel=channel) as model:
            salt_client.train(model, dataset, recipe=RECIPE, checkpoint=tmp_path / "checkpoint", **options)

    with pytest.raises(KeyboardInterrupt):
        train(CHANNEL, progress=interrupt)
    for channel in (Channel(), Channel(defenses=(RandomMask(8),))):
        with pytest.raises(InputError, match="defenses"):
            train(channel)
        assert not proxy.get_batches()
    train(CHANNEL)
    assert_masked(proxy.get_features())


@pytest.mark.parametrize(
    ("defenses", "reason"),
    [
        ([RandomMask(1)], "must be a tuple"),
        ((RandomMask(1), RandomMask(2)), "distinct names"),
        ((RandomMask(object()),), "cannot be stored"),
        ((type("Subclass", (RandomMask,), {})(1),), "unregistered Subclass"),
        (Channel(noise=1).build_defenses(), r"Channel\(noise="),
    ],
)
def test_invalid_defenses_are_refused(defenses, reason):
    with pytest.raises(InputError, match=reason):
        Channel(defenses=defenses)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda features, random_source: random_source.sample_normal(4), "is_randomized"),
        (lambda features, random_source: features[:, :2], r"shape \(1, 4\)"),
        (lambda features, random_source: np.negative(features, out=features), "read-only"),
    ],
)
def test_defense_that_violates_its_contract_fails(register_temporarily, transform, reason):
    @register_temporarily
    class InvalidDefense(Defense):
        def apply(self, features, random_source):
            return transform(features, random_source), None

    pipeline = Channel(defenses=(InvalidDefense(),)).create_pipeline(1.0)
    with pytest.raises(ValueError, match=reason):
        pipeline.apply(np.ones((1, 4), np.float32), create_keyed_prf(b""))
