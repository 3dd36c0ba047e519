"""Converts arrays to `Tensor` messages and back, through a codec and simulated drops."""

import math
from collections.abc import Sequence

import numpy as np

from salt_common.channel.drop_pattern import DropPattern, compute_mask_and_scale
from salt_common.codecs.base import BUILT_IN_ENCODINGS, Codec
from salt_common.codecs.encoding import EncodedTensor, decode, encode
from salt_common.codecs.quantization import QuantizedBatch, dequantize
from salt_common.codecs.rice import RiceCodec
from salt_common.errors import InputError, LimitError, summarize_error
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.typing import Floats

_ENCODING_NUMBERS = {name: getattr(pb, f"ENCODING_{name.upper()}") for name in BUILT_IN_ENCODINGS}
_ENCODING_NAMES = {number: name for name, number in _ENCODING_NUMBERS.items()}
_COMPRESSION_NUMBERS = {"none": pb.COMPRESSION_UNSPECIFIED, "lz4": pb.COMPRESSION_LZ4, "zstd": pb.COMPRESSION_ZSTD}
_COMPRESSION_NAMES = {number: name for name, number in _COMPRESSION_NUMBERS.items()}

_MAX_MAGNITUDE = 1e15  # above it, a sample's sum of squares overflows
_MAX_DROP_PATTERNS = 2  # a gradient has those of the upload and of the download

_RICE_CODEC = RiceCodec(Codec("rice"))

Sample = QuantizedBatch | bytes
"""One sample from a peer: either decoded and validated, or a Rice payload that `join_samples` decodes."""


def pack(array: Floats, codec: Codec, drops: Sequence[DropPattern] = ()) -> pb.Tensor:
    """Encode a batch as a message.

    Args:
        array: The values, with the batch dimension first.
        codec: The wire format.
        drops: The simulated drops. Only the elements that pass all of them are encoded.

    Raises:
        InputError: A value is not finite or is too large, or a drop pattern is invalid.
    """
    samples = array.reshape(len(array), -1)
    check_values(samples)
    kept_indices = np.flatnonzero(compute_mask_and_scale(drops, samples.shape)[0]) if drops else None
    encoded = encode(samples, codec, kept_indices)
    return pb.Tensor(
        shape=array.shape,
        codec=write_codec(encoded.codec),
        grids=encoded.quantization_params,
        payload=encoded.payload,
        drops=map(write_drops, drops),
    )


def unpack(tensor: pb.Tensor, sample_shape: Sequence[int], max_batch: int) -> Floats:
    """Decode a message from a peer. Sizes are checked before anything is allocated.

    Args:
        tensor: The untrusted message.
        sample_shape: The expected shape of one sample.
        max_batch: The maximum batch size.

    Returns:
        A new array, in which dropped elements are exact zeros.

    Raises:
        InputError: The message is malformed, has another shape, or holds invalid values.
        LimitError: The batch is larger than `max_batch`.
    """
    encoded, shape = _read_encoded(tensor, sample_shape, max_batch)
    with np.errstate(all="ignore"):  # check_values rejects any overflow
        if tensor.drops:
            mask, scale = compute_mask_and_scale([read_drops(pattern) for pattern in tensor.drops], shape)
            samples = decode(encoded, shape, np.flatnonzero(mask)).to_floats()
            samples *= mask
            samples *= scale
        else:
            samples = decode(encoded, shape).to_floats()
    check_values(samples)
    return samples.reshape(shape[0], *sample_shape)


def unpack_quantized(tensor: pb.Tensor, sample_shape: Sequence[int], max_batch: int) -> QuantizedBatch:
    """Decode and validate a message as `unpack` does, but defer dequantization if it has no drops."""
    if tensor.drops:
        return QuantizedBatch.wrap(unpack(tensor, sample_shape, max_batch))
    with np.errstate(all="ignore"):
        batch = decode(*_read_encoded(tensor, sample_shape, max_batch))
        extreme_codes = np.array([batch.codes.min(1), batch.codes.max(1)]).T
        check_values(dequantize(extreme_codes, batch.quantization_params))
    return QuantizedBatch(batch.codes.reshape(len(batch), *sample_shape), batch.quantization_params)


