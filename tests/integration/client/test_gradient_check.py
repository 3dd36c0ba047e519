"""Gradient verification detects a hijacking server, and accepts an honest one."""

import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import salt_client
from salt_client.defenses.gradient_verification import GradientVerifier
from salt_client.nn.remote_tail import RemoteTail
from salt_client.remote.gradient_probes import ProbedTail
from salt_common.errors import GradientVerificationError, ServerError
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.partitioning.partition import partition_model
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import assert_short_error, run_command
from tests.support.forgery import Forger, create_bfloat16_executor, forge_gradients
from tests.support.hijacker import run_hijacking_server

CHANNELS = [salt_client.Channel(rate, noise) for rate in (0, 0.25, 0.5, 0.75) for noise in (0, 0.1, 0.3, 1, 2)]


@pytest.fixture(autouse=True)
def fixed_noise_key(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("config")
    (directory / "noise.json").write_text(json.dumps({"format": 1, "key": 64 * "0"}))
    monkeypatch.setenv("SALT_CONFIG", str(directory))


def count_steps_until_detection(address, digits, channel, step_count):
    """Return the step that raises an error, or None. The batches, drops, noise and probes are all seeded."""
    rng = np.random.default_rng(0)
    with salt_client.connect(address, channel=channel, codecs=salt_client.COMPACT) as model:
        model.tail_client = replace(model.tail_client, verifier=GradientVerifier(np.random.default_rng(1)))
        for step in range(step_count):
            batch = digits.train[rng.integers(len(digits.train), size=16)]
            features = model.head(model.preprocess(batch.images)).requires_grad_()
            try:
                model.tail.cross_entropy(features, torch.from_numpy(batch.labels), seed=step).backward()
                if step == step_count - 1:
                    model.tail_client.verify_pending_gradients()
            except GradientVerificationError:
                return step
        assert model.tail_client.verifier.metrics.bytes_up
    return None


def test_hijacker_is_detected_at_its_first_step(served_model, degraded_digits):
    for seed, channel in enumerate(CHANNELS):
        with run_hijacking_server(served_model, seed) as address:
            assert count_steps_until_detection(address, degraded_digits, channel, 1) == 0, channel


def test_hijacker_that_begins_honestly_is_detected(served_model, degraded_digits):
    with run_hijacking_server(served_model, honest_call_count=10) as address:  # the probes count too
        assert count_steps_until_detection(address, degraded_digits, salt_client.Channel(0.25, 0.3), 600) >= 4


def test_hijacker_that_matches_the_slope_along_its_forgery_is_detected(served_model, degraded_digits):
    with run_hijacking_server(served_model, forged_fraction=0.95, match_slope=True) as address:
        assert count_steps_until_detection(address, degraded_digits, salt_client.Channel(), 600) is not None


def test_honest_server_is_never_stopped(address, degraded_digits):
    assert [count_steps_until_detection(address, degraded_digits, channel, 2) for channel in CHANNELS] == [None] * 20


@pytest.mark.parametrize("noise", [1e3, 1e6])
def test_heavy_noise_is_not_reported_as_forgery(address, degraded_digits, noise):
    with salt_client.connect(address, channel=salt_client.Channel(noise=noise), check_gradients=True) as model:
        for start in range(0, 96, 16):
            batch = degraded_digits.train[start : start + 16]
            features = model.head(model.preprocess(batch.images)).requires_grad_()
            model.tail.cross_entropy(features, torch.from_numpy(batch.labels)).backward()
        assert model.tail_client.verifier.metrics.bytes_up
        result = salt_client.train(model, classes=["3", "5"], recipe=salt_client.Recipe(width=8))
    assert result.training.epochs == 1


def test_verified_loss_sends_no_labels_or_gradient_before_backward(proxy):
    features = torch.rand(2, 32, 8, 8, requires_grad=True)
    labels = torch.tensor([3, 5])
    with salt_client.connect(proxy.address, check_gradients=True) as model:
        with torch.no_grad():
            model.tail.cross_entropy(features, labels)
        loss = model.tail.cross_entropy(features, labels)
        assert not proxy.get_tensors("logits_gradient")
        loss.backward()
    assert len(proxy.get_tensors("logits_gradient")) == 2  # the step and its check
    assert not proxy.get_tensors("labels")


def test_verified_loss_rejects_negative_label(address):
    with salt_client.connect(address, check_gradients=True) as model, pytest.raises(IndexError, match="-1"):
        model.tail.cross_entropy(torch.rand(2, 32, 8, 8, requires_grad=True), torch.tensor([3, -1]))


def test_hijacker_is_detected_under_heavy_noise(served_model, degraded_digits):
    with run_hijacking_server(served_model) as address:
        assert count_steps_until_detection(address, degraded_digits, salt_client.Channel(noise=1e6), 2) is not None


def test_ties_in_a_max_pool_are_not_reported_as_forgery(full_model, degraded_digits):
    with Server(prepare_model(full_model, "relu"), ServerConfig("127.0.0.1:0")) as server:
        assert count_steps_until_detection(str(server.address), degraded_digits, salt_client.Channel(), 8) is None


class SaturatingTail:
    """Its logits saturate within a probe's step around zero, as those of a layer norm on a token of zeros do."""

    _WEIGHTS = np.random.default_rng(0).standard_normal((60, 4))

    def __init__(self, claimed_sign):
        self._claimed_sign = claimed_sign

    def compute_logits(self, features, *, keep_graph):
        return (features[:, :60] @ self._WEIGHTS + np.tanh(1e6 * features[:, 60:])).astype(np.float32)

    def compute_gradient(self, features, grad_output):
        slopes = 1e6 * (1 - np.tanh(1e6 * features[:, 60:]) ** 2) * grad_output
        gradient = np.hstack([grad_output @ self._WEIGHTS.T, slopes])
        return self.compute_logits(features, keep_graph=True), self._claimed_sign * gradient.astype(np.float32)


@pytest.mark.parametrize("claimed_sign", [1, -1])
def test_saturation_is_not_reported_as_forgery(claimed_sign):
    tail = SaturatingTail(claimed_sign)
    features = np.hstack([np.linspace(-1, 1, 60), np.zeros(4)]).astype(np.float32)
    grad_output = np.ones((16, 4), np.float32)
    logits, gradient = tail.compute_gradient(np.tile(features, (16, 1)), grad_output)
    call = SimpleNamespace(
        tail=tail,
        gradient_codec=salt_client.Codec("fp32"),
        is_exact=True,
        grad_output=grad_output,
        logits=logits,
        decode_sample=lambda _: (features, np.ones(64)),
    )
    with pytest.raises(GradientVerificationError) if claimed_sign < 0 else nullcontext():
        GradientVerifier(np.random.default_rng(0)).record_gradient(call, gradient)


@pytest.fixture
def bfloat16_tail(served_model, full_model, monkeypatch):
    executor = create_bfloat16_executor(partition_model(full_model, "layer1").tail)
    monkeypatch.setattr(served_model.tail, "fast_executor", executor)


@pytest.mark.parametrize(
    ("unit", "strategy"),
    [
        ("norm", "naive"),
        ("norm", "consistent"),
        ("norm", "adaptive"),
        ("elements", "adaptive"),
        ("samples", "adaptive"),
    ],
)
def test_forging_a_tenth_is_detected(served_model, address, degraded_digits, unit, strategy, monkeypatch):
    monkeypatch.setattr(served_model.tail, "fast_executor", served_model.tail.exact_executor)
    with forge_gradients(served_model.tail, Forger(0.1, unit, strategy)):
        assert count_steps_until_detection(address, degraded_digits, salt_client.Channel(), 64) is not None


@pytest.mark.usefixtures("bfloat16_tail")
def test_bfloat16_is_accepted_and_hides_no_evasive_forger(served_model, address, degraded_digits):
    assert count_steps_until_detection(address, degraded_digits, salt_client.Channel(0.25), 8) is None
    with forge_gradients(served_model.tail, Forger(0.1, strategy="evasive")):
        assert count_steps_until_detection(address, degraded_digits, salt_client.Channel(), 8) is not None


def test_forgery_after_the_last_scheduled_check_is_detected(served_model, model):
    client = replace(model.tail_client, verifier=GradientVerifier(np.random.default_rng(0)))
    RemoteTail(client)(torch.rand(32, 32, 8, 8, requires_grad=True))[:, 0].sum().backward()
    with forge_gradients(served_model.tail, Forger(1.0)):
        RemoteTail(client)(torch.rand(16, 32, 8, 8, requires_grad=True))[:, 0].sum().backward()
    with pytest.raises(GradientVerificationError):
        client.verify_pending_gradients()


def test_failed_probe_is_raised(model, monkeypatch):
    def fail_probe(*_):
        raise ServerError("The probe failed.")

    client = replace(model.tail_client, verifier=GradientVerifier())
    features = torch.rand(2, 32, 8, 8, requires_grad=True)
    RemoteTail(client)(features).sum().backward()
    monkeypatch.setattr(ProbedTail, "compute_gradient", fail_probe)
    with pytest.raises(ServerError, match="probe failed"):
        RemoteTail(client)(features).sum().backward()
        client.verify_pending_gradients()
    client.verify_pending_gradients()


def test_train_stops_and_saves_nothing(served_model, tmp_path):
    with run_hijacking_server(served_model) as address:
        process = run_command("salt-client", "train", "--server", address, "--classes", "3,5", cwd=tmp_path)
    assert_short_error(process, "gradients", "Nothing was saved")
    assert not list(tmp_path.iterdir())


def test_verification_can_be_disabled(served_model):
    recipe = salt_client.Recipe(epochs=1, width=8, check_gradients=False)
    with run_hijacking_server(served_model) as address, salt_client.connect(address) as model:
        assert salt_client.train(model, classes=["3", "5"], recipe=recipe).training.samples
        with pytest.raises(GradientVerificationError):
            salt_client.train(model, classes=["3", "5"], recipe=salt_client.Recipe(epochs=1, width=8))
