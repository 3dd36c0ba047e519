"""A gRPC connection to one server's Tail service."""

import copy
import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import grpc

from salt_client.transport.credential_store import format_login_hint, load_credentials
from salt_client.transport.defaults import RETRY_TIMEOUT_SECONDS
from salt_client.transport.grpc_errors import create_invalid_response_error, translate_rpc_error
from salt_client.transport.replaceable_channel import ReplaceableChannel
from salt_client.transport.retry import RetryPolicy
from salt_client.transport.throttling import ThrottlingProxy
from salt_client.transport.upload import Uploader
from salt_client.transport.watchdog import LinkWatchdog
from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.base import Codec
from salt_common.codecs.transform import Decoder
from salt_common.errors import (
    AccessError,
    DecoderNotFoundError,
    InputError,
    LimitError,
    ModelMismatchError,
    ServerOverloadedError,
    UnreachableError,
)
from salt_common.limits import MAX_HEAD_BYTES
from salt_common.protocol import tensors
from salt_common.protocol.address import Address
from salt_common.protocol.credentials import Credentials
from salt_common.protocol.decoders import SerializedDecoder
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.model_info import ModelInfo
from salt_common.protocol.status import REQUEST_ID_HEADER, generate_request_id
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats, Indices
from salt_common.utils.validation import check_range

WireTensor: TypeAlias = pb.Tensor
"""The result of `tensors.pack`. Outside this package it is opaque."""

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_HEAD_BYTES + 1024),
    ("grpc.enable_http_proxy", 0),  # a proxy variable would apply even to 127.0.0.1
    ("grpc.use_local_subchannel_pool", 1),  # otherwise connections in one process share a socket
    ("grpc.enable_retries", 0),  # gRPC's built-in retries stop at about 256 KB
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
]
_DESCRIBE_TIMEOUT_SECONDS = 20.0
_RENEWAL_SECONDS = 0.25  # for a server to switch to a renewed certificate, which resets the handshakes in progress
_UNUSED_PING_TIMEOUT_MS = 3_600_000


@dataclass(frozen=True)
class GradientFormat:
    """The expected batch size of a features' gradient, and the codec and drops that the server must apply to it."""

    batch_size: int
    codec: Codec
    drops: tuple[DropPattern, ...]


