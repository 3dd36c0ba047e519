"""A server applies a device's decoder before the tail, and caches it for that device only."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import grpc
import numpy as np
import pytest
import torch

import salt_client
from salt_client.defenses.gradient_verification import GradientVerifier
from salt_client.remote.backend import CallOptions
from salt_client.remote.tail_client import TailClient
from salt_client.transport.grpc import GrpcTransport
from salt_client.transport.upload import Uploader
from salt_common.codecs.base import EXACT, Codec
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import DecoderNotFoundError, InputError, ModelMismatchError
from salt_common.limits import MAX_DECODER_BYTES
from salt_common.protocol import tensors
from salt_common.protocol.decoders import SerializedDecoder
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_common.utils.metrics import CallMetrics
from salt_server.app import Server
from salt_server.auth.tokens import grant_token
from salt_server.config import ServerConfig
from salt_server.runtime.route import Route
from salt_server.runtime.split_builder import ServedSplit
from salt_server.scheduling.decoder_cache import DecoderCache
from salt_server.scheduling.dynamic_batch import Prediction
from salt_server.scheduling.fair_queue import FairQueue
from salt_server.scheduling.scheduler import Scheduler
from salt_server.telemetry import Telemetry
from tests.support.decoders import create_coefficients, create_decoder

FEATURE_SHAPE = (32, 8, 8)
DECODER = create_decoder(FEATURE_SHAPE)
COEFFICIENTS = create_coefficients(DECODER, 3)
GRAD_OUTPUT = np.random.default_rng(0).normal(size=(3, 10)).astype(np.float32)


@pytest.fixture
def transport(served_model):
    """A connection to a new server, whose decoder cache is empty."""
    with (
        Server(served_model, ServerConfig("127.0.0.1:0")) as server,
        closing(GrpcTransport(str(server.address))) as grpc_transport,
    ):
        yield grpc_transport


def create_client(transport, decoder=DECODER, **options):
    return TailClient(transport.with_decoder(decoder), salt_client.Channel(), EXACT, **options)


def is_decoder_uploaded(transport):
    """Predict one sample, and return whether the call had to upload DECODER."""
    options = CallOptions()
    create_client(transport).forward(COEFFICIENTS[:1], options)
    return options.metrics.bytes_up > len(DECODER.to_bytes())


def test_logits_and_gradients_pass_through_the_decoder(transport, served_model):
    expected = served_model.tail.forward_with_graph(DECODER.decode(COEFFICIENTS), exact=True)
    client = create_client(transport, verifier=GradientVerifier())
    logits, call = client.forward(COEFFICIENTS, CallOptions(requires_grad=True))
    np.testing.assert_allclose(logits, expected.get_logits(), atol=1e-4)
    np.testing.assert_allclose(client.compute_logits(COEFFICIENTS), logits, atol=1e-4)
    np.testing.assert_allclose(client.compute_logits(COEFFICIENTS[:1]), logits[:1], atol=1e-4)
    gradient = client.backward(call, GRAD_OUTPUT)
    np.testing.assert_allclose(gradient, DECODER.backward(expected.compute_gradient(GRAD_OUTPUT)), atol=1e-4)
    np.testing.assert_array_equal(client.backward(call, GRAD_OUTPUT), gradient)  # the graph is used, so it is rebuilt

    labels = np.arange(3)
    expected = served_model.tail.forward_with_graph(DECODER.decode(COEFFICIENTS), exact=True)
    _, gradient = create_client(transport).compute_loss_gradient(COEFFICIENTS, labels, CallOptions(requires_grad=True))
    np.testing.assert_allclose(gradient, DECODER.backward(expected.compute_loss_gradient(labels)[1]), atol=1e-4)


def test_decoder_selects_an_earlier_split(transport, served_model, full_model):
    model_info = replace(served_model.description, fingerprint=full_model.compute_fingerprint("maxpool"))
    logits = create_client(transport.with_model_info(model_info)).compute_logits(COEFFICIENTS)
    features = full_model.network.layer1(torch.from_numpy(DECODER.decode(COEFFICIENTS)))
    np.testing.assert_allclose(logits, served_model.tail.predict(features.numpy(), exact=True), atol=1e-3)


def test_request_has_the_measured_size_after_the_upload(transport):
    view = transport.with_decoder(DECODER)
    tensor = tensors.pack(COEFFICIENTS[:1], Codec("rice"))
    request_bytes = view.measure_request_bytes(tensor)
    assert request_bytes == tensor.ByteSize() + 2 + 10
    first_metrics = CallMetrics()
    second_metrics = CallMetrics()
    for metrics in (first_metrics, second_metrics):
        view.forward(tensor, metrics, keep_graph=False, deterministic=False)
    assert first_metrics.bytes_up > 2 * request_bytes + len(DECODER.to_bytes())
    assert second_metrics.bytes_up == request_bytes


def test_backward_uses_the_graph_after_its_decoder_is_evicted(served_model, monkeypatch):
    monkeypatch.setattr("salt_server.app.DecoderCache", lambda: DecoderCache(capacity=0))
    with (
        Server(served_model, ServerConfig("127.0.0.1:0")) as server,
        closing(GrpcTransport(str(server.address))) as transport,
    ):
        client = create_client(transport)
        _, call = client.forward(COEFFICIENTS, CallOptions(requires_grad=True))
        call.metrics = CallMetrics()
        gradient = client.backward(call, GRAD_OUTPUT)
        assert call.metrics.bytes_up < COEFFICIENTS.nbytes
        np.testing.assert_array_equal(client.backward(call, GRAD_OUTPUT), gradient)
        assert call.metrics.bytes_up > len(DECODER.to_bytes())


def test_connections_of_one_host_share_a_decoder(transport, caplog):
    with closing(GrpcTransport(str(transport.address))) as second_transport:
        assert [is_decoder_uploaded(transport), is_decoder_uploaded(second_transport)] == [True, False]
    assert "decoder_id" not in caplog.text


def test_decoder_is_inaccessible_to_another_token(served_model, tmp_path):
    with Server(served_model, ServerConfig("127.0.0.1:0", secure=True, state=tmp_path)) as server:
        credentials = {name: grant_token(tmp_path, name) for name in ("first", "second")}
        uploads = []
        for name in ("first", "second", "first"):
            with closing(GrpcTransport(str(server.address), credentials=credentials[name])) as transport:
                uploads.append(is_decoder_uploaded(transport))
    assert uploads == [True, True, False]


@pytest.mark.parametrize(("is_cached", "expected_upload_count"), [(True, 1), (False, 4)])
def test_concurrent_misses_upload_once_unless_they_reach_other_replicas(is_cached, expected_upload_count):
    barrier = threading.Barrier(4, timeout=30)
    uploads = []

    def send(request):
        if request.decoder:
            uploads.append(request)
        elif not uploads:
            barrier.wait()
            raise DecoderNotFoundError
        elif not is_cached:
            raise DecoderNotFoundError
        return "response"

    uploader = Uploader({}, {"decoder": b"decoder"})
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: uploader.send_request(pb.ForwardRequest(), send), range(4))) == {"response"}
    assert len(uploads) == expected_upload_count


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"decoder": b""}, "ABORTED", "Send the decoder"),
        ({"decoder": DECODER.to_bytes()[:-1]}, "INVALID_ARGUMENT", "not valid"),
        ({"decoder": create_decoder((64, 4, 4)).to_bytes()}, "INVALID_ARGUMENT", "must be 32"),
        ({"decoder": bytes(MAX_DECODER_BYTES + 1)}, "RESOURCE_EXHAUSTED", "decoder has"),
        ({"decoder_id": b""}, "INVALID_ARGUMENT", "does not match"),
        ({"fingerprint": "other"}, "FAILED_PRECONDITION", "another model"),
        ({"features": tensors.pack(DECODER.decode(COEFFICIENTS), Codec())}, "INVALID_ARGUMENT", "(N, 24, 4)"),
    ],
)
def test_invalid_request_is_rejected(transport, fields, status, reason):
    decoder = SerializedDecoder(transport.model_info.fingerprint, DECODER.to_bytes())
    valid_fields = {
        "features": tensors.pack(COEFFICIENTS, Codec()),
        "fingerprint": decoder.fingerprint,
        "decoder_id": decoder.decoder_id,
        "decoder": decoder.content,
    }
    with (
        grpc.insecure_channel(str(transport.address), [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as error_info,
    ):
        rpc.TailStub(channel).Forward(pb.ForwardRequest(**valid_fields | fields))
    assert error_info.value.code().name == status
    assert reason in error_info.value.details()


def test_server_of_an_earlier_release_gets_no_decoder(transport):
    with pytest.raises(ModelMismatchError, match="Upgrade the server"):
        transport.with_model_info(replace(transport.model_info, accepts_decoders=False)).with_decoder(DECODER)


def test_dynamic_batch_separates_splits_and_isolates_an_overflow(served_model, monkeypatch):
    split = ServedSplit("layer1", FEATURE_SHAPE, 8, served_model.tail)
    earlier_split = served_model.earlier_splits.get_split("maxpool").result()
    features = DECODER.decode(COEFFICIENTS[:1])
    overflowing_decoder = create_decoder(FEATURE_SHAPE, scale=1e9)
    inputs_by_route = [
        (Route.load(split, overflowing_decoder.to_bytes()), 1e14 * COEFFICIENTS[:1]),
        (Route.load(split, DECODER.to_bytes()), COEFFICIENTS[:1]),
        (Route(split), features),
        (Route(earlier_split), features),
    ]
    are_queued = threading.Event()
    get_batch = FairQueue.get_batch
    monkeypatch.setattr(
        FairQueue, "get_batch", lambda *args, **kwargs: are_queued.wait(30) and get_batch(*args, **kwargs)
    )
    telemetry = Telemetry()

    async def predict_together(scheduler):
        predictions = [Prediction(route, QuantizedBatch.wrap(inputs), exact=True) for route, inputs in inputs_by_route]
        calls = [scheduler.predict("camera", prediction, CallMetrics()) for prediction in predictions]
        results = asyncio.gather(*calls, return_exceptions=True)
        asyncio.get_running_loop().call_soon(are_queued.set)
        return await results

    with closing(Scheduler(4, telemetry, lambda: False)) as scheduler:
        error, *logits = asyncio.run(predict_together(scheduler))
    assert isinstance(error, InputError)
    expected = [item.tail.predict(features, exact=True) for item in (split, split, earlier_split)]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert telemetry.registry.get_sample_value("salt_shared_batch_count") == 2


def test_cache_evicts_the_least_recently_used_within_each_budget(served_model):
    route = Route.load(ServedSplit("layer1", FEATURE_SHAPE, 8, served_model.tail), DECODER.to_bytes())
    cache = DecoderCache(capacity=4 * route.decoder_bytes, owner_capacity=3 * route.decoder_bytes)  # 3 and 2 entries
    for owner, decoder_id in [("camera", b"1"), ("phone", b"1"), ("phone", b"2"), ("phone", b"2")]:
        cache.put(owner, decoder_id, route)
    full_bytes = cache.total_bytes
    cache.get("phone", b"1")
    cache.put("phone", b"3", route)
    with pytest.raises(DecoderNotFoundError):
        cache.get("phone", b"2")
    cache.get("camera", b"1")
    cache.put("robot", b"1", route)
    with pytest.raises(DecoderNotFoundError):
        cache.get("phone", b"1")
    assert cache.get("camera", b"1") is cache.get("phone", b"3") is route
    assert cache.total_bytes == full_bytes
