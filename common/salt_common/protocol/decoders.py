"""Identifies a device's decoder on the wire."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from salt_common.errors import LimitError
from salt_common.limits import MAX_DECODER_BYTES

_DECODER_ID_BYTES = 8  # an ID is compared only with those of the same device


@dataclass(frozen=True)
class SerializedDecoder:
    """A decoder, bound to the model and split whose features it reconstructs.

    Args:
        fingerprint: The fingerprint of that model and split.
        content: The result of `Decoder.to_bytes`.

    Raises:
        LimitError: `content` exceeds MAX_DECODER_BYTES.
    """

    fingerprint: str
    content: bytes

    def __post_init__(self) -> None:
        if len(self.content) > MAX_DECODER_BYTES:
            raise LimitError(f"decoder has {len(self.content):,} bytes. Send at most {MAX_DECODER_BYTES:,}.")

    @cached_property
    def decoder_id(self) -> bytes:
        """The name of the decoder and the fingerprint in a request."""
        return hashlib.sha256(self.fingerprint.encode() + self.content).digest()[:_DECODER_ID_BYTES]
