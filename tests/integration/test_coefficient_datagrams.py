"""Predictions from transform coefficients over real QUIC datagrams, through a relay that drops packets."""

import itertools
import random
from contextlib import closing, contextmanager

import grpc
import numpy as np
import pytest

import salt_client
from salt_client.remote.backend import CallOptions
from salt_client.remote.transform import Transform
from salt_client.remote.transform_client import attach_transform
from salt_client.transport.grpc import GrpcTransport
from salt_client.transport.quic import QuicTransport
from salt_client.transport.quic_exchange import FeatureExchange
from salt_common.codecs.base import Codec
from salt_common.codecs.transform import Encoder
from salt_common.errors import InputError, LostError, ModelMismatchError, SaltError
from salt_common.limits import MAX_PACKETS, PACKET_BYTES
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.metrics import CallMetrics
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.scheduling.decoder_cache import DecoderCache
from tests.support.decoders import create_coefficients, create_decoder
from tests.support.udp_relay import UdpRelay

DECODER = create_decoder((32, 8, 8), component_count=200)
COEFFICIENTS = create_coefficients(DECODER, 1)  # 3 slices at fp32


class RelayedClient:
    def __init__(self, grpc_transport, quic_transport, relay):
        self.fingerprint = grpc_transport.model_info.fingerprint
        self.transport = quic_transport
        self.relay = relay

    def drop_randomly(self, drop_rate):
        """Make the relay drop each packet with probability `drop_rate`, in both directions."""
        rng = random.Random(0)
        for direction in (self.relay.upstream, self.relay.downstream):
            direction.filter_packet = lambda packet: [] if rng.random() < drop_rate else [packet]

    def predict(self, codec=None, decoder=DECODER):
        """Return the logits of COEFFICIENTS, and the uploaded bytes."""
        metrics = CallMetrics()
        coefficients = create_coefficients(decoder, 1)
        logits = self.transport.predict_coefficients(coefficients, codec or Codec(), decoder, self.fingerprint, metrics)
        return logits, metrics.bytes_up


@contextmanager
def connect_through_relay(served_model):
    relay = UdpRelay()
    with (
        Server(served_model, ServerConfig("127.0.0.1:0", datagram=True)) as server,
        closing(GrpcTransport(str(server.address))) as grpc_transport,
        relay.forward_to(server.address),
    ):
        grpc_transport.address = relay.address
        with closing(QuicTransport(grpc_transport, 1, 20)) as quic_transport:
            yield RelayedClient(grpc_transport, quic_transport, relay)


@pytest.fixture
def client(served_model):
    with connect_through_relay(served_model) as relayed_client:
        yield relayed_client


@pytest.fixture(scope="module")
def expected_logits(served_model):
    return served_model.tail.predict(DECODER.decode(COEFFICIENTS), exact=True)


def test_clean_link_carries_the_decoder_once_and_one_copy_of_the_coefficients(client, expected_logits):
    logits, first_bytes = client.predict()
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)
    assert first_bytes > len(DECODER.to_bytes())
    assert COEFFICIENTS.nbytes < min(client.predict()[1] for _ in range(5)) < 1.2 * COEFFICIENTS.nbytes
    assert min(client.predict(Codec("rice"))[1] for _ in range(5)) < PACKET_BYTES / 2


def test_transform_client_gets_the_same_logits_over_datagrams_and_grpc(served_model):
    transform = Transform(Encoder.from_bytes(DECODER.to_bytes(), DECODER.feature_shape), DECODER, is_redundant=False)
    features = DECODER.decode(COEFFICIENTS)
    with (
        Server(served_model, ServerConfig("127.0.0.1:0", datagram=True)) as server,
        salt_client.connect(str(server.address), datagram=True, deadline=1) as model,
    ):
        tail_client = attach_transform(model.tail_client, transform)
        expected = tail_client.compute_logits(features)
        options = CallOptions()
        logits, received_fraction = model.select_prediction_backend(tail_client).forward(features, options)
    np.testing.assert_array_equal(logits, expected)
    assert received_fraction == 1
    assert options.metrics.bytes_up < len(DECODER.to_bytes())  # the gRPC call has uploaded it