class GrpcTransport:
    """A thread-safe connection that retries its calls and validates the responses.

    Args:
        server: HOST:PORT.
        model: NAME or NAME:VERSION. By default, the server's first model.
        credentials: The token and the trusted authority. By default, those that `login` stored for `server`.
        insecure: Whether to use plain text with no token, even off loopback.
        pace: Throttles the connection to this many Mbit/s.
        retry_timeout: For how many seconds a call is retried while the server is unreachable or overloaded.

    Attributes:
        model_info: The server's description of its model. Every call names its fingerprint.
        requested_model: The value of `model`, or an empty string.

    Raises:
        ModelMismatchError: The server does not offer `model` to this device.
        AccessError: There are no credentials, or either end rejects the other's.
        UnreachableError: No server answers.
    """

    def __init__(
        self,
        server: str,
        *,
        model: str | None = None,
        credentials: Credentials | None = None,
        insecure: bool = False,
        pace: float | None = None,
        retry_timeout: float = RETRY_TIMEOUT_SECONDS,
    ) -> None:
        self.address = Address.parse(server)
        self.requested_model = model or ""
        if not self.requested_model.isprintable():
            raise InputError(f"model must be NAME or NAME:VERSION, got {model!r}.")
        self.pace = pace
        check_range("retry_timeout", retry_timeout, 0, 1e9)
        self.credentials = None if insecure else credentials or load_credentials(self.address)
        if not (self.credentials or insecure or self.address.is_loopback):
            raise AccessError(f"This device has no credentials for {self.address}.\n{format_login_hint(self.address)}")
        self._headers = [("authorization", f"Bearer {self.credentials.token}")] if self.credentials else []
        self._retry_policy = RetryPolicy(str(self.address), retry_timeout)
        self._ping_interval_seconds = min(max(retry_timeout / 3, 1), 10)
        self._has_connected = False
        self._decoder_uploader: Uploader | None = None
        with ExitStack() as exit_stack:
            self._open_connection(exit_stack)
            self.model_info = self._fetch_model_info()
            self._exit_stack = exit_stack.pop_all()
        self._has_connected = True

    def forward(
        self, features: WireTensor, metrics: CallMetrics, *, keep_graph: bool, deterministic: bool
    ) -> tuple[Floats, bytes]:
        """Return the logits of `features`, and the ID of their autograd graph if `keep_graph` is true."""
        request = pb.ForwardRequest(features=features, keep_graph=keep_graph, deterministic=deterministic)
        response = self.call("Forward", request, metrics)
        return self.decode_logits(response.logits, features.shape[0]), response.graph_id

    def backward(
        self,
        gradient_format: GradientFormat,
        metrics: CallMetrics,
        *,
        graph_id: bytes | None = None,
        features: WireTensor | None = None,
        logits_gradient: WireTensor | None = None,
        labels: Indices | None = None,
    ) -> tuple[float, Floats]:
        """Backpropagate to either `graph_id` or `features`, from either `logits_gradient` or `labels`.

        Returns:
            The mean cross-entropy, which is 0 without `labels`, and the gradient of the features.

        Raises:
            GraphNotFoundError: The server has evicted the graph.
        """
        request = pb.BackwardRequest(
            graph_id=graph_id,
            features=features,
            logits_gradient=logits_gradient,
            labels=None if labels is None else pb.Labels(values=labels.tolist()),
            gradient_codec=tensors.write_codec(gradient_format.codec),
            gradient_drops=tensors.write_drops(*gradient_format.drops) if gradient_format.drops else None,
        )
        response = self.call("Backward", request, metrics)
        if not math.isfinite(response.loss):
            raise create_invalid_response_error(self.address)
        gradient = self._decode_tensor(response.gradient, self.model_info.feature_shape, gradient_format.batch_size)
        return response.loss, gradient

    def call(self, method: str, request: Any, metrics: CallMetrics, uploader: Uploader | None = None) -> Any:
        """Send a message that has samples with retries, record its time and bytes, and return the response.

        `uploader` replaces that of this view's decoder.
        """

        def send_message(message: Any) -> Any:
            try:
                response = self.send_with_retries(method, message)
            except DecoderNotFoundError:
                metrics.bytes_up += message.ByteSize()
                raise
            metrics.bytes_up += message.ByteSize()
            return response

        uploader = uploader or self._decoder_uploader
        self._identify_model(request, uploader)
        start_time = time.perf_counter()
        response = uploader.send_request(request, send_message) if uploader else send_message(request)
        _record_timing(metrics, response.timing, time.perf_counter() - start_time)
        metrics.bytes_down += response.ByteSize()
        return response

    def send_with_retries(self, method: str, request: Any) -> Any:
        """Return the response to `request`, which is repeated while the server is unreachable or overloaded."""
        return self._retry_policy.run(lambda: self._send_request(method, request))

    def measure_request_bytes(self, tensor: WireTensor) -> int:
        """Return the size of the whole prediction request for `tensor`, once the server has any decoder it needs."""
        request = pb.ForwardRequest(features=tensor)
        self._identify_model(request, self._decoder_uploader)
        return request.ByteSize()

    def with_decoder(self, decoder: Decoder) -> "GrpcTransport":
        """Return a view that shares this connection, and whose features are the coefficients of `decoder`.

        Its `model_info.feature_shape` is `decoder.latent_shape`. A call that has to upload the decoder counts it in
        its `bytes_up`.

        Raises:
            LimitError: The decoder exceeds MAX_DECODER_BYTES.
            ModelMismatchError: The server accepts no decoders.
        """
        if not self.model_info.accepts_decoders:
            raise ModelMismatchError(
                f"{self.address} runs an earlier release of SALT, which accepts no decoders.\nUpgrade the server."
            )
        view = self.with_model_info(replace(self.model_info, feature_shape=decoder.latent_shape))
        serialized = SerializedDecoder(self.model_info.fingerprint, decoder.to_bytes())
        upload_fields = {"fingerprint": serialized.fingerprint, "decoder": serialized.content}
        view._decoder_uploader = Uploader({"decoder_id": serialized.decoder_id}, upload_fields)
        return view

    def with_model_info(self, model_info: ModelInfo) -> "GrpcTransport":
        """Return a view that shares this connection, and calls the split and revision of `model_info`."""
        view = copy.copy(self)
        view.model_info = model_info
        view._decoder_uploader = None
        return view

    def describe_model(self, selector: str, fingerprint: str = "", split: str = "") -> ModelInfo:
        """Fetch a description. There is no timeout, since the server may have to export a head.

        Args:
            selector: NAME, NAME:VERSION, or empty for any model.
            fingerprint: Selects among those versions. If it is empty, the default version is selected.
            split: By default, the split of `fingerprint`, or else the served split.

        Raises:
            InputError: The server cannot serve `split`.
            ModelMismatchError: The server offers this device no such version.
        """
        request = pb.DescribeRequest(model=selector, fingerprint=fingerprint, split=split)
        return ModelInfo.from_message(self.send_with_retries("Describe", request))

    def describe_split(self, name: str) -> ModelInfo:
        """Fetch the description of an available split of this version.

        Raises:
            InputError: The server cannot serve that split.
            ModelMismatchError: The server describes another split, as a replica of an earlier release does.
        """
        model_info = self.describe_model(self.requested_model, self.model_info.fingerprint, name)
        if model_info.split != name:
            raise ModelMismatchError(
                f"{self.address} offered the split {name}, but describes {model_info.split}. Upgrade all its replicas."
            )
        return model_info

    def fetch_head(self) -> bytes:
        """Download the head, as an ONNX file."""
        request = pb.FetchHeadRequest(fingerprint=self.model_info.fingerprint)
        return self.send_with_retries("FetchHead", request).onnx

    def time_echo(self, size: int) -> tuple[int, float]:
        """Have the server echo `size` random bytes, without waiting for a server that is overloaded or unreachable.

        Returns:
            The bytes transferred in both directions, and the seconds taken.
        """
        request = pb.DescribeRequest(echo=os.urandom(size))
        start_time = time.perf_counter()
        response = self._send_request("Describe", request, _DESCRIBE_TIMEOUT_SECONDS)
        seconds = time.perf_counter() - start_time
        return request.ByteSize() + response.ByteSize(), seconds

    def decode_logits(self, tensor: WireTensor, batch_size: int) -> Floats:
        """Decode the server's logits. Raise ServerError unless they are finite and have the expected shape."""
        return self._decode_tensor(tensor, (len(self.model_info.classes),), batch_size)

    def close(self) -> None:
        """Close the connection, and make the calls that are in progress fail."""
        self._exit_stack.close()

    def _identify_model(self, request: Any, uploader: Uploader | None) -> None:
        if uploader:
            uploader.identify_request(request)
        else:
            request.fingerprint = self.model_info.fingerprint

    def _decode_tensor(self, tensor: WireTensor, sample_shape: Sequence[int], batch_size: int) -> Floats:
        try:
            array = tensors.unpack(tensor, sample_shape, batch_size)
        except (InputError, LimitError) as error:
            raise create_invalid_response_error(self.address) from error
        if len(array) != batch_size:
            raise create_invalid_response_error(self.address)
        return array

    def _open_connection(self, exit_stack: ExitStack) -> None:
        self._target = self.address
        if self.pace is not None:
            proxy = ThrottlingProxy(self.address, self.pace)
            exit_stack.callback(proxy.close)
            self._target = proxy.address
        self._channel = ReplaceableChannel(self._open_channel)
        exit_stack.callback(self._channel.close)
        peer_ports = {self._target.port, self.address.port}
        self._watchdog = LinkWatchdog(peer_ports, 3 * self._ping_interval_seconds, self._channel.replace)
        exit_stack.callback(self._retry_policy.close)

    def _open_channel(self) -> grpc.Channel:
        interval_ms = int(1000 * self._ping_interval_seconds)
        # Pings make a live server respond, and the watchdog times the silence. It needs Linux's TCP counters.
        ping_timeout_ms = _UNUSED_PING_TIMEOUT_MS if sys.platform == "linux" else 6 * interval_ms
        options: list[tuple[str, int | str]] = [
            *_CHANNEL_OPTIONS,
            ("grpc.keepalive_time_ms", interval_ms),
            ("grpc.keepalive_timeout_ms", ping_timeout_ms),
            ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
            ("grpc.min_reconnect_backoff_ms", 2 * interval_ms),  # despite its name, the timeout of a handshake
        ]
        credentials = self.credentials
        if credentials is None:
            return grpc.insecure_channel(f"dns:///{self._target}", options)
        options.append(("grpc.ssl_target_name_override", credentials.server_name or self.address.host))
        authority = credentials.authority.encode() if credentials.authority else None
        return grpc.secure_channel(f"dns:///{self._target}", grpc.ssl_channel_credentials(authority), options)

    def _fetch_model_info(self) -> ModelInfo:
        request = pb.DescribeRequest(model=self.requested_model)
        response = self._retry_policy.run(
            lambda: self._send_request("Describe", request, _DESCRIBE_TIMEOUT_SECONDS),
            retryable_errors=(ServerOverloadedError,),
        )
        model_info = ModelInfo.from_message(response)
        if not model_info.model_version.matches(self.requested_model):  # an earlier release ignores the request's model
            raise ModelMismatchError(
                f"{self.address} serves only {model_info.model}, and not {self.requested_model}. Omit --model."
            )
        return model_info

    def _send_request(self, method: str, request: Any, timeout: float | None = None) -> Any:
        try:
            return self._invoke_with_reconnect(method, request, timeout)
        except grpc.RpcError as error:
            if method == "DescribeAffine" and error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise ModelMismatchError(
                    f"{self.address} runs an earlier release of SALT, which has no encrypted prediction.\n"
                    "Upgrade the server."
                ) from None
            is_connecting = not (self._has_connected or self.pace)
            uses_tls = bool(self._headers)
            raise translate_rpc_error(error, self.address, uses_tls=uses_tls, is_connecting=is_connecting) from None

    def _invoke_with_reconnect(self, method: str, request: Any, timeout: float | None) -> Any:
        """Silently repeat a call once if it fails immediately: a healthy server also closes old connections."""
        start_time = time.monotonic()
        try:
            return self._invoke_stub(method, request, timeout)
        except grpc.RpcError as error:
            is_immediate = time.monotonic() - start_time < self._ping_interval_seconds
            if not (is_immediate and error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)):
                raise
        if not self._has_connected:
            time.sleep(_RENEWAL_SECONDS)
            self._channel.replace()
        return self._invoke_stub(method, request, timeout)

    def _invoke_stub(self, method: str, request: Any, timeout: float | None) -> Any:
        stub = self._channel.stub
        headers = [*self._headers, (REQUEST_ID_HEADER, generate_request_id())]
        response = None
        self._watchdog.add_call(request)
        try:
            response = getattr(stub, method)(request, timeout=timeout, metadata=headers)
        except ValueError:  # gRPC's error for a closed channel
            if stub is self._channel.stub and not self._channel.is_closed:
                raise
            raise UnreachableError(f"The connection to {self.address} is closed. Connect again.") from None
        finally:
            self._watchdog.remove_call(succeeded=response is not None)
        return response


def _record_timing(metrics: CallMetrics, timing: pb.Timing, total_seconds: float) -> None:
    """Attribute the time that the server does not report to the wire, so that the two clocks need not agree."""
    remaining_seconds = total_seconds
    for stage in ("tail", "queue", "codec"):
        reported_seconds = min(remaining_seconds, max(0.0, getattr(timing, f"{stage}_seconds")))
        metrics.seconds[stage] += reported_seconds
        remaining_seconds -= reported_seconds
    metrics.seconds["wire"] += remaining_seconds
