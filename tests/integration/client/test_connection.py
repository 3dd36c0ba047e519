"""The gRPC transport on a slow link, with an overloaded server, across reconnections and while it closes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from threading import Event

import grpc
import numpy as np
import psutil
import pytest

import salt_client
from salt_client.remote.backend import CallOptions
from salt_client.remote.tail_client import TailClient
from salt_client.transport.grpc import GrpcTransport
from salt_common.errors import SaltError
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_server.app import Server
from salt_server.config import ServerConfig

FEATURES = np.random.default_rng(0).random((2, 32, 8, 8), np.float32)


def create_tail_client(transport):
    return TailClient(transport, salt_client.Channel(), salt_client.EXACT)


@contextmanager
def serve_methods(model_info, **methods):
    """Yield the address of a server that answers Describe, and `methods`."""
    methods = {"Describe": lambda request, context: model_info.to_message()} | methods
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(method, None, lambda response: response.SerializeToString())
        for name, method in methods.items()
    }
    handler = grpc.method_handlers_generic_handler("salt.v1.Tail", handlers)
    server = grpc.server(ThreadPoolExecutor(2), [handler], options=[("grpc.http2.max_ping_strikes", 0)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


def test_slow_upload_and_download_count_as_alive(address, served_model, caplog):
    """Each transfer takes over 6 s, where this retry_timeout allows a silence of 3 s."""
    head = bytes(16_000)
    with (
        serve_methods(served_model.description, FetchHead=lambda *_: pb.FetchHeadResponse(onnx=head)) as head_address,
        closing(GrpcTransport(head_address, pace=0.02, retry_timeout=1)) as download_transport,
        closing(GrpcTransport(address, pace=0.02, retry_timeout=1)) as upload_transport,
        ThreadPoolExecutor(1) as pool,
    ):
        download = pool.submit(download_transport.fetch_head)
        logits = create_tail_client(upload_transport).compute_logits(FEATURES)
        assert download.result() == head
    np.testing.assert_allclose(logits, served_model.tail.predict(FEATURES, exact=True), atol=1e-4)
    assert "does not answer" not in caplog.text


@pytest.mark.parametrize(("retry_after_ms", "min_delay"), [("600", 0.6), ("nan", 0.05), ("-5", 0.05)])
def test_client_waits_for_retry_after(served_model, retry_after_ms, min_delay):
    call_times = []

    def refuse_first_call(request, context):
        call_times.append(time.monotonic())
        if len(call_times) == 1:
            context.set_trailing_metadata([("retry-after-ms", retry_after_ms)])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Busy.")
        return served_model.description.to_message()

    with serve_methods(served_model.description, Describe=refuse_first_call) as address:
        GrpcTransport(address).close()
    first_time, second_time = call_times
    assert second_time - first_time >= min_delay


def test_server_states_when_the_rate_allows_the_next_call(served_model):
    with (
        Server(served_model, ServerConfig("127.0.0.1:0", rate=0.01)) as server,
        grpc.insecure_channel(str(server.address)) as channel,
    ):
        rpc.TailStub(channel).Describe(pb.DescribeRequest())
        trailers = dict(rpc.TailStub(channel).Describe.future(pb.DescribeRequest()).trailing_metadata())
    assert 50_000 < int(trailers["retry-after-ms"]) <= 100_000


def test_closing_during_a_call_reports_no_outage(served_model, caplog):
    """Ctrl-C closes the connection while other threads have calls open."""
    entered = Event()
    released = Event()

    def block_call(request, context):
        entered.set()
        released.wait(30)
        return pb.FetchHeadResponse()

    with serve_methods(served_model.description, FetchHead=block_call) as address, ThreadPoolExecutor(1) as pool:
        transport = GrpcTransport(address)
        call = pool.submit(transport.fetch_head)
        assert entered.wait(30)
        transport.close()
        released.set()
        assert isinstance(call.exception(30), SaltError)
    assert not caplog.records


def test_maximum_connection_age_changes_no_result(served_model, caplog):
    def get_client_ports():
        connections = psutil.Process().net_connections("tcp")
        return {
            tcp_connection.laddr.port
            for tcp_connection in connections
            if tcp_connection.raddr and tcp_connection.raddr.port == server.address.port
        }

    def compute_gradient(delay=0.0):
        logits, handle = tail_client.forward(FEATURES, CallOptions(requires_grad=True, seed=0))
        time.sleep(delay)
        return tail_client.backward(handle, logits)

    config = replace(ServerConfig("127.0.0.1:0"), max_connection_age_seconds=0.2, rate=1e6)
    with (
        Server(served_model, config) as server,
        closing(GrpcTransport(str(server.address), retry_timeout=0)) as transport,
        closing(GrpcTransport(str(server.address), retry_timeout=0, pace=0.2)) as slow_transport,
        ThreadPoolExecutor(4) as pool,
    ):
        tail_client = create_tail_client(transport)
        expected = compute_gradient()
        slow_call = pool.submit(
            create_tail_client(slow_transport).compute_logits, FEATURES
        )  # outlasts its connection's age
        client_ports = set()
        for gradient in pool.map(compute_gradient, [0.02] * 150 + [0.5]):  # the last graph outlasts its connection
            np.testing.assert_array_equal(gradient, expected)
            client_ports |= get_client_ports()
        assert slow_call.result().shape == (2, 10)
    assert len(client_ports) >= 4
    assert "does not answer" not in caplog.text


def test_earlier_revision_survives_a_replaced_channel(model):
    earlier = model.select_revision(model.description.fingerprints[-1])
    assert earlier is not model
    model.tail_client.transport._channel.replace()  # as the watchdog does after a timeout
    assert earlier.tail_client.compute_logits(np.ones((1, *model.feature_shape), np.float32)).shape == (1, 10)
