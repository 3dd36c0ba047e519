"""Runs a server as several processes on one port, since the GIL limits the call rate of one process.

Each worker is a complete replica, and the kernel assigns each connection to one of them. The main process is worker 0.
"""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import IO, Any

import torch
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from salt_common.errors import InputError, SaltError, ServerError
from salt_common.protocol.address import Address
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.console import configure_logging
from salt_server.app import Server, list_descriptions
from salt_server.config import ServerConfig
from salt_server.runtime.garbage_collection import collect_and_freeze
from salt_server.runtime.repository import ModelRepository
from salt_server.runtime.served_model import ServedModel
from salt_server.signals import shutdown_signal_waiter
from salt_server.telemetry import JsonFormatter, Telemetry

ModelLoader = Callable[[], ServedModel | ModelRepository]

_EXIT_TIMEOUT_SECONDS = 25.0  # above the server's drain timeout, and the last write to the ledger


@dataclass(frozen=True)
class RunningServer:
    """A server whose workers all accept calls.

    Args:
        descriptions: The metadata of each model at the start.
        address: The bound address of the gRPC endpoint.
        wait_for_shutdown: Blocks until a shutdown signal arrives. It raises ServerError if a worker fails.
    """

    descriptions: list[ModelInfo]
    address: Address
    wait_for_shutdown: Callable[[], None]


@contextmanager
def run_workers(load_models: ModelLoader, config: ServerConfig, *watched_files: IO) -> Iterator[RunningServer]:
    """Serve with `config.workers` processes, and drain all of them on exit. Call it on the main thread.

    Args:
        load_models: Called once in each process, so it must be picklable.
        config: The server's configuration.
        watched_files: Files whose end also shuts the server down.

    Raises:
        InputError: The workers loaded different models, or a port cannot be bound.
        ServerError: A worker exited during startup.
    """
    thread_count = max(torch.get_num_threads() // config.workers, 1)
    torch.set_num_threads(thread_count)
    children: list[_ChildWorker] = []
    with ExitStack() as exit_stack:
        for index in range(1, config.workers):
            children.append(_ChildWorker(index, load_models, thread_count))
            exit_stack.callback(children[-1].close)
        exit_stack.callback(_terminate_workers, children)
        source = load_models()  # before the children, so that a download, an export or an error happens once
        collect_and_freeze()
        descriptions = list_descriptions(source)
        if any(child_descriptions != descriptions for child_descriptions in _broadcast(children, lambda _: "load")):
            raise InputError("The workers loaded different models. Pass a --model whose weights are deterministic.")

        telemetry = Telemetry()
        collector = _WorkerMetricsCollector(telemetry.registry, children)
        if children:
            telemetry.exported_registry = CollectorRegistry()
            telemetry.exported_registry.register(collector)
        sentinels = [child.process.sentinel for child in children]
        wait_for_signal = exit_stack.enter_context(shutdown_signal_waiter(*watched_files, *sentinels))
        with collector.lock:  # a scrape must not use the pipes before the workers serve
            server = exit_stack.enter_context(Server(source, config, telemetry))
            exit_stack.callback(_terminate_workers, children)  # so that all workers drain concurrently
            child_config = replace(config, listen=str(server.address), health=None, metrics=None)
            _broadcast(children, lambda index: replace(child_config, worker_index=index))

        def wait_for_shutdown() -> None:
            wait_for_signal()
            _check_exit_statuses(children)

        yield RunningServer(descriptions, server.address, wait_for_shutdown)


class _ChildWorker:
    """The main process's handle to a child process. Each request on the pipe gets one response."""

    def __init__(self, index: int, load_models: ModelLoader, thread_count: int) -> None:
        context = multiprocessing.get_context("spawn")  # neither gRPC nor CUDA is fork-safe
        self.index = index
        self._connection, child_connection = context.Pipe()
        self.process = context.Process(target=_run_child_worker, args=(child_connection, load_models, thread_count))
        self.process.start()
        child_connection.close()

    def send_request(self, request: object) -> None:
        with suppress(OSError):  # receive_response reports the exit
            self._connection.send(request)

    def receive_response(self) -> Any:
        try:
            response = self._connection.recv()
        except (EOFError, OSError):
            self.process.join()
            raise self.create_exit_error() from None
        if isinstance(response, SaltError):
            raise response
        return response

    def create_exit_error(self) -> ServerError:
        return ServerError(
            f"Worker {self.index} exited with status {self.process.exitcode}. See the log, or lower --workers."
        )

    def close(self) -> None:
        self.process.join(_EXIT_TIMEOUT_SECONDS)
        self.process.kill()
        self._connection.close()


class _WorkerMetricsCollector(Collector):
    """Merges the metrics of all workers, and adds the label `worker`."""

    def __init__(self, registry: CollectorRegistry, children: list[_ChildWorker]) -> None:
        self._registry = registry
        self._children = children
        self.lock = threading.Lock()

    def collect(self) -> list[Metric]:
        with self.lock:
            metrics_by_worker = [self._registry.collect(), *_broadcast(self._children, lambda _: "metrics")]
        families: dict[str, Metric] = {}
        for index, metrics in enumerate(metrics_by_worker):
            for metric in metrics:
                family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                for sample in metric.samples:
                    family.add_sample(sample.name, sample.labels | {"worker": str(index)}, sample.value)
        return list(families.values())


def _broadcast(children: list[_ChildWorker], create_request: Callable[[int], object]) -> list[Any]:
    """Send `create_request(worker_index)` to each child, and return their responses."""
    for child in children:
        child.send_request(create_request(child.index))
    return [child.receive_response() for child in children]


def _terminate_workers(children: list[_ChildWorker]) -> None:
    for child in children:
        child.process.terminate()


def _check_exit_statuses(children: list[_ChildWorker]) -> None:
    exited_sentinels = multiprocessing.connection.wait([child.process.sentinel for child in children], timeout=0)
    for child in children:
        if child.process.sentinel in exited_sentinels:
            child.process.join()
            if child.process.exitcode:  # it is 0 if SIGTERM was sent to the process group
                raise child.create_exit_error()


def _run_child_worker(connection: Connection, load_models: ModelLoader, thread_count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C, and then sends SIGTERM
    configure_logging(JsonFormatter())
    logging.disable(logging.INFO)  # the main process logs the start and the drain
    torch.set_num_threads(thread_count)
    telemetry = Telemetry()

    def serve_metrics() -> None:
        with suppress(EOFError, OSError):
            while connection.recv():
                connection.send(list(telemetry.registry.collect()))
        os.kill(os.getpid(), signal.SIGTERM)  # the main process has exited

    with suppress(EOFError, ConnectionError):
        try:
            connection.recv()
            source = load_models()
            collect_and_freeze()
            connection.send(list_descriptions(source))
            config = connection.recv()
            with shutdown_signal_waiter() as wait_for_signal, Server(source, config, telemetry):
                connection.send("ready")
                threading.Thread(target=serve_metrics, daemon=True).start()
                wait_for_signal()
        except SaltError as error:
            connection.send(error)
