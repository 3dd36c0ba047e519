"""Reads the kernel's counters for this process's TCP connections.

gRPC reports nothing about a message until all of it has arrived, so only they distinguish slow transfers from stalls.
They need Linux 4.18 or later. Elsewhere no connection is found, and callers fall back to fixed timeouts.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# From struct tcp_info: unacked, bytes_acked, bytes_received, data_segs_in and delivered.
_TCP_INFO = struct.Struct("=24xI92xQQ16xI36xI")


@dataclass(frozen=True)
class TcpCounters:
    """A snapshot of one connection's counters.

    `segment_count` covers both directions. Unlike the byte counts, it also advances during loss recovery.
    """

    acknowledged_bytes: int
    received_bytes: int
    segment_count: int
    has_unacknowledged_data: bool


@dataclass(frozen=True)
class TcpConnection:
    """A reference to a socket that other code owns, and may close at any time."""

    descriptor: int
    local_port: int
    peer_host: str
    peer_port: int

    def read_counters(self) -> TcpCounters | None:
        """Return the counters, or None if the connection has closed or the kernel does not maintain them."""
        with suppress(OSError, struct.error), _borrow_socket(self.descriptor) as borrowed:
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            unacknowledged, acknowledged_bytes, received_bytes, segments_in, segments_out = _TCP_INFO.unpack(info)
            if (acknowledged_bytes or received_bytes) and _describe_socket(borrowed) == self:
                return TcpCounters(acknowledged_bytes, received_bytes, segments_in + segments_out, unacknowledged > 0)
        return None

    def shut_down(self) -> None:
        """Abort the connection. Its owner reads an end of file, and closes the descriptor."""
        with suppress(OSError), _borrow_socket(self.descriptor) as borrowed:
            if _describe_socket(borrowed) == self:
                borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # drops unsent data
                borrowed.shutdown(socket.SHUT_RDWR)


def list_descriptors() -> list[int]:
    """Return this process's open file descriptors."""
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]  # noqa: PTH208
    except OSError:
        return []


def list_connections() -> list[TcpConnection]:
    """Return this process's connected IP sockets."""
    connections = []
    for descriptor in list_descriptors():
        with suppress(OSError), _borrow_socket(descriptor) as borrowed:
            connection = _describe_socket(borrowed)
            if connection:
                connections.append(connection)
    return connections


def _describe_socket(borrowed: socket.socket) -> TcpConnection | None:
    if borrowed.family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host, port = borrowed.getpeername()[:2]
    return TcpConnection(borrowed.fileno(), borrowed.getsockname()[1], normalize_host(host), port)


def normalize_host(host: str) -> str:
    """Return an IP address without its zone, and without the prefix that maps IPv4 into IPv6."""
    return host.partition("%")[0].removeprefix("::ffff:")


@contextmanager
def _borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    # With SOCK_NONBLOCK, Python leaves the descriptor's blocking mode alone, whatever the default timeout is.
    borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
