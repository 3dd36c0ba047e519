"""The buffers of a QUIC connection's uploads, each of which decides when its data have stopped arriving."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from salt_common.codecs.base import Codec
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import InputError, LimitError, LostError, SaltError
from salt_common.limits import MAX_DEADLINE_SECONDS, MAX_DECODER_BYTES, MAX_PACKETS
from salt_common.protocol import tensors
from salt_common.protocol.decoders import SerializedDecoder
from salt_common.protocol.fragmentation import ReassemblyBuffer
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.quic import MAX_HELLO_BYTES, MAX_UPLOAD_SECONDS
from salt_server.endpoints.messages import parse_request
from salt_server.limits import MIN_RECEIVED_FRACTION
from salt_server.runtime.route import Route
from salt_server.services.context import RequestContext
from salt_server.services.tail import TailService

UPLOAD_STALL_SECONDS = 2.0

_REORDERING_PACKETS = 3  # QUIC's packet threshold for loss detection (RFC 9002)
_SOCKET_DRAIN_SECONDS = 0.001


class Upload:
    """Data that are arriving. `on_finish` is called with the upload when it finishes.

    Attributes:
        buffer_bytes: The memory that it holds.
        finished: Is done once it has finished.
    """

    def __init__(self, on_finish: Callable[[Any], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self.buffer_bytes = 0
        self.finished = self._loop.create_future()
        self._on_finish = on_finish
        self._error: SaltError | None = None

    def finish(self, error: SaltError | None = None) -> None:
        """Finish the upload with the data that have arrived, or with `error`."""
        self._error = error
        self.finished.set_result(None)
        self._on_finish(self)


class DecoderUpload(Upload):
    """Collects the `DecoderUpload` message on the stream `stream_id`."""

    def __init__(self, stream_id: int, on_finish: Callable[["DecoderUpload"], None]) -> None:
        super().__init__(on_finish)
        self.stream_id = stream_id
        self._content = bytearray()
        self._is_complete = False

    def add_data(self, data: bytes, is_last: bool) -> None:
        """Append the stream's next bytes. The last ones finish the upload, as do too many."""
        if self.buffer_bytes + len(data) > MAX_DECODER_BYTES + MAX_HELLO_BYTES:
            self.finish(LimitError(f"decoder has over {MAX_DECODER_BYTES:,} bytes. Send a smaller one."))
            return
        self._content += data
        self.buffer_bytes = len(self._content)
        self._is_complete = is_last
        if is_last:
            self.finish()

    def read_decoder(self) -> SerializedDecoder:
        """Return the decoder. Raise SaltError if the upload failed, is incomplete or is malformed."""
        if self._error or not self._is_complete:
            raise self._error or LostError("The server ended the decoder's upload before it was complete. Retry.")
        message = parse_request(pb.DecoderUpload, bytes(self._content))
        self._content.clear()
        return SerializedDecoder(message.fingerprint, message.decoder)


class PredictionUpload(Upload, ABC):
    """Collects the fragments of the request whose first fragment to arrive is `header`."""

    def __init__(self, header: pb.FeatureFragment, on_finish: Callable[["PredictionUpload"], None]) -> None:
        super().__init__(on_finish)
        self.request_id = header.request_id

    @property
    @abstractmethod
    def received_fraction(self) -> float:
        """The value of `PredictResponse.arrived`."""

    @abstractmethod
    def add_fragment(self, fragment: pb.FeatureFragment) -> None:
        """Process a fragment or a poll. An invalid one finishes the upload, and `read_inputs` raises its error."""

    @abstractmethod
    async def read_inputs(self, service: TailService, context: RequestContext) -> tuple[Route, tensors.Sample, Codec]:
        """Return the route, the validated batch of one sample, and its codec.

        The route is found for each prediction, since the grant and the served versions change during a connection.

        Raises:
            LostError: Too little arrived.
            SaltError: The data are invalid, or another error ended the upload.
        """


