"""One client's QUIC connection: authentication by a Hello message, then predictions in datagrams and their decoders."""

import asyncio
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from aioquic.asyncio import QuicConnectionProtocol
from aioquic.quic import events
from aioquic.quic.connection import QuicConnection
from google.protobuf.message import DecodeError

from salt_common.errors import LostError, SaltError, ServerOverloadedError
from salt_common.limits import MAX_PACKETS
from salt_common.protocol import tensors
from salt_common.protocol.fragmentation import slice_message
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.quic import MAX_HELLO_BYTES
from salt_common.protocol.status import STATUS_BY_ERROR_TYPE, generate_request_id
from salt_server.endpoints.quic_context import QuicContext
from salt_server.endpoints.quic_upload import CoefficientUpload, DecoderUpload, FeatureUpload, PredictionUpload, Upload
from salt_server.limits import MAX_OPEN_CALLS_PER_CLIENT
from salt_server.scheduling.dynamic_batch import Prediction
from salt_server.services.context import RequestContext

_AUTHENTICATION_TIMEOUT_SECONDS = 10.0
_RESPONSE_COPY_COUNT = 2
_RESPONSE_COPY_COUNT_AFTER_LOSS = 4
_ACK_INTERVAL_SECONDS = 0.001
_STREAM_TYPE_MASK = 0b11  # of a stream ID. It is 0 for a client's bidirectional stream
_RESEND_INTERVAL_SECONDS = 0.005
_RESEND_BACKOFF_FACTOR = 1.5


@dataclass
class _Request:
    """A recent request. Its response is retained for retransmission when the client polls.

    Attributes:
        received_mask: Has a bit for each slice of coefficients that has arrived.
        has_repeats: Whether the client has repeated a slice, which it does on a lossy link.
    """

    request_id: int
    response_datagrams: list[bytes] = field(default_factory=list)
    send_count: int = 0
    last_send_time: float = 0.0
    received_mask: int = 0
    has_repeats: bool = False
    is_acknowledgment_scheduled: bool = False


