"""Measures predictions over gRPC and as datagrams, on a shaped link that drops real packets."""

import json
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated
from unittest import mock

import numpy as np
import typer

import salt_client
from benchmarks.network import INTERFACE, SERVER_IP, Network, create_network
from benchmarks.processes import build_module_command, record_result, run_json_command, run_server
from salt_common.data.loading import load_dataset
from salt_common.errors import SaltError

DROP_RATES = (0.0, 0.1, 0.25, 0.5)
_LOSSY_GRPC_CLIENT_COUNT = 8  # each spends nearly all of its time waiting for TCP, so they do not slow each other
_MAX_ACKNOWLEDGEMENT_BYTES = 100
_ALL_PROTOCOLS = 3  # ETH_P_ALL

app = typer.Typer(add_completion=False)


class PredictionBenchmark:
    """Predicts `image_count` test images with one adapter, from the client's namespace."""

    def __init__(self, network: Network, server: str, adapter_directory: Path, data: str, image_count: int) -> None:
        self.network = network
        self.server = server
        self.adapter = salt_client.load_adapter(adapter_directory)
        dataset = load_dataset(data, self.adapter.classes)
        indices = np.random.default_rng(0).permutation(len(dataset.test))[:image_count]
        self.dataset = replace(dataset, test=dataset.test[indices])

    def measure_predictions(
        self, drop_rate: float, count: int, *, client_count: int = 1, datagram: bool = False
    ) -> tuple[dict, np.ndarray]:
        """Return the statistics of `count` predictions, and their labels, which are -1 for a failed request.

        Clients connect before the drops begin. A failed request counts with the time that it took.
        """
        labels = np.full(count, -1)
        seconds = np.zeros(count)
        indices = iter(range(count))

        def run_client(predictor: salt_client.Predictor) -> None:
            for index in indices:
                start = time.perf_counter()
                with suppress(SaltError):
                    labels[index] = self.dataset.classes.index(predictor(self.dataset.test.images[index]).label)
                seconds[index] = time.perf_counter() - start

        with ExitStack() as exit_stack:
            models = [
                exit_stack.enter_context(salt_client.connect(self.server, datagram=datagram))
                for _ in range(client_count)
            ]
            predictors = [salt_client.Predictor(model, self.adapter) for model in models]
            self.network.set_drop_rate(drop_rate)
            list(exit_stack.enter_context(ThreadPoolExecutor(client_count)).map(run_client, predictors))
            self.network.set_drop_rate(0)
        is_answered = labels >= 0
        statistics = {
            "predictions": count,
            "answered": float(is_answered.mean()),
            "accuracy": float((labels == self.dataset.test.labels[:count])[is_answered].mean()),
            **{f"p{rank}_ms": 1e3 * float(np.percentile(seconds, rank)) for rank in (50, 99)},
        }
        return statistics, labels

    def measure_simulated_accuracy(self, drop_rate: float, *, packets: bool) -> float:
        """Return the accuracy under the shim's drops, of whole packets or of single elements."""
        adapter = replace(self.adapter, channel=replace(self.adapter.channel, packets=packets))
        with salt_client.connect(self.server) as model:
            return salt_client.evaluate(model, self.dataset, adapter, loss_rate=drop_rate).accuracy

    def capture_packets(self) -> dict:
        """Count the packets of one prediction as they leave the device, without acknowledgements."""
        sizes = []
        with salt_client.connect(self.server, datagram=True) as model:
            predictor = salt_client.Predictor(model, self.adapter)
            predictor(self.dataset.test.images[0])
            with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS)) as capture_socket:
                capture_socket.bind((INTERFACE, 0))
                capture_socket.settimeout(0.2)
                predictor(self.dataset.test.images[1])
                with suppress(TimeoutError):
                    while True:
                        packet, source = capture_socket.recvfrom(65536)
                        if source[2] == socket.PACKET_OUTGOING and packet[9] == socket.IPPROTO_UDP:
                            sizes.append(len(packet))
        sizes = [size for size in sizes if size > _MAX_ACKNOWLEDGEMENT_BYTES]
        return {"packets": len(sizes), "bytes": sum(sizes), "largest": max(sizes)}


@app.command("measure", hidden=True)
def run_measurements(network: str, server: str, adapter: Path, data: str, count: int, out: Path) -> None:
    """Take the measurements. `run` starts this command in the client's namespace."""
    benchmark = PredictionBenchmark(Network(**json.loads(network)), server, adapter, data, 2 * count)
    record_result(out, "capture", benchmark.capture_packets())
    for drop_rate in DROP_RATES:
        result: dict = {
            "shim": {
                "elements": benchmark.measure_simulated_accuracy(drop_rate, packets=False),
                "packets": benchmark.measure_simulated_accuracy(drop_rate, packets=True),
            }
        }
        result["datagrams"], datagram_labels = benchmark.measure_predictions(drop_rate, 2 * count, datagram=True)
        if not drop_rate:
            result["gRPC"], grpc_labels = benchmark.measure_predictions(drop_rate, 2 * count)
            result["same_labels"] = float((datagram_labels == grpc_labels).mean())
        elif drop_rate < 0.5:  # at 0.5, TCP stalls for minutes
            result["gRPC"], _ = benchmark.measure_predictions(drop_rate, count, client_count=_LOSSY_GRPC_CLIENT_COUNT)
        with mock.patch("salt_common.protocol.quic.select_congestion_control", return_value="reno"):
            result["datagrams, Reno"], _ = benchmark.measure_predictions(drop_rate, count // 10, datagram=True)
        record_result(out, f"loss {drop_rate}", result)


@app.command("run")
def run_benchmark(
    model: Annotated[str, typer.Option(help="A CIFAR-10 model directory.")],
    data: str = "cifar10",
    classes: str = "airplane,automobile,bird,cat,deer",
    adapter: Annotated[Path | None, typer.Option(help="Default: train one epoch at a drop rate of 50%.")] = None,
    count: int = 1000,
    out: Path = Path("benchmarks/results/datagrams.json"),
) -> None:
    """Run the benchmark over TLS, with a token. Needs root, iproute2 and nftables."""
    serve = build_module_command("salt_server", "serve", "--model", model, "--split", "AfterBlock2", "--datagram")
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, SALT_CONFIG=directory),
        create_network(80) as network,
        run_server([*network.server, *serve, "--listen", f"{SERVER_IP}:0"]) as server,
    ):

        def run_client(*arguments: object) -> None:
            command = build_module_command("salt_client", *arguments, "--server", server, "--json")
            run_json_command([*network.client, *command])

        credentials = Path(directory, "device.json")
        credentials.write_bytes(subprocess.check_output(build_module_command("salt_server", "grant", "device")))
        run_client("login", credentials)
        if adapter is None:
            adapter = Path(directory, "adapter")
            options = ("--data", data, "--classes", classes, "--loss-rate", 0.5, "--packets", "--epochs", 1)
            run_client("train", *options, "--out", adapter)
        arguments = (json.dumps(asdict(network)), server, adapter, data, count, out)
        command = build_module_command("benchmarks.datagrams", "measure", *arguments)
        subprocess.run([*network.client, *command], check=True)


if __name__ == "__main__":
    app()
