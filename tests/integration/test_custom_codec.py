"""A user's codec works on every path after one class definition and one registration."""

import json
from dataclasses import replace

import grpc
import numpy as np
import pytest
import torch
from PIL import Image

import salt_client
from salt_client import Codec, Codecs, FeatureCodec, register_codec
from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.base import CODECS
from salt_common.errors import InputError
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_server.app import Server
from salt_server.config import ServerConfig

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))


class BFloat16Codec(FeatureCodec):
    """Truncates each value to its upper 16 bits."""

    bits_per_element = 16

    def encode(self, values):
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()

    def decode(self, payload, shape):
        return (np.frombuffer(payload, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)


@pytest.fixture(autouse=True)
def codecs():
    """The custom codec for all three kinds of tensor. The server runs in this process, so it has the codec too."""
    register_codec("bf16")(BFloat16Codec)
    yield Codecs(*[Codec("bf16", "zstd")] * 3)
    CODECS.unregister("bf16")


@pytest.fixture
def features(served_model):
    return np.random.default_rng(0).random((4, *served_model.description.feature_shape), np.float32)


def assert_close_but_not_equal(actual, exact):
    assert 0 < np.linalg.norm(actual - exact) < 0.25 * np.linalg.norm(exact)


def assert_is_bfloat16(values):
    assert values.any()
    assert not (values.view(np.uint32) & 0xFFFF).any()


def compute_logits_and_gradient(address, features, **options):
    inputs = torch.from_numpy(features).requires_grad_()
    with salt_client.connect(address, **options) as model:
        logits = model.tail(inputs)
        logits[:, 0].sum().backward()
    return logits.detach().numpy(), inputs.grad.numpy()


def test_codec_encodes_features_and_gradients_over_grpc(address, features, codecs):
    logits, gradient = compute_logits_and_gradient(address, features, codecs=codecs)
    exact_logits, exact_gradient = compute_logits_and_gradient(address, features, codecs=salt_client.EXACT)
    assert_close_but_not_equal(logits, exact_logits)
    assert_close_but_not_equal(gradient, exact_gradient)
    assert_is_bfloat16(gradient)


def test_dropped_elements_decode_as_exact_zeros(address, features, codecs):
    drops = DropPattern((0.5,), seed=1, rescale=False)
    mask = drops.compute_mask((len(features), features[0].size)).reshape(features.shape)
    received = tensors.unpack(tensors.pack(features, codecs.training, [drops]), features.shape[1:], len(features))
    np.testing.assert_array_equal(received, (features.view(np.uint32) & 0xFFFF0000).view(np.float32) * mask)

    channel = salt_client.Channel(loss_rate=0.5, rescale=False)
    _, gradient = compute_logits_and_gradient(address, features, codecs=codecs, channel=channel)
    assert_is_bfloat16(gradient)
    assert (gradient == 0).mean() == pytest.approx(0.75, abs=0.02)  # dropped in either direction


def test_codec_encodes_quic_datagrams(served_model, codecs):
    def predict_probability(**options):
        with salt_client.connect(str(server.address), **options) as model:
            return salt_client.Predictor(model)(IMAGE).probability

    with Server(served_model, ServerConfig("127.0.0.1:0", datagram=True)) as server:
        probability = predict_probability(codecs=codecs, datagram=True, deadline=1)
        assert probability == pytest.approx(predict_probability(codecs=codecs), rel=1e-5)
        assert_close_but_not_equal(probability, predict_probability(codecs=salt_client.EXACT))


def test_saved_adapter_predicts_with_the_codec(model, proxy, degraded_digits, fast_recipe, codecs, tmp_path):
    recipe = replace(fast_recipe, epochs=1, width=8, codecs=codecs)
    salt_client.train(model, degraded_digits, recipe=recipe).save(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "adapter.json").read_text())["codec"]["encoding"] == "bf16"
    adapter = salt_client.load_adapter(tmp_path / "adapter")
    assert adapter.codec == codecs.prediction
    with salt_client.connect(proxy.address) as recorded_model:
        salt_client.Predictor(recorded_model, adapter)(IMAGE)
    assert [tensor.codec.name for tensor in proxy.get_tensors("features")] == ["bf16"]


def test_files_with_unregistered_codec_are_not_reported_as_damaged(model, fast_recipe, codecs, tmp_path):
    recipe = replace(fast_recipe, epochs=1, width=8, codecs=codecs)
    checkpoint_path = tmp_path / "checkpoint"
    salt_client.train(model, classes=["3", "5"], recipe=recipe, checkpoint=checkpoint_path).save(tmp_path / "adapter")
    expected_message = r"^Cannot load .* got 'bf16'\. Register a custom codec with register_codec"
    CODECS.unregister("bf16")
    try:
        with pytest.raises(InputError, match=expected_message):
            salt_client.load_adapter(tmp_path / "adapter")
        with pytest.raises(InputError, match=expected_message):
            salt_client.train(model, classes=["3", "5"], checkpoint=checkpoint_path)
    finally:
        register_codec("bf16")(BFloat16Codec)


def test_unregistered_name_is_an_invalid_argument(address, served_model, features, codecs):
    request = pb.ForwardRequest(
        fingerprint=served_model.description.fingerprint, features=tensors.pack(features, codecs.prediction)
    )
    request.features.codec.name = "missing"
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as error:
        rpc.TailStub(channel).Forward(request, timeout=30)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "got 'missing'. Register a custom codec with register_codec" in error.value.details()