class QuicSession(QuicConnectionProtocol):
    """Serves the predictions of one connection. It ignores datagrams until it has accepted a Hello.

    The Hello's fingerprint selects the split of features. A decoder's selects that of its coefficients.

    Args:
        quic: The connection.
        context: The service, and the limits that span sessions.
        peer: The client's address, for logs. It is also the client ID where no token is needed.
    """

    def __init__(self, quic: QuicConnection, context: QuicContext, peer: str) -> None:
        super().__init__(quic)
        self._context = context
        self._peer = peer
        self._hello_buffer = b""
        self._has_hello = False
        self._is_authenticated = False
        self._fingerprint = ""
        self._feature_size = 0
        self._uncounted_bytes = 0
        self._headers: dict[str, str] = {}
        self._recent_requests: dict[int, _Request] = {}
        self._upload: PredictionUpload | None = None
        self._decoder_upload: DecoderUpload | None = None
        self._last_stream_id = 0
        self._ack_timer: asyncio.TimerHandle | None = None
        self._authentication_timer = self._loop.call_later(_AUTHENTICATION_TIMEOUT_SECONDS, self.close)

    def datagram_received(self, data: Any, addr: Any) -> None:
        """Process a packet. After the Hello, its size counts toward the connection's next prediction."""
        if self._is_authenticated:
            self._uncounted_bytes += len(data)
        super().datagram_received(data, addr)

    def quic_event_received(self, event: events.QuicEvent) -> None:
        """Handle a datagram, a part of a stream, or the end of the connection. A malformed message closes it."""
        try:
            if isinstance(event, events.DatagramFrameReceived) and self._is_authenticated:
                self._handle_fragment(pb.FeatureFragment.FromString(event.data))
            elif isinstance(event, events.StreamDataReceived):
                self._handle_stream_data(event)
            elif isinstance(event, events.ConnectionTerminated):
                self._authentication_timer.cancel()
                self._context.remove_session(self)
                _abandon_upload(self._upload)
                _abandon_upload(self._decoder_upload)
        except DecodeError:
            self.close(reason_phrase="A message is malformed.")

    def transmit(self) -> None:
        """Send pending packets. During an upload this is done once per millisecond: it costs as much as a fragment."""
        if self._upload is None:
            super().transmit()
        elif self._ack_timer is None:
            self._ack_timer = self._loop.call_later(_ACK_INTERVAL_SECONDS, self._send_acks)

    def _send_acks(self) -> None:
        self._ack_timer = None
        super().transmit()

    def _handle_stream_data(self, event: events.StreamDataReceived) -> None:
        if self._is_authenticated and event.stream_id and not event.stream_id & _STREAM_TYPE_MASK:
            self._handle_decoder_data(event)
            return
        self._hello_buffer += event.data
        if event.stream_id or len(self._hello_buffer) > MAX_HELLO_BYTES:
            self.close(reason_phrase=f"Send one Hello of at most {MAX_HELLO_BYTES} bytes, on stream 0.")
        elif event.end_stream and not self._has_hello:
            self._has_hello = True
            self._context.start_task(self._handle_hello(pb.Hello.FromString(self._hello_buffer)))

    async def _handle_hello(self, hello: pb.Hello) -> None:
        self._headers = {"authorization": f"Bearer {hello.token}"} if hello.token else {}
        request_id = generate_request_id()
        try:
            with self._admit_request("Hello", request_id) as context:
                route = await self._context.service.find_route(hello.fingerprint, context)
        except SaltError as error:
            self._end_stream(0, _create_error_response(error, request_id))
            return
        self._fingerprint = hello.fingerprint
        self._feature_size = math.prod(route.input_shape)
        if not self.quic_connection.is_closing():  # it may have closed while the split was prepared
            self._authentication_timer.cancel()
            self._is_authenticated = True
            self._context.assign_client(self, context.client_id)
            self._end_stream(0, pb.PredictResponse())

    def _handle_decoder_data(self, event: events.StreamDataReceived) -> None:
        """Collect the newest stream. The remaining data of an upload that has finished are discarded."""
        if event.stream_id > self._last_stream_id:
            self._last_stream_id = event.stream_id
            _abandon_upload(self._decoder_upload)
            self._decoder_upload = DecoderUpload(event.stream_id, self._finish_decoder_upload)
            self._context.track_upload(self._decoder_upload)
        upload = self._decoder_upload
        if upload is not None and upload.stream_id == event.stream_id:
            upload.add_data(event.data, event.end_stream)
            self._context.track_upload(upload)

    def _finish_decoder_upload(self, upload: DecoderUpload) -> None:
        self._decoder_upload = None
        self._context.remove_upload(upload)
        self._context.start_task(self._add_decoder(upload))

    async def _add_decoder(self, upload: DecoderUpload) -> None:
        request_id = generate_request_id()
        response = pb.PredictResponse()
        try:
            with (
                self._admit_request("DecoderUpload", request_id) as context,
                self._context.middleware.admission.hold_bytes(context.client_id, upload.buffer_bytes),
            ):
                await self._context.service.add_decoder(upload.read_decoder(), context)
        except SaltError as error:
            response = _create_error_response(error, request_id)
        self._end_stream(upload.stream_id, response)

    def _end_stream(self, stream_id: int, response: pb.PredictResponse) -> None:
        if not self.quic_connection.is_closing() and self.quic_connection.can_send_stream_data(stream_id):
            self.quic_connection.send_stream_data(stream_id, response.SerializeToString(), end_stream=True)
            self.transmit()

    def _handle_fragment(self, fragment: pb.FeatureFragment) -> None:
        request_id = fragment.request_id
        requests = self._recent_requests
        if request_id not in requests:
            if len(requests) >= MAX_OPEN_CALLS_PER_CLIENT:
                if request_id < min(requests):
                    return
                del requests[min(requests)]
            requests[request_id] = _Request(request_id)
            if request_id < max(requests):
                return  # the fragment was delayed until after the start of a later request
            self._start_upload(fragment)
        request = requests[request_id]
        upload = self._upload
        if upload is not None and upload.request_id == request_id:
            upload.add_fragment(fragment)
            self._context.track_upload(upload)
        elif not fragment.HasField("codec"):
            self._resend_response(request)
        if fragment.index < fragment.count <= MAX_PACKETS:
            self._acknowledge_slice(request, fragment)

    def _start_upload(self, header: pb.FeatureFragment) -> None:
        """Start to collect a request's fragments. This acquires no slot, so slow clients cannot fill the queue."""
        _abandon_upload(self._upload)
        request = self._recent_requests[header.request_id]

        def on_finish(upload: PredictionUpload) -> None:
            self._upload = None
            self._context.remove_upload(upload)
            self._context.start_task(self._serve_request(request, upload))

        if header.count:
            self._upload = CoefficientUpload(header, on_finish)
        else:
            self._upload = FeatureUpload(header, self._fingerprint, self._feature_size, on_finish)
        self._context.track_upload(self._upload)

    def _acknowledge_slice(self, request: _Request, fragment: pb.FeatureFragment) -> None:
        """Schedule an acknowledgment, so that the client repeats only the missing slices."""
        request.received_mask |= 1 << fragment.index
        request.has_repeats |= fragment.is_repeat
        if not request.is_acknowledgment_scheduled:
            request.is_acknowledgment_scheduled = True
            self._loop.call_later(_ACK_INTERVAL_SECONDS, self._send_acknowledgment, request)

    def _send_acknowledgment(self, request: _Request) -> None:
        request.is_acknowledgment_scheduled = False
        if not request.response_datagrams:
            mask_bytes = request.received_mask.to_bytes(MAX_PACKETS // 8, "little").rstrip(b"\0")
            acknowledgment = pb.ResponseFragment(request_id=request.request_id, received=mask_bytes).SerializeToString()
            self._send_datagrams([acknowledgment] * (_RESPONSE_COPY_COUNT_AFTER_LOSS if request.has_repeats else 1))

    async def _serve_request(self, request: _Request, upload: PredictionUpload) -> None:
        request_id = generate_request_id()
        try:
            with self._admit_request("Datagram", request_id) as context:
                context.metrics.bytes_up = self._uncounted_bytes
                self._uncounted_bytes = 0
                response = await self._predict(upload, context)
                context.metrics.bytes_down = response.ByteSize()
        except SaltError as error:
            response = _create_error_response(error, request_id)
        request.response_datagrams = _fragment_response(request.request_id, response)
        is_lossless = response.arrived == 1 and not request.has_repeats
        self._send_response(request, _RESPONSE_COPY_COUNT if is_lossless else _RESPONSE_COPY_COUNT_AFTER_LOSS)

    async def _predict(self, upload: PredictionUpload, context: RequestContext) -> pb.PredictResponse:
        service = self._context.service
        route, inputs, codec = await upload.read_inputs(service, context)
        service.charge_samples(1, context)
        logits = await service.predict(Prediction(route, inputs, codec.exact), context)
        return pb.PredictResponse(logits=tensors.pack(logits, codec.for_logits), arrived=upload.received_fraction)

    def _resend_response(self, request: _Request) -> None:
        """Respond to a poll, with exponential backoff. A poll within one round trip of the response shows no loss."""
        min_rtt = self.quic_connection.get_statistics().min_rtt or 0.0
        interval = min_rtt + _RESEND_INTERVAL_SECONDS * _RESEND_BACKOFF_FACTOR ** (request.send_count - 1)
        if request.response_datagrams and self._loop.time() - request.last_send_time >= interval:
            self._send_response(request, _RESPONSE_COPY_COUNT_AFTER_LOSS)

    def _send_response(self, request: _Request, copy_count: int) -> None:
        request.send_count += 1
        request.last_send_time = self._loop.time()
        self._send_datagrams(request.response_datagrams * copy_count)

    def _send_datagrams(self, datagrams: list[bytes]) -> None:
        quic = self.quic_connection
        for datagram in datagrams:
            if not quic.is_closing() and len(datagram) <= (quic.get_datagram_frame_capacity() or 0):
                quic.send_datagram_frame(datagram)
            super().transmit()  # immediately, or QUIC would coalesce the copies into one packet

    def _admit_request(self, method: str, request_id: str) -> AbstractContextManager[RequestContext]:
        return self._context.middleware.admit_request(method, self._headers, self._peer, request_id)


def _abandon_upload(upload: Upload | None) -> None:
    if upload is not None:
        upload.finish(LostError("The device abandoned this request before its upload had finished."))


def _fragment_response(request_id: int, response: pb.PredictResponse) -> list[bytes]:
    chunks = slice_message(response)
    return [
        pb.ResponseFragment(request_id=request_id, index=index, count=len(chunks), content=chunk).SerializeToString()
        for index, chunk in enumerate(chunks)
    ]


def _create_error_response(error: SaltError, request_id: str) -> pb.PredictResponse:
    # The deadline of a datagram prediction leaves no time for a retry, so overload is reported as loss.
    error_type = LostError if isinstance(error, ServerOverloadedError) else type(error)
    return pb.PredictResponse(
        status=STATUS_BY_ERROR_TYPE[error_type].value[0], reason=str(error), request_id=request_id
    )