class CoefficientUpload(PredictionUpload):
    """Collects the slices of a tensor of coefficients. It has no deadline: the client repeats the missing ones."""

    def __init__(self, header: pb.FeatureFragment, on_finish: Callable[[PredictionUpload], None]) -> None:
        super().__init__(header, on_finish)
        self._decoder_id = header.decoder_id
        self._slice_count = header.count
        self._slices: dict[int, bytes] = {}
        self._repeat_count = 0

    @property
    def received_fraction(self) -> float:
        return 1 - self._repeat_count / self._slice_count

    def add_fragment(self, fragment: pb.FeatureFragment) -> None:
        if not fragment.count or fragment.index in self._slices:
            return
        if not fragment.index < fragment.count == self._slice_count <= MAX_PACKETS:
            self.finish(
                InputError(
                    f"A fragment has index {fragment.index} and count {fragment.count}. "
                    f"Send indices below one count of at most {MAX_PACKETS}."
                )
            )
            return
        self._slices[fragment.index] = fragment.payload
        self._repeat_count += fragment.is_repeat
        self.buffer_bytes += len(self._slices[fragment.index])
        if len(self._slices) == self._slice_count:
            self.finish()

    async def read_inputs(self, service: TailService, context: RequestContext) -> tuple[Route, tensors.Sample, Codec]:
        if self._error or len(self._slices) < self._slice_count:
            raise self._error or LostError(f"Only {len(self._slices)} of {self._slice_count} fragments arrived. Retry.")
        route = service.find_decoder(self._decoder_id, context)
        tensor = parse_request(pb.Tensor, b"".join(self._slices.pop(index) for index in range(self._slice_count)))
        return route, tensors.read_sample(tensor, route.input_shape), tensors.read_codec(tensor.codec)


class FeatureUpload(PredictionUpload):
    """Collects interleaved features, of which a part suffices.

    An incomplete upload finishes at the client's deadline, counted from its first fragment, but not while a slow link
    is still delivering it. A link of any speed delivers nearly in order, so the last fragment marks the end, or else
    the poll that follows it. The upload also finishes after UPLOAD_STALL_SECONDS without a new fragment, or after
    MAX_UPLOAD_SECONDS in total.

    Args:
        header: The first fragment to arrive, which gives the request's ID and options.
        fingerprint: Identifies the connection's split.
        feature_size: The number of elements of one sample at that split.
        on_finish: Called with this upload when it finishes.
    """

    def __init__(
        self,
        header: pb.FeatureFragment,
        fingerprint: str,
        feature_size: int,
        on_finish: Callable[[PredictionUpload], None],
    ) -> None:
        super().__init__(header, on_finish)
        self.reassembly_buffer = ReassemblyBuffer(feature_size)
        self.buffer_bytes = 4 * feature_size
        self._fingerprint = fingerprint
        self._deadline_seconds = min(header.deadline_microseconds / 1e6, MAX_DEADLINE_SECONDS)
        self._rescale = header.rescale
        self._fragment_count = 0
        self._is_polled = False
        self._start_time = self._loop.time()
        self._latest_end_time = self._start_time + MAX_UPLOAD_SECONDS
        self._timer = self._loop.call_later(UPLOAD_STALL_SECONDS, self._handle_timeout)

    @property
    def received_fraction(self) -> float:
        return self.reassembly_buffer.received_fraction

    def add_fragment(self, fragment: pb.FeatureFragment) -> None:
        if not fragment.HasField("codec"):
            if not self._is_polled:  # otherwise a stream of polls would postpone the timer
                self._is_polled = True
                self._restart_timer(reordering_seconds=0)
            return
        try:
            is_new = self.reassembly_buffer.add(fragment)
        except SaltError as error:
            self.finish(error)
            return
        if self.received_fraction == 1:
            self.finish()
        elif is_new:
            self._fragment_count += 1
            fragment_interval = (self._loop.time() - self._start_time) / self._fragment_count
            has_last_fragment = self.reassembly_buffer.has_last_fragment
            self._restart_timer(_REORDERING_PACKETS * fragment_interval if has_last_fragment else None)

    def finish(self, error: SaltError | None = None) -> None:
        self._timer.cancel()
        super().finish(error)

    async def read_inputs(self, service: TailService, context: RequestContext) -> tuple[Route, tensors.Sample, Codec]:
        if self._error:
            raise self._error
        if self.received_fraction < MIN_RECEIVED_FRACTION:
            raise LostError(
                f"Only {self.received_fraction:.0%} of the features arrived in time, "
                f"below the minimum of {MIN_RECEIVED_FRACTION:.0%}. Retry, or omit --datagram."
            )
        route = await service.find_route(self._fingerprint, context)
        features = self.reassembly_buffer.get_features(self._rescale).reshape(1, *route.input_shape)
        return route, QuantizedBatch.wrap(features), self.reassembly_buffer.codec

    def _restart_timer(self, reordering_seconds: float | None) -> None:
        """Reschedule the timeout. `reordering_seconds` allows for late fragments, and is None until the last one."""
        now = self._loop.time()
        if reordering_seconds is not None:
            end_time = max(self._start_time + self._deadline_seconds, now + reordering_seconds)
            self._latest_end_time = min(self._latest_end_time, end_time)
        self._timer.cancel()
        self._timer = self._loop.call_later(
            min(UPLOAD_STALL_SECONDS, self._latest_end_time - now), self._handle_timeout
        )

    def _handle_timeout(self) -> None:
        """Finish the upload after the fragments that are already in the socket's buffer have been read."""
        self._timer = self._loop.call_later(_SOCKET_DRAIN_SECONDS, self.finish)
