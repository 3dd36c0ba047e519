"""Stalled, oversized and excessive calls and connections, alongside a well-behaved client."""

import asyncio
import os
import socket
import threading
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from salt_client.transport.grpc import GrpcTransport
from salt_common.codecs.base import Codec
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import SaltError
from salt_common.protocol import tensors
from salt_common.protocol.address import Address
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_common.utils.metrics import CallMetrics
from salt_server.app import Server
from salt_server.auth.admission import AdmissionController
from salt_server.auth.tokens import grant_token, revoke_token
from salt_server.config import ServerConfig
from salt_server.limits import MAX_QUEUED_CALLS
from salt_server.runtime.route import Route
from salt_server.runtime.split_builder import ServedSplit
from salt_server.scheduling.dynamic_batch import Prediction
from salt_server.scheduling.scheduler import Scheduler
from salt_server.telemetry import Telemetry
from tests.support.commands import find_free_address, wait_until
from tests.support.forking import FORK_CONTEXT
from tests.support.stalling import (
    FORWARD_METHOD,
    TruncatingProxy,
    create_metadata,
    open_stalled_calls,
    run_with_file_limit,
)

Status = grpc.StatusCode
MIB = 1 << 20
SAMPLES_PER_MIB = 128
SEPARATE_CONNECTION = ("grpc.use_local_subchannel_pool", 1)


def create_request(served_model, batch_size, **fields):
    features = tensors.pack(np.ones((batch_size, 32, 8, 8), np.float32), Codec())
    return pb.ForwardRequest(fingerprint=served_model.description.fingerprint, features=features, **fields)


class ServerHarness:
    """A plaintext server on loopback, where a token identifies the client."""

    def __init__(self, served_model, state_directory, stack, **config_fields):
        self.state_directory = state_directory
        self.stack = stack
        server = Server(
            served_model, ServerConfig("127.0.0.1:0", state=state_directory, metrics="127.0.0.1:0", **config_fields)
        )
        self._metrics_url = f"http://{server.metrics_address}/metrics"
        self.address = str(stack.enter_context(server).address)

    def create_client_metadata(self, client_id):
        return create_metadata(grant_token(self.state_directory, client_id))

    def open_channel(self, *options, address=None):
        return self.stack.enter_context(grpc.insecure_channel(address or self.address, [SEPARATE_CONNECTION, *options]))

    def stall_calls(self, client_id, call_count, **options):
        calls = open_stalled_calls(self.open_channel(), call_count, self.create_client_metadata(client_id), **options)
        return self.stack.enter_context(calls)

    def get_metric(self, name):
        lines = urllib.request.urlopen(self._metrics_url).read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


@pytest.fixture
def start_server(served_model, tmp_path):
    with ExitStack() as stack:
        yield lambda **config_fields: ServerHarness(served_model, tmp_path, stack, **config_fields)


@pytest.fixture
def block_training(served_model, monkeypatch):
    """Return a function that blocks batches of several samples, until the event that it returns is set."""
    released = threading.Event()
    predict = served_model.tail.predict

    def predict_when_released(features, **options):
        assert len(features) == 1 or released.wait(60)
        return predict(features, **options)

    def block(server):
        monkeypatch.setattr(served_model.tail, "predict", predict_when_released)
        server.stack.callback(released.set)
        return released

    return block


def test_stalled_clients_do_not_block_another_and_revoke_aborts_their_calls(start_server, served_model, caplog):
    server = start_server()
    calls = {f"stalled-{index}": server.stall_calls(f"stalled-{index}", 16) for index in range(16)}
    wait_until(lambda: server.get_metric("salt_open_calls") == 256)
    stub = rpc.TailStub(server.open_channel())
    metadata = server.create_client_metadata("good")
    assert stub.Forward(create_request(served_model, 1), metadata=metadata).logits.shape == [1, 10]

    revoked_calls = calls.pop("stalled-3")
    revoke_token(server.state_directory, "stalled-3")
    assert {call.exception(20).code() for call in revoked_calls} == {Status.UNAUTHENTICATED}
    assert "Aborted 16 calls of stalled-3" in caplog.text
    assert not any(call.done() for client_calls in calls.values() for call in client_calls)

    server.stall_calls("another", 16)
    wait_until(lambda: server.get_metric("salt_open_calls") == 256)
    wait_until(lambda: server.get_metric("salt_queue_bytes") < MIB)
    good_calls = [stub.Forward.future(create_request(served_model, 8), metadata=metadata) for _ in range(16)]
    assert {call.code() for call in good_calls} == {Status.OK}


