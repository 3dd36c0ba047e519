"""Lossless compression, with decompression bounded by the size that the receiver expects."""

import lz4.block
import zstandard

from salt_common.errors import InputError

COMPRESSIONS = ("none", "lz4", "zstd")

# On quantized features the gain is in zstd's Huffman stage. Short matches cost both time and bytes, so they are off.
_ENTROPY_CODING_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=True
)


def compress(content: bytes, method: str, *, has_small_codes: bool) -> bytes:
    """Compress `content`.

    Args:
        content: An encoded payload.
        method: One of `COMPRESSIONS`.
        has_small_codes: Whether it holds small integers, which gain from entropy coding. Floats compress only where
            whole values repeat, so they need match finding.
    """
    if method == "zstd":
        parameters = _ENTROPY_CODING_PARAMETERS if has_small_codes else None
        return zstandard.ZstdCompressor(compression_params=parameters).compress(content)
    if method == "lz4":
        return lz4.block.compress(content, store_size=False)
    return content


def decompress(content: bytes, method: str, max_size: int) -> bytes:
    """Decompress `content`, allocating at most `max_size` bytes.

    Raises:
        InputError: `content` is malformed, or expands to more than `max_size` bytes.
    """
    try:
        if method == "zstd":
            # zstandard allocates the size that a frame declares, and then ignores max_output_size.
            if not 0 <= zstandard.frame_content_size(content) <= max_size:
                raise ValueError("the declared size is missing or too large")
            return zstandard.decompress(content)
        if method == "lz4":
            return lz4.block.decompress(content, uncompressed_size=max_size)
    except (zstandard.ZstdError, lz4.block.LZ4BlockError, ValueError) as error:
        raise InputError(f"The payload is not valid {method} data of at most {max_size} bytes.") from error
    return content
