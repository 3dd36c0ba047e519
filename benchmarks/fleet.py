"""Many clients on one server, over TLS on loopback. See docs/fleet.md."""

import asyncio
import itertools
import os
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import grpc
import numpy as np
import typer

import salt_client
from benchmarks.overload import run_overload
from benchmarks.processes import build_module_command, read_memory_mb, record_result, start_server_process
from salt_client.remote.tail_client import TailClient
from salt_client.transport.credential_store import store_credentials
from salt_client.transport.grpc import GrpcTransport
from salt_common.data.loading import load_dataset
from salt_common.protocol import tensors
from salt_common.protocol.credentials import Credentials
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.metrics import CallMetrics
from salt_server.auth.tokens import grant_token
from salt_server.config import get_state_directory
from salt_server.limits import QUEUE_BYTES
from tests.support.commands import find_free_address
from tests.support.malformed import malformed_calls
from tests.support.stalling import FORWARD_METHOD, create_metadata

CLIENT_COUNT = 64
_MEMORY_LIMIT_BYTES = 3 << 30
_QUEUE_MEMORY_BUDGET_BYTES = 3 * QUEUE_BYTES  # including gRPC's buffers and copies
_OVERLOAD_MESSAGE_BYTES = {"full by count": 512 << 10, "full by bytes": 4 << 20, "largest messages": QUEUE_BYTES}
_WARMUP_REQUEST_COUNT = 100
_TRAINING_BATCH_SIZE = 128
_TRAINING_PIPELINE_DEPTH = 4


@dataclass(frozen=True)
class Fleet:
    """A server process and its clients.

    Args:
        pid: The server's process ID.
        model: A connection to the server, with a separate token.
        clients: The credentials of each client.
        requests: Predictions, encoded in advance so that the clients use little of the server's two cores.
    """

    pid: int
    model: salt_client.SplitModel
    clients: list[Credentials]
    requests: list[bytes]

    @property
    def address(self) -> str:
        """The server's HOST:PORT."""
        return str(self.model.tail_client.transport.address)

    def send_requests(
        self, client_count: int, requests: list[bytes], pause_seconds: float = 0.0
    ) -> tuple[list[bytes], np.ndarray]:
        """Send `requests` from closed-loop clients, and return each response and its latency. Any error propagates."""
        responses = [b""] * len(requests)
        latencies = np.zeros(len(requests))
        request_indices = iter(range(len(requests)))

        async def run_client(credentials: Credentials) -> None:
            metadata = create_metadata(credentials)
            async with self._open_channel(credentials) as channel:
                forward = channel.unary_unary(FORWARD_METHOD)
                await channel.channel_ready()
                for index in request_indices:
                    start_time = time.perf_counter()
                    responses[index] = await forward(requests[index], metadata=metadata, timeout=60)
                    latencies[index] = time.perf_counter() - start_time
                    if pause_seconds:
                        await asyncio.sleep(pause_seconds)

        async def run_clients() -> None:
            await asyncio.gather(*map(run_client, self.clients[:client_count]))

        asyncio.run(run_clients())
        return responses, latencies

    def measure_latency(self) -> dict:
        """Return the p50 and p99 latency of one client's predictions, after a warm-up."""
        _, latencies = self.send_requests(1, self.requests + self.requests[:_WARMUP_REQUEST_COUNT], pause_seconds=0.005)
        latencies = latencies[_WARMUP_REQUEST_COUNT:]
        return {f"p{rank}_ms": 1e3 * float(np.percentile(latencies, rank)) for rank in (50, 99)}

    def read_cpu_seconds(self) -> float:
        """Return the server's user and system CPU time so far."""
        ticks = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def _open_channel(self, credentials: Credentials) -> grpc.aio.Channel:
        options = [("grpc.ssl_target_name_override", credentials.server_name), ("grpc.use_local_subchannel_pool", 1)]
        tls_credentials = grpc.ssl_channel_credentials(credentials.authority.encode())
        return grpc.aio.secure_channel(self.address, tls_credentials, options)


def build_serve_command(*options: object) -> list[str]:
    """Return the command line of a server on a free loopback port."""
    return build_module_command("salt_server", "serve", "--listen", "127.0.0.1:0", *options)