def test_only_the_lost_slice_is_repeated(client, expected_logits, monkeypatch):
    client.predict()
    monkeypatch.setattr("salt_client.transport.quic_exchange._POLL_INTERVAL_SECONDS", 0.2)  # after the acknowledgment
    slice_numbers = itertools.count()
    client.relay.upstream.filter_packet = lambda packet: [packet] * (len(packet) < 400 or next(slice_numbers) != 1)
    np.testing.assert_allclose(client.predict()[0], expected_logits, atol=1e-4)
    assert next(slice_numbers) <= 3 + 2


def test_predictions_tolerate_half_of_the_packets_being_lost(client, expected_logits):
    client.drop_randomly(0.1)
    client.predict()  # at a higher rate, the decoder's stream can take seconds
    client.drop_randomly(0.5)
    results = [client.predict() for _ in range(20)]
    np.testing.assert_allclose([logits for logits, _ in results], [expected_logits] * 20, atol=1e-4)
    assert min(bytes_up for _, bytes_up in results[-5:]) > 2 * COEFFICIENTS.nbytes  # copies, in place of polls

    client.drop_randomly(0)
    assert min(client.predict()[1] for _ in range(50)) < 1.2 * COEFFICIENTS.nbytes


def test_invalid_decoder_fails_only_its_own_prediction(client, monkeypatch):
    with pytest.raises(InputError, match="decoder is not valid"):
        client.predict(decoder=create_decoder((64, 4, 4)))
    with monkeypatch.context() as patch:
        patch.setattr(client, "fingerprint", "other")
        with pytest.raises(ModelMismatchError):
            client.predict()
    assert client.predict()[0].shape == (1, 10)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("quic_upload.MAX_DECODER_BYTES", "over 20,000 bytes"), ("quic_context.MAX_TOTAL_UPLOAD_BYTES", "was complete")],
)
def test_decoder_upload_ends_at_its_limits(client, monkeypatch, limit, reason):
    with monkeypatch.context() as patch:
        patch.setattr(f"salt_server.endpoints.{limit}", 20_000)
        with pytest.raises(SaltError, match=reason):
            client.predict()
    assert client.predict()[0].shape == (1, 10)


def test_decoder_that_is_evicted_at_once_fails_as_a_loss(served_model, monkeypatch):
    monkeypatch.setattr("salt_server.app.DecoderCache", lambda: DecoderCache(capacity=0))
    with connect_through_relay(served_model) as client, pytest.raises(LostError, match="evicted"):
        client.predict()


def test_malformed_slices_are_rejected(client):
    client.predict()
    decoder_id = client.transport._last_decoder.decoder_id
    cases = [
        ([{"index": 2, "count": 2}], "index 2 and count 2"),
        ([{"count": MAX_PACKETS + 1}], f"count {MAX_PACKETS + 1}"),
        ([{"count": 2}, {"index": 1, "count": 3}], "one count"),
        ([{"count": 1, "payload": b"\xff"}], "malformed"),
        ([{"count": 1, "payload": pb.Tensor(shape=[1, 3, 3]).SerializeToString()}], "(N, 200, 4)"),
    ]
    for request_id, (fragments, reason) in enumerate(cases, 100):
        header = pb.FeatureFragment(request_id=request_id, deadline_microseconds=10**6)
        datagrams = [
            pb.FeatureFragment(request_id=request_id, decoder_id=decoder_id, **fields).SerializeToString()
            for fields in fragments
        ]
        response = FeatureExchange(client.transport._socket, header, False, datagrams).run()
        assert response.status == grpc.StatusCode.INVALID_ARGUMENT.value[0]
        assert reason in response.reason
