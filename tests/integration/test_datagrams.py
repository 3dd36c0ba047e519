"""Real QUIC on loopback, through a UDP relay that drops, reorders and delays packets."""

import itertools
import json
import random
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from aioquic.quic.events import DatagramFrameReceived

import salt_client
from salt_client.transport.credential_store import store_credentials
from salt_client.transport.defaults import DEADLINE_SECONDS
from salt_client.transport.grpc import GrpcTransport
from salt_client.transport.quic import QuicTransport
from salt_common.errors import AccessError, InputError, LostError, ModelMismatchError, UnreachableError
from salt_common.protocol.address import Address
from salt_common.protocol.fragmentation import fragment_features
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.app import Server
from salt_server.auth.tokens import grant_token, revoke_token
from salt_server.config import ServerConfig
from salt_server.limits import MAX_OPEN_CALLS_PER_CLIENT, MAX_QUIC_CONNECTIONS_PER_CLIENT
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import assert_short_error, run_command, wait_until, write_images
from tests.support.udp_relay import UdpRelay

FRAGMENT_COUNT = 16
LONG_DEADLINE_SECONDS = 1.0  # a loaded machine does not miss it


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def tls_address(served_model, state_directory):
    with Server(served_model, ServerConfig("127.0.0.1:0", secure=True, state=state_directory, datagram=True)) as server:
        store_credentials(server.address, grant_token(state_directory, "camera"))
        yield str(server.address)


@pytest.fixture
def images(degraded_digits):
    return degraded_digits.test.images[:20]


@contextmanager
def connect_through_relay(server, relay, deadline=DEADLINE_SECONDS):
    """Yield a model with fp32 features, whose datagrams pass through `relay`."""
    with salt_client.connect(server, codecs=salt_client.EXACT) as model, relay.forward_to(Address.parse(server)):
        model.tail_client.transport.address = relay.address  # gRPC's channel is already open
        model.quic_transport = QuicTransport(model.tail_client.transport, deadline, 20)
        yield model


def is_fragment(packet):
    """Recognize an encrypted fragment by its size. A long header marks a handshake packet."""
    return len(packet) > 400 and not packet[0] & 0x80


def create_fragment_filter(should_drop):
    """Return a relay filter that drops fragments by their sequence number on the connection."""
    sequence_numbers = itertools.count()
    return lambda packet: [] if is_fragment(packet) and should_drop(next(sequence_numbers)) else [packet]


def send_fragments(model, request_id, fragment_count):
    """Send the first `fragment_count` fragments of a request, and no poll."""
    header = pb.FeatureFragment(request_id=request_id, deadline_microseconds=2**32 - 1)
    datagrams = fragment_features(np.ones(model.feature_shape, np.float32), salt_client.Codec(), header)
    for datagram in list(datagrams)[:fragment_count]:
        model.quic_transport._socket.send(datagram, time.monotonic() + 10)


def receive_response(model, request_id):
    for event in model.quic_transport._socket.poll_events(time.monotonic() + 10):
        if isinstance(event, DatagramFrameReceived):
            fragment = pb.ResponseFragment.FromString(event.data)
            if fragment.request_id == request_id:
                return pb.PredictResponse.FromString(fragment.content)
    pytest.fail(f"Request {request_id} got no response.")


def test_lossless_prediction_equals_the_grpc_prediction(tls_address, training_result, images):
    with (
        salt_client.connect(tls_address) as grpc_model,
        salt_client.connect(tls_address, datagram=True, deadline=LONG_DEADLINE_SECONDS) as model,
    ):
        predict_expected = salt_client.Predictor(grpc_model, training_result.adapter)
        predict = salt_client.Predictor(model, training_result.adapter)
        for image in images:
            actual = predict(image)
            expected = predict_expected(image)
            assert (actual.label, actual.probability, actual.arrived) == (expected.label, expected.probability, 1)


@pytest.mark.parametrize("dropped_remainder", [0, 3], ids=["first fragment lost", "last fragment lost"])
def test_prediction_uses_the_received_fragments(tls_address, degraded_digits, dropped_remainder):
    images = np.uint8(np.clip((degraded_digits.test.images[:10] - 128.0) * 4 + 128, 0, 255))
    relay = UdpRelay(
        filter_upstream=create_fragment_filter(lambda sequence_number: sequence_number % 4 == dropped_remainder)
    )
    with connect_through_relay(tls_address, relay) as model:
        actual = list(map(salt_client.Predictor(model), images))
        model.quic_transport.close()
        model.quic_transport = None
        expected = list(map(salt_client.Predictor(model), images))
    assert [prediction.arrived for prediction in actual] == [0.75] * len(images)
    assert [prediction.probability for prediction in actual] != [prediction.probability for prediction in expected]
    assert np.mean([left.label == right.label for left, right in zip(actual, expected, strict=True)]) >= 0.7


