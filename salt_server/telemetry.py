"""Prometheus metrics and JSON logs."""

import json
import logging
import time
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from salt_common.protocol.model_info import ModelVersion
from salt_server.rate_limiter import RateLimiter

log = logging.getLogger(__name__)

_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)
_MODEL_LABELS = ("model", "version")


class Telemetry:
    """Records the outcome of each call. No metric has a client label, since a fleet would create too many series.

    Attributes:
        registry: The metrics of this process.
        exported_registry: The metrics that the metrics port serves. With several workers, it merges their registries.
    """

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.exported_registry = registry
        self._call_count = Counter(
            "salt_calls", "Completed calls.", ["method", "status", *_MODEL_LABELS], registry=registry
        )
        self._call_seconds = Histogram(
            "salt_call_seconds",
            "Time to respond.",
            ["method", *_MODEL_LABELS],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self.dynamic_batch_size = Histogram(
            "salt_shared_batch", "Predictions per dynamic batch.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )
        self.open_call_count = Gauge("salt_open_calls", "Calls that are queued or running.", registry=registry)
        self.queue_bytes = Gauge("salt_queue_bytes", "Bytes queued or in transfer.", registry=registry)
        self.graph_cache_bytes = Gauge("salt_ticket_bytes", "Bytes of cached autograd graphs.", registry=registry)
        self.decoder_cache_bytes = Gauge("salt_decoder_bytes", "Bytes of cached decoders.", registry=registry)
        self._served_models = Gauge("salt_model_served", "1 for each served version.", _MODEL_LABELS, registry=registry)
        self.is_config_current = Gauge("salt_config_current", "0 after a rejected --config.", registry=registry)
        self.is_ledger_available = Gauge("salt_ledger_available", "0 during a database outage.", registry=registry)
        self.unstored_samples = Gauge("salt_unstored_samples", "Samples that the ledger lacks.", registry=registry)
        # A flood of invalid calls must not fill the disk, or displace the log lines about aborted calls.
        self._failure_log_limiter = RateLimiter(rate=1, burst=30)
        self._abort_log_limiter = RateLimiter(rate=10, burst=300)

    def set_served_versions(self, versions: Iterable[ModelVersion]) -> None:
        """Replace the series of `salt_model_served`."""
        self._served_models.clear()
        for version in versions:
            self._served_models.labels(version.name, version.version).set(1)

    def count_call(self, method: str, status: str, version: ModelVersion) -> None:
        """Count a call that has finished with the gRPC status named `status`. `version` is never a client's text."""
        self._call_count.labels(method, status, version.name, version.version).inc()

    def record_success(self, method: str, seconds: float, version: ModelVersion) -> None:
        """Count a successful call, and record its duration."""
        self.count_call(method, "OK", version)
        self._call_seconds.labels(method, version.name, version.version).observe(seconds)

    def log_failure(self, reason: str, fields: Mapping[str, object]) -> None:
        """Log a failed call, at a limited rate."""
        if self._failure_log_limiter.try_acquire():
            log.warning("%s", reason, extra={"fields": fields})

    def log_aborted_calls(self, client_id: str | None, peer: str, request_ids: list[str], reason: str) -> None:
        """Log, at a limited rate, that the server has aborted open calls of one client."""
        if self._abort_log_limiter.try_acquire():
            call_count = len(request_ids)
            fields = {"device": client_id, "peer": peer, "calls": call_count, "request_ids": request_ids}
            log.warning("Aborted %d calls of %s. %s", call_count, client_id or peer, reason, extra={"fields": fields})


class JsonFormatter(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's time, level, message and traceback, and the keys of its `fields` attribute."""
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        entry = {"time": timestamp, "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= getattr(record, "fields", {})
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)