def compute_features(model: salt_client.SplitModel, data: str, image_count: int) -> np.ndarray:
    """Return the head's features for the first `image_count` training images."""
    return model.head(model.preprocess(load_dataset(data).train.images[:image_count])).numpy()


@contextmanager
def start_fleet(data: str, *server_options: object) -> Iterator[Fleet]:
    """Start a server with TLS, grant each client a token, and encode 1,000 predictions."""
    *clients, credentials = (
        grant_token(get_state_directory(), f"device-{index}", replace=True) for index in range(CLIENT_COUNT + 1)
    )
    with start_server_process(build_serve_command("--secure", *server_options)) as (pid, address):
        transport = GrpcTransport(address, credentials=credentials)
        store_credentials(transport.address, credentials)
        with salt_client.SplitModel(TailClient(transport, salt_client.Channel(), salt_client.COMPACT)) as model:
            requests = []
            for sample in compute_features(model, data, 1000):
                features = tensors.pack(sample[None], salt_client.COMPACT.prediction)
                request = pb.ForwardRequest(fingerprint=model.description.fingerprint, features=features)
                requests.append(request.SerializeToString())
            yield Fleet(pid, model, clients, requests)


def measure_batching(data: str, server_options: tuple[str, ...]) -> dict:
    """Measure the throughput of predictions with and without dynamic batching, and how many labels agree."""
    results = {}
    labels_by_run = []
    for name, batching_options in (("batched", ()), ("unbatched", ("--shared-batch", 1))):
        with start_fleet(data, *server_options, *batching_options) as fleet:
            fleet.send_requests(CLIENT_COUNT, fleet.requests)
            start_time = time.perf_counter()
            start_cpu_seconds = fleet.read_cpu_seconds()
            responses, _ = fleet.send_requests(CLIENT_COUNT, fleet.requests * 10)
            results[name] = {
                "per_second": len(responses) / (time.perf_counter() - start_time),
                "server_cpu_ms": 1e3 * (fleet.read_cpu_seconds() - start_cpu_seconds) / len(responses),
            }
            logits = (pb.ForwardResponse.FromString(response).logits for response in responses)
            labels_by_run.append([tensors.unpack(tensor, [len(fleet.model.classes)], 1).argmax() for tensor in logits])
    return results | {"same_labels": float(np.equal(*labels_by_run).mean())}


def measure_priority(data: str, server_options: tuple[str, ...]) -> dict:
    """Measure one client's latency while another trains. The batch is encoded once, to spare the server's cores."""
    stop_event = threading.Event()

    def run_training_steps(transport: GrpcTransport, batch: pb.Tensor) -> int:
        step_count = 0
        metrics = CallMetrics()
        labels = pb.Labels(values=[0] * _TRAINING_BATCH_SIZE)
        codec = tensors.write_codec(salt_client.COMPACT.gradient)
        while not stop_event.is_set():
            graph_id = transport.call("Forward", pb.ForwardRequest(features=batch, keep_graph=True), metrics).graph_id
            request = pb.BackwardRequest(graph_id=graph_id, labels=labels, gradient_codec=codec)
            transport.call("Backward", request, metrics)
            step_count += 1
        return step_count

    with start_fleet(data, *server_options) as fleet, ThreadPoolExecutor(_TRAINING_PIPELINE_DEPTH) as pool:
        transport = fleet.model.tail_client.transport
        batch = tensors.pack(compute_features(fleet.model, data, _TRAINING_BATCH_SIZE), salt_client.COMPACT.training)
        results = {"idle": fleet.measure_latency()}
        futures = [pool.submit(run_training_steps, transport, batch) for _ in range(_TRAINING_PIPELINE_DEPTH)]
        start_time = time.perf_counter()
        try:
            results["while another trains"] = fleet.measure_latency()
        finally:
            stop_event.set()
        sample_count = _TRAINING_BATCH_SIZE * sum(future.result() for future in futures)
        return results | {"trained_per_second": sample_count / (time.perf_counter() - start_time)}