@pytest.mark.parametrize(("kept_count", "expected_percentage"), [(3, "19%"), (0, "0%")])
def test_too_few_fragments_fail_only_that_prediction(tls_address, images, kept_count, expected_percentage):
    relay = UdpRelay(
        filter_upstream=create_fragment_filter(lambda sequence_number: kept_count <= sequence_number < FRAGMENT_COUNT)
    )
    with connect_through_relay(tls_address, relay) as model:
        with pytest.raises(LostError, match=f"Only {expected_percentage}"):
            salt_client.Predictor(model)(images[0])
        assert salt_client.Predictor(model)(images[0]).arrived == 1


def test_handshake_and_predictions_survive_loss_in_both_directions(tls_address, images):
    def create_filter(seed):
        rng = random.Random(seed)
        dropped = []

        def filter_packet(packet):
            if not dropped or rng.random() < 0.25:  # the first packet of the handshake, and then one in four
                dropped.append(packet)
                return []
            return [packet]

        return filter_packet

    with connect_through_relay(tls_address, UdpRelay(create_filter(0), create_filter(1))) as model:
        received_fractions = [salt_client.Predictor(model)(image).arrived for image in images]
    assert np.mean(received_fractions) == pytest.approx(0.75, abs=0.1)


def test_duplicates_reordering_and_lost_responses_do_not_change_predictions(tls_address, images):
    buffered_fragments = []
    dropped_responses = []

    def shuffle_fragments(packet):
        if not is_fragment(packet):
            return [packet]
        buffered_fragments.append(packet)
        if len(buffered_fragments) % FRAGMENT_COUNT:
            return []
        return random.Random(0).sample(
            buffered_fragments * 2, 2 * len(buffered_fragments)
        )  # with those of earlier requests

    def drop_first_response(packet):
        if len(packet) > 80 and len(dropped_responses) < 2:  # both copies
            dropped_responses.append(packet)
            return []
        return [packet]

    relay = UdpRelay()
    with connect_through_relay(tls_address, relay, deadline=0.3) as model:
        expected = [salt_client.Predictor(model)(image).probability for image in images[:3]]
        relay.upstream.filter_packet = shuffle_fragments
        relay.downstream.filter_packet = drop_first_response
        assert [salt_client.Predictor(model)(image).probability for image in images[:3]] == expected
    assert len(dropped_responses) == 2


def test_slow_lossless_link_loses_nothing_with_the_default_deadline(tls_address, images):
    """Each fragment takes longer than the deadline, and the upload longer than the response timeout."""
    relay = UdpRelay()
    with connect_through_relay(tls_address, relay) as model:
        relay.upstream.bits_per_second = 56_000
        assert salt_client.Predictor(model)(images[0]).arrived == 1


def test_client_does_not_overflow_a_bottlenecks_queue(full_model, images):
    """A request has 31 packets."""
    relay = UdpRelay()
    with (
        Server(prepare_model(full_model, "bn1", device="cpu"), ServerConfig("127.0.0.1:0", datagram=True)) as server,
        connect_through_relay(str(server.address), relay, deadline=LONG_DEADLINE_SECONDS) as model,
    ):
        relay.upstream.bits_per_second = 600_000
        relay.upstream.queue_bytes = 26_000
        assert [salt_client.Predictor(model)(image).arrived for image in images[:3]] == [1, 1, 1]


def test_polls_do_not_multiply_the_servers_traffic(tls_address):
    with salt_client.connect(tls_address, datagram=True) as model:
        send_fragments(model, 1, FRAGMENT_COUNT)
        receive_response(model, 1)
        quic_socket = model.quic_transport._socket
        for _ in range(50):
            quic_socket.send(pb.FeatureFragment(request_id=1).SerializeToString(), time.monotonic() + 10)
        send_fragments(model, 2, FRAGMENT_COUNT)
        copy_count = 0
        for event in quic_socket.poll_events(time.monotonic() + 10):
            if isinstance(event, DatagramFrameReceived):
                if pb.ResponseFragment.FromString(event.data).request_id == 2:
                    break
                copy_count += 1
    assert copy_count < 50


def test_unfinished_uploads_acquire_no_call_slots(tls_address, images):
    with ExitStack() as stack:
        for _ in range(MAX_OPEN_CALLS_PER_CLIENT):
            stalled_model = stack.enter_context(salt_client.connect(tls_address, datagram=True))
            send_fragments(stalled_model, 1, 1)
        with salt_client.connect(tls_address, retry_timeout=0) as model:
            assert salt_client.Predictor(model)(images[0]).label in model.classes


