"""Detects a dead link by its lack of progress. A ping's timeout cannot: the ping waits behind all buffered data."""

import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from salt_common.limits import MIN_TRANSFER_BYTES_PER_SECOND
from salt_common.utils.tcp import TcpConnection, TcpCounters, list_connections, list_descriptors

RESPONSE_TIMEOUT_SECONDS = 600.0

_PROXY_BYTES_PER_SECOND = 12_500  # a proxy acknowledges a request at once, and may then forward it this slowly
_CHECKS_PER_TIMEOUT = 6


class LinkWatchdog:
    """Calls `on_timeout` when open calls make no progress. Each timeout doubles the next, until a call succeeds.

    Args:
        peer_ports: The remote ports of the TCP connections that carry the calls.
        timeout_seconds: How long the link may be silent. Keepalive pings must be more frequent.
        on_timeout: Must make the open calls fail. It runs on the watchdog's thread.
    """

    def __init__(self, peer_ports: Collection[int], timeout_seconds: float, on_timeout: Callable[[], None]) -> None:
        self._peer_ports = peer_ports
        self._timeout_seconds = timeout_seconds
        self._on_timeout = on_timeout
        self._backoff_factor = 1
        self._calls: dict[int, tuple[float, Any]] = {}  # by thread, oldest first
        self._is_running = False
        self._lock = threading.Lock()

    def add_call(self, request: Any) -> None:
        """Register the current thread's call, whose protobuf message is `request`."""
        with self._lock:
            self._calls[threading.get_ident()] = (time.monotonic(), request)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._watch_calls, name="link watchdog", daemon=True).start()

    def remove_call(self, *, succeeded: bool) -> None:
        """Unregister the current thread's call."""
        with self._lock:
            self._calls.pop(threading.get_ident(), None)
            if succeeded:
                self._backoff_factor = 1

    def _watch_calls(self) -> None:
        interval = self._timeout_seconds / _CHECKS_PER_TIMEOUT
        progress = None
        while True:
            time.sleep(interval)
            with self._lock:
                calls = list(self._calls.values())
                if not calls:
                    self._is_running = False
                    return
            oldest_start_time = calls[0][0]
            if time.monotonic() - oldest_start_time < interval:
                continue
            if progress is None or progress.start_time != oldest_start_time:
                progress = _Progress(oldest_start_time)
            progress.update(
                [connection for connection in list_connections() if connection.peer_port in self._peer_ports]
            )
            if progress.has_timed_out(
                self._backoff_factor * self._timeout_seconds,
                self._backoff_factor * sum(request.ByteSize() for _, request in calls) / _PROXY_BYTES_PER_SECOND,
                self._backoff_factor * RESPONSE_TIMEOUT_SECONDS,
            ):
                self._backoff_factor *= 2
                self._on_timeout()


class _Progress:
    """The link's activity while one call is the oldest."""

    def __init__(self, start_time: float) -> None:
        self.start_time = start_time
        self._samples: dict[TcpConnection, tuple[float, TcpCounters]] = {}  # with the time of the last change
        self._last_activity_time = time.monotonic()
        self._window_start_time = start_time
        self._window_bytes = 0

    def update(self, connections: list[TcpConnection]) -> None:
        now = time.monotonic()
        samples = {}
        for connection in connections:
            if counters := connection.read_counters():
                change_time, previous = self._samples.get(connection, (now, counters))
                samples[connection] = (change_time if counters == previous else now, counters)
                self._window_bytes += counters.acknowledged_bytes - previous.acknowledged_bytes
                self._window_bytes += counters.received_bytes - previous.received_bytes
        self._samples = samples
        is_measurable = bool(samples) if connections else bool(list_descriptors())
        if not is_measurable or any(change_time == now for change_time, _ in samples.values()):
            self._last_activity_time = now
        if self._window_bytes >= MIN_TRANSFER_BYTES_PER_SECOND * RESPONSE_TIMEOUT_SECONDS:
            self._window_start_time = now
            self._window_bytes = 0

    def has_timed_out(self, silence_seconds: float, proxy_seconds: float, response_seconds: float) -> bool:
        now = time.monotonic()
        is_unacknowledged = any(
            counters.has_unacknowledged_data and now - change_time > silence_seconds
            for change_time, counters in self._samples.values()
        )
        is_silent = now - self._last_activity_time > silence_seconds + proxy_seconds
        answers_only_pings = now - self._window_start_time > response_seconds
        return is_unacknowledged or is_silent or answers_only_pings
