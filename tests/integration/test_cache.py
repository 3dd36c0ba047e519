"""The cache only saves time: everything works when it cannot be created or is full."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

import salt_client
from salt_client.transport.grpc import GrpcTransport
from salt_common.data.loading import load_dataset
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import write_images
from tests.support.resource_limits import limit_file_size


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    digits = load_dataset(None, ["3", "5"])
    for label, name in enumerate(digits.classes):
        write_images(directory / name, digits.train.images[digits.train.labels == label][:20])
    return directory


@pytest.fixture(params=["not_a_directory", "full"])
def break_cache(request, tmp_path, monkeypatch):
    """Return a function that makes the cache unusable, and returns the context in which it stays so."""

    def enter_broken_cache():
        limits = ExitStack()
        (tmp_path / "file").touch()
        parent = tmp_path if request.param == "full" else tmp_path / "file"
        monkeypatch.setenv("SALT_CACHE", str(parent / "cache"))
        if request.param == "full":
            limits.enter_context(limit_file_size(1000))
        return limits

    return enter_broken_cache


def test_client_gives_same_results_without_cache(address, image_directory, fast_recipe, break_cache, monkeypatch):
    def train_evaluate_and_predict():
        with salt_client.connect(address) as model:
            result = salt_client.train(model, image_directory, recipe=replace(fast_recipe, epochs=2, width=4))
            evaluation = salt_client.evaluate(model, image_directory, result.adapter)
            prediction = salt_client.Predictor(model, result.adapter)(image_directory / "3" / "0.png")
        return result.history, evaluation, prediction.probability

    expected = train_evaluate_and_predict()
    downloads = []
    fetch_head = GrpcTransport.fetch_head
    monkeypatch.setattr(GrpcTransport, "fetch_head", lambda transport: downloads.append(1) or fetch_head(transport))
    with break_cache():
        actual = train_evaluate_and_predict()
    assert actual == expected
    assert len(downloads) == 1


def test_server_exports_head_without_cache(full_model, served_model, break_cache, monkeypatch):
    monkeypatch.setattr(
        "salt_server.partitioning.head_export.export_onnx", lambda *_: served_model.head
    )  # a real export takes seconds
    with break_cache():
        served = prepare_model(full_model, "layer1", device="cpu")
    assert served.description == served_model.description


def test_cache_warning_names_path(address, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))
    with limit_file_size(1000), salt_client.connect(address) as model:
        model.head(model.preprocess([np.zeros((8, 8, 3), np.uint8)]))
    assert f"Cannot write {tmp_path / 'heads' / model.description.head_sha256}.onnx: File too large" in caplog.text
