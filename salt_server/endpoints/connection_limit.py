"""Keeps the number of connections below the process's limit on open files."""

import contextlib
import logging
import resource
import time

from salt_common.utils.tcp import list_descriptors
from salt_server.limits import MAX_CONNECTIONS

log = logging.getLogger(__name__)

_RESERVED_DESCRIPTORS = 64  # for the health and metrics ports, the token store and gRPC itself
_WARNING_INTERVAL_SECONDS = 60.0


class ConnectionLimit:
    """Increases the soft limit on open files as far as needed and allowed.

    Attributes:
        max_connections: The number of connections that fit in the new limit.
    """

    def __init__(self) -> None:
        self._base_descriptor_count = len(list_descriptors())
        reserved_count = self._base_descriptor_count + _RESERVED_DESCRIPTORS
        # Twice the count, because old connections drain alongside new ones after a certificate renewal.
        self._file_limit = _increase_file_limit(2 * MAX_CONNECTIONS)
        self._next_warning_time = 0.0
        self.max_connections = max(min(MAX_CONNECTIONS, self._file_limit - reserved_count), 1)

    def warn_if_reached(self) -> None:
        """Log a warning at most once per minute while the limit is reached, since gRPC enforces it silently."""
        now = time.monotonic()
        if now < self._next_warning_time:
            return
        if len(list_descriptors()) - self._base_descriptor_count < self.max_connections:
            return
        self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
        remedy = "Add replicas or --workers"
        if self.max_connections < MAX_CONNECTIONS:
            remedy += f", or raise the hard limit of {self._file_limit} open files (ulimit -Hn)"
        log.warning(
            "Connections beyond %d are refused, and the server is at or near that count. %s.",
            self.max_connections,
            remedy,
        )


def _increase_file_limit(requested_limit: int) -> int:
    """Increase the soft limit on open files toward `requested_limit`, and return the resulting limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        requested_limit = min(requested_limit, hard_limit)
    if soft_limit == resource.RLIM_INFINITY:
        return requested_limit
    if soft_limit < requested_limit:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (requested_limit, hard_limit))
            return requested_limit
    return soft_limit
