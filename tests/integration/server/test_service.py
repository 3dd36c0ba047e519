"""Raw gRPC calls, as a third-party client would make them, and the graph cache."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from salt_common.codecs.base import Codec
from salt_common.errors import GraphNotFoundError
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_server.scheduling.graph_cache import GraphCache

Status = grpc.StatusCode
FP32 = tensors.write_codec(Codec())
FEATURES = tensors.pack(np.ones((2, 32, 8, 8), np.float32), Codec())
NAN_FEATURES = pb.Tensor(shape=FEATURES.shape, codec=FP32, payload=np.full(4096, np.nan, np.float32).tobytes())


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address) as grpc_channel:
        yield grpc_channel


def test_health_check_reports_only_known_services(channel):
    for service in ("", "salt.v1.Tail"):
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert response.status == response.SERVING
    call = health_pb2_grpc.HealthStub(channel).Check.future(health_pb2.HealthCheckRequest(service="salt.v1.Other"))
    assert call.code() == Status.NOT_FOUND


@pytest.mark.parametrize(
    ("method", "fields", "expected_status", "expected_text"),
    [
        ("Forward", {"features": FEATURES, "fingerprint": "other"}, Status.FAILED_PRECONDITION, "another model"),
        ("Forward", {}, Status.INVALID_ARGUMENT, "(N, 32, 8, 8)"),
        ("Forward", {"features": pb.Tensor(shape=[2, 8, 8, 32])}, Status.INVALID_ARGUMENT, "(N, 32, 8, 8)"),
        ("Forward", {"features": pb.Tensor(shape=[2**31, 32, 8, 8])}, Status.RESOURCE_EXHAUSTED, "at most"),
        ("Forward", {"features": pb.Tensor(shape=FEATURES.shape, codec=FP32)}, Status.INVALID_ARGUMENT, "bytes"),
        ("Forward", {"features": NAN_FEATURES}, Status.INVALID_ARGUMENT, "NaN"),
        ("Backward", {"labels": {"values": [1]}}, Status.INVALID_ARGUMENT, "graph_id or features"),
        ("Backward", {"features": FEATURES}, Status.INVALID_ARGUMENT, "labels"),
        ("Backward", {"features": FEATURES, "labels": {"values": [1]}}, Status.INVALID_ARGUMENT, "Send 2"),
        ("Backward", {"features": FEATURES, "labels": {"values": [1, 10]}}, Status.INVALID_ARGUMENT, "0 to 9"),
        ("Backward", {"graph_id": b"guess", "labels": {"values": [1]}}, Status.NOT_FOUND, "features again"),
    ],
)
def test_invalid_call_gets_its_status_and_the_server_continues(
    channel, served_model, method, fields, expected_status, expected_text
):
    stub = rpc.TailStub(channel)
    fingerprint = served_model.description.fingerprint
    default_fields = {"fingerprint": fingerprint} | ({"gradient_codec": FP32} if method == "Backward" else {})
    with pytest.raises(grpc.RpcError) as raised:
        getattr(stub, method)(getattr(pb, f"{method}Request")(**default_fields | fields))
    assert raised.value.code() == expected_status
    assert expected_text in raised.value.details()
    assert stub.Forward(pb.ForwardRequest(fingerprint=fingerprint, features=FEATURES)).logits.shape == [2, 10]


def test_graph_id_is_valid_once_and_only_for_its_client():
    cache = GraphCache()
    graph_id = cache.put("owner", "graph", 1)
    with pytest.raises(GraphNotFoundError):
        cache.pop("other", graph_id)
    assert cache.pop("owner", graph_id) == "graph"
    with pytest.raises(GraphNotFoundError):
        cache.pop("owner", graph_id)


def test_full_graph_cache_evicts_the_oldest_graph():
    cache = GraphCache(capacity=10)
    graph_ids = [cache.put("client", index, 4) for index in range(3)]
    assert [cache.pop("client", graph_id) for graph_id in graph_ids[1:]] == [1, 2]
    with pytest.raises(GraphNotFoundError):
        cache.pop("client", graph_ids[0])


def test_cached_graph_expires():
    cache = GraphCache(ttl_seconds=-1)
    graph_id = cache.put("client", "graph", 1)
    with pytest.raises(GraphNotFoundError):
        cache.pop("client", graph_id)


def test_large_client_cannot_evict_the_graphs_of_a_small_client():
    cache = GraphCache(capacity=100)
    graph_id = cache.put("small", "graph", 10)
    for size_bytes in [1] * 300 + [30] * 5:
        cache.put("large", None, size_bytes)
    assert cache.total_bytes <= 100
    assert cache.pop("small", graph_id) == "graph"
