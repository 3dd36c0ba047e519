"""Wires the server's components together, binds its ports, and defines the shutdown order."""

import asyncio
import functools
import logging
import math
import socket
import sys
import threading
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import prometheus_client
import torch
import uvloop

from salt_common.errors import InputError
from salt_common.limits import MAX_DECODER_BYTES, MAX_ELEMENTS
from salt_common.nn.devices import configure_malloc, limit_torch_threads
from salt_common.protocol.address import Address
from salt_common.protocol.model_info import ModelInfo
from salt_server.accounting.database import Database
from salt_server.accounting.ledger import Ledger
from salt_server.accounting.meter import UsageMeter
from salt_server.auth.admission import AdmissionController
from salt_server.auth.certificates import load_quic_identity, watch_key_pair
from salt_server.auth.tokens import TokenAuthenticator
from salt_server.config import ServerConfig
from salt_server.endpoints.connection_limit import ConnectionLimit
from salt_server.endpoints.grpc import GrpcEndpoint
from salt_server.endpoints.health import create_health_handler
from salt_server.endpoints.listener import Listener
from salt_server.endpoints.middleware import Middleware
from salt_server.endpoints.quic_server import QuicEndpoint
from salt_server.endpoints.transfers import TransferMonitor
from salt_server.limits import MAX_METADATA_BYTES
from salt_server.runtime.repository import ModelRepository
from salt_server.runtime.served_model import ServedModel
from salt_server.runtime.split_builder import compute_max_batch
from salt_server.scheduling.decoder_cache import DecoderCache
from salt_server.scheduling.graph_cache import GraphCache
from salt_server.scheduling.scheduler import TRAINING_WORKER_COUNT, Scheduler
from salt_server.services.models import ModelRouter
from salt_server.services.tail import ForwardState, TailService
from salt_server.telemetry import Telemetry

log = logging.getLogger(__name__)

T = TypeVar("T")

_GRPC_OPTIONS = [
    ("grpc.compression_enabled_algorithms_bitset", 1),  # identity only: codecs compress, with a bounded output size
    ("grpc.http2.min_ping_interval_without_data_ms", 500),  # a client that pings more often is disconnected
    ("grpc.keepalive_time_ms", 60_000),
    # A ping waits behind a slow link's buffered data, so TransferMonitor aborts stalled calls instead.
    ("grpc.keepalive_timeout_ms", 3_600_000),
    ("grpc.http2.ping_timeout_ms", 3_600_000),
]
_MAX_HEALTH_REQUEST_BYTES = 1024
_UDP_RECEIVE_BUFFER_BYTES = 4 << 20
_DRAIN_TIMEOUT_SECONDS = 20.0
_MAINTENANCE_INTERVAL_SECONDS = 2.0
# With the default, a worker thread waits 5 ms for the event loop to release the GIL after each torch operation.
_GIL_SWITCH_INTERVAL_SECONDS = 2e-4


