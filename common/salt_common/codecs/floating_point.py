"""The fp32 and fp16 codecs."""

import numpy as np
from numpy.typing import NDArray

from salt_common.codecs.base import FeatureCodec, register_codec
from salt_common.utils.typing import Floats


@register_codec("fp32")
class Float32Codec(FeatureCodec):
    """Sends little-endian float32 values unchanged."""

    bits_per_element = 32
    is_lossless = True

    def encode(self, values: NDArray) -> bytes:
        return values.astype("<f4", copy=False).tobytes()

    def decode(self, payload: bytes, shape: tuple[int, int]) -> NDArray:
        return np.frombuffer(payload, "<f4").reshape(shape)


@register_codec("fp16")
class Float16Codec(FeatureCodec):
    """Sends float16 values, after scaling each sample by a power of two.

    The scaling is exact, and keeps both tiny gradients and large features within the range of float16.
    """

    bits_per_element = 16
    has_quantization_params = True

    def quantize(self, samples: Floats) -> tuple[NDArray, Floats]:
        exponent = np.frexp(np.abs(samples).max(axis=1))[1]
        params = np.zeros((len(samples), 2), np.float32)
        params[:, 0] = np.ldexp(np.float32(1), np.maximum(exponent - 14, -126))
        return (samples / params[:, :1]).astype("<f2"), params

    def encode(self, values: NDArray) -> bytes:
        return values.tobytes()

    def decode(self, payload: bytes, shape: tuple[int, int]) -> NDArray:
        return np.frombuffer(payload, "<f2").reshape(shape)
