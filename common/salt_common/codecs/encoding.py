"""Runs a codec on a batch: quantize, select the transmitted elements, encode and compress, and the reverse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from salt_common.codecs.base import Codec, FeatureCodec
from salt_common.codecs.compression import compress, decompress
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import InputError, summarize_error
from salt_common.utils.typing import Floats

KeptIndices = NDArray[np.intp] | None
"""The flat indices of the elements that are transmitted, or None for all elements."""

_PARAMS_BYTES_PER_SAMPLE = 8  # a float32 step and zero point


@dataclass(frozen=True)
class EncodedTensor:
    """A batch in its wire format. `codec.compression` is "none" if compression did not shrink the payload."""

    codec: Codec
    quantization_params: bytes
    payload: bytes


def encode(samples: Floats, codec: Codec, kept_indices: KeptIndices = None) -> EncodedTensor:
    """Encode the elements at `kept_indices` of a matrix with one row for each sample."""
    return next(encode_subsets(samples, codec, [kept_indices]))


def encode_subsets(samples: Floats, codec: Codec, subsets: Iterable[KeptIndices]) -> Iterator[EncodedTensor]:
    """Quantize `samples` once, and encode each subset of the elements so that it decodes independently.

    Raises:
        InputError: The codec's payload does not have the size that it declares.
    """
    feature_codec = codec.build()
    codes: NDArray = samples
    params_bytes = b""
    if feature_codec.has_quantization_params:
        codes, params = feature_codec.quantize(samples)
        params_bytes = params.astype("<f4", copy=False).tobytes()
    for kept_indices in subsets:
        kept_codes = codes if kept_indices is None else codes.take(kept_indices)[None]
        payload = feature_codec.encode(kept_codes) if kept_codes.size else b""
        _check_payload_size(feature_codec, payload, kept_codes.size)
        compressed = compress(payload, codec.compression, has_small_codes=feature_codec.bits_per_element < 16)
        if codec.compression == "none" or len(compressed) < len(payload):
            yield EncodedTensor(codec, params_bytes, compressed)
        else:
            yield EncodedTensor(replace(codec, compression="none"), params_bytes, payload)


def decode(encoded: EncodedTensor, shape: tuple[int, int], kept_indices: KeptIndices = None) -> QuantizedBatch:
    """Decode a batch from a peer, without dequantizing it.

    Args:
        encoded: The untrusted batch.
        shape: The validated batch size and sample size, which bound all allocations.
        kept_indices: The elements that the payload holds. The others get code 0, and the caller must mask them.

    Raises:
        InputError: The payload or the quantization parameters are malformed, or do not match `shape`.
    """
    feature_codec = encoded.codec.build()
    params_size = _PARAMS_BYTES_PER_SAMPLE * shape[0] if feature_codec.has_quantization_params else 0
    if len(encoded.quantization_params) != params_size:
        raise InputError(
            f"grids must have {params_size} bytes for a batch of {shape[0]}, got {len(encoded.quantization_params)}."
        )
    if kept_indices is None:
        codes = _decode_payload(feature_codec, encoded.payload, shape)
    else:
        kept_codes = _decode_payload(feature_codec, encoded.payload, (1, kept_indices.size))
        codes = np.zeros(shape, kept_codes.dtype)
        codes.ravel()[kept_indices] = kept_codes[0]
    if not feature_codec.has_quantization_params:
        return QuantizedBatch.wrap(codes)
    return QuantizedBatch(codes, np.frombuffer(encoded.quantization_params, "<f4").reshape(-1, 2))


def _decode_payload(feature_codec: FeatureCodec, content: bytes, shape: tuple[int, int]) -> NDArray:
    """Return int8 or float32 codes, the two types that dequantize to float32."""
    element_count = shape[0] * shape[1]
    payload = decompress(content, feature_codec.spec.compression, feature_codec.get_payload_size(element_count))
    _check_payload_size(feature_codec, payload, element_count)
    if not element_count:
        return np.zeros(shape, np.float32)
    try:
        codes = feature_codec.decode(payload, shape).reshape(shape)
    except Exception as error:  # a custom codec may fail in any way on untrusted bytes
        raise InputError(
            f"The payload is not valid {feature_codec.spec.encoding} data: {summarize_error(error)}."
        ) from error
    return codes if codes.dtype == np.int8 else codes.astype(np.float32, copy=False)


def _check_payload_size(feature_codec: FeatureCodec, payload: bytes, element_count: int) -> None:
    expected_size = feature_codec.get_payload_size(element_count) if element_count else 0
    if len(payload) == expected_size or (feature_codec.is_variable_length and len(payload) < expected_size):
        return
    bound = "at most " if feature_codec.is_variable_length else ""
    raise InputError(
        f"The {feature_codec.spec.encoding} payload of {element_count} elements must have {bound}{expected_size} "
        f"bytes, got {len(payload)}."
    )
