from dataclasses import replace

import numpy as np
import pytest
import torch

from salt_common.codecs.base import Codec
from salt_common.errors import InputError
from salt_common.protocol import tensors
from salt_server.runtime.route import Route
from salt_server.scheduling.decoder_cache import DecoderCache
from salt_server.scheduling.dynamic_batch import Prediction, compute_predictions
from tests.support.decoders import create_decoder

SAMPLE_COUNT = 8


@pytest.fixture
def route(served_model):
    return Route.load(served_model.split, create_decoder(served_model.split.feature_shape).to_bytes())


@pytest.fixture
def coefficients(route):
    return np.random.default_rng(0).integers(-3, 4, (SAMPLE_COUNT, *route.input_shape)).astype(np.float32)


@pytest.fixture
def predictions(route, coefficients):
    """Rice payloads, which are decoded with their batch, alternate with samples that are already decoded."""
    codecs = [Codec("rice"), Codec("fp16")] * (SAMPLE_COUNT // 2)
    messages = (tensors.pack(row[None], codec) for row, codec in zip(coefficients, codecs, strict=True))
    return [Prediction(route, tensors.read_sample(message, route.input_shape), exact=True) for message in messages]


@pytest.fixture
def expected_logits(route, coefficients):
    return route.split.tail.predict(route.decoder.decode(torch.from_numpy(coefficients)).numpy(), exact=True)


def assert_logits_equal(outcomes, expected):
    np.testing.assert_allclose(np.concatenate([outcome.logits for outcome in outcomes]), expected, atol=1e-3)


def test_samples_of_several_codecs_and_routes_keep_their_order(predictions, expected_logits):
    predictions[2] = replace(predictions[2], route=replace(predictions[2].route, version="another"))
    batch_sizes = []
    assert_logits_equal(compute_predictions(predictions, batch_sizes.append), expected_logits)
    assert batch_sizes == [SAMPLE_COUNT]


def test_malformed_payload_fails_only_its_own_prediction(predictions, expected_logits):
    predictions[0] = replace(predictions[0], sample=predictions[0].sample[:-4])
    error, *outcomes = compute_predictions(predictions, lambda _: None)
    assert isinstance(error, InputError)
    assert "not valid rice data: it is truncated" in str(error)
    assert_logits_equal(outcomes, expected_logits[1:])


def test_lack_of_memory_shrinks_the_batch(route, predictions, expected_logits, monkeypatch):
    predict = route.split.tail.predict

    def predict_within_memory(features, **options):
        if len(features) > 3:
            raise MemoryError
        return predict(features, **options)

    monkeypatch.setattr(route.split.tail, "predict", predict_within_memory)
    batch_sizes = []
    assert_logits_equal(compute_predictions(predictions, batch_sizes.append), expected_logits)
    assert batch_sizes == [2] * 4


def test_devices_share_a_decoder_only_if_its_content_is_equal(route):
    cache = DecoderCache()
    cache.put("a", b"id", route)
    cache.put("b", b"id", Route.load(route.split, route.decoder.to_bytes()))
    cache.put("c", b"id", Route.load(route.split, create_decoder(route.split.feature_shape, scale=2).to_bytes()))
    assert cache.get("b", b"id") is route
    assert cache.get("c", b"id").decoder != route.decoder
