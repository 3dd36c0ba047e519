"""A server with many clients: dynamic batching, priority, fairness, limits and shutdown."""

import json
import os
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import salt_client
from salt_common.codecs.base import Codec
from salt_common.errors import ServerOverloadedError
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_server.app import Server
from salt_server.auth.admission import AdmissionController
from salt_server.config import ServerConfig
from salt_server.scheduling.fair_queue import FairQueue
from tests.support.commands import find_free_address, run_command, start_server_process, wait_until
from tests.support.malformed import malformed_calls

Status = grpc.StatusCode
FEATURES = np.random.default_rng(0).random((12, 1, 32, 8, 8), np.float32)


def create_request(served_model, features, **fields):
    tensor = pb.Tensor(shape=features.shape, codec=tensors.write_codec(Codec()), payload=features.tobytes())
    return pb.ForwardRequest(fingerprint=served_model.description.fingerprint, features=tensor, **fields)


class BlockingTail:
    """Wraps a tail's `predict`: records each batch size, and blocks batches of one sample until `released` is set."""

    def __init__(self, predict):
        self.original_predict = predict
        self.batch_sizes = []
        self.entered = threading.Event()
        self.released = threading.Event()

    def predict(self, features, **options):
        self.batch_sizes.append(len(features))
        self.entered.set()
        assert len(features) > 1 or self.released.wait(30)
        return self.original_predict(features, **options)


@pytest.fixture
def blocking_tail(served_model, monkeypatch):
    tail = BlockingTail(served_model.tail.predict)
    monkeypatch.setattr(served_model.tail, "predict", tail.predict)
    yield tail
    tail.released.set()


def get_open_call_count(server):
    text = urllib.request.urlopen(f"http://{server.metrics_address}/metrics").read().decode()
    return next(float(line.split()[1]) for line in text.splitlines() if line.startswith("salt_open_calls"))


