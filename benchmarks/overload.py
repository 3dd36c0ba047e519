"""The load generator of the fleet benchmark's overload scenario: a process of stalled and training clients."""

import math
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.synchronize import Event

import grpc
import numpy as np

from salt_common.codecs.base import Codec
from salt_common.protocol import tensors
from salt_common.protocol.credentials import Credentials
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.model_info import ModelInfo
from salt_common.protocol.status import RETRY_HEADER
from salt_server.limits import MAX_OPEN_CALLS_PER_CLIENT, QUEUE_BYTES
from tests.support.stalling import FORWARD_METHOD, TruncatingProxy, create_metadata, open_stalled_calls

_RAMP_UP_SECONDS = 5.0
_START_TIMEOUT_SECONDS = 120.0


@contextmanager
def run_overload(address: str, model_info: ModelInfo, clients: list[Credentials], message_bytes: int) -> Iterator[None]:
    """Generate load during the block: half of `clients` stall uploads, and half send batches up to `message_bytes`."""
    context = multiprocessing.get_context("spawn")
    started = context.Event()
    process = context.Process(target=_generate_load, args=(address, model_info, clients, message_bytes, started))
    process.start()
    try:
        if not started.wait(_START_TIMEOUT_SECONDS):
            raise TimeoutError(f"The load generator did not start within {_START_TIMEOUT_SECONDS:g} s.")
        time.sleep(_RAMP_UP_SECONDS)
        yield
        if not process.is_alive():
            raise RuntimeError(f"The load generator exited with status {process.exitcode}.")
    finally:
        process.kill()
        process.join()


def _generate_load(
    address: str, model_info: ModelInfo, clients: list[Credentials], message_bytes: int, started: Event
) -> None:
    os.nice(19)  # real clients do not use the server's cores
    sample_bytes = 4 * math.prod(model_info.feature_shape)
    batch_size = min(max(message_bytes // sample_bytes, 2), model_info.max_batch)  # one sample is a prediction
    features = np.random.default_rng(0).random((batch_size, *model_info.feature_shape), np.float32)
    request = pb.ForwardRequest(fingerprint=model_info.fingerprint, features=tensors.pack(features, Codec()))
    content = request.SerializeToString()
    stalled_clients = clients[: len(clients) // 2]
    training_clients = clients[len(clients) // 2 :]
    # Each call holds a copy of the message in this process, and twice the budget is enough to keep the queue full.
    calls_per_client = min(math.ceil(2 * QUEUE_BYTES / len(content) / len(training_clients)), MAX_OPEN_CALLS_PER_CLIENT)
    failed = threading.Event()

    def open_channel(target: str, credentials: Credentials) -> grpc.Channel:
        options = [("grpc.ssl_target_name_override", credentials.server_name), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(credentials.authority.encode()), options)

    def stall_uploads(credentials: Credentials) -> None:
        """Stall one upload at 90% and the others after their headers, and reopen them one second after they end."""
        metadata = create_metadata(credentials)
        while True:
            with ExitStack() as stack:
                proxy = stack.enter_context(TruncatingProxy(address, int(0.9 * len(content))))
                truncated_channel = stack.enter_context(open_channel(proxy.address, credentials))
                stack.callback(truncated_channel.unary_unary(FORWARD_METHOD).future(content, metadata=metadata).cancel)
                channel = stack.enter_context(open_channel(address, credentials))
                for call in stack.enter_context(open_stalled_calls(channel, MAX_OPEN_CALLS_PER_CLIENT - 1, metadata)):
                    call.exception()
            time.sleep(1)

    def send_batches(channel: grpc.Channel, credentials: Credentials) -> None:
        while True:
            try:
                channel.unary_unary(FORWARD_METHOD)(content, metadata=create_metadata(credentials))
            except grpc.RpcError as error:
                retry_after_ms = dict(error.trailing_metadata()).get(RETRY_HEADER)
                if retry_after_ms is None and error.code() != grpc.StatusCode.UNAVAILABLE:
                    failed.set()
                    raise
                time.sleep(int(retry_after_ms or 1000) / 1000)

    for credentials in stalled_clients:
        threading.Thread(target=stall_uploads, args=(credentials,), daemon=True).start()
    time.sleep(_RAMP_UP_SECONDS)
    for credentials in training_clients:
        channel = open_channel(address, credentials)
        for _ in range(calls_per_client):
            threading.Thread(target=send_batches, args=(channel, credentials), daemon=True).start()
    started.set()
    failed.wait()
