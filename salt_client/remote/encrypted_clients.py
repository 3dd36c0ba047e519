"""The tail under encryption, for prediction only. No server sees the features or the logits."""

import socket
from abc import abstractmethod
from typing import NoReturn

import numpy as np

from salt_client.remote.backend import CallOptions, TailBackend
from salt_client.remote.concurrency import run_in_thread
from salt_client.remote.tail_client import TailClient
from salt_client.transport.encrypted import AffineTransport
from salt_client.transport.grpc import GrpcTransport
from salt_client.transport.grpc_errors import create_invalid_response_error
from salt_common.encryption.ckks import CkksKeyPair
from salt_common.encryption.fixed_point import Doubles
from salt_common.encryption.secret_sharing import combine_shares, create_shares, read_output_share
from salt_common.errors import InputError, ModelMismatchError, SameServerError
from salt_common.protocol.address import Address
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats


class _AffineTailClient(TailBackend[None]):
    """Evaluates one sample at a time, on the features that the server would have decoded from `tail_client`."""

    def __init__(self, tail_client: TailClient, *, uses_ckks: bool) -> None:
        self._tail_client = tail_client
        self._transport = AffineTransport(tail_client.transport, uses_ckks=uses_ckks)

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, None]:
        if len(features) != 1:
            raise InputError(f"The batch size must be 1 in encrypted prediction, got {len(features)}.")
        with options.metrics.time_stage("codec"):
            decoded_features = self._tail_client.simulate_upload(features, options)
            inputs, output_scale = self._transport.encoding.normalize_features(decoded_features)
            outputs = self._compute_outputs(inputs, options.metrics)
        with np.errstate(over="ignore"):
            logits = (outputs * output_scale).astype(np.float32)
        if not np.isfinite(logits).all():
            raise create_invalid_response_error(self._transport.address)
        return logits[None], None

    def backward(self, handle: None, grad_output: Floats) -> NoReturn:
        raise InputError("Encrypted prediction has no gradients. Use model.tail, which sends features unencrypted.")

    @abstractmethod
    def _compute_outputs(self, inputs: Doubles, metrics: CallMetrics) -> Doubles:
        """Return the fixed-point map's outputs for `inputs`, a unit vector."""


class CkksTailClient(_AffineTailClient):
    """Sends ciphertexts under a new key pair.

    Raises:
        InputError: The tail is not affine, or either end lacks TenSEAL.
    """

    def __init__(self, tail_client: TailClient) -> None:
        super().__init__(tail_client, uses_ckks=True)
        self._key_pair = CkksKeyPair(self._transport.encoding)
        self._key_uploader = self._transport.create_key_uploader(self._key_pair.public_key)

    def _compute_outputs(self, inputs: Doubles, metrics: CallMetrics) -> Doubles:
        outputs = self._transport.send_ciphertexts(self._key_pair.encrypt_inputs(inputs), self._key_uploader, metrics)
        try:
            return self._key_pair.decrypt_outputs(outputs)
        except InputError as error:
            raise create_invalid_response_error(self._transport.address) from error


class SecretSharingTailClient(_AffineTailClient):
    """Sends one share to the server of `tail_client`, and the other to that of `second_transport`.

    Raises:
        SameServerError: Both are one server.
        InputError: The tail is not affine.
        ModelMismatchError: The servers have different fixed-point weights.
    """

    def __init__(self, tail_client: TailClient, second_transport: GrpcTransport) -> None:
        super().__init__(tail_client, uses_ckks=False)
        self._second_transport = AffineTransport(second_transport, uses_ckks=False)
        first, second = self._transport, self._second_transport
        if first.address == second.address or _resolve_address(first.address) & _resolve_address(second.address):
            raise self._create_same_server_error()
        self._check_server_ids(first.server_id, second.server_id)
        if first.encoding != second.encoding:
            raise ModelMismatchError(
                f"{first.address} and {second.address} have different fixed-point weights.\n"
                "Run one release of SALT on one type of processor in both."
            )

    def _compute_outputs(self, inputs: Doubles, metrics: CallMetrics) -> Doubles:
        first_share, second_share = create_shares(inputs)
        second_metrics = CallMetrics()
        future = run_in_thread(lambda: _send_share(self._second_transport, second_share, second_metrics))
        first_outputs, first_id = _send_share(self._transport, first_share, metrics)
        with metrics.time_stage("wire"):
            second_outputs, second_id = future.result()
        self._check_server_ids(first_id, second_id)  # a load balancer can change its target at any time
        metrics.bytes_up += second_metrics.bytes_up
        metrics.bytes_down += second_metrics.bytes_down
        return combine_shares(first_outputs, second_outputs)

    def _check_server_ids(self, first_id: bytes, second_id: bytes) -> None:
        if first_id == second_id:
            raise self._create_same_server_error()

    def _create_same_server_error(self) -> SameServerError:
        return SameServerError(
            f"{self._transport.address} and {self._second_transport.address} are the same server, which could add "
            "both shares.\nGive --second-server a server of another operator, or use --encrypted."
        )


def _send_share(transport: AffineTransport, share: bytes, metrics: CallMetrics) -> tuple[np.ndarray, bytes]:
    content, server_id = transport.send_share(share, metrics)
    try:
        return read_output_share(content, transport.encoding), server_id
    except InputError as error:
        raise create_invalid_response_error(transport.address) from error


def _resolve_address(address: Address) -> set[tuple]:
    """Return the socket addresses of `address`. Unlike its ID, a server cannot choose them."""
    try:
        return {entry[4][:2] for entry in socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)}
    except OSError:
        return set()