def test_queued_predictions_form_a_batch_that_extreme_values_do_not_affect(served_model, blocking_tail):
    expected = blocking_tail.original_predict(FEATURES[:, 0], exact=True)
    expected_large = blocking_tail.original_predict(FEATURES[:2, 0] * 1e12, exact=True)[:1]
    with (
        Server(served_model, ServerConfig("127.0.0.1:0", metrics="127.0.0.1:0")) as server,
        grpc.insecure_channel(str(server.address)) as channel,
    ):
        stub = rpc.TailStub(channel)
        calls = [stub.Forward.future(create_request(served_model, FEATURES[0]))]
        assert blocking_tail.entered.wait(30)  # a single call starts immediately
        calls += [stub.Forward.future(create_request(served_model, features)) for features in FEATURES[1:]]
        large_call = stub.Forward.future(create_request(served_model, FEATURES[0] * 1e12))
        nan_call = stub.Forward.future(create_request(served_model, FEATURES[0] * np.nan))
        assert nan_call.code() == Status.INVALID_ARGUMENT
        batch_response = stub.Forward(create_request(served_model, FEATURES[:3, 0]))  # batches do not starve
        assert batch_response.logits.shape == [3, 10]
        wait_until(lambda: get_open_call_count(server) == 13)
        blocking_tail.released.set()
        actual = np.concatenate([tensors.unpack(call.result().logits, [10], 1) for call in calls])
        actual_large = tensors.unpack(large_call.result().logits, [10], 1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(actual_large, expected_large, atol=1e-4 * np.abs(expected_large).max())
    assert 12 in blocking_tail.batch_sizes


def test_predictions_do_not_wait_for_training(served_model, blocking_tail, address, monkeypatch):
    expected = blocking_tail.original_predict(FEATURES[1], exact=True)
    with grpc.insecure_channel(address) as channel:
        stub = rpc.TailStub(channel)
        training_request = create_request(served_model, FEATURES[0], deterministic=True)
        training_calls = [stub.Forward.future(training_request) for _ in range(4)]
        wait_until(lambda: len(blocking_tail.batch_sizes) == 2)
        monkeypatch.setattr(served_model.tail, "predict", blocking_tail.original_predict)
        logits = stub.Forward(create_request(served_model, FEATURES[1]), timeout=20).logits
        np.testing.assert_allclose(tensors.unpack(logits, [10], 1), expected, atol=1e-4)
        assert not any(call.done() for call in training_calls)
        blocking_tail.released.set()
        assert {call.code() for call in training_calls} == {Status.OK}


def test_fair_queue_serves_clients_round_robin():
    queue = FairQueue()
    for item in ["a1", "a2", "a3", "a4", "b1", "c1", "b2"]:
        queue.put(item[0], item, max_batch_size=32)
    queue.close()
    assert [queue.get_batch() for _ in range(3)] == [["a1", "b1", "c1", "a2", "b2", "a3"], ["a4"], []]


def test_second_worker_takes_only_a_full_batch():
    queue = FairQueue()
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(queue.get_batch, wait_until_full=True)
        for item in "abc":
            time.sleep(0.02)
            queue.put(item, item, max_batch_size=3)
        assert batch.result(10) == ["a", "b", "c"]


def test_open_calls_are_limited_per_client_and_in_total():
    admission = AdmissionController(None, always_authenticate=False, rate=1e6)
    for client_index in range(16):
        for _ in range(16):
            admission.acquire_slot(str(client_index))
        with pytest.raises(ServerOverloadedError, match="16 calls open"):
            admission.acquire_slot(str(client_index))
    for _ in range(4):
        admission.acquire_slot("late")
    with pytest.raises(ServerOverloadedError, match="queue of 256"):
        admission.acquire_slot("late")
    for _ in range(5):
        admission.release_slot("0")
    admission.acquire_slot("late")
    for index in range(4096 - 256):
        admission.acquire_slot(f"single-{index}")
    with pytest.raises(ServerOverloadedError, match="4096 calls open"):
        admission.acquire_slot("last")


def test_rate_limit_is_per_client_and_the_client_retries(served_model, caplog):
    with Server(served_model, ServerConfig("127.0.0.1:0", rate=2)) as server:
        with (
            salt_client.connect(str(server.address), retry_timeout=0) as no_retry_model,
            pytest.raises(ServerOverloadedError, match="2 calls per second"),
        ):
            [no_retry_model.tail_client.compute_logits(FEATURES[0]) for _ in range(200)]
        with salt_client.connect(str(server.address)) as retrying_model, ThreadPoolExecutor(5) as pool:
            assert len(list(pool.map(retrying_model.tail_client.compute_logits, FEATURES[:5]))) == 5
    assert "is busy" in caplog.text


def test_malformed_calls_get_client_error_statuses(served_model):
    config = ServerConfig("127.0.0.1:0", rate=1e6)
    with Server(served_model, config) as server, grpc.insecure_channel(str(server.address)) as channel:
        status_counts = malformed_calls(channel, served_model.description, count=1500)
        assert rpc.TailStub(channel).Forward(create_request(served_model, FEATURES[0])).logits.shape == [1, 10]
    assert status_counts.keys() - {"OK"} == {
        "INVALID_ARGUMENT",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "NOT_FOUND",
    }


def test_reflection_lists_the_tail_service(address):
    with grpc.insecure_channel(address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "salt.v1.Tail" in database.get_services()
        assert len(database.FindFileContainingSymbol("salt.v1.Tail").service[0].method) == 7


def test_close_drains_open_calls_and_reports_not_serving(served_model, blocking_tail):
    server = Server(served_model, ServerConfig("127.0.0.1:0", health="127.0.0.1:0"))
    with grpc.insecure_channel(str(server.address)) as channel, ThreadPoolExecutor() as pool:
        call = rpc.TailStub(channel).Forward.future(create_request(served_model, FEATURES[0]))
        assert blocking_tail.entered.wait(30)
        close_future = pool.submit(server.close)
        assert server._draining.wait(30)
        with grpc.insecure_channel(str(server.health_address)) as health_channel:
            assert HealthStub(health_channel).Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
        assert not close_future.done()
        blocking_tail.released.set()
        assert call.code() == Status.OK


def test_tls_server_has_plaintext_health_and_metrics_and_drains_on_sigterm(full_model, tmp_path):
    health_address = find_free_address()
    metrics_address = find_free_address()
    options = ("--secure", "--state", tmp_path, "--health", health_address, "--metrics", metrics_address)
    with start_server_process(*options, stderr=subprocess.PIPE) as process:
        assert run_command("salt-server", "health", "--health", health_address).returncode == 0
        with grpc.insecure_channel(health_address) as channel, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            rpc.TailStub(channel).Describe(pb.DescribeRequest())
        tls_credentials = grpc.ssl_channel_credentials((tmp_path / "tls.crt").read_bytes())
        channel_options = [("grpc.ssl_target_name_override", "salt-server")]
        with grpc.secure_channel(process.address, tls_credentials, channel_options) as channel:
            assert rpc.TailStub(channel).Describe.future(pb.DescribeRequest()).code() == Status.UNAUTHENTICATED
        text = urllib.request.urlopen(f"http://{metrics_address}/metrics").read().decode()
        worker_thread = next(thread for thread in psutil.Process(process.pid).threads() if thread.id != process.pid)
        os.kill(worker_thread.id, signal.SIGTERM)  # the kernel may deliver a process's signal to any of its threads
        assert process.wait(30) == 0
        lines = [json.loads(line) for line in process.stderr]
    assert 'salt_calls_total{method="Describe",model="",status="UNAUTHENTICATED",version=""} 1.0' in text
    assert [line.get("status", line["message"]) for line in lines[-3:]] == ["Ready.", "UNAUTHENTICATED", "Draining."]


def test_concurrent_handshakes_do_not_crash_the_server(full_model, tmp_path):
    options = [("grpc.ssl_target_name_override", "salt-server"), ("grpc.use_local_subchannel_pool", 1)]
    with start_server_process("--secure", "--state", tmp_path) as process:
        tls_credentials = grpc.ssl_channel_credentials((tmp_path / "tls.crt").read_bytes())
        for _ in range(20):
            with ExitStack() as stack:
                channels = [
                    stack.enter_context(grpc.secure_channel(process.address, tls_credentials, options))
                    for _ in range(64)
                ]
                calls = [HealthStub(channel).Check.future(HealthCheckRequest(), timeout=60) for channel in channels]
                assert {call.code() for call in calls} == {Status.OK}
