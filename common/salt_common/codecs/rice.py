"""An entropy coder for sparse transform coefficients.

The coder needs no stored tables, and has no loop over elements. It writes three integer sequences: the gaps between
nonzero levels, the gaps between those of them that exceed 1, and the excess of the latter over 2. Each block of a
sequence has its own Rice parameter, so the code adapts to coefficients that are sorted by variance.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from salt_common.codecs.base import FeatureCodec, register_codec
from salt_common.errors import InputError
from salt_common.utils.typing import Floats, Indices

MAX_LEVEL = 1 << 15

_SEGMENT_SIZE = 1 << 16  # levels that are coded together. It bounds the memory of decoding, at tens of bytes a bit
_LENGTH_BYTES = 4  # before each segment but the last
_SEGMENT_OVERHEAD_BYTES = 20  # the length, the counts and the first parameters
_BLOCK_SIZE = 32
_COUNT_WIDTH_BITS = 5
_MAX_RICE_PARAMETER = 26
_MAX_HEADER_BYTES = 9
_REVERSED_BITS = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))

_Bits = NDArray[np.bool_]


@register_codec("rice")
class RiceCodec(FeatureCodec):
    """Rounds each value to a whole number, its level, and entropy-codes the levels."""

    bits_per_element = 32
    is_variable_length = True

    def encode(self, values: NDArray) -> bytes:
        levels = round_to_levels(values).ravel()
        *segments, last_segment = map(encode_levels, _split_segments(levels))
        return b"".join(len(segment).to_bytes(_LENGTH_BYTES, "little") + segment for segment in segments) + last_segment

    def decode(self, payload: bytes, shape: tuple[int, int]) -> NDArray:
        return self.decode_payloads([payload], shape[0] * shape[1]).reshape(shape)

    def decode_payloads(self, payloads: Sequence[bytes], level_count: int) -> Floats:
        """Return a row of `level_count` levels for each payload. Small payloads decode much faster together."""
        levels = np.empty((len(payloads), level_count), np.float32)
        if level_count <= _SEGMENT_SIZE:
            group_size = _SEGMENT_SIZE // level_count
            for start in range(0, len(payloads), group_size):
                group = slice(start, start + group_size)
                levels[group] = self._decode_segments(payloads[group], level_count)
            return levels
        for payload, row in zip(payloads, levels, strict=True):
            segments = _split_segments(row)
            start = 0
            for segment in segments:
                length = len(payload) - start
                if segment is not segments[-1]:
                    length = int.from_bytes(payload[start : start + _LENGTH_BYTES], "little")
                    start += _LENGTH_BYTES
                segment[:] = self._decode_segments([payload[start : start + length]], len(segment))[0]
                start += length
        return levels

    def _decode_segments(self, segments: Sequence[bytes], level_count: int) -> Floats:
        length = max(map(len, segments))
        if length > self.get_payload_size(level_count):
            raise InputError(f"a segment of {level_count} levels has {length} bytes")
        return decode_levels(segments, level_count)

    def get_payload_size(self, element_count: int) -> int:
        return super().get_payload_size(element_count) + _SEGMENT_OVERHEAD_BYTES * (element_count // _SEGMENT_SIZE + 1)


def round_to_levels(values: Floats) -> Floats:
    """Return the values that the codec transmits in place of `values`."""
    return np.rint(values).clip(-MAX_LEVEL, MAX_LEVEL)


def encode_levels(levels: Floats) -> bytes:
    """Serialize a vector of whole numbers whose magnitudes are at most MAX_LEVEL."""
    nonzero_indices = np.flatnonzero(levels != 0)
    nonzero_levels = levels[nonzero_indices].astype(np.int64)
    magnitudes = np.abs(nonzero_levels)
    large_indices = np.flatnonzero(magnitudes > 1)
    values = np.concatenate([_to_gaps(nonzero_indices), _to_gaps(large_indices), magnitudes[large_indices] - 2])

    block_sizes = np.array(_list_block_sizes(len(nonzero_indices), len(large_indices)), np.int64)
    block_means = np.add.reduceat(values, block_sizes.cumsum() - block_sizes) / block_sizes
    # The best parameter for a geometric distribution changes at means of 1.6, 3.7, 7.8 and so on.
    parameters = np.log2(block_means + 0.38).clip(min=0).astype(np.int64)
    widths = parameters.repeat(block_sizes)
    parameter_changes = np.diff(parameters, prepend=0)

    count_width = len(nonzero_indices).bit_length()
    header = np.array([count_width, len(nonzero_indices), len(large_indices)])
    sections = [
        _write_binary(header, np.array([_COUNT_WIDTH_BITS, count_width, count_width])),
        _write_unary(np.concatenate([_to_unsigned(parameter_changes), values >> widths])),
        _write_binary(values, widths),
        nonzero_levels < 0,
    ]
    return np.packbits(np.concatenate(sections)).tobytes()


def decode_levels(payloads: Sequence[bytes], level_count: int) -> Floats:
    """Return a row of `level_count` levels for each untrusted payload. Raise InputError if one is malformed.

    The sections of all payloads are joined, because a NumPy call costs more than a small payload's arithmetic.
    """
    nonzero_counts, large_counts, block_sizes, parameter_bits, quotient_bits, remaining_bits = zip(
        *(_split_sections(payload, level_count) for payload in payloads), strict=True
    )
    sequence_sizes = np.array([nonzero_counts, large_counts, large_counts]).T
    block_counts = np.array([len(sizes) for sizes in block_sizes])
    parameters = _accumulate_groups(_to_signed(_read_unary(parameter_bits)), block_counts)
    if ((parameters < 0) | (parameters > _MAX_RICE_PARAMETER)).any():
        raise InputError(f"a Rice parameter is outside [0, {_MAX_RICE_PARAMETER}]")
    all_block_sizes = np.fromiter(chain.from_iterable(block_sizes), np.int64)
    widths = parameters.repeat(all_block_sizes)

    payload_indices = np.arange(len(payloads)).repeat(block_counts)
    binary_bit_counts = np.bincount(payload_indices, parameters * all_block_sizes, len(payloads)).astype(int).tolist()
    binary_bits = []
    sign_bits = []
    for bits, binary_bit_count, sign_count in zip(remaining_bits, binary_bit_counts, nonzero_counts, strict=True):
        if binary_bit_count + sign_count > len(bits):
            raise InputError("it is truncated")
        binary_bits.append(bits[:binary_bit_count])
        sign_bits.append(bits[binary_bit_count : binary_bit_count + sign_count])
    values = _read_unary(quotient_bits) << widths | _read_binary(binary_bits, widths)

    sequences = [values[start:end] for start, end in pairwise([0, *sequence_sizes.cumsum().tolist()])]
    gaps, large_gaps, excesses = (np.concatenate(sequences[index::3]) for index in range(3))
    magnitudes = np.ones(len(gaps), np.float32)
    magnitudes[_from_gaps(large_gaps, sequence_sizes[:, 1], sequence_sizes[:, 0])] = np.minimum(excesses + 2, MAX_LEVEL)
    levels = np.zeros((len(payloads), level_count), np.float32)
    indices = _from_gaps(gaps, sequence_sizes[:, 0], np.full(len(payloads), level_count))
    levels.ravel()[indices] = magnitudes * (1 - 2 * np.concatenate(sign_bits).view(np.int8))
    return levels


class _Sections(NamedTuple):
    """The parts of one payload. `remaining_bits` has the binary values and then the signs."""

    nonzero_count: int
    large_count: int
    block_sizes: list[int]
    parameter_bits: _Bits
    quotient_bits: _Bits
    remaining_bits: _Bits


def _split_sections(payload: bytes, level_count: int) -> _Sections:
    header = int.from_bytes(payload[:_MAX_HEADER_BYTES].translate(_REVERSED_BITS), "little")
    counts, count_width = divmod(header, 1 << _COUNT_WIDTH_BITS)
    large_count, nonzero_count = divmod(counts % (1 << 2 * count_width), 1 << count_width)
    header_bit_count = _COUNT_WIDTH_BITS + 2 * count_width
    if header_bit_count > 8 * len(payload):
        raise InputError("it is truncated")
    if not large_count <= nonzero_count <= min(level_count, 8 * len(payload)):
        raise InputError(f"it has {nonzero_count} nonzero and {large_count} large levels, of {level_count}")

    block_sizes = _list_block_sizes(nonzero_count, large_count)
    bits = np.unpackbits(np.frombuffer(payload, np.uint8)).view(np.bool_)[header_bit_count:]
    (terminators,) = bits.nonzero()
    unary_count = len(block_sizes) + nonzero_count + 2 * large_count
    if len(terminators) < unary_count:
        raise InputError("it is truncated")
    middle, end = (terminators.item(count - 1) + 1 if count else 0 for count in (len(block_sizes), unary_count))
    return _Sections(nonzero_count, large_count, block_sizes, bits[:middle], bits[middle:end], bits[end:])


def _read_unary(sections: Sequence[_Bits]) -> Indices:
    return _to_gaps(np.concatenate(sections).nonzero()[0])


def _read_binary(sections: Sequence[_Bits], widths: Indices) -> Indices:
    value_indices, shifts = _index_bits(widths)
    return np.bincount(value_indices, np.concatenate(sections).astype(np.int64) << shifts, len(widths)).astype(np.int64)


def _accumulate_groups(values: Indices, group_sizes: Indices) -> Indices:
    """Return the cumulative sums of `values`, which restart with each group."""
    sums = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=sums[1:])
    return sums[1:] - sums[group_sizes.cumsum() - group_sizes].repeat(group_sizes)


def _split_segments(levels: Floats) -> list[Floats]:
    return np.split(levels, range(_SEGMENT_SIZE, len(levels), _SEGMENT_SIZE))


def _write_unary(values: Indices) -> _Bits:
    bits = np.zeros(values.sum() + len(values), np.bool_)
    bits[(values + 1).cumsum() - 1] = True
    return bits


def _write_binary(values: Indices, widths: Indices) -> _Bits:
    value_indices, shifts = _index_bits(widths)
    return (values[value_indices] >> shifts & 1).astype(np.bool_)


def _index_bits(widths: Indices) -> tuple[Indices, Indices]:
    """Return the value and the shift of each bit, for values of `widths` bits with the lowest bit first."""
    value_indices = np.arange(len(widths)).repeat(widths)
    return value_indices, np.arange(len(value_indices)) - (widths.cumsum() - widths)[value_indices]


def _list_block_sizes(nonzero_count: int, large_count: int) -> list[int]:
    block_sizes: list[int] = []
    for count in (nonzero_count, large_count, large_count):
        full_count, remainder = divmod(count, _BLOCK_SIZE)
        block_sizes += [_BLOCK_SIZE] * full_count + [remainder] * bool(remainder)
    return block_sizes


def _to_gaps(indices: Indices) -> Indices:
    gaps = indices.astype(np.int64)
    gaps[1:] -= indices[:-1] + 1
    return gaps


def _from_gaps(gaps: Indices, gap_counts: Indices, sizes: Indices) -> Indices:
    """Return the indices into consecutive vectors of `sizes`, each of which has its number of `gap_counts`."""
    indices = _accumulate_groups(np.minimum(gaps, sizes.max()) + 1, gap_counts) - 1
    if (indices >= sizes.repeat(gap_counts)).any():
        raise InputError("an index exceeds the size of its sequence")
    return indices + (sizes.cumsum() - sizes).repeat(gap_counts)


def _to_unsigned(values: Indices) -> Indices:
    """Map 0, 1, -1, 2, ... to 0, 1, 2, 3, ..."""
    return 2 * np.abs(values) - (values > 0)


def _to_signed(values: Indices) -> Indices:
    return np.where(values & 1, (values + 1) >> 1, -(values >> 1))
