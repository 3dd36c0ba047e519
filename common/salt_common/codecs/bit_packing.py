"""Packs 1-, 2- and 4-bit codes into bytes, from the low bits up.

Adjacent codes occupy one byte, which lets a byte-wise entropy coder spend less than one bit on each.
"""

import numpy as np
from numpy.typing import NDArray

_MERGE_WIDTHS = {2: (2, 4), 4: (4,)}  # by bits per code: each pass merges adjacent pairs of fields of this width


def pack_codes(codes: NDArray[np.uint8], bits: int) -> bytes:
    """Pack a contiguous vector of `bits`-bit codes. The last byte is padded with zeros."""
    if bits == 1:
        return np.packbits(codes, bitorder="little").tobytes()
    for width in _MERGE_WIDTHS[bits]:
        if codes.size % 2:
            codes = np.append(codes, np.uint8(0))
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> (8 - width)).astype(np.uint8)
    return codes.tobytes()


def unpack_codes(packed: NDArray[np.uint8], bits: int, code_count: int) -> NDArray[np.uint8]:
    """Return the first `code_count` codes that `pack_codes` wrote."""
    if bits == 1:
        return np.unpackbits(packed, count=code_count, bitorder="little")
    for width in reversed(_MERGE_WIDTHS[bits]):
        pairs = packed.astype("<u2")
        packed = ((pairs | pairs << (8 - width)) & ((2**width - 1) * 0x0101)).view(np.uint8)
    return packed[:code_count]
