"""Maps gRPC's peer names to the TCP sockets that gRPC does not expose."""

import time

from salt_common.utils.tcp import TcpConnection, TcpCounters, list_connections
from salt_server.auth.peers import parse_peer

_MAX_SCAN_CPU_FRACTION = 0.1


class ConnectionTable:
    """A cache of this process's TCP connections, which `scan_counters` refreshes."""

    def __init__(self) -> None:
        self._connections: dict[tuple[str, int], TcpConnection] = {}
        self._next_scan_time = 0.0

    def read_counters(self, peer: str) -> TcpCounters | None:
        """Return the kernel's counters for `peer`, or None if its connection is unknown or closed."""
        connection = self._connections.get(parse_peer(peer))
        return connection.read_counters() if connection else None

    def scan_counters(self, peers: set[str], port: int) -> dict[str, TcpCounters]:
        """Return the available counters of `peers`, and scan for connections to `port` if any are missing.

        Call it off the event loop, which a scan of thousands of descriptors would delay.
        """
        counters_by_peer = self._read_known_counters(peers)
        if len(counters_by_peer) == len(peers) or time.monotonic() < self._next_scan_time:
            return counters_by_peer
        start_cpu_time = time.thread_time()
        self._connections = {
            (connection.peer_host, connection.peer_port): connection
            for connection in list_connections()
            if connection.local_port == port
        }
        self._next_scan_time = time.monotonic() + (time.thread_time() - start_cpu_time) / _MAX_SCAN_CPU_FRACTION
        return self._read_known_counters(peers)

    def shut_down(self, peer: str) -> None:
        """Shut down the connection to `peer`, if it is known."""
        connection = self._connections.get(parse_peer(peer))
        if connection is not None:
            connection.shut_down()

    def _read_known_counters(self, peers: set[str]) -> dict[str, TcpCounters]:
        counters_by_peer = {peer: self.read_counters(peer) for peer in peers}
        return {peer: counters for peer, counters in counters_by_peer.items() if counters is not None}
