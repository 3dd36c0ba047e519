"""The datagrams of one prediction: its fragments, the polls that follow them, and the server's response."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from aioquic.quic.events import DatagramFrameReceived

from salt_client.transport.quic_socket import QuicSocket
from salt_common.limits import MAX_PACKETS
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.quic import MAX_UPLOAD_SECONDS

_RESPONSE_TIMEOUT_SECONDS = 1.0  # in addition to the deadline and the link's delay
_POLL_INTERVAL_SECONDS = 0.012
_POLL_BACKOFF = 1.25
_POLL_COPIES = 2
_POLL_COPIES_AFTER_LOSS = 6


class Exchange(ABC):
    """Sends a request, and polls until its response is complete.

    Args:
        quic_socket: The connection.
        header: The fragment with no payload that serves as a poll. It ends the upload, or requests the response again.
        had_loss: Whether recent requests have lost packets.
    """

    def __init__(self, quic_socket: QuicSocket, header: pb.FeatureFragment, had_loss: bool) -> None:
        self._socket = quic_socket
        self._header = header
        self._deadline_seconds = header.deadline_microseconds / 1e6
        self._poll_copy_count = _POLL_COPIES_AFTER_LOSS if had_loss else _POLL_COPIES
        self._response_slices: dict[int, bytes] = {}
        self._poll_count = 0
        self._start_time = time.monotonic()
        self._last_send_time = self._start_time
        self._progress_time = self._start_time

    def run(self) -> pb.PredictResponse:
        """Return the response. Raise OSError on a timeout or a disconnect, and DecodeError if it is malformed."""
        self._send_datagrams(self._create_request())
        self._progress_time = self._last_send_time
        while True:
            timeout_time = self._progress_time + self._get_timeout()
            if self._receive_response(min(self._compute_poll_time(), timeout_time)):
                content = b"".join(self._response_slices[index] for index in sorted(self._response_slices))
                return pb.PredictResponse.FromString(content)
            if time.monotonic() >= self._progress_time + self._get_timeout():
                raise TimeoutError
            if time.monotonic() >= self._compute_poll_time():
                self._send_datagrams(self._create_poll())
                self._poll_count += 1

    @abstractmethod
    def _create_request(self) -> Iterable[bytes]:
        """Return the datagrams to send first."""

    def _create_poll(self) -> Iterable[bytes]:
        return [self._header.SerializeToString()] * self._poll_copy_count

    def _compute_poll_time(self) -> float:
        _, rtt = self._socket.get_rtt()
        interval = _POLL_INTERVAL_SECONDS * _POLL_BACKOFF**self._poll_count
        return max(self._last_send_time, self._progress_time) + rtt + interval

    def _handle_acknowledgment(self, received_mask: int) -> None:  # noqa: B027 (only coefficients get acknowledgments)
        """Process the server's bit mask of the fragments that it has."""

    def _get_timeout(self) -> float:
        """Return the seconds to wait for the server, which grow with the round-trip time of a slow link."""
        _, rtt = self._socket.get_rtt()
        return min(self._deadline_seconds + _RESPONSE_TIMEOUT_SECONDS + 2 * rtt, MAX_UPLOAD_SECONDS)

    def _send_datagrams(self, datagrams: Iterable[bytes]) -> None:
        latest_time = time.monotonic() + MAX_UPLOAD_SECONDS
        for datagram in datagrams:
            self._socket.send(datagram, min(time.monotonic() + self._get_timeout(), latest_time))
        self._last_send_time = time.monotonic()

    def _receive_response(self, deadline: float) -> bool:
        """Collect the response's fragments until `deadline`. Return True as soon as it is complete."""
        for event in self._socket.poll_events(deadline):
            if not isinstance(event, DatagramFrameReceived):
                continue
            fragment = pb.ResponseFragment.FromString(event.data)
            if fragment.request_id != self._header.request_id:
                continue
            if not fragment.count:
                self._handle_acknowledgment(int.from_bytes(fragment.received, "little"))
            elif fragment.index < fragment.count <= MAX_PACKETS:
                self._response_slices[fragment.index] = fragment.content
                if len(self._response_slices) == fragment.count:
                    return True
        return False


class FeatureExchange(Exchange):
    """Sends `datagrams` of interleaved features once. The server answers with those that arrive by the deadline."""

    def __init__(
        self, quic_socket: QuicSocket, header: pb.FeatureFragment, had_loss: bool, datagrams: Iterable[bytes]
    ) -> None:
        super().__init__(quic_socket, header, had_loss)
        self._datagrams = datagrams

    def _create_request(self) -> Iterable[bytes]:
        return self._datagrams

    def _compute_poll_time(self) -> float:
        if self._poll_count:
            return super()._compute_poll_time()
        min_rtt, rtt = self._socket.get_rtt()
        queue_seconds = rtt - min_rtt
        return max(self._start_time + self._deadline_seconds, self._last_send_time) + queue_seconds


class CoefficientExchange(Exchange):
    """Sends the slices of a tensor of coefficients, and with each poll those that are unacknowledged.

    Args:
        quic_socket: The connection.
        header: The fields that are common to all fragments, including `decoder_id`.
        slices: The result of `slice_message`.
        copy_count: How many copies of each slice to send at first.
    """

    def __init__(
        self, quic_socket: QuicSocket, header: pb.FeatureFragment, slices: list[bytes], copy_count: int
    ) -> None:
        super().__init__(quic_socket, header, had_loss=copy_count > 1)
        self._slice_count = len(slices)
        self._missing_slices = dict(enumerate(slices))
        self._copy_count = copy_count

    def _create_request(self) -> Iterable[bytes]:
        repeats = self._serialize_missing_slices(is_repeat=True) * (self._copy_count - 1)
        return self._serialize_missing_slices(is_repeat=False) + repeats

    def _create_poll(self) -> Iterable[bytes]:
        if not self._missing_slices:
            return super()._create_poll()
        return self._serialize_missing_slices(is_repeat=True) * max(self._copy_count, _POLL_COPIES)

    def _handle_acknowledgment(self, received_mask: int) -> None:
        for index in [index for index in self._missing_slices if received_mask >> index & 1]:
            del self._missing_slices[index]
            self._progress_time = time.monotonic()

    def _serialize_missing_slices(self, *, is_repeat: bool) -> list[bytes]:
        header_bytes = self._header.SerializeToString()  # protobuf merges concatenated messages
        fragments = (
            pb.FeatureFragment(index=index, count=self._slice_count, is_repeat=is_repeat, payload=payload)
            for index, payload in self._missing_slices.items()
        )
        return [header_bytes + fragment.SerializeToString() for fragment in fragments]
