"""A QUIC connection that runs on its caller's thread, so that a prediction waits for no other thread."""

import logging
import select
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aioquic.quic import events
from aioquic.quic.connection import QuicConnection

from salt_client.transport.credential_store import format_login_hint
from salt_client.transport.quic_trust import CertificateError, verify_server
from salt_common.errors import AccessError
from salt_common.limits import QUIC_IDLE_SECONDS
from salt_common.protocol.address import Address
from salt_common.protocol.credentials import Credentials
from salt_common.protocol.quic import create_quic_configuration

_TLS_ALERTS = range(0x100, 0x200)
_READ_INTERVAL_SECONDS = 0.001
_MAX_STALE_PACKETS = 4096
_MAX_REPLY_BYTES = 64 << 10
_STREAM_STALL_SECONDS = 20.0
_PING_INTERVAL_SECONDS = 0.02


class QuicSocket:
    """A blocking QUIC client. Every deadline is a value of `time.monotonic()`.

    Args:
        address: The server.
        address_info: One result of `getaddrinfo` for `address`.
        credentials: The trusted authority and server name. With None, the server is not verified, as in plain text.

    Attributes:
        last_receive_time: When the last packet arrived.
        bytes_up: The total size of the packets sent.
    """

    def __init__(self, address: Address, address_info: tuple[Any, ...], credentials: Credentials | None) -> None:
        logging.getLogger("quic").setLevel(logging.ERROR)  # its warnings become errors here
        self._credentials = credentials
        self._server_name = (credentials.server_name if credentials else None) or address.host
        self._address = address
        self._peer = address_info[4]
        self.last_receive_time = time.monotonic()
        self.bytes_up = 0
        self._read_time = self.last_receive_time
        # `authenticate` verifies the certificate, before it sends the token.
        settings = create_quic_configuration(is_client=True, verify_mode=ssl.CERT_NONE, server_name=self._server_name)
        self._quic = QuicConnection(configuration=settings)
        self._socket = socket.socket(*address_info[:3])
        self._quic.connect(self._peer, time.monotonic())

    def authenticate(self, hello: bytes, deadline: float) -> bytes:
        """Verify the server, then send `hello` on a reliable stream, and return the reply."""
        self._socket.connect(self._peer)
        for event in self.poll_events(deadline):
            if isinstance(event, events.HandshakeCompleted):
                self._verify_peer(event)
                return self.exchange_messages(hello, deadline)
        raise TimeoutError

    def exchange_messages(self, message: bytes, deadline: float) -> bytes:
        """Send `message` on a new reliable stream, and return the reply.

        Raises:
            TimeoutError: `deadline` has passed, or no packet has arrived for 20 s.
            ConnectionResetError: The connection has ended, or the reply is too long.
        """
        if self._quic.is_closing():
            raise ConnectionResetError
        stream_id = self._quic.get_next_available_stream_id()
        self._quic.send_stream_data(stream_id, message, end_stream=True)
        reply = b""
        start_time = time.monotonic()
        while time.monotonic() < min(deadline, max(start_time, self.last_receive_time) + _STREAM_STALL_SECONDS):
            for event in self.poll_events(min(deadline, time.monotonic() + self.get_rtt()[1] + _PING_INTERVAL_SECONDS)):
                if isinstance(event, events.StreamDataReceived) and event.stream_id == stream_id:
                    reply += event.data
                    if len(reply) > _MAX_REPLY_BYTES:
                        raise ConnectionResetError
                    if event.end_stream:
                        return reply
            # Its acknowledgment reveals the lost packets. QUIC's own probes back off to seconds on a lossy link.
            self._quic.send_ping(0)
        raise TimeoutError

    def get_rtt(self) -> tuple[float, float]:
        """Return the path's minimum round-trip time and its current one, which includes queues, in seconds."""
        statistics = self._quic.get_statistics()
        return statistics.min_rtt or 0.0, max(statistics.latest_rtt or 0.0, statistics.smoothed_rtt or 0.0)

    def is_alive(self) -> bool:
        """Process the packets that arrived while idle, and return whether the connection still appears open."""
        now = time.monotonic()
        if now - self.last_receive_time >= 0.9 * QUIC_IDLE_SECONDS:
            return False
        # Their true arrival time is unknown. With `now`, the caller's idle time would count as a round trip.
        arrival_time = min(self._read_time + self.get_rtt()[1], now)
        try:
            for _ in range(_MAX_STALE_PACKETS):
                if not select.select([self._socket], [], [], 0)[0]:
                    break
                self._quic.receive_datagram(self._socket.recv(2048), self._peer, arrival_time)
        except OSError:
            return False
        self._read_time = now
        return not self._quic.is_closing()

    def send(self, datagram: bytes, deadline: float) -> None:
        """Send `datagram` in a separate packet. QUIC would coalesce datagrams that are queued together.

        Raises:
            TimeoutError: The congestion window stayed full until `deadline`.
            ConnectionResetError: The connection has ended.
        """
        if self._quic.is_closing() or len(datagram) > (self._quic.get_datagram_frame_capacity() or 0):
            raise ConnectionResetError
        if time.monotonic() - self._read_time > _READ_INTERVAL_SECONDS:
            self._wait_for_packet(0)  # an acknowledgement that waits in the socket would look like a queue on the path
        self._quic.send_datagram_frame(datagram)
        while self._flush_packets() < len(datagram):
            if self._quic.is_closing():
                raise ConnectionResetError
            if time.monotonic() >= deadline:
                raise TimeoutError
            self._wait_for_packet(deadline)

    def poll_events(self, deadline: float) -> Iterator[events.QuicEvent]:
        """Yield the pending events, and those that occur before `deadline`."""
        while True:
            while event := self._quic.next_event():
                if isinstance(event, events.ConnectionTerminated):
                    raise self._translate_termination(event)
                yield event
            self._flush_packets()
            if not self._wait_for_packet(deadline) and time.monotonic() >= deadline:
                return

    def close(self) -> None:
        """Notify the server, and close the socket."""
        self._quic.close()
        with suppress(OSError), self._socket:
            self._flush_packets()

    def _verify_peer(self, handshake: events.HandshakeCompleted) -> None:
        if self._credentials:
            try:
                verify_server(handshake.peer_certificates, self._server_name, self._credentials.authority)
            except CertificateError as error:
                raise self._create_trust_error(str(error)) from error

    def _flush_packets(self) -> int:
        byte_count = sum(self._socket.send(packet) for packet, _ in self._quic.datagrams_to_send(time.monotonic()))
        self.bytes_up += byte_count
        return byte_count

    def _wait_for_packet(self, deadline: float) -> bool:
        """Wait for one packet or for QUIC's next timer. Return whether a packet arrived before `deadline`."""
        timer = self._quic.get_timer() or deadline
        is_readable = select.select([self._socket], [], [], max(min(timer, deadline) - time.monotonic(), 0))[0]
        self._read_time = time.monotonic()
        if is_readable:
            self.last_receive_time = self._read_time
            self._quic.receive_datagram(self._socket.recv(2048), self._peer, self.last_receive_time)
            return self.last_receive_time < deadline + 0.05  # a flood must not block the caller forever
        if time.monotonic() >= timer:
            self._quic.handle_timer(time.monotonic())
        return False

    def _translate_termination(self, event: events.ConnectionTerminated) -> Exception:
        if event.error_code in _TLS_ALERTS:
            return self._create_trust_error(event.reason_phrase)
        return ConnectionResetError()

    def _create_trust_error(self, reason: str) -> AccessError:
        return AccessError(
            f"Over QUIC, the certificate of {self._address} is not one that this device trusts "
            f"({reason[:200]}).\n{format_login_hint(self._address)}"
        )
