"""Additive secret sharing between two servers, in the ring of integers modulo 2^64."""

import os

import numpy as np
from numpy.typing import NDArray

from salt_common.encryption.buffers import read_array
from salt_common.encryption.fixed_point import (
    OUTPUT_BITS,
    OUTPUT_DTYPE,
    WEIGHT_BITS,
    AffineEncoding,
    Doubles,
    FixedPointMap,
)

_SHARE_DTYPE = np.dtype("<u8")
_DISCARDED_BITS = 32  # of each output
_INPUT_BITS = OUTPUT_BITS + _DISCARDED_BITS - WEIGHT_BITS


def create_shares(inputs: Doubles) -> tuple[bytes, bytes]:
    """Return two shares whose sum is `inputs`, a unit vector. Each alone is uniformly random."""
    integers = np.rint(inputs * 2.0**_INPUT_BITS).astype("<i8").view(_SHARE_DTYPE)
    mask = os.urandom(integers.nbytes)
    return mask, (integers - np.frombuffer(mask, _SHARE_DTYPE)).tobytes()


def read_share(content: bytes, encoding: AffineEncoding) -> NDArray[np.uint64]:
    """Return an untrusted result of `create_shares`. Raise InputError if it has another size."""
    return read_array("share", content, _SHARE_DTYPE, encoding.input_count)


def multiply_share(affine_map: FixedPointMap, share: NDArray[np.uint64]) -> bytes:
    """Return a share of the outputs, for a share of the inputs."""
    outputs = affine_map.weights.view(_SHARE_DTYPE) @ share
    return (outputs >> np.uint64(_DISCARDED_BITS)).astype(OUTPUT_DTYPE).tobytes()


def read_output_share(content: bytes, encoding: AffineEncoding) -> NDArray[np.uint32]:
    """Return an untrusted result of `multiply_share`. Raise InputError if it has another size."""
    return read_array("share", content, OUTPUT_DTYPE, encoding.class_count)


def combine_shares(first_share: NDArray[np.uint32], second_share: NDArray[np.uint32]) -> Doubles:
    """Return the outputs, from both servers' shares of them."""
    return (first_share + second_share).view(np.int32) * 2.0**-OUTPUT_BITS
