"""The messages of encrypted prediction, and their conversion."""

import hashlib

from salt_common.encryption.fixed_point import AffineEncoding
from salt_common.protocol.generated import tail_pb2 as pb

_KEY_ID_BYTES = 8  # an ID is compared only with those of the same device


def compute_key_id(public_key: bytes) -> bytes:
    """Return the name of `public_key` in a request."""
    return hashlib.sha256(public_key).digest()[:_KEY_ID_BYTES]


def write_encoding(encoding: AffineEncoding) -> pb.AffineEncoding:
    """Convert `encoding` to a message."""
    return pb.AffineEncoding(**vars(encoding))


def read_encoding(message: pb.AffineEncoding) -> AffineEncoding:
    """Convert a message to an encoding. Raise InputError if it is outside the protocol's limits."""
    return AffineEncoding(
        message.feature_count, message.class_count, message.bias_exponent, message.weight_exponent, message.digest
    )