def test_new_request_ends_the_unfinished_upload_before_it(tls_address):
    with salt_client.connect(tls_address, datagram=True) as model:
        send_fragments(model, 1, FRAGMENT_COUNT // 2)
        send_fragments(model, 2, FRAGMENT_COUNT)
        assert "abandoned" in receive_response(model, 1).reason
        assert receive_response(model, 2).arrived == 1


@pytest.mark.parametrize("limit", ["UPLOAD_STALL_SECONDS", "MAX_UPLOAD_SECONDS"])
def test_unfinished_upload_ends_at_its_timeouts(tls_address, monkeypatch, limit):
    monkeypatch.setattr("salt_server.endpoints.quic_upload.UPLOAD_STALL_SECONDS", 60)
    monkeypatch.setattr(f"salt_server.endpoints.quic_upload.{limit}", 0.05)
    with salt_client.connect(tls_address, datagram=True) as model:
        send_fragments(model, 1, 1)
        assert "Only 6%" in receive_response(model, 1).reason


def test_oldest_upload_ends_when_the_memory_budget_is_full(tls_address, images, monkeypatch):
    with (
        salt_client.connect(tls_address, datagram=True) as stalled_model,
        salt_client.connect(tls_address, datagram=True) as model,
    ):
        monkeypatch.setattr("salt_server.endpoints.quic_upload.UPLOAD_STALL_SECONDS", 60)
        monkeypatch.setattr(
            "salt_server.endpoints.quic_context.MAX_TOTAL_UPLOAD_BYTES", 4 * np.prod(model.feature_shape)
        )
        send_fragments(stalled_model, 1, FRAGMENT_COUNT // 2)
        assert salt_client.Predictor(model)(images[0]).arrived == 1
        assert receive_response(stalled_model, 1).arrived == 0.5


def test_client_beyond_its_connection_limit_loses_only_its_oldest_connection(tls_address):
    grpc_transport = GrpcTransport(tls_address)
    quic_transports = [
        QuicTransport(grpc_transport, LONG_DEADLINE_SECONDS, 5) for _ in range(MAX_QUIC_CONNECTIONS_PER_CLIENT + 1)
    ]
    wait_until(lambda: not quic_transports[0]._socket.is_alive())
    assert [transport._socket.is_alive() for transport in quic_transports] == [False] + [
        True
    ] * MAX_QUIC_CONNECTIONS_PER_CLIENT
    for transport in [*quic_transports, grpc_transport]:
        transport.close()


def test_token_certificate_and_fingerprint_are_checked(tls_address, state_directory, tmp_path):
    grpc_transport = GrpcTransport(tls_address)
    valid_credentials = grpc_transport.credentials
    other_credentials = grant_token(tmp_path, "camera")
    cases = [
        (None, "token"),
        (replace(valid_credentials, token=other_credentials.token), "token"),
        (other_credentials, "certificate"),
    ]
    for credentials, reason in cases:
        grpc_transport.credentials = credentials
        with pytest.raises(AccessError, match=reason):
            QuicTransport(grpc_transport, LONG_DEADLINE_SECONDS, 5)
    grpc_transport.credentials = valid_credentials
    grpc_transport.model_info = replace(grpc_transport.model_info, fingerprint="other")
    with pytest.raises(ModelMismatchError):
        QuicTransport(grpc_transport, LONG_DEADLINE_SECONDS, 5)
    grpc_transport.close()


def test_revocation_applies_to_an_open_connection(served_model, tmp_path, images):
    with Server(served_model, ServerConfig("127.0.0.1:0", secure=True, state=tmp_path, datagram=True)) as server:
        store_credentials(server.address, grant_token(tmp_path, "camera"))
        with salt_client.connect(str(server.address), datagram=True, deadline=LONG_DEADLINE_SECONDS) as model:
            predict = salt_client.Predictor(model)
            assert predict(images[0]).arrived == 1
            revoke_token(tmp_path, "camera")
            with pytest.raises(AccessError, match="revoked"):
                predict(images[0])


def test_client_reconnects_to_a_restarted_server(served_model, images):
    first_server = Server(served_model, ServerConfig("127.0.0.1:0", datagram=True))
    with salt_client.connect(
        str(first_server.address), datagram=True, deadline=LONG_DEADLINE_SECONDS, retry_timeout=0.5
    ) as model:
        predict = salt_client.Predictor(model)
        expected = predict(images[0])
        first_server.close()
        wait_until(lambda: not model.quic_transport._socket.is_alive())
        with pytest.raises(UnreachableError, match="UDP"):
            predict(images[0])
        with Server(served_model, ServerConfig(str(first_server.address), datagram=True)):
            assert predict(images[0]).probability == expected.probability


def test_predict_command_uses_datagrams(tls_address, address, images, tmp_path):
    write_images(tmp_path, images[:3])
    process = run_command(
        "salt-client", "predict", "--server", tls_address, "--datagram", "--deadline", 1000, "--json", tmp_path
    )
    assert [json.loads(line)["arrived"] for line in process.stdout.splitlines()] == [1, 1, 1]
    assert_short_error(
        run_command("salt-client", "predict", "--server", address, "--datagram", tmp_path), "takes no datagrams"
    )
    with pytest.raises(InputError, match="deadline"):
        salt_client.connect(tls_address, datagram=True, deadline=5)


def test_training_can_match_a_bursty_link(address, degraded_digits, fast_recipe):
    with salt_client.connect(address, channel=salt_client.Channel(0.25, burst=3)) as model:
        result = salt_client.train(model, degraded_digits, recipe=fast_recipe)
    assert result.adapter.channel.burst == 3
    assert result.accuracy.adapted > result.accuracy.untrained + 0.05