class Server:
    """Serves models on background threads, from construction until `close`.

    Args:
        source: One split model, or a repository, whose file is then watched.
        config: The ports, security mode and limits.
        telemetry: The receiver of the server's metrics.

    Attributes:
        address: The bound address of the gRPC endpoint.
        health_address: The bound address of the plaintext health endpoint, or None.
        metrics_address: The bound address of the metrics endpoint, or None.

    Raises:
        InputError: A port cannot be bound, or the certificate, the token store or the ledger is unusable.
    """

    def __init__(
        self,
        source: ServedModel | ModelRepository,
        config: ServerConfig | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        config = config or ServerConfig()
        self._config = config
        self._repository = source if isinstance(source, ModelRepository) else None
        descriptions = list_descriptions(source)
        self._telemetry = telemetry or Telemetry()
        self._get_key_pair = watch_key_pair(config.state_directory) if config.uses_tls else None
        self._admission = _create_admission_controller(config, descriptions)
        self._graph_cache: GraphCache[ForwardState] = GraphCache()
        self._decoder_cache = DecoderCache()
        self._draining = threading.Event()
        self._telemetry.open_call_count.set_function(lambda: self._admission.open_call_count)
        self._telemetry.graph_cache_bytes.set_function(lambda: self._graph_cache.total_bytes)
        self._telemetry.decoder_cache_bytes.set_function(lambda: self._decoder_cache.total_bytes)
        configure_malloc()
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)

        # Components stop in reverse order. The health endpoint and the transfer monitor must outlast the drain.
        with ExitStack() as self._exit_stack:
            self._after_drain = self._exit_stack.enter_context(ExitStack())
            self._middleware = Middleware(self._admission, self._start_meter(), self._telemetry)
            self._service = self._start_service()
            self._publish_models(_list_models(source))
            if config.worker_index == 0:
                config.validate()  # immediately before the bind, which SO_REUSEPORT allows on another server's port
            self.metrics_address = self._start_metrics_endpoint(config.metrics) if config.metrics else None
            self._connection_limit = ConnectionLimit()
            self.address = self._start_grpc_endpoint(descriptions[0])
            if config.datagram and config.worker_index == 0:
                self._start_quic_endpoint()
            self.health_address = self._start_health_endpoint(config.health) if config.health else None
            self._exit_stack = self._exit_stack.pop_all()
        self._log_ready(descriptions)
        threading.Thread(target=self._run_maintenance, daemon=True).start()
        if self._repository:
            arguments = (self._draining, self._publish_models)
            threading.Thread(target=self._repository.watch_file, args=arguments, name="reload", daemon=True).start()

    def close(self) -> None:
        """Stop accepting calls, and wait up to 20 s for the open ones to finish."""
        log.info("Draining.")
        self._draining.set()
        self._exit_stack.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_meter(self) -> UsageMeter:
        config = self._config
        meter = UsageMeter(Ledger(Database(config.ledger, config.state_directory)) if config.stores_usage else None)
        self._exit_stack.callback(meter.close)
        self._telemetry.is_ledger_available.set_function(lambda: meter.is_ledger_available)
        self._telemetry.unstored_samples.set_function(lambda: meter.unstored_sample_count)
        return meter

    def _start_service(self) -> TailService:
        inference_worker_count = min(torch.get_num_threads(), TRAINING_WORKER_COUNT)  # together they use all threads
        self._exit_stack.enter_context(limit_torch_threads(TRAINING_WORKER_COUNT))
        is_congested = self._admission.is_congested
        scheduler = Scheduler(self._config.shared_batch, self._telemetry, is_congested, inference_worker_count)
        self._exit_stack.callback(scheduler.close)
        repository = self._repository
        self._telemetry.is_config_current.set_function(lambda: repository is None or repository.is_current)
        models = ModelRouter(self._config.datagram, lambda: repository is not None and repository.is_loading)
        meter = self._middleware.meter
        return TailService(models, scheduler, self._graph_cache, self._decoder_cache, self._admission, meter)

    def _publish_models(self, models: Sequence[ServedModel]) -> None:
        _run_on_event_loop(self._service.replace_models(models))
        self._telemetry.set_served_versions(model.description.model_version for model in models)

    def _start_metrics_endpoint(self, listen: str) -> Address:
        address = Address.parse(listen)
        server, _ = prometheus_client.start_http_server(address.port, address.host, self._telemetry.exported_registry)
        self._exit_stack.callback(server.server_close)
        self._exit_stack.callback(server.shutdown)
        return replace(address, port=server.server_port)

    def _start_grpc_endpoint(self, model_info: ModelInfo) -> Address:
        config = self._config
        max_request_bytes = _compute_max_request_bytes(None if self._repository else model_info)
        monitor = TransferMonitor(self._admission, self._telemetry, max_request_bytes, config.stall_timeout_seconds)
        endpoint = GrpcEndpoint(self._service, self._middleware, monitor, config.server_id)
        handlers = [*endpoint.create_handlers(), create_health_handler(self._draining, monitor)]
        options = [
            *_GRPC_OPTIONS,
            ("grpc.max_receive_message_length", max_request_bytes),
            ("grpc.max_allowed_incoming_connections", self._connection_limit.max_connections),
            # With no grace period set, open calls finish on the old connection however long they take.
            ("grpc.max_connection_age_ms", int(1000 * config.max_connection_age_seconds)),
        ]
        listener = Listener(handlers, options, self._get_key_pair, reuse_port=config.workers > 1)
        address = _start_listener(listener, config.listen, self._exit_stack)
        monitor_future = asyncio.run_coroutine_threadsafe(monitor.run(address.port), _get_event_loop())
        self._after_drain.callback(monitor_future.cancel)
        return address

    def _start_quic_endpoint(self) -> None:
        get_identity = load_quic_identity(self._config.state_directory if self._config.uses_tls else None)

        async def bind_endpoint() -> QuicEndpoint:
            transport, endpoint = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: QuicEndpoint(self._service, self._middleware, get_identity),
                local_addr=(self.address.host, self.address.port),
            )
            udp_socket = transport.get_extra_info("socket")
            udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _UDP_RECEIVE_BUFFER_BYTES)
            return endpoint

        try:
            endpoint = _run_on_event_loop(bind_endpoint())
        except OSError as error:
            raise InputError(
                f"Cannot listen on {self.address} for datagrams. Choose another address with --listen."
            ) from error
        self._exit_stack.callback(lambda: _run_on_event_loop(endpoint.drain()))

    def _start_health_endpoint(self, listen: str) -> Address:
        options = [*_GRPC_OPTIONS, ("grpc.max_receive_message_length", _MAX_HEALTH_REQUEST_BYTES)]
        listener = Listener([create_health_handler(self._draining)], options)
        return _start_listener(listener, listen, self._after_drain)

    def _log_ready(self, descriptions: Sequence[ModelInfo]) -> None:
        fields = {
            "address": str(self.address),
            "tls": self._config.uses_tls,
            "max_connections": self._connection_limit.max_connections,
            "model": descriptions[0].model,
            "fingerprint": descriptions[0].fingerprint,
            "models": [str(description.model_version) for description in descriptions],
        }
        log.info("Ready.", extra={"fields": fields})

    def _run_maintenance(self) -> None:
        while not self._draining.wait(_MAINTENANCE_INTERVAL_SECONDS):
            self._connection_limit.warn_if_reached()
            self._graph_cache.evict_expired()
            self._admission.rate_limiter.evict_expired()


