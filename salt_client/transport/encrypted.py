"""The gRPC calls of encrypted prediction. None of them has a field for plain features."""

import math

from salt_client.transport.grpc import GrpcTransport
from salt_client.transport.grpc_errors import create_invalid_response_error
from salt_client.transport.upload import Uploader
from salt_common.encryption.ckks import EncryptedOutputs
from salt_common.errors import InputError, ModelMismatchError
from salt_common.protocol.encrypted import compute_key_id, read_encoding
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.metrics import CallMetrics


class AffineTransport:
    """Calls the affine tail at the split of `transport`. It is thread-safe.

    Args:
        transport: The connection.
        uses_ckks: Whether the server must prepare the tail for ciphertexts, and not only for shares.

    Attributes:
        address: The server.
        encoding: The fixed-point encoding of the tail.
        server_id: The random ID of the server that has described it.

    Raises:
        InputError: The tail is not affine, or the server lacks TenSEAL. The message has the remedy.
    """

    def __init__(self, transport: GrpcTransport, *, uses_ckks: bool) -> None:
        self.address = transport.address
        self._transport = transport
        model_info = transport.model_info
        request = pb.DescribeAffineRequest(fingerprint=model_info.fingerprint, uses_ckks=uses_ckks)
        response = transport.send_with_retries("DescribeAffine", request)
        try:
            self.encoding = read_encoding(response.encoding)
        except InputError as error:
            raise create_invalid_response_error(self.address) from error
        expected_counts = (math.prod(model_info.feature_shape), len(model_info.classes))
        if (self.encoding.feature_count, self.encoding.class_count) != expected_counts:
            raise create_invalid_response_error(self.address)
        self.server_id: bytes = response.server_id

    def create_key_uploader(self, public_key: bytes) -> Uploader:
        """Return the argument of `send_ciphertexts` for a newly generated `public_key`."""
        id_fields = {"fingerprint": self._transport.model_info.fingerprint, "key_id": compute_key_id(public_key)}
        return Uploader(id_fields, {"public_key": public_key}, is_new=True)

    def send_ciphertexts(self, ciphertexts: bytes, key_uploader: Uploader, metrics: CallMetrics) -> EncryptedOutputs:
        """Return the encrypted outputs, whose sizes are not validated yet."""
        request = pb.ForwardEncryptedRequest(ciphertexts=ciphertexts)
        response = self._transport.call("ForwardEncrypted", request, metrics, key_uploader)
        self._check_digest(response.digest)
        return EncryptedOutputs(response.bodies, response.masks)

    def send_share(self, share: bytes, metrics: CallMetrics) -> tuple[bytes, bytes]:
        """Return a share of the outputs, whose size is not validated yet, and the ID of the replica that answered."""
        response = self._transport.call("ForwardShare", pb.ForwardShareRequest(share=share), metrics)
        self._check_digest(response.digest)
        return response.share, response.server_id

    def _check_digest(self, digest: bytes) -> None:
        if digest != self.encoding.digest:
            raise ModelMismatchError(
                f"The replicas at {self.address} have different fixed-point weights.\n"
                "Run one release of SALT on one type of processor in all of them, and connect again."
            )
