"""The `FeatureCodec` interface, its registry, and the serializable specifications that name a registered codec."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from numpy.typing import NDArray

from salt_common.codecs.compression import COMPRESSIONS
from salt_common.errors import InputError, UnregisteredNameError
from salt_common.utils.registry import Registry
from salt_common.utils.typing import Floats
from salt_common.utils.validation import check_range

BUILT_IN_ENCODINGS = ("fp32", "fp16", "int8", "int4", "int2", "int1")
"""The codecs that every client and server has. The wire identifies these by number, and all others by name."""

_NAME_PATTERN = "[a-z0-9_-]{1,24}"  # the name is repeated in every datagram


class FeatureCodec(ABC):
    """Converts features or gradients to bytes and back.

    A subclass sets `bits_per_element`, implements `encode` and `decode`, and is registered on both the client and the
    server. Simulated drops, datagram fragmentation, compression and size checks are applied around it::

        @register_codec("bf16")
        class BFloat16Codec(FeatureCodec):
            bits_per_element = 16

            def encode(self, values):
                return (values.view(np.uint32) >> 16).astype("<u2").tobytes()

            def decode(self, payload, shape):
                return (np.frombuffer(payload, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)

    Attributes:
        bits_per_element: The encoded size of one element, from 1 to 32. It bounds the size of a payload.
        is_variable_length: Whether a payload may be shorter than `get_payload_size` returns.
        is_lossless: Whether decoding restores every bit. If so, the tail runs in float32 and logits are sent as fp32.
        has_quantization_params: Whether the subclass overrides `quantize`.
        spec: The specification that this instance was created from.
    """

    bits_per_element: ClassVar[int]
    is_variable_length: ClassVar[bool] = False
    is_lossless: ClassVar[bool] = False
    has_quantization_params: ClassVar[bool] = False

    def __init__(self, spec: "Codec") -> None:
        self.spec = spec

    @abstractmethod
    def encode(self, values: NDArray) -> bytes:
        """Serialize `values`, without modifying them.

        Args:
            values: A matrix of float32 values, or of codes if `quantize` is overridden. It has one row for each sample.
                Under simulated drops and in a datagram, it is a single row of only the transmitted elements.

        Returns:
            The payload, before compression.
        """

    @abstractmethod
    def decode(self, payload: bytes, shape: tuple[int, int]) -> NDArray:
        """Reconstruct the matrix that `encode` received.

        Args:
            payload: Untrusted bytes from the peer, whose length has been checked against `get_payload_size`.
            shape: The shape of the matrix.

        Returns:
            An array of `shape`. Any exception is reported to the peer as an invalid payload.
        """

    def quantize(self, samples: Floats) -> tuple[NDArray, Floats]:
        """Map whole samples to codes, before any element is dropped. Called only if `has_quantization_params` is set.

        Args:
            samples: A matrix with one row for each sample.

        Returns:
            The codes, with the shape of `samples`, and each sample's step and zero point, with shape (N, 2). The
            receiver computes `(code - zero_point) * step`.
        """
        raise NotImplementedError

    def get_payload_size(self, element_count: int) -> int:
        """Return the payload's size in bytes, or its upper bound if the codec is variable-length."""
        return -(-element_count * self.bits_per_element // 8)


CODECS: Registry[FeatureCodec] = Registry("codec")


def register_codec(name: str) -> Callable[[type[FeatureCodec]], type[FeatureCodec]]:
    """Return a class decorator that makes a `FeatureCodec` available as `Codec(name)`.

    Args:
        name: Up to 24 lowercase letters, digits, hyphens and underscores. Messages and saved adapters store it.

    Raises:
        InputError: `name` is invalid or already registered, or the class has no valid `bits_per_element`.
    """
    if not re.fullmatch(_NAME_PATTERN, name):
        raise InputError(f"A codec name must match {_NAME_PATTERN}, got {name!r}.")

    def add_codec(codec_class: type[FeatureCodec]) -> type[FeatureCodec]:
        check_range(f"{codec_class.__name__}.bits_per_element", getattr(codec_class, "bits_per_element", 0), 1, 32)
        return CODECS.register(name)(codec_class)

    return add_codec


@dataclass(frozen=True)
class Codec:
    """The specification of a tensor's wire format. Messages, checkpoints and adapters store it.

    Args:
        encoding: One of `BUILT_IN_ENCODINGS`, or a name that was given to `register_codec`.
        compression: "none", "lz4" or "zstd".
        coarseness: The minimum quantization step, as a multiple of a sample's mean magnitude. With a coarse step, int8
            compresses to about two bits per element and, unlike int2, clips nothing.

    Raises:
        InputError: The encoding or compression is unknown, or `coarseness` is outside [0, 16].
    """

    encoding: str = "fp32"
    compression: str = "none"
    coarseness: float = 0.0

    def __post_init__(self) -> None:
        # The presets below are created before the built-in codecs are registered.
        if self.encoding not in BUILT_IN_ENCODINGS and self.encoding not in CODECS:
            raise UnregisteredNameError(
                f"encoding must be one of {', '.join(CODECS)}, got {self.encoding[:64]!r}. "
                "Register a custom codec with register_codec, on both the client and the server."
            )
        if self.compression not in COMPRESSIONS:
            raise InputError(f"compression must be one of {', '.join(COMPRESSIONS)}, got {self.compression!r}.")
        check_range("coarseness", self.coarseness, 0, 16)

    @property
    def bits_per_element(self) -> int:
        """The encoded size of one element, before compression."""
        return CODECS.get_class(self.encoding).bits_per_element

    @property
    def exact(self) -> bool:
        """Whether the encoding is lossless."""
        return CODECS.get_class(self.encoding).is_lossless

    @property
    def for_logits(self) -> "Codec":
        """The codec of the logits and their gradient, when the features use this one."""
        return Codec("fp32" if self.exact else "fp16")

    def build(self) -> FeatureCodec:
        """Create the registered implementation of this specification."""
        return CODECS.get_class(self.encoding)(self)


@dataclass(frozen=True)
class Codecs:
    """The codec of each kind of tensor that a client exchanges with the tail.

    Args:
        training: For features whose gradient is requested.
        prediction: For features that are only classified.
        gradient: For the cut-layer gradient that the server returns.
    """

    training: Codec
    prediction: Codec
    gradient: Codec


EXACT = Codecs(Codec(), Codec(), Codec())
COMPACT = Codecs(Codec("int8", "zstd", 1.2), Codec("int8", "zstd", 0.5), Codec("int1"))
ACCURATE = Codecs(Codec("fp16"), COMPACT.prediction, Codec("fp16"))