def read_sample(tensor: pb.Tensor, sample_shape: Sequence[int]) -> Sample:
    """Return the result of `unpack_quantized` for a batch of one, or its payload if that decodes faster in a batch."""
    check_shape(tensor.shape, sample_shape, 1)
    if tensor.drops or tensor.grids or read_codec(tensor.codec) != _RICE_CODEC.spec:
        return unpack_quantized(tensor, sample_shape, 1)
    return tensor.payload


def join_samples(samples: Sequence[Sample], sample_shape: Sequence[int]) -> QuantizedBatch:
    """Return the batch of the results of `read_sample`. Raise InputError if a payload is malformed."""
    payloads = [sample for sample in samples if isinstance(sample, bytes)]
    try:
        levels = _RICE_CODEC.decode_payloads(payloads, math.prod(sample_shape)).reshape(-1, *sample_shape)
    except InputError as error:
        raise InputError(f"The payload is not valid rice data: {summarize_error(error)}.") from error
    if len(payloads) == len(samples):
        return QuantizedBatch.wrap(levels)
    rows = (QuantizedBatch.wrap(row[None]) for row in levels)
    return QuantizedBatch.concatenate([next(rows) if isinstance(sample, bytes) else sample for sample in samples])


def check_shape(shape: Sequence[int], sample_shape: Sequence[int], max_batch: int) -> int:
    """Validate the shape of a batch, and return the batch size.

    Raises:
        InputError: `shape` is not a nonempty batch of `sample_shape`.
        LimitError: The batch is larger than `max_batch`.
    """
    if len(shape) != len(sample_shape) + 1 or tuple(shape[1:]) != tuple(sample_shape) or shape[0] < 1:
        expected = ", ".join(map(str, sample_shape))
        raise InputError(f"A tensor has the shape {tuple(shape[:8])}. Send a batch of the shape (N, {expected}).")
    if shape[0] > max_batch:
        raise LimitError(f"A batch of {shape[0]} is over the limit. Send at most {max_batch} samples per call.")
    return shape[0]


def check_values(values: Floats) -> None:
    """Raise InputError unless all `values` are finite and at most 1e15 in magnitude."""
    if not -_MAX_MAGNITUDE <= values.min().item() <= values.max().item() <= _MAX_MAGNITUDE:
        raise InputError(
            "A tensor holds NaN, infinity or values beyond 1e15. Check the input, or lower the learning rate."
        )


def write_codec(codec: Codec) -> pb.Codec:
    """Convert `codec` to a message, which identifies a built-in encoding by number and any other by name."""
    encoding_number = _ENCODING_NUMBERS.get(codec.encoding)
    return pb.Codec(
        encoding=encoding_number,
        name=None if encoding_number else codec.encoding,
        compression=_COMPRESSION_NUMBERS[codec.compression],
        coarseness=codec.coarseness,
    )


def read_codec(message: pb.Codec) -> Codec:
    """Convert a message to a codec. Raise InputError if it is invalid, or names a codec that is not registered."""
    encoding = _ENCODING_NAMES.get(message.encoding) or message.name or f"number {message.encoding}"
    compression = _COMPRESSION_NAMES.get(message.compression) or f"number {message.compression}"
    return Codec(encoding, compression, message.coarseness)


def write_drops(pattern: DropPattern) -> pb.DropPattern:
    """Convert a drop pattern to a message."""
    return pb.DropPattern(
        rates=pattern.rates,
        seed=pattern.seed,
        rescale=pattern.rescale,
        packets=pattern.packet_count,
        burst=pattern.mean_burst_length,
    )


def read_drops(message: pb.DropPattern) -> DropPattern:
    """Convert a message to a drop pattern, which is validated when its mask is computed."""
    return DropPattern(tuple(message.rates), message.seed, message.rescale, message.packets, message.burst)


def _read_encoded(
    tensor: pb.Tensor, sample_shape: Sequence[int], max_batch: int
) -> tuple[EncodedTensor, tuple[int, int]]:
    """Return the encoded batch, and its validated batch size and sample size."""
    shape = (check_shape(tensor.shape, sample_shape, max_batch), math.prod(sample_shape))
    if len(tensor.drops) > _MAX_DROP_PATTERNS:
        raise InputError(f"A tensor may have at most {_MAX_DROP_PATTERNS} drop patterns, got {len(tensor.drops)}.")
    return EncodedTensor(read_codec(tensor.codec), tensor.grids, tensor.payload), shape