def measure_overload(data: str, server_options: tuple[str, ...]) -> dict:
    """Measure one client's latency while 16 others stall 16 uploads each, and 16 more keep the queue full."""
    metrics_address = find_free_address()

    def read_queue_metrics() -> dict:
        lines = urllib.request.urlopen(f"http://{metrics_address}/metrics").read().decode().splitlines()
        samples = dict(line.rsplit(maxsplit=1) for line in lines if not line.startswith("#"))
        return {"open_calls": float(samples["salt_open_calls"]), "queue_mb": float(samples["salt_queue_bytes"]) / 1e6}

    with start_fleet(data, *server_options, "--metrics", metrics_address) as fleet:
        idle = fleet.measure_latency()
        idle_mb = read_memory_mb(fleet.pid, "VmRSS")
        results = {"idle": idle | {"memory_mb": idle_mb}, "budget_mb": idle_mb + _QUEUE_MEMORY_BUDGET_BYTES / 1e6}
        for name, message_bytes in _OVERLOAD_MESSAGE_BYTES.items():
            with run_overload(fleet.address, fleet.model.description, fleet.clients[1:33], message_bytes):
                result = fleet.measure_latency() | read_queue_metrics()
            results[name] = result | {"p99_ratio": result["p99_ms"] / idle["p99_ms"]}
        return results | {"peak_mb": read_memory_mb(fleet.pid, "VmHWM")}


def measure_malformed_calls(data: str, server_options: tuple[str, ...]) -> dict:
    """Count the statuses of 10,000 malformed calls to a server with a memory limit, and then make a valid call."""
    command = ["prlimit", f"--data={_MEMORY_LIMIT_BYTES}", *build_serve_command(*server_options, "--rate", "1e6")]
    with start_server_process(command) as (pid, address), salt_client.connect(address) as model:
        with grpc.insecure_channel(address) as channel:
            status_counts = malformed_calls(channel, model.description, 10_000)
        logits = model.tail_client.compute_logits(np.ones((1, *model.feature_shape), np.float32))
        return {
            "statuses": status_counts,
            "good_call": logits.shape,
            "memory_limit_mb": _MEMORY_LIMIT_BYTES / 1e6,
            "peak_mb": read_memory_mb(pid, "VmHWM"),
        }


def measure_memory_growth(data: str, server_options: tuple[str, ...]) -> dict:
    """Run 100,000 calls, always on the demo model. One in five caches a graph and never uses it."""
    keep_graph_field = pb.ForwardRequest(keep_graph=True).SerializeToString()  # concatenation merges messages
    with start_fleet("digits") as fleet:
        suffixes = itertools.cycle([keep_graph_field, b"", b"", b"", b""])
        requests = [request + suffix for request, suffix in zip(fleet.requests, suffixes, strict=False)]
        fleet.send_requests(CLIENT_COUNT, requests * 5)
        warm_mb = read_memory_mb(fleet.pid, "VmRSS")
        responses, _ = fleet.send_requests(CLIENT_COUNT, requests * 100)
        return {"calls": len(responses), "warm_mb": warm_mb, "final_mb": read_memory_mb(fleet.pid, "VmRSS")}


SCENARIOS = {
    "batching": measure_batching,
    "priority": measure_priority,
    "overload": measure_overload,
    "malformed": measure_malformed_calls,
    "soak": measure_memory_growth,
}


def main(
    model: Annotated[str | None, typer.Option(help="A CIFAR-10 model directory. Default: the demo model.")] = None,
    data: Annotated[str | None, typer.Option(help="Default: cifar10, or digits for the demo model.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(SCENARIOS)}.")] = None,
    out: Path = Path("benchmarks/results/fleet.json"),
) -> None:
    """Run the scenarios, and record each result when it finishes."""
    server_options = ("--model", model, "--split", "AfterBlock2") if model else ()
    data = data or ("cifar10" if model else "digits")
    with tempfile.TemporaryDirectory() as config_directory:
        os.environ["SALT_CONFIG"] = config_directory
        for name, measure in SCENARIOS.items():
            if not only or name in only:
                record_result(out, name, measure(data, server_options))


if __name__ == "__main__":
    typer.run(main)
