"""A loopback UDP relay for one client, which drops, reorders and rate-limits real packets."""

import select
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress

from salt_common.protocol.address import Address


class RelayDirection:
    """A link with a drop-tail queue. `filter_packet` maps each received packet to a list of packets to forward."""

    def __init__(self, filter_packet):
        self.filter_packet = filter_packet or (lambda packet: [packet])
        self.bits_per_second = float("inf")
        self.queue_bytes = float("inf")
        self._queue = deque()

    def enqueue_packet(self, received_packet):
        """Filter a packet, and queue each result that fits in `queue_bytes`."""
        for packet in self.filter_packet(received_packet):
            if sum(len(queued) for _, queued in self._queue) + len(packet) <= self.queue_bytes:
                start_time = max(time.monotonic(), self._queue[-1][0] if self._queue else 0)
                self._queue.append((start_time + 8 * len(packet) / self.bits_per_second, packet))

    def pop_due_packets(self):
        """Yield the packets whose transmission has finished."""
        while self._queue and self._queue[0][0] <= time.monotonic():
            yield self._queue.popleft()[1]

    def get_wait_seconds(self):
        """Return the time until the next packet is due, or a polling interval if the queue is empty."""
        return max(self._queue[0][0] - time.monotonic(), 0) if self._queue else 0.02


class UdpRelay:
    """A relay whose `upstream` carries the client's packets, and whose `downstream` carries the server's."""

    def __init__(self, filter_upstream=None, filter_downstream=None):
        self.upstream = RelayDirection(filter_upstream)
        self.downstream = RelayDirection(filter_downstream)

    @contextmanager
    def forward_to(self, target):
        """Relay from `self.address` to `target` until the context exits."""
        with socket.socket(type=socket.SOCK_DGRAM) as relay_socket:
            relay_socket.bind(("127.0.0.1", 0))
            self.address = Address(*relay_socket.getsockname())
            stop_event = threading.Event()
            thread = threading.Thread(target=self._relay, args=(relay_socket, (target.host, target.port), stop_event))
            thread.start()
            try:
                yield
            finally:
                stop_event.set()
                thread.join()

    def _relay(self, relay_socket, server_address, stop_event):
        client_address = None
        while not stop_event.is_set():
            timeout = min(self.upstream.get_wait_seconds(), self.downstream.get_wait_seconds())
            with suppress(ConnectionRefusedError):
                if select.select([relay_socket], [], [], timeout)[0]:
                    packet, source = relay_socket.recvfrom(2048)
                    if source == server_address:
                        self.downstream.enqueue_packet(packet)
                    else:
                        client_address = source
                        self.upstream.enqueue_packet(packet)
                for direction, destination in ((self.upstream, server_address), (self.downstream, client_address)):
                    for packet in direction.pop_due_packets():
                        relay_socket.sendto(packet, destination)