def test_stalled_transfers_time_out_and_the_log_names_every_client(start_server, served_model, caplog):
    server = start_server(stall_timeout_seconds=0.5)
    calls = [call for index in range(3) for call in server.stall_calls(f"silent-{index}", 16)]
    calls += server.stall_calls(
        "reflecting", 1, method="/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    )
    proxy = server.stack.enter_context(TruncatingProxy(server.address, MIB // 2))
    stub = rpc.TailStub(server.open_channel(address=proxy.address))
    calls.append(
        stub.Forward.future(
            create_request(served_model, SAMPLES_PER_MIB), metadata=server.create_client_metadata("truncated")
        )
    )
    assert {call.exception(20).code() for call in calls} == {Status.DEADLINE_EXCEEDED}

    channel = server.open_channel(("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))
    request = pb.FetchHeadRequest(fingerprint=served_model.description.fingerprint).SerializeToString()
    unread_call = channel.unary_stream("/salt.v1.Tail/FetchHead")(
        request, metadata=server.create_client_metadata("not-reading")
    )
    wait_until(lambda: "not-reading" in caplog.text)
    with pytest.raises(grpc.RpcError):
        next(unread_call)
    for client_id in ("silent-0", "silent-1", "silent-2", "reflecting", "truncated", "not-reading"):
        assert f"calls of {client_id}. The transfer stalled" in caplog.text
    wait_until(lambda: server.get_metric("salt_open_calls") == server.get_metric("salt_queue_bytes") == 0)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_slow_upload_outlasts_the_stall_timeout(start_server, served_model):
    server = start_server(stall_timeout_seconds=1)
    transport = GrpcTransport(server.address, pace=0.1, retry_timeout=0)
    server.stack.callback(transport.close)
    response = transport.call("Forward", create_request(served_model, 4), CallMetrics())  # takes 2.6 s
    assert response.logits.shape == [4, 10]


def test_full_queue_admits_another_client_and_revoke_aborts_queued_calls(start_server, block_training, served_model):
    server = start_server()
    released = block_training(server)
    stub = rpc.TailStub(server.open_channel())
    tokens = [server.create_client_metadata(f"training-{index}") for index in range(16)]
    calls = [
        stub.Forward.future(create_request(served_model, 2), metadata=token) for token in tokens for _ in range(16)
    ]
    wait_until(lambda: server.get_metric("salt_open_calls") == 256)
    assert stub.Forward(
        create_request(served_model, 1), metadata=server.create_client_metadata("good")
    ).logits.shape == [1, 10]

    revoke_token(server.state_directory, "training-0")
    assert {call.exception(20).code() for call in calls[:16]} == {Status.UNAUTHENTICATED}
    released.set()
    assert {call.code() for call in calls[16:]} == {Status.OK}


def test_queue_holds_at_most_its_default_byte_budget(start_server, block_training, served_model):
    server = start_server()
    block_training(server)
    forward = server.open_channel().unary_unary(FORWARD_METHOD)
    content = create_request(served_model, 8 * SAMPLES_PER_MIB).SerializeToString()
    tokens = [server.create_client_metadata(f"training-{index}") for index in range(9)]
    calls = []
    while len(calls) < 130 and not (calls and calls[-1].done()):
        calls.append(forward.future(content, metadata=tokens[len(calls) // 16]))
        if len(calls) % 8 == 0:  # uploads that lag behind would be evicted together
            wait_until(lambda: calls[-1].done() or server.get_metric("salt_queue_bytes") >= 8 * MIB * (len(calls) - 2))
    wait_until(lambda: any(call.done() for call in calls))
    assert all("queue" in call.details() for call in calls if call.done())
    wait_until(lambda: 700 * MIB < server.get_metric("salt_queue_bytes") <= 768 * MIB)
    assert forward(create_request(served_model, 1).SerializeToString(), metadata=server.create_client_metadata("good"))
    for call in calls:
        call.cancel()
    wait_until(lambda: server.get_metric("salt_queue_bytes") == 0)


def test_incomplete_uploads_count_toward_the_budget_and_are_evicted(start_server, served_model, caplog):
    server = start_server(queue_bytes=16 * MIB)
    empty_calls = server.stall_calls("silent", 16)
    proxy = server.stack.enter_context(TruncatingProxy(server.address, 5 * MIB))
    request = create_request(served_model, 6 * SAMPLES_PER_MIB)
    calls = [
        rpc.TailStub(server.open_channel(address=proxy.address)).Forward.future(
            request, metadata=server.create_client_metadata(f"truncated-{index}")
        )
        for index in range(4)
    ]
    wait_until(lambda: sum(call.done() for call in calls) == 2)
    wait_until(lambda: 9 * MIB < server.get_metric("salt_queue_bytes") < 11 * MIB)
    assert [call.code() for call in calls if call.done()] == [Status.RESOURCE_EXHAUSTED] * 2
    assert "calls of truncated-" in caplog.text
    assert not any(call.done() for call in empty_calls)
    response = rpc.TailStub(server.open_channel()).Forward(request, metadata=server.create_client_metadata("good"))
    assert response.logits.shape == [6 * SAMPLES_PER_MIB, 10]


def test_repeated_fields_that_expand_when_parsed_are_rejected(start_server, served_model):
    forward = start_server().open_channel().unary_unary(FORWARD_METHOD)
    request = create_request(served_model, 1)
    request.features.MergeFromString(pb.Tensor(drops=[{}]).SerializeToString() * 100_000)
    call = forward.future(request.SerializeToString())
    assert call.code() == Status.RESOURCE_EXHAUSTED
    assert "65,536 bytes" in call.details()


def test_health_check_without_a_message_times_out(start_server):
    with open_stalled_calls(start_server().open_channel(), 1, method="/grpc.health.v1.Health/Check") as (call,):
        assert call.exception(20).code() == Status.DEADLINE_EXCEEDED


def test_file_limit_is_raised_and_connections_beyond_it_are_refused(model_directory, tmp_path):
    listen = find_free_address()
    health = find_free_address()
    arguments = ["serve", "--model", model_directory, "--device", "cpu", "--listen", listen, "--health", health]
    stdout_path = tmp_path / "stdout"
    stderr_path = tmp_path / "stderr"
    process = FORK_CONTEXT.Process(
        target=run_with_file_limit,
        args=((128, 300), [stdout_path, stderr_path], "salt-server", arguments, dict(os.environ)),
    )
    process.start()
    with ExitStack() as stack:
        stack.callback(process.kill)
        wait_until(lambda: stdout_path.exists() and "ready on" in stdout_path.read_text(), timeout=200)
        server_address = ("127.0.0.1", Address.parse(listen).port)
        with ExitStack() as sockets:
            for _ in range(150):
                sockets.enter_context(socket.create_connection(server_address, timeout=10))
            transport = GrpcTransport(listen)
            stack.callback(transport.close)
            for _ in range(200):
                sockets.enter_context(socket.create_connection(server_address, timeout=10))
            with pytest.raises(SaltError, match="connection limit"):
                GrpcTransport(listen)
            with grpc.insecure_channel(health) as channel:
                assert HealthStub(channel).Check(HealthCheckRequest(), timeout=10).status == HealthCheckResponse.SERVING
            assert transport.fetch_head()
            wait_until(lambda: "hard limit of 300 open files" in stderr_path.read_text())
        wait_until(lambda: psutil.Process(process.pid).num_fds() < 100)
        GrpcTransport(listen).close()


def test_rejection_expires_although_the_client_keeps_calling(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("salt_server.auth.admission.time", clock)
    admission = AdmissionController(None, always_authenticate=False, rate=1e6, max_bytes=100 * MIB)
    admission.record_rejection("camera", 8 * MIB)
    for seconds in range(0, 30, 5):
        clock.now = seconds
        admission.acquire_slot("camera")
        admission.release_slot("camera")
    admission.acquire_slot("trainer")
    admission.reserve_bytes("trainer", 74 * MIB)
    admission.acquire_slot("camera")
    assert admission.open_call_count == 2


def test_queue_is_congested_when_over_half_full_by_count_or_bytes():
    admission = AdmissionController(None, always_authenticate=False, rate=1e6, max_bytes=100 * MIB)
    admission.acquire_slot("trainer")
    assert not admission.is_congested()
    admission.reserve_bytes("trainer", 40 * MIB)
    assert admission.is_congested()
    admission.release_bytes("trainer", 40 * MIB)
    for index in range(MAX_QUEUED_CALLS // 2):
        assert not admission.is_congested()
        admission.acquire_slot(f"client-{index}")
    assert admission.is_congested()
    admission.upload_count = admission.open_call_count
    assert not admission.is_congested()


@pytest.mark.parametrize(
    ("is_predicting", "is_congested", "batch_seconds", "expected_sleep_seconds"),
    [
        (True, True, 0.125, 0.125),
        (True, True, 0.375, 0.125),  # predictions count as stopped at 0.5 s
        (True, False, 0.125, 0),
        (False, True, 0.125, 0),
    ],
)
def test_training_is_throttled_only_during_predictions_with_a_congested_queue(
    served_model, monkeypatch, is_predicting, is_congested, batch_seconds, expected_sleep_seconds
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, perf_counter=lambda: clock.now)

    def advance_clock(seconds):
        clock.now += seconds

    clock.sleep = advance_clock
    monkeypatch.setattr("salt_server.scheduling.scheduler.time", clock)
    monkeypatch.setattr("salt_server.scheduling.scheduler.TRAINING_WORKER_COUNT", 1)
    scheduler = Scheduler(1, Telemetry(), lambda: is_congested)
    split = ServedSplit("layer1", (32, 8, 8), 1, served_model.tail)

    async def submit_calls():
        if is_predicting:
            features = QuantizedBatch.wrap(np.ones((1, *split.feature_shape), np.float32))
            await scheduler.predict("camera", Prediction(Route(split), features, exact=True), CallMetrics())
        await scheduler.submit("trainer", lambda: advance_clock(batch_seconds), CallMetrics())

    try:
        asyncio.run(submit_calls())
    finally:
        scheduler.close()
    assert clock.now - batch_seconds == expected_sleep_seconds
