"""Each privacy option of the CLI, checked on the requests that leave the device."""

import math

import numpy as np
import pytest
import torch

from salt_client.training.losses import compute_distance_correlation
from salt_common.data.loading import load_dataset
from salt_common.protocol.generated import tail_pb2 as pb
from tests.support.commands import assert_short_error, run_command, run_json, write_images

IMAGE_COUNT = 40  # in each class


@pytest.fixture(scope="module")
def images():
    """Map each class name to its images."""
    digits = load_dataset("digits").train
    return {name: digits.images[digits.labels == int(name)][:IMAGE_COUNT] for name in "01"}


@pytest.fixture(scope="module")
def data_directory(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("digits")
    for name, class_images in images.items():
        write_images(directory / name, class_images)
    return directory


@pytest.fixture
def clean_features(images, model):
    return model.head(model.preprocess(np.concatenate(list(images.values())))).flatten(1).numpy()


@pytest.fixture
def run_recorded(proxy, tmp_path):
    """Return a function that runs a command through the proxy, which then has only that command's requests."""

    def run_through_proxy(command, *options):
        proxy.clear()
        return run_json(command, "--server", proxy.address, *options, cwd=tmp_path)

    return run_through_proxy


@pytest.fixture
def train(run_recorded, data_directory):
    return lambda *options: run_recorded("train", "--data", data_directory, *options)


def find_source_indices(flat_features, clean_features):
    """Return the index of the nearest clean features for each row."""
    return torch.cdist(torch.from_numpy(flat_features), torch.from_numpy(clean_features)).argmin(1).numpy()


def get_training_features(proxy):
    proxy.requests[:] = [request for request in proxy.requests if getattr(request, "keep_graph", False)]
    return proxy.get_batches()


def assert_gaussian_noise(flat_features):
    assert (flat_features < -0.5).mean(axis=1).min() > 0.04  # the head's own output is never negative
    assert 0.9 < flat_features.std(axis=1).min() <= flat_features.std(axis=1).max() < 1.6


def assert_two_levels(flat_features):
    # The gradient check moves a row that was already sent by up to 1% of its norm, and a few elements further.
    is_high = flat_features > flat_features.mean(axis=1, keepdims=True)
    for row, mask in zip(flat_features, is_high, strict=True):
        assert max(row[mask].std(), row[~mask].std()) < 0.05 * (row[mask].mean() - row[~mask].mean())


def assert_random_relu(flat_features):
    assert 0.05 < (flat_features > 0.05).mean(axis=1).min() <= (flat_features > 0.05).mean(axis=1).max() < 0.22


@pytest.mark.parametrize(
    ("options", "assert_defended"),
    [
        (("--noise", 1), assert_gaussian_noise),
        (("--binarise", "--epochs", 1), assert_two_levels),
        (("--random-relu", 0.2), assert_random_relu),
    ],
    ids=["noise", "binarise", "random-relu"],
)
def test_defense_applies_to_training_evaluation_and_datagrams(
    options, assert_defended, train, run_recorded, proxy, data_directory, clean_features
):
    with pytest.raises(AssertionError):
        assert_defended(clean_features)
    train(*options)
    assert_defended(proxy.get_features())
    assert not len(proxy.get_labels())

    run_recorded("eval", "--adapter", "adapter", "--data", data_directory)
    assert_defended(proxy.get_features())

    run_recorded("predict", "--adapter", "adapter", "--datagram", "--deadline", 1000, data_directory / "0" / "0.png")
    assert (len(proxy.datagram_features), len(proxy.get_batches())) == (1, 0)
    assert_defended(proxy.get_features())


@pytest.mark.parametrize(("options", "transmission_count"), [((), 1), (("--sends", 3), 3)])
def test_sends_flag_limits_gradient_steps_for_each_image(options, transmission_count, train, proxy):
    summary = train("--noise", 0.2, "--epochs", 20, "--no-gradient-check", *options)  # probes add requests
    assert sum(map(len, get_training_features(proxy))) == transmission_count * summary["images"]["train"]


def test_no_gradient_check_sends_no_probes(train, proxy):
    def count_probes(*options):
        train("--epochs", 1, *options)
        return sum(tensor.codec.encoding == pb.ENCODING_FP32 for tensor in proxy.get_tensors("features"))

    assert count_probes() >= 2
    assert count_probes("--no-gradient-check") == 0


@pytest.mark.parametrize(
    ("options", "min_accuracy", "max_accuracy"), [((), 1, 1), (("--label-epsilon", math.log(2)), 0.4, 0.92)]
)
def test_label_epsilon_randomizes_labels_in_requests(options, min_accuracy, max_accuracy, train, proxy, clean_features):
    """The paper's recipe sends labels. In its first step, the adapter is still close to the identity."""
    train("--recipe", "paper", "--epochs", 1, *options)
    proxy.requests[:] = [request for request in proxy.requests if isinstance(request, pb.BackwardRequest)]
    true_labels = find_source_indices(proxy.get_features(), clean_features) // IMAGE_COUNT
    assert len(true_labels) > 50
    assert min_accuracy <= (proxy.get_labels() == true_labels).mean() <= max_accuracy


def test_decorrelate_lowers_correlation_of_predicted_features_with_images(
    train, proxy, data_directory, images, model, clean_features, tmp_path
):
    train("--decorrelate", 20, "--epochs", 10, "--batch-size", 8)
    paths = [data_directory / "0" / f"{index}.png" for index in range(IMAGE_COUNT)]
    options = ("--adapter", tmp_path / "adapter", "--datagram", "--deadline", 1000)  # datagrams keep the order
    proxy.clear()
    assert run_command("salt-client", "predict", "--server", proxy.address, *options, *paths).returncode == 0
    inputs = model.preprocess(images["0"])
    sent_correlation = compute_distance_correlation(inputs, torch.from_numpy(proxy.get_features()))
    assert (
        sent_correlation < compute_distance_correlation(inputs, torch.from_numpy(clean_features[:IMAGE_COUNT])) - 0.04
    )


def test_audit_sends_weaker_noise_only_with_send_weaker(train, run_recorded, proxy, data_directory):
    train("--noise", 8)
    options = ("--adapter", "adapter", "--data", data_directory, "--steps", 1, "--overwrite")
    run_recorded("audit", *options)
    assert proxy.get_features().std(axis=1).min() > 7
    summary = run_recorded("audit", *options, "--send-weaker")
    assert 1.8 < proxy.get_features().std(axis=1).min() < 2.5
    assert None not in [level["accuracy"] for level in summary["sweep"]]


def test_forgotten_adapter_is_refused_after_private_run(train, run_recorded, proxy, data_directory):
    train("--noise", 1)
    for command, *options in (("eval", "--data", data_directory), ("predict", data_directory / "0" / "0.png")):
        proxy.clear()
        process = run_command(
            "salt-client", command, "--server", proxy.address.replace("127.0.0.1", "localhost"), *options
        )
        assert not proxy.get_batches()
        assert_short_error(process, "--adapter", "--allow-clean-features")
        run_recorded(command, *options, "--allow-clean-features")
        assert proxy.get_features().min() == 0


def test_latency_sends_nothing_that_depends_on_the_images(run_recorded, proxy, images, data_directory, tmp_path):
    def get_first_batch(directory):
        summary = run_recorded("latency", "--data", directory, "--steps", 1, "--codec", "fp32")
        assert summary["ratio"] == pytest.approx(summary["measured_seconds"] / summary["payload_model_seconds"])
        return proxy.get_batches()[0], summary

    for name, class_images in images.items():
        write_images(tmp_path / "inverted" / name, 255 - class_images)
    batch, summary = get_first_batch(data_directory)
    np.testing.assert_array_equal(get_first_batch(tmp_path / "inverted")[0], batch)
    assert summary["paper_model_seconds"] == pytest.approx(2 * 8 * batch.nbytes / 80e6)
    assert summary["round_trip_seconds"] > 0
    assert "estimated_mbps" in summary
