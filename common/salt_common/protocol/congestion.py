"""Congestion control for links that lose packets without being congested. RFC 9221 requires it for datagrams."""

import math
from collections import deque
from collections.abc import Iterable

from aioquic.quic.congestion.base import K_INITIAL_WINDOW, K_MINIMUM_WINDOW, QuicCongestionControl
from aioquic.quic.packet_builder import QuicSentPacket

from salt_common.limits import MAX_PACKETS

MAX_QUEUE_SECONDS = 0.025
MAX_QUEUE_SECONDS_WITH_LOSS = 0.005

_RTT_SAMPLE_COUNT = 4  # as LEDBAT's filter (RFC 6817): one late acknowledgment is not a queue
_BASE_RTT_SECONDS = 10.0  # the lifetime of the minimum, since a route can change


class FixedWindow(QuicCongestionControl):
    """A constant window, for the server: it sends only responses, and `QuicSession` limits their rate.

    A client reads nothing between predictions, so the server's round-trip times do not measure a queue.
    """

    def __init__(self, *, max_datagram_size: int) -> None:
        super().__init__(max_datagram_size=max_datagram_size)
        self.congestion_window = 2 * MAX_PACKETS * max_datagram_size

    def on_packet_sent(self, *, packet: QuicSentPacket) -> None:
        self.bytes_in_flight += packet.sent_bytes

    def on_packet_acked(self, *, now: float, packet: QuicSentPacket) -> None:
        self.on_packets_expired(packets=[packet])

    def on_packets_lost(self, *, now: float, packets: Iterable[QuicSentPacket]) -> None:
        self.on_packets_expired(packets=packets)

    def on_packets_expired(self, *, packets: Iterable[QuicSentPacket]) -> None:
        self.bytes_in_flight -= sum(packet.sent_bytes for packet in packets)

    def on_persistent_congestion(self) -> None:
        pass

    def on_rtt_measurement(self, *, now: float, rtt: float) -> None:
        pass


class DelayBasedWindow(FixedWindow):
    """The client's window: it grows with each acknowledgment, and halves when the round-trip time shows a queue.

    Reno halves its window for every loss, and on a radio link soon delays a request beyond its deadline. Here, as
    in TCP Veno, a loss halves the window only if there is also a queue.
    """

    def __init__(self, *, max_datagram_size: int) -> None:
        super().__init__(max_datagram_size=max_datagram_size)
        self._min_window = K_MINIMUM_WINDOW * max_datagram_size
        self._initial_window = K_INITIAL_WINDOW * max_datagram_size
        self._max_window = MAX_PACKETS * max_datagram_size
        self.congestion_window = self._initial_window
        self._recent_rtts: deque[float] = deque(maxlen=_RTT_SAMPLE_COUNT)
        self._base_rtt = math.inf
        self._base_rtt_time = -math.inf
        self._queue_seconds = 0.0
        self._reduction_time = -math.inf

    def on_packet_acked(self, *, now: float, packet: QuicSentPacket) -> None:
        super().on_packet_acked(now=now, packet=packet)
        if self._queue_seconds <= MAX_QUEUE_SECONDS and (packet.sent_time or 0.0) > self._reduction_time:
            self.congestion_window = min(self.congestion_window + packet.sent_bytes, self._max_window)

    def on_packets_lost(self, *, now: float, packets: Iterable[QuicSentPacket]) -> None:
        for packet in packets:
            self.on_packets_expired(packets=[packet])
            if self._queue_seconds > MAX_QUEUE_SECONDS_WITH_LOSS:
                self._halve_window(now, packet.sent_time or 0.0, self._initial_window)
            else:
                # A policer drops packets and builds no queue. The window shrinks once two in three are lost.
                self._reduce_window(self.congestion_window - packet.sent_bytes // 2, self._initial_window)

    def on_persistent_congestion(self) -> None:
        self._reduce_window(0, self._initial_window)

    def on_rtt_measurement(self, *, now: float, rtt: float) -> None:
        self._recent_rtts.append(rtt)
        if rtt <= self._base_rtt or now - self._base_rtt_time > _BASE_RTT_SECONDS:
            self._base_rtt = min(self._recent_rtts)
            self._base_rtt_time = now
        self._queue_seconds = min(self._recent_rtts) - self._base_rtt
        if self._queue_seconds > MAX_QUEUE_SECONDS:
            self._halve_window(now, now - rtt, self._min_window)

    def _halve_window(self, now: float, sent_time: float, lower_bound: int) -> None:
        """Halve at most once per round trip: a packet sent before the last reduction does not reflect it."""
        if sent_time > self._reduction_time:
            self._reduction_time = now
            self._reduce_window(self.congestion_window // 2, lower_bound)

    def _reduce_window(self, window: int, lower_bound: int) -> None:
        self.congestion_window = min(self.congestion_window, max(window, lower_bound))