def list_descriptions(source: ServedModel | ModelRepository) -> list[ModelInfo]:
    """Return the metadata of each model of `source`."""
    return [model.description for model in _list_models(source)]


def _list_models(source: ServedModel | ModelRepository) -> list[ServedModel]:
    return source.models if isinstance(source, ModelRepository) else [source]


def _create_admission_controller(config: ServerConfig, descriptions: Sequence[ModelInfo]) -> AdmissionController:
    return AdmissionController(
        None if config.insecure else TokenAuthenticator(config.state_directory),
        always_authenticate=config.uses_tls,
        rate=config.rate,
        max_bytes=config.queue_bytes,
        sample_bytes=4 * min(math.prod(description.feature_shape) for description in descriptions),
    )


def _compute_max_request_bytes(model_info: ModelInfo | None) -> int:
    """Return the size of the largest `Backward` request: a decoder, and full float32 features and logit gradients.

    Without `model_info`, the size is that of any model, since gRPC's limit cannot change when one is added.
    """
    max_value_count = 2 * MAX_ELEMENTS
    if model_info:
        class_count = len(model_info.classes)
        max_value_count = max(
            compute_max_batch(split.feature_shape, class_count) * (math.prod(split.feature_shape) + class_count)
            for split in model_info.available_splits
        )
    return 4 * max_value_count + MAX_DECODER_BYTES + MAX_METADATA_BYTES


def _start_listener(listener: Listener, listen: str, exit_stack: ExitStack) -> Address:
    address = _run_on_event_loop(listener.start(Address.parse(listen)))
    exit_stack.callback(lambda: _run_on_event_loop(listener.stop(_DRAIN_TIMEOUT_SECONDS)))
    return address


def _run_on_event_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop()).result()


@functools.cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """Return the process's only event loop. gRPC wakes every loop for each event, and a second one logs errors."""
    # gRPC logs a traceback for each response whose connection closed before it was written.
    logging.getLogger("grpc._cython.cygrpc").addFilter(lambda record: "ExecuteBatchError" not in str(record.msg))
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="event-loop", daemon=True).start()
    return loop
