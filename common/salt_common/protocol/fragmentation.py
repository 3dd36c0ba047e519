"""Splits one sample's features into datagrams that decode independently, and reassembles them. Also slices messages."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from salt_common.channel.interleaving import compute_packet_count, get_packet_indices
from salt_common.codecs.base import Codec
from salt_common.codecs.encoding import EncodedTensor, decode, encode_subsets
from salt_common.errors import InputError, LimitError
from salt_common.limits import MAX_FRAGMENT_BYTES, PACKET_BYTES
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.typing import Floats


def slice_message(message: pb.Tensor | pb.PredictResponse) -> list[bytes]:
    """Serialize `message`, and cut it into as few datagram payloads as possible. The receiver needs all of them."""
    content = message.SerializeToString()
    return [content[offset : offset + PACKET_BYTES] for offset in range(0, len(content), PACKET_BYTES)]


def fragment_features(features: Floats, codec: Codec, header: pb.FeatureFragment) -> Iterator[bytes]:
    """Yield the serialized fragments of one sample.

    Args:
        features: The sample, in any shape.
        codec: The wire format.
        header: The fields that are common to all fragments of the request.

    Raises:
        InputError: A value is not finite or is too large.
        LimitError: The sample needs too many fragments, or a custom codec's fragment does not fit a datagram.
    """
    tensors.check_values(features)
    packet_indices = get_packet_indices(features.size, compute_packet_count(features.size, codec.bits_per_element))
    header_bytes = header.SerializeToString()  # protobuf merges concatenated messages
    codec_messages = {
        compression: tensors.write_codec(Codec(codec.encoding, compression))
        for compression in (codec.compression, "none")
    }
    for index, encoded in enumerate(encode_subsets(features.reshape(1, -1), codec, packet_indices)):
        fragment = pb.FeatureFragment(
            index=index,
            codec=codec_messages[encoded.codec.compression],
            grids=encoded.quantization_params,
            payload=encoded.payload,
        )
        datagram = header_bytes + fragment.SerializeToString()
        if len(datagram) > MAX_FRAGMENT_BYTES:
            raise LimitError(
                f"A {codec.encoding} fragment has {len(datagram)} bytes, and the limit is {MAX_FRAGMENT_BYTES}. "
                "Increase the codec's bits_per_element to cover its overhead."
            )
        yield datagram


class ReassemblyBuffer:
    """Collects the fragments of one sample of `sample_size` elements, in any order and with duplicates.

    Attributes:
        codec: The codec of the first fragment that was received.
        has_last_fragment: Whether the fragment with the highest index was received.
    """

    def __init__(self, sample_size: int) -> None:
        self.codec = Codec()
        self.has_last_fragment = False
        self._features = np.zeros(sample_size, np.float32)
        self._received_count = 0
        self._missing_indices: dict[int, NDArray[np.intp]] = {}

    @property
    def received_fraction(self) -> float:
        """The fraction of the sample's elements that were received."""
        return self._received_count / self._features.size

    def add(self, fragment: pb.FeatureFragment) -> bool:
        """Decode `fragment` into the buffer, and return False if it is a duplicate.

        Raises:
            InputError: The fragment is malformed, or inconsistent with the earlier ones.
            LimitError: Its codec needs too many fragments for a sample of this size.
        """
        codec = tensors.read_codec(fragment.codec)
        packet_count = compute_packet_count(self._features.size, codec.bits_per_element)
        if not self._received_count:
            self.codec = codec
            self._missing_indices = dict(enumerate(get_packet_indices(self._features.size, packet_count)))
        if codec.encoding != self.codec.encoding:
            raise InputError(f"A request must use one encoding, got {self.codec.encoding} and {codec.encoding}.")
        if fragment.index >= packet_count:
            raise InputError(f"The fragment index must be in [0, {packet_count - 1}], got {fragment.index}.")
        indices = self._missing_indices.pop(fragment.index, None)
        if indices is None:
            return False
        encoded = EncodedTensor(codec, fragment.grids, fragment.payload)
        with np.errstate(all="ignore"):  # get_features rejects any overflow
            self._features[indices] = decode(encoded, (1, len(indices))).to_floats()[0]
        self._received_count += len(indices)
        self.has_last_fragment |= fragment.index == packet_count - 1
        return True

    def get_features(self, rescale: bool) -> Floats:
        """Return the flat features. Missing elements are exact zeros, as they are under simulated drops.

        Args:
            rescale: Whether to divide the features by the received fraction.

        Raises:
            InputError: A value is not finite or is too large.
        """
        tensors.check_values(self._features)
        return self._features * np.float32(1 / self.received_fraction if rescale else 1)
