"""A server answers at its split and at every earlier one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import salt_client
from salt_client.remote.head import download_head
from salt_common.errors import InputError, ModelMismatchError, ServerError
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.documents import dump_document
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.partitioning.partition import partition_model
from salt_server.runtime.served_model import prepare_model
from salt_server.runtime.split_builder import SplitBuilder

SPLIT_NAMES = ["conv1", "bn1", "relu", "maxpool", "layer1", "layer2"]
FEATURES = np.random.default_rng(0).random((2, 32, 8, 8), np.float32)


@pytest.fixture
def default_model(full_model, served_model):
    """A connection to a new server at the default split, which is the one after that of `served_model`."""
    with (
        Server(prepare_model(full_model, device="cpu"), ServerConfig("127.0.0.1:0", datagram=True)) as server,
        salt_client.connect(str(server.address), codecs=salt_client.EXACT, datagram=True, deadline=1) as model,
    ):
        yield model


def create_client(model, model_info):
    """Return a client that names the fingerprint of `model_info`, with no Describe call."""
    return replace(model.tail_client, transport=model.tail_client.transport.with_model_info(model_info))


def test_description_lists_the_splits_but_does_not_store_them(default_model, model):
    model_info = default_model.description
    assert [split.name for split in model_info.available_splits] == SPLIT_NAMES
    assert model_info.available_splits[0].head_macs == 3 * 9 * 32 * 16 * 16
    assert model_info.available_splits[-1].feature_shape == model_info.feature_shape
    assert model_info.available_splits[-1].head_macs < model_info.total_macs
    assert (model_info.is_split_explicit, model.description.is_split_explicit) == (False, True)
    assert not {"available_splits", "total_macs", "is_split_explicit"} & dump_document(model_info).keys()


def test_earlier_split_equals_a_server_at_that_split(default_model, served_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))  # so that a subprocess exports the head
    model = default_model.select_split("AfterBlock1")
    assert model.description == replace(served_model.description, datagram=True)
    assert model.description.fingerprints == served_model.description.fingerprints
    assert download_head(model.tail_client.transport) == served_model.head
    features = torch.from_numpy(FEATURES).requires_grad_()
    logits = model.tail(features)
    logits.sum().backward()
    expected = served_model.tail.forward_with_graph(FEATURES, exact=True)
    np.testing.assert_allclose(logits.detach(), expected.get_logits(), atol=1e-5)
    np.testing.assert_allclose(features.grad, expected.compute_gradient(np.ones((2, 10), np.float32)), atol=1e-5)
    assert model.select_split("layer1") is model
    assert model.select_split("layer2").description == default_model.description
    format_1_model = default_model.select_revision(default_model.description.fingerprints[-1])
    assert format_1_model.select_split("layer1").description.fingerprint == model.description.fingerprints[-1]


def test_every_earlier_tail_is_correct_and_shares_the_optimized_weights(full_model):
    builder = SplitBuilder(full_model, None, torch.device("cpu"), fp32=True)
    inputs = full_model.create_calibration_batch(2)
    weights_by_split = {}
    for name in SPLIT_NAMES:
        tail = builder.build_split(name).tail
        features = partition_model(full_model, name).head(inputs.clone()).numpy()
        np.testing.assert_allclose(tail.predict(features, exact=True), full_model.network(inputs), atol=1e-3)
        weights_by_split[name] = {weight.data_ptr() for weight in tail.exact_executor.network.parameters()}
    assert weights_by_split["layer2"] < weights_by_split["layer1"] < weights_by_split["relu"]
    assert weights_by_split["relu"] < weights_by_split["conv1"]


def test_split_is_prepared_once_without_describe_and_blocks_no_other_call(default_model, served_model, monkeypatch):
    has_started = threading.Event()
    is_released = threading.Event()
    built_names = []
    build_split = SplitBuilder.build_split

    def build_when_released(builder, name):
        built_names.append(name)
        has_started.set()
        assert is_released.wait(30)
        return build_split(builder, name)

    monkeypatch.setattr(SplitBuilder, "build_split", build_when_released)
    monkeypatch.delattr(SplitBuilder, "build_head")
    client = create_client(default_model, served_model.description)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(client.compute_logits, sample[None]) for sample in FEATURES]
        assert has_started.wait(30)
        assert default_model.tail(torch.ones(1, *default_model.feature_shape)).shape == (1, 10)
        is_released.set()
        logits = np.concatenate([call.result() for call in calls])
    np.testing.assert_allclose(logits, served_model.tail.predict(FEATURES, exact=True), atol=1e-4)
    assert built_names == ["layer1"]


def test_later_split_is_refused_and_its_fingerprint_is_not_hashed_again(model, full_model, monkeypatch):
    with pytest.raises(InputError, match=r"split at 'layer2'.\nUse one of these splits: conv1, .*, layer1\.$"):
        model.select_split("layer2")
    with pytest.raises(InputError, match="does not offer"):
        model.tail_client.transport.describe_split("AfterBlock2")
    client = create_client(model, replace(model.description, fingerprint=full_model.compute_fingerprint("layer2")))
    with pytest.raises(ModelMismatchError):
        client.compute_logits(FEATURES)
    monkeypatch.delattr(SplitBuilder, "build_revisions")
    with pytest.raises(ModelMismatchError):
        client.compute_logits(FEATURES)


def test_crashed_export_is_repeated_and_a_failed_one_is_not(default_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))
    child_code = "salt_server.partitioning.export_process._CHILD_CODE"
    monkeypatch.setattr(child_code, "raise SystemExit(1)")
    with pytest.raises(ServerError, match="exited with status 1"):
        default_model.select_split("layer1")
    for message in ("first failure", "second failure"):
        monkeypatch.setattr(child_code, f"print({message!r}); raise SystemExit(3)")
        with pytest.raises(InputError, match="cannot be exported to ONNX: first failure"):
            default_model.select_split("layer1")


def test_adapter_selects_its_split_over_datagrams(default_model, model, training_result, degraded_digits):
    image = degraded_digits.test.images[0]
    expected = salt_client.Predictor(model, training_result.adapter)(image)
    earlier_model = default_model.select_for_adapter(training_result.adapter)
    predict = salt_client.Predictor(earlier_model, training_result.adapter)
    assert predict(image).probability == pytest.approx(expected.probability, abs=1e-3)
    assert earlier_model.quic_transport is default_model.quic_transport
    assert salt_client.Predictor(default_model)(image).arrived == 1
    other_adapter = replace(training_result.adapter, model=default_model.description)
    with pytest.raises(ModelMismatchError, match="serves it split at layer1"):
        model.select_for_adapter(other_adapter)


def test_server_of_an_earlier_release_has_only_its_own_split(served_model):
    message = served_model.description.to_message()
    message.ClearField("available_splits")
    model_info = ModelInfo.from_message(message)
    assert model_info.resolve_split_name("afterblock1") == "layer1"
    with pytest.raises(InputError, match=r"these splits: layer1\.$"):
        model_info.resolve_split_name("maxpool")
